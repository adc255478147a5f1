"""A CPU that behaves as CUDA does, as far as mixing devices and reading on the host go."""

import contextlib
from unittest import mock

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# These take tensors from both sides.
_CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as"}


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


class CudasRules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        far = any(map(is_far, given))
        if name == "__get__":
            answers = {"device": CUDA, "is_cpu": False, "is_cuda": True}
            if far and function.__self__.__name__ in answers:
                return answers[function.__self__.__name__]
        elif name in ("numpy", "__array__") and far and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif name in ("numpy", "cpu"):
            return function(args[0].clone() if far else args[0], **kwargs)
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
def on_a_stand_in():
    """Gives the Trainer's options."""
    fork = torch.random.fork_rng
    with (
        mock.patch("torch.random.fork_rng", lambda *_, **__: fork([])),
        mock.patch("torch.get_device_module"),
        CudasRules(),
    ):
        yield {"accelerator": "auto", "strategy": SingleDeviceStrategy(CUDA, _Accelerator())}
