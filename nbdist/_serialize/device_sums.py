"""Checksums that a GPU makes of its own memory, since copying a large model to the CPU to hash it takes seconds.

A device offers little more than products and sums. Plain sums do not see rows that have changed places, and in a sum
of 64-bit words two flipped top bits cancel, whatever the words are multiplied by. So the bytes are read as rows of
32-bit words, each word is multiplied by a 64-bit key for its column, and the products of each row are added up. That
is done with two sets of keys. Only those sums, 16 bytes for 128 KiB, go to the CPU, which hashes them in order.

This is multilinear hashing: a change that was made without regard to the keys leaves both sums of its row as they were
with a chance of at most 2 ** -64. The keys are odd, and no two of a set are equal or opposite in their low 33 bits. So
a change of one word, two flipped signs, or a swap of two words always shows.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import xxhash

_log = logging.getLogger(__name__)

ROW = 1 << 15  # words
STEP = 4 << 20  # So many bytes are summed at a time. Their products take four times as much.


def of(parts: Sequence[Any]) -> list[int]:
    """Return a checksum for each of these contiguous tensors of bytes. Each device is waited for once."""
    import torch

    found: dict[int, int] = {}
    for device in {part.device for part in parts}:
        own = {index: part for index, part in enumerate(parts) if part.device == device}
        try:
            checksums = _checksums(list(own.values()), device if _sums_rightly(device) else "cpu")
        except torch.OutOfMemoryError:
            _log.debug("There is no room for checksums on %s, so the CPU makes them.", device)
            checksums = _checksums(list(own.values()), "cpu")
        found.update(zip(own, checksums, strict=True))
    return [found[index] for index in range(len(parts))]


@cache
def keys() -> Any:
    import numpy as np

    stream = hashlib.shake_128(b"nbdist").digest(2 * 8 * ROW)
    return np.frombuffer(stream, "<i8").reshape(2, ROW) | 1


@cache
def _sums_rightly(device: Any) -> bool:
    """Whether the device's 64-bit integers behave as the CPU's do. If it rounded them, changes would go unseen."""
    import torch

    probe = torch.from_numpy(keys()).view(-1).view(torch.uint8)[:-1]
    try:
        return _checksums([probe], device) == _checksums([probe], "cpu")
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        _log.debug("The device %s cannot make checksums.", device, exc_info=True)
        return False


def _checksums(parts: Sequence[Any], device: Any) -> list[int]:
    import torch

    longest = max(map(len, parts))
    weights = torch.from_numpy(keys()[:, :longest]).to(device)
    ends = list(accumulate(_count_rows(len(part)) for part in parts))  # of each part's rows among all
    # All sums share one tensor. On the CPU, a small one after each large product would keep the heap from reusing that.
    sums = weights.new_empty(ends[-1], 2)
    row = 0
    for part in parts:
        for words in _as_matrices(part, device):
            torch.sum(words.unsqueeze(1) * weights[:, : words.shape[1]], 2, out=sums[row : row + len(words)])
            row += len(words)
    table = sums.cpu().numpy()
    spans = zip(parts, [0, *ends], ends, strict=False)
    return [xxhash.xxh3_128_intdigest(table[start:end].tobytes(), seed=len(part)) for part, start, end in spans]


def _count_rows(size: int) -> int:
    """Return how many rows `_as_matrices` makes of so many bytes."""
    rows, rest = divmod(size, 4 * ROW)
    if rest >= 4:
        rows += 1
    if rest % 4:
        rows += 1
    return rows


def _as_matrices(part: Any, device: Any) -> Iterator[Any]:
    """Yield the bytes as whole rows of words, then the words that fill no row, then the bytes that fill no word."""
    import torch

    for start in range(0, len(part), STEP):
        piece = part[start : start + STEP].to(device)
        if piece.storage_offset() % 4:
            piece = piece.clone()
        size = len(piece)
        end_of_rows = size - size % (4 * ROW)
        end_of_words = size - size % 4
        if end_of_rows:
            yield piece[:end_of_rows].view(torch.int32).view(-1, ROW)
        if end_of_words > end_of_rows:
            yield piece[end_of_rows:end_of_words].view(torch.int32).unsqueeze(0)
        if size > end_of_words:
            yield piece[end_of_words:].unsqueeze(0)
