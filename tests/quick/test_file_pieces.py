"""Shards that are written one by one make up the whole tensor, and a file that lacks one is not vouched for."""

import numpy as np
import pytest
import xxhash

from nbdist._protocol.saved_files import FilePiece
from nbdist._protocol.snapshots import Region, Shard
from nbdist._protocol.stored_bytes import Cutout
from nbdist._snapshots import file_pieces

WHOLE = np.arange(4 * 6 * 5, dtype="u4").reshape(4, 6, 5)
HEAD = b"head"
A, B, C = (((0, length),) for length in WHOLE.shape)


def shard_of(held, order="C"):
    """Return a shard, and its region's bytes, in which one other element comes first."""
    is_flat = len(held) == 1
    indices = [np.concatenate([np.arange(*stretch) for stretch in stretches]) for stretches in held]
    local = (WHOLE.flatten() if is_flat else WHOLE)[np.ix_(*indices)].copy(order)
    data = b"...." + local.tobytes(order)
    cutout = Cutout(held, is_flat, 1, tuple(step // 4 for step in local.strides))
    return Shard("uint32", 4, WHOLE.shape, (), Region(len(data), ()), cutout), memoryview(data)


def blocks_of(shard, data):
    def read(_, start, stop):
        return (data[at : min(at + 7, stop)] for at in range(start, stop, 7))

    return file_pieces.in_logical_order(shard, read)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "split",
    [
        [(A, B, C)],
        [(((0, 3),), B, C), (((3, 4),), B, C)],
        [(A, B, ((0, 2),)), (A, B, ((2, 5),))],
        [(rows, columns, C) for rows in (((0, 1), (2, 3)), ((1, 2), (3, 4))) for columns in (((0, 1),), ((1, 6),))],
        [(((0, 17),),), (((17, 120),),)],
    ],
)
def test_shards_make_up_the_file(tmp_path, split, order):
    (path := tmp_path / "file").write_bytes(HEAD + bytes(WHOLE.nbytes))
    found = [shard_of(held, order) for held in reversed(split)]
    pieces = {FilePiece(str(path), len(HEAD), shard): blocks_of(shard, data) for shard, data in found}
    digests = dict(zip(pieces, file_pieces.write(pieces.items()), strict=True))
    assert [file_pieces.count_runs(shard) for shard, _ in found] == [
        len(list(file_pieces.runs(shard))) for shard, _ in found
    ]
    expected = HEAD + WHOLE.tobytes()
    assert path.read_bytes() == expected
    assert file_pieces.read_back(path, HEAD, digests, lambda: None) == xxhash.xxh3_128_hexdigest(expected)
    for harmed in (b"!" + expected[1:], expected[:99] + b"!" + expected[100:], expected[:-1], expected + b"!"):
        path.write_bytes(harmed)
        assert file_pieces.read_back(path, HEAD, digests, lambda: None) is None


@pytest.mark.parametrize(
    ("stretches", "fills"),
    [([(0, 4)], True), ([(1, 3), (0, 1)], True), ([(0, 3)], False), ([(1, 3)], False), ([(0, 3), (2, 2)], False)],
)
def test_which_shards_are_all_of_their_region(stretches, fills):
    region = Region(16, ())
    shards = [Shard("uint32", 4, (n,), (), region, Cutout((((0, n),),), False, at, (1,))) for at, n in stretches]
    assert file_pieces.fill_region(region, shards) == fills
