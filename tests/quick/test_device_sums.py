"""The checksum that a GPU makes of its memory, made here by the CPU with the same operators."""

import random

import numpy as np
import pytest
import torch

from nbdist._serialize import device_sums, memory
from nbdist._serialize.device_sums import ROW, STEP

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int8]
SHAPES = [(3, 5), (64, 1021), (4, ROW), (8, ROW // 2), (5, ROW + 1)]


def edits(tensor, chance):
    """Each changes the tensor a little further."""
    flat = tensor.view(-1)
    for count in (1, 2, 2, 4):
        flat[chance.sample(range(len(flat)), count)] *= -1
        yield
    rows = chance.sample(range(len(tensor)), 2)
    columns = chance.sample(range(tensor.shape[1]), 2)
    for row, places in ((rows[0], columns), (rows, columns[0]), (torch.tensor(rows)[:, None], columns)):
        tensor[row, places] *= -1
        yield
    tensor[rows] = tensor[rows[::-1]]
    yield
    tensor[:, columns] = tensor[:, columns[::-1]]
    yield
    flat.view(torch.uint8)[chance.randrange(tensor.nbytes)] ^= 1 << chance.randrange(8)
    yield
    flat.neg_()
    yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_are_equal_just_where_the_bytes_are(dtype):
    seen = set()
    for seed, shape in enumerate(SHAPES * 2):
        tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 100 + 1).to(dtype)
        seen.add((memory.digest(tensor), memory.sums_of(tensor)))
        seen |= {(memory.digest(tensor), memory.sums_of(tensor)) for _ in edits(tensor, random.Random(seed))}
    digests, sums = map(set, zip(*seen, strict=True))
    assert len(digests) == len(sums) == len(seen) > 100


def test_no_two_keys_let_two_flipped_signs_cancel():
    for keys in device_sums.keys():  # noqa: SIM118
        low_bits = np.minimum(keys % (1 << 33), -keys % (1 << 33))
        assert len(np.unique(low_bits)) == ROW and (keys % 2).all()


def test_a_checksum_depends_on_the_length_but_not_on_the_place_or_the_company():
    raw = torch.randint(256, (STEP + 4 * ROW + 16,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    parts = [raw[start:end] for start in (0, 1, 2) for end in (2, 3, 9, 4 * ROW, None)]
    assert device_sums.of(parts) == [memory.sums_of(part.clone()) for part in parts]
    assert len(set(device_sums.of([torch.zeros(size, dtype=torch.uint8) for size in range(10)]))) == 10
    assert memory.sums_of(raw[::2]) == memory.sums_of(raw[::2].clone())


def test_the_cpu_takes_over_from_a_device_that_is_full(monkeypatch):
    tensor = torch.arange(1000)
    expected = memory.sums_of(tensor)
    move = torch.Tensor.to

    def to(tensor, device):
        if device != "cpu":
            raise torch.OutOfMemoryError
        return move(tensor, device)

    monkeypatch.setattr(torch.Tensor, "to", to)
    assert memory.sums_of(tensor) == expected


@pytest.mark.gpu
def test_a_gpu_makes_the_same_sums_in_little_memory():
    raw = torch.randint(256, (64 * STEP + 7,), dtype=torch.uint8)
    on_gpu = raw.cuda()
    torch.cuda.reset_peak_memory_stats()
    assert memory.checksum(on_gpu) == memory.sums_of(raw)
    assert 4 * STEP <= torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 6 * STEP
