"""The base class of a graph's operations. Each kind of operation has a file in `operations/`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from ppo_lightning.fused.kernels.jit import AddressedKernel


class UntraceableError(Exception):
    """Raised when the networks cannot be turned into a graph of operations.

    Its message is worded to follow the word "because".
    """


def require(condition: object) -> None:
    """Raise TypeError unless `condition` holds, to say that an operation cannot handle a call.

    The tracer reports that as an `UntraceableError`.
    """
    if not condition:
        raise TypeError


class GraphValue(NamedTuple):
    """A symbolic tensor in a graph: the batch that the operation `source` outputs.

    One sample has `shape`, and is stored flat in PyTorch's order.
    """

    source: "Operation"
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.source.size


class Operation:
    """One node of a graph, such as a linear layer, with its kernels and its code for export.

    A subclass's constructor takes the same arguments as the PyTorch functions in its `calls`. `X`,
    `DY` and the other capitals name the slots of `kernels/program.py`.

    Attributes:
        calls: The PyTorch functions, and the names of tensor methods, that the operation stands
            for. A module such as `nn.Tanh` is traced through to the function that it calls.
        forward: The kernel that fills `Y` from `X`, and from `X2` if there are two inputs.
        backward: The kernel that reads `DY`, overwrites `DX` and `DX2`, and adds to `D_WEIGHT` and
            `D_BIAS`. Any of those that is not wanted is empty.
        in_place: Whether `forward` finds its input in `Y`, and `backward` leaves `DX` in `DY`.
        domain: The `Gather` whose set elements the operation runs over, or None if it runs over the
            batch's samples.
        multiple: The kernels need the number of samples to be a multiple of this.
        numpy: The forward pass in NumPy, a function of the inputs, as [samples, size], and of
            `arguments`. Its source is copied into an exported file, so it uses nothing but `np`.
        c: The forward pass in C, as statements for one sample. They use `$x`, `$x2` and `$y`, their
            sizes `$n`, `$n2` and `$m`, and each of `arguments`. An array is flat.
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
        """Add this operation to a traced graph for a PyTorch call, and return its symbolic result.

        It takes the call's arguments, and raises TypeError if the operation cannot handle them.
        """
        return cls(*args, **kwargs).output

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias) if tensor is not None]

    def kernel_inputs(self) -> tuple[GraphValue | None, ...]:
        """Return the one or two inputs that the operation's compiled code gets, as `X` and `X2`."""
        return self.inputs

    def table(self) -> Iterable[int]:
        """Return the fixed integers, such as indices or sizes, that the compiled code needs."""
        return ()

    def scratch(self, capacity: int) -> int:
        """Return how many floats of working memory the operation needs for `capacity` samples.

        What `forward` leaves there is still there for `backward`.
        """
        return 0

    def arguments(self) -> dict[str, Any]:
        """Return the constants and weights that this operation's exported NumPy or C code needs."""
        return dict(self.constants)


def as_array(tensor: Tensor | None, default: float = 0, size: int = 1) -> np.ndarray:
    """Return a parameter as a float32 array for export, or `size` copies of `default` for None."""
    if tensor is None:
        return np.full(size, default, np.float32)
    return np.ascontiguousarray(tensor.detach().float().numpy(force=True))


class Activation(Operation):
    """The base class of operations that apply one function to each number of their input."""

    def __init__(self, input: GraphValue, **constants: float) -> None:
        super().__init__((input,), input.shape, None, None, **constants)


@functools.cache
def known_calls() -> dict[Any, type[Operation]]:
    """Return the operation class for each PyTorch function or method name that can be traced.

    It imports every file in `operations/`, so a new operation needs no registration.
    """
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
    """Return all the operations that `outputs` depend on, each after its inputs."""
    done: dict[Operation, None] = {}
    waiting = [value.source for value in outputs][::-1]
    while waiting:
        if missing := [x.source for x in inputs_of(waiting[-1]) if x and x.source not in done]:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)
