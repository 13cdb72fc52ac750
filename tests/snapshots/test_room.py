import os
import stat
from pathlib import Path

import pytest
from support import Kernel, on, spill_files, unshared, until
from training import run, settle

import nbdist
from nbdist._snapshots.points import MOST_POINTS

MIB = 1 << 20


def files(world):
    settle(world)
    [folder] = {state.store for state in world._session._thread.runner.snapshotter.timeline.last.ranks.values()}
    return list(Path(folder.partition(":")[2], "snapshots").iterdir())


def taken(world):
    return sum(file.stat().st_size for file in files(world)) // MIB


def unending(gate):
    """A cell after which no snapshot can finish, until `slow` is deleted. It makes the state large."""
    slow = f"class Slow:\n  def __reduce__(self):\n    open({str(gate)!r}).read()"
    return f"{slow}\nlarge = torch.zeros({9 * MIB}); slow = Slow()"


def test_equal_and_unchanged_tensors_are_stored_once_and_privately(world, main):
    main(f"sent = torch.rand({2 * MIB})")
    run(world, f"torch.manual_seed(0); frozen = torch.rand({MIB}); own = torch.rand({MIB // 2}) + rank + sent[0]")
    assert taken(world) == 4 + 2 * 2
    run(world, "own += 5", "again = frozen.clone()")
    assert taken(world) == 4 + 4 * 2
    stored = files(world)
    assert {stat.S_IMODE(os.stat(one).st_mode) for one in (*stored, stored[0].parent)} == {0o600, 0o700}
    world.close()
    assert not stored[0].parent.exists()


def test_cells_that_only_assign_numbers_leave_no_files_behind(world):
    run(world, "kept = [rank]", "early = -1", *(f"n = {number}" for number in range(3 * MOST_POINTS)))
    assert len(files(world)) < 2 * MOST_POINTS
    run(world, "kept.clear(); early = n = None")
    world.undo()
    assert on(world, "kept, early, n") == [([rank], -1, 3 * MOST_POINTS - 1) for rank in range(2)]


def test_the_budget_drops_the_oldest_and_says_once_when_nothing_fits(make_world, capsys):
    world = make_world(2, snapshots="13MiB")
    run(world, f"x = torch.rand({MIB // 2}); n = [0]", *["x += 1; n[0] += 1"] * 5)
    assert taken(world) == 12
    with pytest.raises(ValueError, match="at most %distributed undo 2"):
        world.undo(3)
    for cell in (f"big = torch.rand({4 * MIB})", "n[0] += 1", "n[0] += 1"):
        on(world, cell)
    on(world, "pass")
    assert capsys.readouterr().err.count("--snapshots") == 1
    assert "No snapshot covers `big = " in settle(world)[0][1]
    with pytest.raises(nbdist.RankCrashed, match=r"got `n` .*from rank 0.*lost `big`"):
        on(world, "import os; rank and os._exit(1)")
    with pytest.raises(ValueError, match=r"nothing was undone.*%distributed undo 4$"):
        world.undo()
    world.undo(4)
    assert on(world, "n, 'big' in globals()") == [([5], False)] * 2
    assert "`redo` cannot bring it back" in capsys.readouterr().out


# A rank leaves a file when it hashes a large chunk.
WATCHING = """
import sys, xxhash
def watched(data, *, hash=xxhash.xxh3_128_intdigest):
    if len(data) >= 1 << 20:
        open({sign!r}, "w").close()
    return hash(data)
setattr(xxhash, "xxh3_128_intdigest", watched)
del watched
"""


def test_state_that_cannot_fit_is_not_hashed(make_world, tmp_path):
    world = make_world(2, snapshots="30MiB")
    sign = tmp_path / "hashed"
    run(world, WATCHING.format(sign=str(sign)))

    def after(cell):
        sign.unlink(missing_ok=True)
        on(world, cell)
        notes, _ = settle(world)
        if "No snapshot covers" not in notes[1]:
            return "kept"
        return "hashed in vain" if sign.exists() else "refused"

    assert after(f"x = torch.rand({4 * MIB})") == "refused"  # Each rank's would fit, but not both.
    assert after(f"x = torch.zeros({8 * MIB})") == "kept"  # Equal chunks are stored once.
    assert after(f"x = torch.rand({5 * MIB // 2})") == "kept"
    assert after("x += 1") == "refused"  # It would fit once, but not twice.
    assert after("del x") == "kept"
    assert after(f"x = torch.rand({5 * MIB // 2})") == "kept"
    assert after(f"x[{MIB // 4 - 1} :: {MIB // 4}] = rank") == "hashed in vain"  # No chunk begins otherwise.
    assert after("x[-1] = 5") == "refused"
    assert after(f"x = x[: {MIB}].clone()") == "kept"


