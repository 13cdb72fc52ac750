"""Ranks write and read a folder themselves where they see it, and go by way of the notebook where they do not."""

import shutil

import pytest
from hosts import TEMP, join, network
from safetensors.torch import load_file
from support import on
from training import run

# Each rank has 4 MiB of `rows`, 4 MiB of `columns` and 4 MiB of `array`.
STATE = """
import numpy as np, psutil, xxhash
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2,))
rows, columns = (distribute_tensor(torch.rand(2049, 1025), mesh, [Shard(dim)]) for dim in (0, 1))
narrow = distribute_tensor(torch.rand(99, 3), mesh, [Shard(1)])
array = np.random.default_rng(rank).random(1 << 19)
"""
LOOK = "[xxhash.xxh64_hexdigest(np.ascontiguousarray(x)) for x in (rows.to_local(), columns.to_local(), narrow.to_local(), array)]"
CLEAR = "for x in (rows.to_local(), columns.to_local(), narrow.to_local(), array): x *= 0"


def tensors_in(folder):
    [file] = folder.glob("*.safetensors")
    return file


@pytest.mark.long
def test_only_a_node_with_another_disk_at_the_path_goes_by_way_of_the_notebook(tmp_path):
    with network("alpha", "beta") as hosts, hosts[0].kernel(tmp_path) as kernel:
        alpha, beta = hosts
        join(kernel, hosts, "-n 2")
        expected = kernel.ranks(STATE + LOOK)

        def mebibytes_on_betas_link(line):
            count = "sum(psutil.net_io_counters(pernic=True)['eth0'][:2])"
            before = kernel.ranks(count)[1]
            kernel.run(line)
            return (kernel.ranks(count)[1] - before) >> 20

        assert mebibytes_on_betas_link("%distributed save shared") == 0
        kernel.ranks(CLEAR)
        assert mebibytes_on_betas_link("%distributed load shared") == 0
        assert kernel.ranks(LOOK) == expected

        (beta.temp / "own").mkdir()
        assert 12 <= mebibytes_on_betas_link(f"%distributed save {TEMP}/own") < 16
        assert not list((beta.temp / "own").iterdir())
        assert tensors_in(alpha.temp / "own").read_bytes() == tensors_in(tmp_path / "shared").read_bytes()
        # The other disk has files of the same names, sizes and times, which are damaged.
        for file in (alpha.temp / "own").iterdir():
            (beta.temp / "own" / file.name).write_bytes(bytes(file.stat().st_size))
            shutil.copystat(file, beta.temp / "own" / file.name)
        kernel.ranks(CLEAR)
        assert mebibytes_on_betas_link(f"%distributed load {TEMP}/own") >= 12
        assert kernel.ranks(LOOK) == expected
        kernel.run("%distributed stop")


def test_large_tensors_of_any_layout_are_saved_even_where_the_ranks_writes_get_lost(world, tmp_path):
    views = """
        flat = torch.rand(3 << 20)
        first, across, turned = flat[:5], flat[5 : 5 << 19], flat[1 << 20 :].view(1024, -1).T
        del flat
    """
    wholes = "dict(rows=rows.full_tensor(), columns=columns.full_tensor(), narrow=narrow.full_tensor(), first=first, across=across, turned=turned)"
    [expected, _] = run(world, STATE, views, wholes)
    before = on(world, LOOK)
    world.save(tmp_path / "sound")
    # This stands in for a shared file system that drops one machine's writes, and reports no error.
    on(world, "import os\nif rank: os.pwrite = lambda descriptor, data, offset: len(data)")
    world.save(tmp_path / "lossy")
    for folder in (tmp_path / "sound", tmp_path / "lossy"):
        stored = load_file(tensors_in(folder))
        assert [name for name, tensor in expected.items() if not tensor.equal(stored[name])] == []
        assert not list(folder.glob(".*"))
        on(world, f"across *= 0\n{CLEAR}")
        world.load(folder)
        assert on(world, LOOK) == before
        assert on(world, "across")[0].equal(expected["across"])
