"""An undo takes back exactly what was asked, on all ranks or on none, and can itself be taken back."""

import pytest
from support import on
from training import crash, fails, run, source, weights

import nbdist


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_redo_takes_back_each_undo_in_turn(world, kind):
    run(world, source(kind))
    states = [on(world, "train(2); weights()")[0] for _ in range(3)]
    expected = on(world, "train(1); weights()")
    world.undo()
    world.undo(2)
    assert weights(world) == states[0]
    world.redo()
    assert weights(world) == states[2]
    assert on(world, "train(1); weights()") == expected
    with pytest.raises(ValueError, match="nothing to redo"):
        world.redo()
    world.undo(2)
    crash(world, "die(0)")
    world.redo()
    assert weights(world) == expected[0]
    world.undo()
    assert weights(world) == states[2]


def test_cells_that_only_looked_or_failed_at_once_do_not_count(world, capsys):
    plot = "import matplotlib.pyplot as plt; figure, axes = plt.subplots(); axes.plot([1])"
    run(
        world,
        source(),
        plot,
        "train(1)",
        "model.module.up.bias.data += 1",
        "weights(), torch.rand(2)",
        "print(optimizer)",
    )
    fails(world, "typo; train(5)")
    world.undo()
    assert "Undid `model.module.up.bias.data += 1`." in capsys.readouterr().out


@pytest.mark.parametrize("iterator", ["(n for n in range(9))", "iter(torch.utils.data.DataLoader(range(9)))"])
def test_a_cell_that_only_took_a_batch_counts(world, iterator):
    run(world, f"it = {iterator}; good = [0]", "good.append(1)", "next(it)")
    world.undo()
    assert on(world, "good") == [[0, 1]] * 2


def test_run_all_loses_no_snapshot_of_a_small_state(world):
    run(world, "state = [torch.zeros(1 << 20)]", *["state[0] += 1"] * 12)
    for left in range(11, 0, -1):
        world.undo()
        assert on(world, "state[0][0].item()") == [left] * 2


def test_undo_is_refused_while_a_cell_runs(kernel, gate):
    kernel.run("%%distributed -n 2\nsteps = [0]")
    kernel.run(f"%%distributed --background\nsteps.append(1); rank or open({str(gate)!r}).read()")
    for verb in ("undo", "redo"):
        assert f"is still running, so there was no {verb}" in kernel.fail(f"%distributed {verb}").error["evalue"]
    gate.write_text("")
    kernel.run("%distributed wait")
    assert kernel.ranks("steps") == [[0, 1]] * 2


FRAGILE = """
import os
class Fragile:
    def __setstate__(self, state):
        if rank == 1 and state["n"] == 1 and os.path.exists({0!r}):
            {1}
        vars(self).update(state)
fragile = Fragile(); fragile.n = 1
"""


@pytest.mark.parametrize("snapshots", ["auto", "off"])
def test_what_fails_on_one_rank_changes_none(make_world, tmp_path, snapshots):
    world = make_world(2, snapshots=snapshots)
    run(world, source(), FRAGILE.format(str(tmp_path / "trap"), "raise ValueError('not here')"), "train(1)")
    world.save(tmp_path / "state")
    before = on(world, "train(1); fragile.n = 2; new = rank; weights(), fragile.n, new, scheduler.last_epoch")
    (tmp_path / "trap").touch()
    moves = [lambda: world.load(tmp_path / "state")]
    if snapshots == "auto":
        moves.append(world.undo)
    for move in moves:
        with pytest.raises(
            nbdist.TransferError, match=r"On rank 1, `fragile` could not.*not here.*Nothing was changed"
        ):
            move()
        assert on(world, "weights(), fragile.n, new, scheduler.last_epoch") == before
    assert len(set(on(world, "train(2); weights()"))) == 1


def test_a_death_in_the_middle_of_an_undo_changes_nothing(world, tmp_path):
    run(world, source("fsdp"), FRAGILE.format(str(tmp_path / "trap"), "os._exit(1)"), "train(1)")
    before = on(world, "train(1); fragile.n = 2; weights(), fragile.n")
    (tmp_path / "trap").touch()
    with pytest.raises(nbdist.RankCrashed):
        world.undo()
    assert on(world, "weights(), fragile.n") == before
