import os
import signal

import pytest
from support import on, sums_rightly, until
from training import crash, run, settle, source, weights

import nbdist

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp"])
def test_training_goes_on_bit_for_bit_after_a_crash(world, kind):
    run(world, source(kind), "train(3); mine = [rank]")
    expected = run(world, "train(3); weights()")
    for victim in (0, 1):
        world.undo()
        message = crash(world, f"die({victim})")
        assert f"Rank {victim} was replaced, and got" in message
        assert "lost" not in message
        assert run(world, "train(3); weights()") == expected
    assert on(world, "mine") == [[0], [1]]


def test_replicas_come_from_a_survivor_and_nothing_stale_stands_in(make_world):
    run(world := make_world(3), source(), "losses, name = [rank], f'rank {rank}'")
    message = crash(world, "train(4); losses.append(1); fresh = rank; train(1, lambda: die(0))")
    assert "`model`, `optimizer`, `scheduler` from rank 1" in message
    assert "lost `fresh`, `losses`" in message
    assert message.endswith("`%distributed undo`.")
    assert on(world, "name, scheduler.last_epoch") == [(f"rank {rank}", 4) for rank in range(3)]
    assert ["losses", "0", "", "", "", "lost"] in settle(world)[1]
    with pytest.raises(nbdist.RankError, match="losses"):
        on(world, "losses")
    assert len(set(run(world, "train(2); weights()"))) == 1
    world.undo(2)
    assert on(world, "losses, scheduler.last_epoch") == [([rank], 0) for rank in range(3)]


def test_a_model_made_in_the_fatal_cell_comes_back(world):
    crash(world, source() + "\ntrain(3); train(1, lambda: die(1))")
    assert on(world, "type(model).__name__, type(model.module) is Net, scheduler.last_epoch") == (
        [("DistributedDataParallel", True, 3)] * 2
    )
    before = weights(world)
    on(world, "train(2)")
    assert weights(world) != before


def test_a_lone_all_reduce_in_a_ddp_loop_costs_no_training(world):
    run(world, source())
    with pytest.raises(nbdist.RankError):
        on(world, "train(5); train(1, lambda: rank == 0 and dist.all_reduce(torch.ones(1)))")
    assert on(world, "scheduler.last_epoch") == [5, 5]
    assert len(set(on(world, "train(2); weights()"))) == 1


def test_shards_that_moved_on_are_lost_until_an_undo(world):
    run(world, source("fsdp"), "train(2)")
    before = weights(world)
    assert "lost `mesh`, `model`" in crash(world, "train(2); die(1)")
    with pytest.raises(nbdist.RankError, match="optimizer"):
        on(world, "train()")
    world.undo()
    assert weights(world) == before


def test_when_all_die_they_are_back_at_the_last_snapshot(world):
    run(world, source("fsdp"), "train(2)")
    expected = run(world, "train(2); weights()")
    world.undo()
    assert "All ranks were replaced" in crash(world, "train(1); dist.barrier(); die(rank)")
    assert on(world, "train(2); weights()") == expected


def test_a_rank_that_dies_between_cells_heals(world, main):
    main("table = {'seen': []}")
    run(world, "table['seen'].append(rank); pair = dist.new_group([0, 1]); import xml.dom.minidom")
    on(world, "pass")  # the kill comes from outside, and could overtake the first cell's snapshot
    os.kill(world.status()[1].pid, signal.SIGKILL)
    until(lambda: world.status()[1].state == "dead")
    assert "before the cell ran" in crash(world, "1")
    assert on(world, "dist.barrier(pair); table, xml.dom.minidom.__name__") == [
        ({"seen": [rank]}, "xml.dom.minidom") for rank in range(2)
    ]
    assert sums_rightly(world)


def test_a_kill_during_a_snapshot_leaves_the_earlier_one(world, tmp_path):
    bomb = f"""
    import os
    class Bomb:
        def __reduce__(self):
            if rank and not os.path.exists({str(tmp_path / "spent")!r}):
                open({str(tmp_path / "spent")!r}, "w").close()
                os.kill(os.getpid(), 9)
            return Bomb, ()
    """
    run(world, bomb, "kept, count = torch.full((2,), rank), [1]")
    on(world, "count.append(2); bomb = Bomb()")
    with pytest.raises(nbdist.RankCrashed, match="lost `bomb`, `count`"):
        settle(world)
    assert on(world, "kept.tolist()") == [[0, 0], [1, 1]]
    world.undo()
    assert on(world, "count") == [[1], [1]]
