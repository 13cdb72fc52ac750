"""Recipes for tensors and arrays as views of stored memory. Saved folders name the functions here.

A tensor starts blank, and its view is part of its state. So a living parameter can be pointed back at its old memory,
and stays the one that an optimizer holds.
"""

from typing import Any

import torch

from .._compat import rank_stored, torch_values
from .._compat.recipes import Recipe, in_place
from .._serialize import memory, tensors
from . import rank_memory
from . import rank_memory_kinds as kinds
from .rank_memory import Buffer, Memory

VIEW = "<view>"
LOCAL = "<local>"
LOST_GRAPH = "_nbdist_lost_graph"  # marks a tensor that was made anew, and so without the graph that it was in
_REQUIRES_GRAD = "<requires_grad>"
_PAGED_TO = "<paged to>"
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def recipe(array: Any, found: Memory) -> Recipe | None:
    """None for the kinds that pickle must deal with, such as a quantized tensor."""
    if not memory.is_tensor(array):
        if not memory.is_array(array):
            return None
        buffer, offset = found.locate(array)
        return new_array, (buffer, array.dtype, offset, array.shape, array.strides, array.flags.writeable)
    if tensors.is_sparse(array):
        return tensors.reduce_sparse(array)
    if torch_values.is_dtensor(array):
        local = rank_stored.local_part(array)
        whole = (array.device_mesh, array.placements, tuple(array.shape), array.stride())
        arguments = (whole, array.dtype, local.device, _is_in_graph(array))
        return in_place(blank_dtensor, arguments, {LOCAL: local} | _state(array), set_tensor)
    if not memory.is_array(array):
        return None
    arguments = (type(array), array.device, _is_in_graph(array))  # type: ignore[assignment]
    return in_place(blank_tensor, arguments, {VIEW: view_of(array, found)} | _state(array), set_tensor)


def view_of(tensor: Any, found: Memory) -> tuple[Buffer, torch.dtype, int, tuple[int, ...], tuple[int, ...]]:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensors.resolved(tensor)
    buffer, offset = found.locate(tensor)
    if offset % tensor.itemsize:  # it lies askew in a NumPy array's memory
        return view_of(tensor.detach().clone(), found)
    return buffer, tensor.dtype, offset // tensor.itemsize, tuple(tensor.shape), tensor.stride()


def _is_in_graph(tensor: Any) -> bool:
    return rank_stored.is_view_in_graph(tensor) or not tensor.is_leaf


def _state(tensor: Any) -> dict[str, Any]:
    """A tensor from the middle of a graph comes back detached if it is made anew, so a backward pass from it raises."""
    if _is_in_graph(tensor):
        return {}
    state = dict(torch_values.attributes(tensor))
    if kinds.is_paged(tensor) and kinds.PAGE_DEVICE in state:
        # As a device, the rank's own GPU is restored as that of whichever rank reads it.
        state[_PAGED_TO] = torch.device("cuda", state.pop(kinds.PAGE_DEVICE))
    state[_REQUIRES_GRAD] = tensor.requires_grad
    state.update(torch_values.extras(tensor))
    return state


def new_array(buffer: Buffer, dtype: Any, offset: int, shape: Any, strides: Any, writeable: bool) -> Any:
    array = rank_memory.array_in(buffer, dtype, offset, shape, strides)
    array.flags.writeable = writeable
    return array


def blank_tensor(cls: type, device: torch.device, in_graph: bool) -> Any:
    empty = torch.empty(0, device=device)
    if in_graph:
        vars(empty)[LOST_GRAPH] = True
    if cls is torch.Tensor:
        return empty
    return torch_values.as_leaf(cls, empty, False)


def blank_dtensor(whole: tuple[Any, ...], dtype: torch.dtype, device: torch.device, _in_graph: bool) -> Any:
    return rank_stored.with_local_part(torch.empty(0, dtype=dtype, device=device), *whole)


def set_tensor(tensor: Any, state: dict[str, Any]) -> None:
    if LOCAL in state:
        rank_stored.set_local_part(tensor, state.pop(LOCAL))
    else:
        _point_at(tensor, rank_memory.tensor_in(*state.pop(VIEW)))
    if _REQUIRES_GRAD not in state:
        return
    requires_grad = state.pop(_REQUIRES_GRAD)
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    tensor.grad = state.pop("grad", None)
    for name in _HOOKS:
        table = state.pop(name, None)
        if table is not None:
            torch_values.set_extras(tensor, ((name, table),))
        elif getattr(tensor, name):
            getattr(tensor, name).clear()
    if _PAGED_TO in state:
        state[kinds.PAGE_DEVICE] = kinds.index_for_paging(state.pop(_PAGED_TO))
    vars(tensor).clear()
    vars(tensor).update(state)


def _point_at(tensor: Any, view: Any) -> None:
    same_memory = tensor.untyped_storage().data_ptr() == view.untyped_storage().data_ptr() != 0
    if same_memory and _layout(tensor) == _layout(view):
        return
    if not _is_in_graph(tensor):
        tensor.grad = None
        tensor.requires_grad_(False)
    tensor.data = view


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
