"""Stands in for GPUs and for bitsandbytes, on the ranks of a CPU world.

All its memory is the CPU's. A storage only says that it lies on a GPU, is pinned or is paged, and its tensors still say
"cpu". That is enough for snapshots, which go by the storage, and which copy from a device only with `cpu()`.
"""

import ctypes
import math
import sys
import types

import torch

SET_UP = f"""%%distributed --everywhere
import os, runpy, sys
if "LOCAL_RANK" in os.environ:
    runpy.run_path({__file__!r})["install"]()
    import fake_gpus as gpu
"""

_empty = torch.empty
_to_cpu = torch.Tensor.cpu
_real_device = torch.UntypedStorage.device
_never_freed = []
_copies = []


def empty(*shape, device=None, pin_memory=False, **options):
    device = torch.device(device or "cpu")
    tensor = _empty(*shape, device="cpu" if device.type == "cuda" else device, **options)
    if device.type == "cuda":
        tensor.untyped_storage().fake = str(device)
    if pin_memory:
        tensor.untyped_storage().fake = "pinned"
    return tensor


def get_paged(*shape, dtype=torch.float32, device=None):
    """As bitsandbytes does it, with other memory than CUDA's."""
    _never_freed.append(ctypes.create_string_buffer(math.prod(shape) * dtype.itemsize))
    tensor = torch.frombuffer(_never_freed[-1], dtype=dtype).view(shape)
    tensor.untyped_storage().fake = "paged"
    tensor.is_paged = True
    tensor.page_deviceid = device.index if device else 0
    return tensor


def kind(tensor):
    return vars(tensor.untyped_storage()).get("fake", "")


def put(tensor, where):
    """Say that this tensor's memory is of that kind."""
    tensor.untyped_storage().fake = where
    return tensor


def storage_device(storage):
    where = vars(storage).get("fake", "")
    return torch.device(where) if where.startswith("cuda") else _real_device.__get__(storage)


def cpu(tensor):
    _copies.append(tensor.nbytes)
    return _to_cpu(tensor).clone()


def take_copied():
    """Return the bytes that were copied to the CPU since the last call, sums included."""
    total = sum(_copies)
    _copies.clear()
    return total


def install():
    """Make the module `fake_gpus`, which also has their `count`."""
    gpu = sys.modules["fake_gpus"] = types.ModuleType("fake_gpus")
    vars(gpu).update(count=2, take_copied=take_copied, kind=kind, put=put, get_paged=get_paged)
    torch.empty = empty
    torch.cuda.device_count = lambda: gpu.count
    torch.Tensor.cpu = cpu
    torch.Tensor.is_pinned = lambda tensor: kind(tensor) == "pinned"
    torch.UntypedStorage.device = property(storage_device)
    sys.modules["bitsandbytes"] = sys.modules["bitsandbytes.functional"] = gpu
