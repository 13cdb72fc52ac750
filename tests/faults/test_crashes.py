import os
import signal

import pytest
from support import fails, on, sums_rightly, until
from training import run

import nbdist

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(
    ("death", "expected"),
    [
        ("import ctypes; ctypes.string_at(0)", ["SIGSEGV", "line 3:  import ctypes"]),
        ("os.abort()", ["SIGABRT", "line 3:  os.abort()"]),
        ("os._exit(7)", ["exited with code 7", "line 3:  os._exit(7)"]),
        ("os.kill(os.getpid(), 9)", ["SIGKILL", "out of memory"]),
    ],
)
def test_a_dead_rank_is_replaced(make_world, backend, death, expected):
    world = make_world(3)
    on(world, "pair = dist.new_group([0, 2]); everyone = dist.new_group()")
    error = fails(world, nbdist.RankCrashed, f"if rank == 1:\n  print('last words')\n  {death}\ndist.all_reduce(t)")
    survivors = "ranks 0, 2, the GPU went on" if backend["backend"] == "nccl" else "ranks 0, 2 are intact"
    expected = [*expected, "rank 1", "last words", "Rank 1 was replaced, and", survivors]
    assert error.rank == 1 and all(part in str(error) for part in expected), error
    assert on(world, "u = torch.ones(1); dist.all_reduce(u, group=pair); kept, u.item()", ranks=[0, 2]) == [
        ([0], 2),
        ([2], 2),
    ]


def test_what_a_dead_rank_wrote_is_lost_and_never_stood_in_for(main, make_world):
    world = make_world(2, snapshots="off")
    main("rebound, edited, untouched = [1], torch.zeros(1 << 20), [3]")
    on(world, "rebound = rebound + untouched; edited[5] = 1")
    fails(world, nbdist.RankCrashed, "rank and os.abort()")
    assert on(world, "untouched, rank or (rebound, edited[5].item())") == [([3], ([1, 3], 1)), ([3], 1)]
    for name in ("rebound", "edited"):
        with pytest.raises(nbdist.RankError, match=f"`{name}` was lost when rank 1 was replaced.*--push {name}"):
            on(world, name)
    world.push(edited=main["edited"])
    main("rebound = [4]")
    assert on(world, "rebound, edited.sum().item()") == [([4], 0)] * 2


def test_what_a_rank_wrote_in_the_cell_that_killed_it_is_lost_too(main, world):
    main("rebound, edited = [1], [2]")
    fails(world, nbdist.RankCrashed, "rebound = rebound * 2; edited.append(3); rank and os.abort()")
    for name in ("rebound", "edited"):
        with pytest.raises(nbdist.RankError, match=f"`{name}` was lost"):
            on(world, name)


def test_every_rank_dies_at_once(world):
    run(world, "import os")
    assert "All ranks were replaced" in str(fails(world, nbdist.RankCrashed, "os._exit(1)"))


@pytest.mark.parametrize("victim", ["rank", "supervisor"])
def test_a_death_while_idle_is_reported_by_the_next_cell(world, victim):
    rank, supervisor = on(world, "import os; os.getpid(), os.getppid()")[1]
    os.kill(rank if victim == "rank" else supervisor, signal.SIGKILL)
    until(lambda: world.status()[1].state == "dead")
    with pytest.raises(nbdist.RankCrashed, match="before the cell ran"):
        on(world, "ran = True")
    assert sums_rightly(world) and on(world, "'ran' in globals()") == [False, False]


def test_ranks_that_cannot_start_say_why(make_world, tmp_path, monkeypatch):
    with pytest.raises(nbdist.RankCrashed, match="no-such-interface"):
        make_world(2, env={"GLOO_SOCKET_IFNAME": "no-such-interface"})
    (tmp_path / "torch.py").write_text("raise ImportError('a broken install')")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        with pytest.raises(nbdist.RankCrashed, match="a broken install"):
            make_world(2, env={"TORCH_ANOTHER_SUPERVISOR": "1"})
    assert sums_rightly(make_world(2))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_the_middle_of_a_transfer_spares_the_other_side(world, victim):
    source = f"""
        big = torch.full([100_000_000], rank + 1.0)
        work = dist.irecv(big, 0) if rank else dist.isend(big, 1)
        if rank == 1:
            while big[0] != 1: pass
            os.kill(pids[{victim}], 9)
        work.wait()
    """
    on(world, f"pids = {[one.pid for one in world.status()]}")
    assert f"rank {1 - victim} are intact" in str(fails(world, nbdist.RankCrashed, source))
