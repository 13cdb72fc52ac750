"""The kinds of memory that a tensor can lie in, and how to get more of each.

Code relies on the kind. A model that is spread over two GPUs sends its activations to where each layer was, and
bitsandbytes ends the process if a tensor that it takes for paged is not. Saved folders hold the names of the kinds.
"""

import importlib
import sys
from collections.abc import Iterable
from typing import Any

import torch

from .._base import text
from .._serialize import memory
from .._variables import rank_references
from . import graph

UNNAMED = ""  # ordinary memory of the CPU, or any memory in a folder that names no kinds
OWN_DEVICE = "device"  # that of whichever rank restores it. Any other GPU goes by its name, such as "cuda:1"
PINNED = "pinned"
PAGED = "paged"  # bitsandbytes' managed memory, which looks like the CPU's, and which CUDA moves to a GPU and back

PAGE_DEVICE = "page_deviceid"  # the attribute of a paged tensor that holds the index of that GPU


def is_paged(tensor: Any) -> bool:
    return vars(tensor).get("is_paged") is True


def stored_in(node: graph.StoredObject) -> str:
    return str(node.parts.get(graph.KIND, UNNAMED))


def is_other_gpu(kind: str) -> bool:
    return kind.startswith("cuda:")


def of(storage: Any, own: torch.device) -> str:
    """Return a storage's kind. That it is paged shows only in its tensor."""
    device = storage.device
    if device.type == "cpu":
        return PINNED if memory.bytes_of(storage).is_pinned() else UNNAMED
    if device.type == "cuda" and device != own:
        return str(device)
    return OWN_DEVICE


def is_special(kind: str) -> bool:
    """Whether such memory must come from `allocate`."""
    return kind not in (UNNAMED, OWN_DEVICE)


def allocate(size: int, kind: str, label: str) -> Any:
    """Return a tensor of bytes, of a special kind. If the rank has no such memory, the error names the `label`."""
    gpus = torch.cuda.device_count()
    if kind == PINNED:  # Pinning only speeds up copies to a GPU, so without one nothing is lost.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=gpus > 0)
    if kind == PAGED:
        if not gpus:
            raise RuntimeError(f"`{label}` was in bitsandbytes' paged memory, which needs a GPU")
        return importlib.import_module("bitsandbytes.functional").get_paged(size, dtype=torch.uint8)
    device = torch.device(kind)
    _require_gpu(device, f"`{label}` was on")
    return torch.empty(size, dtype=torch.uint8, device=device)


def copied(tensor: Any, kind: str, label: str) -> Any:
    """Return a copy in memory from `allocate`."""
    storage = allocate(tensor.nbytes, kind, label).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype, device=storage.device).set_(storage).view(tensor.shape).copy_(tensor)


def index_for_paging(device: torch.device) -> int:
    _require_gpu(device, "a tensor was paged to")
    return device.index


def _require_gpu(device: torch.device, claim: str) -> None:
    gpus = torch.cuda.device_count()
    if device.type != "cuda":
        raise RuntimeError(f"{claim} the rank's GPU, and this rank has none")
    if device.index >= gpus:
        raise RuntimeError(f"{claim} {device}, and this rank sees {text.count(gpus, 'GPU')}")


def page_again(values: Iterable[Any], own: torch.device) -> None:
    """Move the paged tensors among loaded values into paged memory, for a folder that names no kinds."""
    if "bitsandbytes" not in sys.modules or not torch.cuda.device_count():
        return
    for tensor in filter(memory.is_tensor, rank_references.held_by(values)):
        # Only memory that torch has allocated itself can be resized.
        if is_paged(tensor) and tensor.untyped_storage().resizable():
            tensor.data = copied(tensor, PAGED, "an optimizer's state")
            setattr(tensor, PAGE_DEVICE, own.index or 0)
