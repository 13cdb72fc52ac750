"""What a tensor or an array is beyond its memory: class, `requires_grad`, gradient, hooks, attributes, sparsity."""

import pickle
from typing import Any

from .._compat import torch_values
from . import memory


def resolved(array: Any) -> Any:
    """Return `array`, or a copy if it is a lazily conjugated or negated view, whose memory holds other values."""
    if not memory.is_tensor(array):
        return array
    if not memory.is_backed(array):
        raise pickle.PicklingError("this tensor's storage has been freed")
    return array.resolve_conj().resolve_neg() if array.is_conj() or array.is_neg() else array


def reduce_array(array: Any, bare: object) -> tuple[Any, ...]:
    """Reduce a tensor or an ndarray. `bare` is something that unpickles as a plain array over the right memory."""
    if memory.is_tensor(array):
        return _tensor, (bare, type(array), array.requires_grad), state_of(array), None, None, set_state
    return _ndarray, (bare, array.flags.writeable)


def _tensor(bare: Any, cls: type, requires_grad: bool) -> Any:
    plain = type(bare) is cls
    return bare.requires_grad_(requires_grad) if plain else torch_values.as_leaf(cls, bare, requires_grad)


def state_of(tensor: Any) -> tuple[Any, ...] | None:
    extras = torch_values.extras(tensor)
    return (vars(tensor), extras) if extras or vars(tensor) else None


def set_state(tensor: Any, state: tuple[Any, ...]) -> None:
    vars(tensor).update(state[0])
    torch_values.set_extras(tensor, state[1])


def _ndarray(bare: Any, writeable: bool) -> Any:
    bare.flags.writeable = writeable
    return bare


def is_sparse(value: Any) -> bool:
    return memory.is_tensor(value) and str(value.layout).startswith("torch.sparse")


def reduce_sparse(tensor: Any) -> tuple[Any, ...]:
    bare = tensor.detach()
    layout = str(tensor.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        parts = torch_values.coo_parts(bare)
    elif layout in ("sparse_csr", "sparse_bsr"):
        parts = bare.crow_indices(), bare.col_indices(), bare.values()
    else:
        parts = bare.ccol_indices(), bare.row_indices(), bare.values()
    coalesced = layout == "sparse_coo" and bare.is_coalesced()
    return _sparse, (layout, parts, tuple(bare.shape), coalesced, type(tensor), tensor.requires_grad)


def _sparse(layout: str, parts: Any, shape: tuple[int, ...], coalesced: bool, cls: type, requires_grad: bool) -> Any:
    import torch

    if layout == "sparse_coo":
        bare = torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=coalesced, check_invariants=False)
    else:
        first, second, values = parts
        kind = getattr(torch, layout)
        bare = torch.sparse_compressed_tensor(first, second, values, shape, layout=kind, check_invariants=False)
    return _tensor(bare, cls, requires_grad)
