"""As on a Mac: ranks are spawned, and closing gloo's sockets wakes nobody."""

import os

import pytest
from support import on, sums_rightly
from training import run, source, weights

import nbdist
from nbdist._serialize import memory

NO_CUT = """
from nbdist._base import after_import
after_import.call("nbdist._collectives.rank_sockets", "test", lambda it: vars(it).update(CUT_WAKES=False, cut=lambda _: None))
"""


def test_faults_cost_no_training(make_world, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NO_CUT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("NBDIST_START_METHOD", "spawn")
    run(world := make_world(2), source(), "train(2); t = torch.ones(1)")
    assert on(world, "sys.modules['nbdist._collectives.rank_sockets'].CUT_WAKES") == [False, False]
    pids, before = [one.pid for one in world.status()], weights(world)
    for cell, kind in [
        ("train(1, lambda: rank and typo)", nbdist.RankError),
        ("rank or dist.barrier()", nbdist.Deadlock),
        ("dist.recv(t, 1 - rank)", nbdist.Deadlock),
        ("rank or dist.all_reduce(t, async_op=True)", nbdist.Deadlock),
        ("rank or dist.new_group()", nbdist.Deadlock),
        ("train(1, lambda: rank and time.sleep(600))", nbdist.RankTimeout),
    ]:
        with pytest.raises(kind, match="All variables are intact"):
            on(world, cell, timeout=1 if kind is nbdist.RankTimeout else 60)
        assert sums_rightly(world) and weights(world) == before
    assert [one.pid for one in world.status()] == pids and len(set(on(world, "train(2); weights()"))) == 1


def test_handles_that_lie_close_together_are_not_shared_memory():
    first, second = (memory.Layout("mps:0", handle, (100,), (4,), 4, handle) for handle in (4096, 4160))
    view = first._replace(address=4200, shape=(10,))
    assert not first.overlaps(second) and first.overlaps(view)
    assert memory.clusters([first, second, view]) == [[0, 2], [1]]
