"""What every operation has. Each kind stands in one file of `operations/`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from ppo_lightning.fused.kernels.jit import AddressedKernel


class UntraceableError(Exception):
    """Its text is the end of a sentence that begins with "because"."""


def require(condition: object) -> None:
    """Of a call's arguments, for its operation to stand for it."""
    if not condition:
        raise TypeError


class GraphValue(NamedTuple):
    """A batch that `source` gives. A sample has `shape`, and is stored flat in PyTorch's order."""

    source: "Operation"
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.source.size


class Operation:
    """One node of a graph. A subclass's constructor takes the arguments of each of its `calls`.

    Attributes:
        calls: The functions, and the names of the tensors' methods, that it stands for. A module
            such as `nn.Tanh` is traced through to the function that it calls.
        forward: Fills `Y` from `X`, and from `X2` if there are two inputs.
        backward: From `DY`, it overwrites `DX` and `DX2`, and adds to `D_WEIGHT` and `D_BIAS`.
            Any of those that is not wanted is empty.
        in_place: The two find `X` in `Y`, and leave `DX` in `DY`.
        domain: The `Gather` whose elements are its samples, or None for the batch's own.
        multiple: The two need a number of samples that is a multiple of this.
        numpy: A function of the inputs, as [samples, size], and of `arguments`. Its source is
            copied into an exported file, so it uses nothing but `np`.
        c: Statements for one sample, with `$x`, `$x2` and `$y`, their sizes `$n`, `$n2` and `$m`,
            and each of `arguments`. An array is flat.
    """

    calls: ClassVar[tuple[Any, ...]] = ()
    forward: ClassVar[AddressedKernel]
    backward: ClassVar[AddressedKernel]
    in_place: ClassVar[bool] = False
    multiple: ClassVar[int] = 1
    numpy: ClassVar[Callable[..., np.ndarray]]
    c: ClassVar[str]

    def __init__(
        self,
        inputs: tuple[GraphValue, ...],
        shape: tuple[int, ...],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        **constants: float,
    ) -> None:
        require(all(isinstance(value, GraphValue) for value in inputs))
        require(all(isinstance(tensor, nn.Parameter | None) for tensor in (weight, bias)))
        require(all(isinstance(number, int | float) for number in constants.values()))
        self.inputs, self.weight, self.bias, self.constants = inputs, weight, bias, constants
        self.output, self.size = GraphValue(self, shape), int(np.prod(shape))
        self.domain: Operation | None = inputs[0].source.domain if inputs else None

    @classmethod
    def read(cls, *args: Any, **kwargs: Any) -> GraphValue:
        """The result of one of its `calls`. It raises TypeError if it cannot stand for that."""
        return cls(*args, **kwargs).output

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias) if tensor is not None]

    def kernel_inputs(self) -> tuple[GraphValue | None, ...]:
        """What goes into `X` and `X2`."""
        return self.inputs

    def table(self) -> Iterable[int]:
        """What goes into `TABLE`."""
        return ()

    def scratch(self, capacity: int) -> int:
        """How many numbers it needs in `SCRATCH`, which last from `forward` to `backward`."""
        return 0

    def arguments(self) -> dict[str, Any]:
        """Numbers and arrays, for an exported file."""
        return dict(self.constants)


def as_array(tensor: Tensor | None, default: float = 0, size: int = 1) -> np.ndarray:
    """For `arguments`. A parameter that is absent has `size` times its `default`."""
    if tensor is None:
        return np.full(size, default, np.float32)
    return np.ascontiguousarray(tensor.detach().float().numpy(force=True))


class Activation(Operation):
    """The same function of each number."""

    def __init__(self, input: GraphValue, **constants: float) -> None:
        super().__init__((input,), input.shape, None, None, **constants)


@functools.cache
def known_calls() -> dict[Any, type[Operation]]:
    package = importlib.import_module(f"{__package__}.operations")
    found: dict[Any, type[Operation]] = {}
    for file in pkgutil.iter_modules(package.__path__):
        for kind in vars(importlib.import_module(f"{package.__name__}.{file.name}")).values():
            if isinstance(kind, type) and issubclass(kind, Operation):
                found |= dict.fromkeys(kind.calls, kind)
    return found


def in_order(
    outputs: Iterable[GraphValue],
    inputs_of: Callable[[Operation], Iterable[GraphValue | None]] = lambda operation: (
        operation.inputs
    ),
) -> list[Operation]:
    """All that `outputs` depend on, each after its inputs."""
    done: dict[Operation, None] = {}
    waiting = [value.source for value in outputs][::-1]
    while waiting:
        if missing := [x.source for x in inputs_of(waiting[-1]) if x and x.source not in done]:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)
