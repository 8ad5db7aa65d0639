"""A stand-in for Apple's GPU. The arithmetic is the CPU's, and the rules are a device's.

A tensor is on the device if its storage carries a mark, so views and `.data` follow as they really do.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from lightning.fabric.accelerators import mps
from lightning.pytorch.accelerators import MPSAccelerator
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps", 0)
CPU = torch.device("cpu")
# They read no values, or take them from any device.
_ANYWHERE = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "_parse_to"}
_INDEXING = {"__getitem__", "__setitem__"}


class DeviceError(BaseException):
    """Not an Exception, so that no fallback in the code under test can hide it."""


def _storage(tensor):
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_there(tensor):
    return getattr(_storage(tensor), "simulated", False)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _put_there(result, given=()):
    """Mark the tensors of a result, but none that is only a view of a `given` one."""
    old = [_storage(tensor) for tensor in given]
    for tensor in _tensors(result):
        if all(_storage(tensor) is not storage for storage in old):
            if tensor.dtype in (torch.float64, torch.complex128):
                raise DeviceError("the device has no float64")
            _storage(tensor).simulated = True
    return result


class Simulation(TorchFunctionMode):
    """`calls` counts the operations that ran on the device, by name."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, *args)
        if name in ("to", "cpu", "type_as"):
            return self._moved(name, *args, **kwargs)
        given = _tensors(args, kwargs)
        there = [tensor for tensor in given if is_there(tensor)]
        target = None if kwargs.get("device") is None else torch.device(kwargs["device"]).type
        if name == "_parse_to" or not (there or target == DEVICE.type):
            return func(*args, **kwargs)
        self.calls[name] = self.calls.get(name, 0) + 1
        self._check(name, args, kwargs, given)
        if target == DEVICE.type:
            kwargs["device"] = CPU
        result = func(*args, **kwargs)
        return result if target == CPU.type else _put_there(result, given)

    def _attribute(self, func, tensor):
        name, value = getattr(func.__self__, "__name__", ""), func(tensor)
        if not is_there(tensor):
            return value
        return _put_there({"device": DEVICE, "is_cpu": False, "is_mps": True}.get(name, value))

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        other = next((one for one in args if isinstance(one, Tensor)), None)
        if name == "cpu":
            device, dtype, layout = CPU, None, kwargs.get("memory_format")
        elif other is not None:
            device, dtype, layout = DEVICE if is_there(other) else CPU, other.dtype, None
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        before = is_there(tensor)
        after = before if device is None else device.type == DEVICE.type
        if before and dtype == torch.float64:
            raise DeviceError("the device has no float64")
        options = {"copy": copy or before != after, "memory_format": layout or torch.preserve_format}
        result = tensor.to(None if after else device, dtype, **options)
        return _put_there(result) if after else result

    def _check(self, name, args, kwargs, given):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceError("NumPy cannot read the device's memory")
        if kwargs.get("generator") is not None:
            raise DeviceError(f"{name} was given a generator of the CPU")
        if any(tensor.dtype == torch.float64 and tensor.ndim for tensor in given):
            raise DeviceError(f"the device has no float64 for {name}")
        if name in _INDEXING and is_there(args[0]):  # Indices may come from the CPU.
            given = _tensors(args[0], args[2:])
        changed = given[0] if name.endswith("_") and not name.startswith("_") else None
        on_cpu = [one for one in given if not is_there(one) and (one.ndim or one is changed)]
        if on_cpu and name not in _ANYWHERE and "device" not in kwargs:
            raise DeviceError(f"{name} was given tensors on the device and on the CPU")


@contextmanager
def simulated_mps():
    """Inside it, this thread and Lightning find an `mps` device."""
    with (
        patch.object(MPSAccelerator, "is_available", staticmethod(lambda: True)),
        patch.object(mps.MPSAccelerator, "is_available", staticmethod(lambda: True)),
        Simulation() as simulation,
    ):
        yield simulation
