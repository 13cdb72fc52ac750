"""`%distributed compare`: each rank summarizes the leaves of a value, and the notebook compares the summaries."""

import logging
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

from .._base import text
from .._compat import torch_values
from .._serialize import memory
from . import spread

_log = logging.getLogger(__name__)


class Leaf(NamedTuple):
    digest: int
    shape: str = ""
    dtype: str = ""
    device: str = ""
    value: str = ""  # a tensor's norm, or the thing itself
    nans: int = 0
    placements: str = ""
    shard: tuple[int, ...] = ()  # ranks that hold the same shard are replicas of each other, in whichever submesh


def of(value: Any, name: str, namespace: Mapping[str, Any]) -> dict[str, Leaf]:
    """Summarize each leaf of `value` under its path, which starts with `name`."""
    return {path: _leaf(item) for path, item in _leaves(value, name, namespace, frozenset())}


def _leaves(value: Any, path: str, namespace: Mapping[str, Any], above: frozenset[int]) -> Iterator[tuple[str, Any]]:
    """Yield the leaves with their paths. `above` holds the ids of the enclosing containers, which ends a cycle."""
    torch = sys.modules["torch"]
    value = spread.unwrapped(value)
    if isinstance(value, torch.nn.Module):
        parameters = spread.parameters(value).items()
        parts = [(f".{name}", item) for name, item in (*parameters, *value.named_buffers())]
        parts += [(f".{name}.grad", item.grad) for name, item in parameters if item.grad is not None]
    elif isinstance(value, torch.optim.Optimizer):
        parts = []
        for name, parameter in spread.optimized(value, namespace).items():
            parts += [(f".{name}.{key}", item) for key, item in spread.state_of(value, parameter).items()]
        parts.append((".param_groups", torch.optim.Optimizer.state_dict(value)["param_groups"]))
    elif isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float | str) for item in value):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        yield path, value
        return
    if id(value) in above:
        return
    for suffix, item in parts:
        yield from _leaves(item, path + suffix, namespace, above | {id(value)})


def _leaf(value: Any) -> Leaf:
    if memory.is_tensor(value):
        return _tensor_leaf(value)
    if memory.is_array(value) and value.dtype.kind in "biufc":
        return _tensor_leaf(sys.modules["torch"].from_numpy(value.copy()))
    digest = xxhash.xxh3_64_intdigest(_comparable_bytes(value))
    return Leaf(digest, dtype=type(value).__name__, value=text.shorten(repr(value), 60))


def _comparable_bytes(value: Any) -> bytes:
    """Equal values can pickle differently, so plain values are compared by their repr instead."""
    try:
        if isinstance(value, set):
            return repr(sorted(map(repr, value))).encode()
        if isinstance(value, int | float | str | list | tuple | None):
            return repr(value).encode()
        return pickle.dumps(value)
    except Exception:
        _log.debug("A %s is compared by its repr.", type(value).__name__, exc_info=True)
        return repr(value).encode()


def _tensor_leaf(tensor: Any) -> Leaf:
    torch = sys.modules["torch"]
    local = tensor.detach()
    placements = ""
    shard: tuple[int, ...] = ()
    if torch_values.is_dtensor(tensor):
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        shard = tuple(0 if placement.is_replicate() else at for at, placement in places)
        local = local.to_local()
        placements = f"{', '.join(map(repr, tensor.placements))}: {tuple(local.shape)} here"
    dense = spread.elements(local)
    keeps_dtype = dense.is_complex() or dense.dtype == torch.float64
    norm = torch.linalg.vector_norm(dense if keeps_dtype else dense.float())
    return Leaf(
        digest=memory.digest(dense),
        shape=str(tuple(tensor.shape)),
        dtype=str(tensor.dtype).removeprefix("torch."),
        device=str(local.device),
        value=f"{norm.item():.6g}",
        nans=int(dense.isnan().sum()),
        placements=placements,
        shard=shard,
    )


def differing(by_rank: Mapping[int, Mapping[str, Leaf]]) -> dict[str, list[list[int]]]:
    """For each leaf on which replicas disagree, in order, return the ranks that agree among themselves."""
    found = {}
    for path in dict.fromkeys(path for leaves in by_rank.values() for path in leaves):
        leaves = {rank: own.get(path) for rank, own in by_rank.items()}
        contents = {rank: leaf and (leaf.shape, leaf.dtype, leaf.digest) for rank, leaf in leaves.items()}
        if None in leaves.values():  # Some rank lacks the leaf, which is a difference whatever the sharding.
            replica_groups = [list(leaves)]
        else:
            replica_groups = list(text.alike({rank: leaf.shard for rank, leaf in leaves.items() if leaf}).values())
        for ranks in replica_groups:
            sides = list(text.alike({rank: contents[rank] for rank in ranks}).values())
            if len(sides) > 1:
                found[path] = sides
    return found
