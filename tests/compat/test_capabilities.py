"""A torch whose insides have changed. Each case starts a supervisor of its own."""

import pytest
from support import on, sums_rightly

import nbdist
from nbdist._launch.launcher import Wrote
from nbdist._pool.process import RankProcess
from nbdist._protocol import output

_RENAMING = """
import torch, types
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel as DDP

def rename(owner, name):
    setattr(owner, name + "_2", getattr(owner, name))
    delattr(owner, name)
    for function in [getattr(one, "__wrapped__", one) for one in vars(owner).values() if type(one) is types.FunctionType]:
        while hasattr(function, "__wrapped__"): function = function.__wrapped__
        names = tuple(one + "_2" * (one == name) for one in function.__code__.co_names)
        function.__code__ = function.__code__.replace(co_names=names)
"""
STEP = "net = DDP(nn.Linear(1, 1)); net(torch.ones(1) * (rank + 1)).backward(); net.module.weight.grad.item()"


@pytest.fixture
def world_after(make_world, tmp_path):
    def make(change):
        (tmp_path / "sitecustomize.py").write_text(_RENAMING + change)
        return make_world(2, env={"PYTHONPATH": str(tmp_path)})

    return make


def test_this_torch_lacks_nothing(world, capsys):
    on(world, "import accelerate, torch.distributed.fsdp")
    assert capsys.readouterr().err == ""


def test_without_the_recorder_or_ddps_insides_the_rest_works(world_after, capsys):
    world = world_after("del torch._C._distributed_c10d._dump_fr_trace; rename(DDP, '_ddp_init_helper')")
    first, second = capsys.readouterr().err.splitlines()
    assert {"_dump_fr_trace" in first, "_ddp_init_helper" in first} == {True, False}
    assert "deadlocks go unnoticed" in first + second and "DDP models are neither repaired" in first + second
    assert on(world, STEP) == [1.5, 1.5]
    with pytest.raises(nbdist.RankError, match=r"(?s)NameError.*All variables are intact"):
        on(world, "rank and typo; dist.barrier()", timeout=60)
    assert on(world, STEP) == [1.5, 1.5] and capsys.readouterr().err.count("With torch") == 0


def test_without_the_insides_of_groups_cells_run_and_a_crash_costs_one_rank(world_after, capsys):
    names = "_new_process_group_helper", "_process_group_name", "_update_default_pg", "_set_pg_timeout"
    world = world_after(f"for name in {names}: rename(c10d, name)\ndel torch.library.Library._destroy")
    notes = capsys.readouterr().err
    assert all(name in notes for name in (*names, "--check")) and on(world, STEP) == [1.5, 1.5]
    with pytest.raises(nbdist.RankCrashed, match="rank 0 are intact"):
        on(world, "import os; rank and os.abort()")
    assert sums_rightly(world)


def test_the_greeting_of_an_older_gloo_is_dropped_however_it_arrives():
    pieces = ["mine\n[Gloo] Rank ", "2", " is connected to ", "3", " peer ranks. ", "Expected number is : ", "3"]
    process = RankProcess(0, {"stdout": output.Reader(output.new_marker(), "stdout")})
    events = [one for piece in [*pieces, "\nmore"] for one in process.take(Wrote(0, "stdout", piece.encode()))]
    assert [event.text for event in events] == ["mine\n", "more"]
