"""A CPU that behaves as CUDA does, as far as mixing devices and reading on the host go."""

import contextlib
from unittest import mock

import numpy as np
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# These take tensors from both sides.
_CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as"}
# These read a tensor on the host, or have a result whose shape depends on the data.
_READING = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}
_READING |= {"nonzero", "argwhere", "unique", "masked_select", "equal", "allclose", "__format__"}


def is_far(tensor):
    """The mark is on the storage, so views and parameters have it too."""
    return getattr(tensor.untyped_storage(), "is_far", False)


def _place(tensor, far):
    tensor.untyped_storage().is_far = far
    return tensor


def _moved(tensor, *args, copy=False, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    far = is_far(tensor) if device is None else device.type == "cuda"
    far = is_far(args[0]) if args and isinstance(args[0], Tensor) else far
    return _place(tensor.to(dtype or tensor.dtype, copy=copy or far != is_far(tensor)), far)


def _waits(name, args, kwargs):
    """Whether CUDA would make the host wait: for a read, or for a blocking copy in either way."""
    first = args[0] if args else None
    is_on_device = isinstance(first, Tensor) and is_far(first)
    if name == "to":
        device, _, non_blocking, *_ = torch._C._nn._parse_to(
            *args[1:], **{k: v for k, v in kwargs.items() if k != "copy"}
        )
        goes_far = (
            is_far(args[1])
            if len(args) > 1 and torch.is_tensor(args[1])
            else device and device.type == "cuda"
        )
        return device is not None and goes_far != is_on_device and not (goes_far and non_blocking)
    if name in ("tensor", "as_tensor"):
        return torch.device(kwargs.get("device") or "cpu").type == "cuda" and not is_on_device
    if is_on_device and name in ("__getitem__", "__setitem__", "copy_"):
        arrays = [one for one in tree_leaves(args[1:]) if isinstance(one, Tensor | np.ndarray)]
        is_masked = name == "__getitem__" and any(one.dtype == torch.bool for one in arrays)
        return is_masked or any(not torch.is_tensor(one) or not is_far(one) for one in arrays)
    return is_on_device and name in _READING


class CudasRules(TorchFunctionMode):
    """`waits` lists the name of each call that would have made the host wait for the device."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        far = any(map(is_far, given))
        self.waits += [name] * _waits(name, args, kwargs)
        if name == "__get__":
            answers = {"device": CUDA, "is_cpu": False, "is_cuda": True}
            if far and function.__self__.__name__ in answers:
                return answers[function.__self__.__name__]
        elif name in ("numpy", "__array__") and far and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif name in ("numpy", "cpu"):
            return function(args[0].clone() if far else args[0], **kwargs)
        elif name == "_cudnn_rnn_flatten_weight":
            # A CUDA build of PyTorch would move an RNN's weights into one block on the GPU.
            return None
        elif name == "__deepcopy__":
            return _place(function(*args), is_far(args[0]))
        elif name == "to":
            return _moved(*args, **kwargs)
        elif kwargs.get("device") is not None:
            wanted = torch.device(kwargs["device"]).type == "cuda"
            made = function(*args, **kwargs | {"device": CPU})
            return _place(made if wanted == is_far(made) else made.clone(), wanted)
        elif far and name not in _CROSSING:
            # An index may come from the host, and so may a single number.
            checked = [args[0], *args[2:]] if name in ("__getitem__", "__setitem__") else given
            near = [t for t in checked if isinstance(t, Tensor) and t.ndim and not is_far(t)]
            if near and (name != "__setitem__" or not is_far(args[0])):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        result = function(*args, **kwargs)
        if far and name not in _CROSSING:
            tree_map_only(Tensor, lambda tensor: _place(tensor, True), result)
        return result


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


@contextlib.contextmanager
def on_a_stand_in(rules=None):
    """Gives the Trainer's options."""
    fork = torch.random.fork_rng
    with (
        mock.patch("torch.random.fork_rng", lambda *_, **__: fork([])),
        mock.patch("torch.get_device_module"),
        rules or CudasRules(),
    ):
        yield {"accelerator": "auto", "strategy": SingleDeviceStrategy(CUDA, _Accelerator())}
