"""Digests that are equal on two ranks if the values are, and that leave large tensors where they lie."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from .._compat import rank_stored, torch_values
from .._serialize import memory
from .._variables.blocks import ATOMS

_ELEMENTS = 256  # of each parameter. A replica that drifts does so nearly everywhere.
_MOST_LEAVES = 256


def of_text(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode(errors="replace"))


def local(tensor: Any) -> Any:
    return (rank_stored.local_part(tensor) if torch_values.is_dtensor(tensor) else tensor).detach()


def of_samples(tensors: Iterable[Any]) -> list[int]:
    """Hash some elements of each. They leave the device together, so it is waited for once."""
    samples = []
    for tensor in map(local, tensors):
        flat = tensor.reshape(-1) if torch_values.is_plain_tensor(tensor) else torch.empty(0, device=tensor.device)
        samples.append(flat[:: max(1, flat.numel() // _ELEMENTS)].float())
    if not samples:
        return []
    together = torch.cat([sample.to(samples[0].device) for sample in samples]).cpu()
    pieces = together.split([len(sample) for sample in samples])
    return [xxhash.xxh3_64_intdigest(piece.numpy().tobytes()) for piece in pieces]


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def of_inputs(value: Any) -> int | None:
    """Return None unless it has tensors, and nothing else in which a batch could hide."""
    parts: list[object] = []
    has_tensor = False
    for leaf in leaves(value):
        if len(parts) == _MOST_LEAVES:
            return None
        if type(leaf) in ATOMS:
            parts.append(leaf)
        elif isinstance(leaf, torch.Tensor) and torch_values.is_plain_tensor(leaf):
            parts.append((leaf.shape, memory.checksum(leaf.detach())))
            has_tensor = True
        else:
            return None
    return of_text(parts) if has_tensor else None
