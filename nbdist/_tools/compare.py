"""A value boiled down to one line for each leaf, and the comparison of those across ranks."""

import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

from .._base import text
from .._compat import torch_values
from .._serialize import memory
from . import spread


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
    return {path: _leaf(item) for path, item in _leaves(value, name, namespace, frozenset())}


def _leaves(value: Any, path: str, namespace: Mapping[str, Any], above: frozenset[int]) -> Iterator[tuple[str, Any]]:
    torch = sys.modules["torch"]
    value = spread.unwrapped(value)
    if isinstance(value, torch.nn.Module):
        parameters = spread.parameters(value).items()
        parts = [(f".{name}", item) for name, item in (*parameters, *value.named_buffers())]
        parts += [(f".{name}.grad", item.grad) for name, item in parameters if item.grad is not None]
    elif isinstance(value, torch.optim.Optimizer):
        named = spread.optimized(value, namespace).items()
        parts = [(f".{name}.{key}", item) for name, one in named for key, item in value.state.get(one, {}).items()]
        parts.append((".param_groups", value.state_dict()["param_groups"]))
    elif isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float | str) for item in value):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        yield path, value
        return
    for suffix, item in parts if id(value) not in above else ():
        yield from _leaves(item, path + suffix, namespace, above | {id(value)})


def _leaf(value: Any) -> Leaf:
    torch = sys.modules["torch"]
    if memory.is_array(value) and not memory.is_tensor(value) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.copy())
    if not memory.is_tensor(value):
        try:
            # Equal values can pickle differently, so what has a repr of its own is judged by that too.
            plain = isinstance(value, int | float | str | list | tuple | set | None)
            ordered = sorted(map(repr, value)) if isinstance(value, set) else value
            content = repr(ordered).encode() if plain else pickle.dumps(value)
        except Exception:
            content = repr(value).encode()
        return Leaf(xxhash.xxh3_64_intdigest(content), dtype=type(value).__name__, value=text.shorten(repr(value), 60))
    local, placements, shard = value.detach(), "", tuple[int, ...]()
    if torch_values.is_dtensor(value):
        places = zip(value.device_mesh.get_coordinate() or (), value.placements, strict=False)
        shard = tuple(0 if placement.is_replicate() else at for at, placement in places)
        local = local.to_local()
        placements = f"{', '.join(map(repr, value.placements))}: {tuple(local.shape)} here"
    dense = torch.zeros(0) if local.is_meta else local.to_dense().resolve_conj().contiguous()
    norm = torch.linalg.vector_norm(dense if dense.is_complex() or dense.dtype == torch.float64 else dense.float())
    dtype = str(value.dtype).removeprefix("torch.")
    described = (str(tuple(value.shape)), dtype, str(local.device), f"{norm.item():.6g}", int(dense.isnan().sum()))
    return Leaf(memory.digest(dense), *described, placements, shard)


def differing(by_rank: Mapping[int, Mapping[str, Leaf]]) -> dict[str, list[list[int]]]:
    """For each leaf on which replicas disagree, in order, the ranks that agree among themselves."""
    found = {}
    for path in dict.fromkeys(path for leaves in by_rank.values() for path in leaves):
        leaves = {rank: own.get(path) for rank, own in by_rank.items()}
        contents = {rank: leaf and (leaf.shape, leaf.dtype, leaf.digest) for rank, leaf in leaves.items()}
        shards = text.alike({rank: leaf.shard for rank, leaf in leaves.items() if leaf})
        for ranks in [list(leaves)] if None in leaves.values() else shards.values():
            if len(sides := list(text.alike({rank: contents[rank] for rank in ranks}).values())) > 1:
                found[path] = sides
    return found
