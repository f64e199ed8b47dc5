"""A fake CUDA device: the CPU's arithmetic under CUDA's rules for tensor devices.

A test marked `gpu` runs on the real GPU if there is one, and else on the fake one. A tensor is on
the fake GPU if its storage is flagged, so that views and in-place results are too.
"""

import threading
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
CROSS_DEVICE_CALLS = {
    *("copy_", "set_", "expand_as", "view_as", "backward", "_has_compatible_shallow_copy_type"),
    *("__set__", "__reduce_ex__", "__setstate__", "_parse_to"),
}
"""The calls that may mix devices, and whose result stays on its device."""
GPU_STORAGES = set()
"""The storages on the fake GPU."""
SYNCHRONIZING_CALLS = {
    *("item", "tolist", "numpy", "equal", "__bool__", "__float__", "__int__", "__index__"),
    *("nonzero", "unique", "masked_select", "bincount"),
}
"""The calls whose value, or whose result's shape, the host has to wait for."""


@dataclass
class DeviceActivity:
    """The torch functions that have computed on the fake GPU, and what they cost the host."""

    calls: set = field(default_factory=set)
    synchronization_count: int = 0
    uploaded_bytes: int = 0

    def record_transfer(self, source, to_gpu, non_blocking):
        if is_on_gpu(source) != to_gpu:
            self.synchronization_count += not non_blocking
            self.uploaded_bytes += to_gpu * source.numel() * source.element_size()

    def record_indexing(self, index):
        """An index on the CPU is uploaded, and a mask's true entries are counted on the host."""
        for part in tree_leaves(index):
            if isinstance(part, Tensor) and part.ndim:
                self.record_transfer(part, to_gpu=True, non_blocking=False)
                self.synchronization_count += is_on_gpu(part) and part.dtype == torch.bool


def get_storage(tensor):
    if tensor.layout == torch.strided:
        return tensor.untyped_storage()
    return get_storage(tensor._values() if tensor.is_sparse else tensor.values())


def is_on_gpu(tensor):
    return StorageWeakRef(get_storage(tensor)) in GPU_STORAGES


def flag_storages(result):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            GPU_STORAGES.add(StorageWeakRef(get_storage(tensor)))
    return result


def move_tensor(tensor, to_gpu):
    if is_on_gpu(tensor) == to_gpu:
        return tensor
    return flag_storages(tensor.clone()) if to_gpu else tensor.clone()


def parse_device_argument(value):
    """Return whether `value` denotes the GPU, or None if it denotes no device."""
    if isinstance(value, Tensor):
        return is_on_gpu(value)
    return str(value).startswith("cuda") if isinstance(value, str | torch.device) else None


class FakeGpuMode(TorchFunctionMode):
    def __init__(self, activity):
        super().__init__()
        self.activity = activity

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self.get_attribute(function, args[0])
        if name == "copy_" and isinstance(args[1], Tensor):
            self.activity.record_transfer(args[1], is_on_gpu(args[0]), kwargs.get("non_blocking"))
        if name in CROSS_DEVICE_CALLS or name == "device":
            return function(*args, **kwargs)
        if name == "__deepcopy__":
            return flag_storages(function(*args)) if is_on_gpu(args[0]) else function(*args)
        if name in ("cpu", "cuda"):
            self.activity.record_transfer(args[0], name == "cuda", kwargs.get("non_blocking"))
            return move_tensor(args[0], name == "cuda")
        if name in ("to", "type_as") or kwargs.get("device") is not None:
            return self.transfer_tensor(function, name, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(map(is_on_gpu, tensors)):
            return function(*args, **kwargs)
        self.activity.calls.add(name)
        self.activity.synchronization_count += name in SYNCHRONIZING_CALLS
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return function(*args, **kwargs).copy()
        if name in ("__getitem__", "__setitem__"):  # indices may stay on the CPU
            self.activity.record_indexing(args[1])
            index = any(isinstance(part, Tensor) for part in tree_leaves(args[1]))
            if name == "__setitem__" and not index:  # a plain slice is a `copy_`
                return function(*args)
            tensors = [args[0], *(value for value in args[2:] if isinstance(value, Tensor))]
        if any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return flag_storages(function(*args, **kwargs))

    def get_attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cuda", "grad") or not is_on_gpu(tensor):
            return value
        return flag_storages(value) if name == "grad" else {"device": GPU, "is_cuda": True}[name]

    def transfer_tensor(self, function, name, args, kwargs):
        device_arguments = [*(args if name in ("to", "type_as") else ()), kwargs.get("device")]
        *_, to_gpu = (
            is_gpu for is_gpu in map(parse_device_argument, device_arguments) if is_gpu is not None
        )
        if to_gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        args = [
            "cpu" if isinstance(a, str | torch.device) and parse_device_argument(a) else a
            for a in args
        ]
        result = function(*args, **kwargs | dict.fromkeys({"device"} & {*kwargs}, "cpu"))
        if name in ("to", "type_as", "tensor", "as_tensor"):
            source = args[0] if isinstance(args[0], Tensor) else result
            self.activity.record_transfer(source, to_gpu, kwargs.get("non_blocking"))
        return move_tensor(result, to_gpu)


def _init_for_cpu(self, original, device_type="cuda", *args, **kwargs):
    original(self, "cpu", *args, **kwargs)


def _call_without_mode(self, original, *args, **kwargs):
    with torch._C.DisableTorchFunction() if self.is_enabled() else nullcontext():
        return original(self, *args, **kwargs)


@pytest.fixture
def fake_cuda(fake_gpu):
    """The names of the torch functions that have computed on the fake GPU."""
    return fake_gpu.calls


@pytest.fixture
def fake_gpu(monkeypatch):
    """One Ampere GPU. Yields its `DeviceActivity`."""
    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (8, 0),
        "get_device_properties": SimpleNamespace(total_memory=2**34, multi_processor_count=80),
        "get_arch_list": ["sm_80"],
        "is_current_stream_capturing": False,
        **dict.fromkeys(["_lazy_init", "set_device"]),
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    activity = DeviceActivity()

    def count_synchronization(device=None):
        activity.synchronization_count += 1

    monkeypatch.setattr(torch.cuda, "synchronize", count_synchronization)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # no streams
    always_false = property(lambda loader: False, lambda loader, value: None)
    monkeypatch.setattr(torch.utils.data.DataLoader, "pin_memory", always_false, raising=False)
    for cls in (torch.autocast, torch.GradScaler):
        monkeypatch.setattr(cls, "__init__", partialmethod(_init_for_cpu, cls.__init__))
    for name in ("scale", "step", "update"):  # they keep tensors by device, as C++ sees it
        original = getattr(torch.GradScaler, name)
        monkeypatch.setattr(torch.GradScaler, name, partialmethod(_call_without_mode, original))

    run = threading.Thread.run

    def run_in_mode(thread):
        with FakeGpuMode(activity):
            run(thread)

    monkeypatch.setattr(threading.Thread, "run", run_in_mode)
    with FakeGpuMode(activity):
        yield activity
    GPU_STORAGES.clear()


@pytest.fixture(autouse=True)
def _provide_gpu(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        request.getfixturevalue("fake_cuda")