# A rank stops inside its third large file, until it is interrupted.
STALLING = """
import sys
def write(self, chunk, file, write=sys.modules["nbdist._snapshots.rank_memory"].Memory.write, large=[]):
    if len(self._chunks[chunk]) >= 1 << 20:
        large.append(chunk)
        open({log!r}, "a").write(f"{{chunk}} ")
        if len(large) == 3:
            open({gate!r}).read()
    write(self, chunk, file)
setattr(sys.modules["nbdist._snapshots.rank_memory"].Memory, "write", write)
del write
"""


def test_a_snapshot_that_is_given_up_keeps_the_files_that_it_finished(make_world, gate, tmp_path):
    world = make_world(1)
    log = tmp_path / "written"
    log.touch()
    run(world, STALLING.format(log=str(log), gate=str(gate)))
    on(world, f"x = torch.rand({10 * MIB})")
    until(lambda: len(log.read_text().split()) == 3)
    [total] = on(world, "x.sum().item()")
    assert taken(world) == 40
    first, second, stalled, *later = log.read_text().split()
    assert stalled in later and {first, second}.isdisjoint(later)
    run(world, "del x")
    world.undo()
    assert on(world, "x.sum().item()") == [total]


def test_without_snapshots_replicas_still_heal(make_world):
    world = make_world(2, snapshots="off")
    run(world, "model = DDP(nn.Linear(2, 2)); mine = [rank]; import os")
    with pytest.raises(ValueError, match="snapshots are off"):
        world.undo()
    with pytest.raises(nbdist.RankCrashed, match=r"got `model` and definitions from rank 0, but lost `mine`"):
        on(world, "rank and os._exit(1)")
    assert len(set(on(world, "model(torch.ones(2)).sum().item()"))) == 1


def test_a_cell_does_not_wait_for_a_slow_snapshot(world, gate):
    run(world, "first = 1")
    on(world, unending(gate) + "; n = [1]")
    assert on(world, "n.append(2); del slow; n") == [[1, 2]] * 2
    with pytest.raises(ValueError, match="together, run %distributed undo 2"):
        world.undo()
    world.undo(2)
    assert on(world, "first, 'n' in globals()") == [(1, False)] * 2


def test_snapshots_that_are_dropped_in_a_row_hold_up_no_cell_and_leave_no_file(make_world, gate):
    world = make_world(2, spill_threshold=0)
    on(world, unending(gate))
    for _ in range(10):
        world._session.with_state(lambda runner, _: [runner.snapshotter.settle(0) for _ in range(5)])
        assert on(world, "type(slow).__name__") == ["Slow"] * 2
    run(world, "del slow")
    assert not spill_files(world)


def test_cells_without_a_snapshot_between_them_each_count(world, gate, capsys):
    run(world, "n = [1]", "n.append(2)")
    on(world, unending(gate))
    on(world, "len(n)")
    run(world, "del slow; n.append(3)")
    world.undo(3)
    assert "Undid `class Slow: ...`, `len(n)` and `del slow; n.append(3)`." in capsys.readouterr().out
    assert on(world, "n") == [[1, 2]] * 2


def test_a_full_disk_loses_a_snapshot_and_not_the_cell(tmp_path):
    (tmp_path / "tmp").mkdir()
    prefix = unshared(
        "--mount", f"mount -t tmpfs -o size=40m none {tmp_path}/tmp && mount -t tmpfs -o size=1m none /dev/shm"
    )
    with Kernel(tmp_path, prefix) as kernel:
        kernel.run("%load_ext nbdist\n%distributed start -n 2 --snapshots 1GiB")
        kernel.run("%%distributed\nsmall = [rank]")
        kernel.run("%distributed who")
        kernel.run("%%distributed\nbig = torch.rand(8 << 20)")
        assert "No space left" in kernel.run("%distributed who").text
        assert kernel.ranks("dist.barrier(); len(big)") == [8 << 20] * 2
        kernel.run("%distributed undo")
        assert kernel.ranks("small, 'big' in globals()") == [([0], False), ([1], False)]
