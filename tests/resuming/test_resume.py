"""A cell that was cut short goes on, and ends as an undisturbed one does."""

from textwrap import dedent

import pytest
import training
from long_runs import LOOP, STEPS, error_of, kill
from support import on

import nbdist


def stop(world, run, cell=LOOP, steps=2):
    future = run.begin(world, cell, steps)
    world.interrupt()
    message = error_of(future, KeyboardInterrupt)
    run.release()
    return message


def crash(world, run, cell=LOOP, ranks=(1,)):
    future = run.begin(world, cell)
    run.make_safe_point(world)
    kill(world, *ranks)
    message = error_of(future, nbdist.RankCrashed)
    run.release()
    return message


def test_a_stopped_cell_goes_on_where_it_was(world, run, capsys):
    expected = run.undisturbed(world)
    before = training.weights(world)
    assert stop(world, run, steps=11).endswith("of the loop in line 8, run `%distributed resume`.")
    results = world.resume()
    assert list(results) == expected
    assert run.steps == STEPS
    assert (run.home / "above-0").read_text() == "."
    assert [row["loss"] for row in results.metrics[0]] == expected[0][1]

    with pytest.raises(ValueError, match="nothing to resume"):
        world.resume()
    world.undo()
    assert "Undid the resumed part of" in capsys.readouterr().out
    assert list(world.resume()) == expected
    world.undo(2)
    assert training.weights(world) == before


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp1", "tp", "zero"])
def test_a_crashed_cell_goes_on_from_its_last_safe_point(world, run, kind):
    expected = run.undisturbed(world, kind=kind)
    assert crash(world, run).endswith("and go on, run `%distributed resume`.")
    results = world.resume()
    assert list(results) == expected
    assert (run.home / "above-1").read_text() == "."
    assert [row["loss"] for row in results.metrics[1]] == expected[1][1]


def test_a_cell_takes_snapshots_by_itself_and_undo_takes_it_back_whole(world, run):
    cell = """
        class Witness:
            def __getstate__(self):
                open(f"{home}/stored-{rank}", "w").close()
                return {}
        witness = Witness()
        for step in range(10**6):
            learn(torch.ones(4, 6))
            if os.path.exists(f"{home}/stored-1"):
                die(1)
    """
    on(world, run.setup("fsdp"))
    before = training.weights(world)
    assert "To go back to the end of iteration" in training.crash(world, cell)
    assert on(world, "scheduler.last_epoch", ranks=0)[0] > 0
    world.undo()
    assert training.weights(world) == before


SHAPES = {
    "while": """
        step = 0
        while step < 60:
            learn(torch.ones(4, 6))
            step += 1
    """,
    "bar": """
        from tqdm.auto import tqdm
        for index, (x,) in enumerate(tqdm(DataLoader(TensorDataset(data[:][0].repeat(3, 1)), 4, shuffle=True))):
            learn(x * index)
    """,
    "generator": """
        def batches():
            for index in torch.randperm(60):
                yield data[index : index + 4][0]
        for x in batches():
            learn(x)
    """,
    "next": """
        batches = iter(DataLoader(TensorDataset(data[:][0].repeat(3, 1)), 4, shuffle=True))
        for step in range(60):
            learn(next(batches)[0])
    """,
    "workers": """
        for epoch in range(3):
            for (x,) in DataLoader(data, 4, shuffle=True, num_workers=1):
                learn(x)
    """,
    "branches": """
        for x in [torch.zeros(4, 6)]:
            pass
        for epoch in range(2):
            scale = random.random()
            epoch += 5
            if scale < 2:
                scale += 2
                for step in range(30):
                    if step == 20:
                        continue
                    learn(x + scale * epoch)
                else:
                    x = x + 1
    """,
}


@pytest.fixture(scope="module")
def shared_world():
    with nbdist.World(2, device="cpu") as world:
        yield world


@pytest.mark.parametrize("shape", SHAPES)
def test_loops_of_any_shape_go_on_exactly_after_a_stop_and_a_crash(shared_world, run, shape):
    world = shared_world
    cell = dedent(SHAPES[shape]) + "weights(), random.random(), torch.rand(1).item()"
    expected = run.undisturbed(world, cell)
    stop(world, run, cell)
    future = run.begin(world, None)
    run.make_safe_point(world)
    kill(world, 0, 1)
    error_of(future, nbdist.RankCrashed)
    run.release()
    assert list(world.resume()) == expected


def test_what_a_later_cell_changed_holds_in_the_resumed_loop(shared_world, run):
    world = shared_world
    on(world, run.setup())
    stop(
        world,
        run,
        "seen = []\nfactor = 1\nfor step in range(50):\n    learn(data[:4][0])\n    seen.append(factor)\nseen",
    )
    [done] = set(on(world, "factor = 2; len(seen)"))
    assert world.resume()[0] == [1] * done + [2] * (50 - done)


def test_a_crashed_cell_is_not_resumed_over_later_work(shared_world, run):
    world = shared_world
    expected = run.undisturbed(world)
    crash(world, run)
    on(world, "train(1)")
    later = training.weights(world)
    with pytest.raises(ValueError, match=r"first run %distributed undo 1$"):
        world.resume()
    assert training.weights(world) == later
    world.undo()
    assert list(world.resume()) == expected


def test_a_fault_in_the_users_code_can_be_put_right_and_resumed(shared_world, run, main):
    world = shared_world
    cell = "for step in range(60):\n    learn(data[:4][0])\n    assert not os.path.exists(f'{home}/bad')\nweights()"
    expected = run.undisturbed(world, cell)
    future = run.begin(world, cell, retry=3)
    run.make_safe_point(world)
    (run.home / "bad").touch()
    message = error_of(future, nbdist.RankError)
    assert "AssertionError" in message and message.endswith("run `%distributed resume`.")
    (run.home / "bad").unlink()
    run.release()
    assert list(world.resume()) == expected


def test_a_loop_in_a_function_is_kept_between_steps(shared_world, run):
    world = shared_world
    on(world, run.setup("fsdp"))
    message = crash(world, run, "train(1000, pace)")
    assert "To take all ranks back to optimizer step" in message
    world.resume()
    [steps] = set(on(world, "scheduler.last_epoch"))
    assert steps >= 2
    kept = training.weights(world)
    world.undo()
    on(world, f"train({steps})")
    assert training.weights(world) == kept


def test_ranks_whose_loops_differ_are_neither_held_nor_deadlocked(shared_world, run):
    world = shared_world
    on(world, run.setup())
    cell = """
        total = torch.zeros(1)
        for outer in range(40):
            for inner in range(1 + 2 * rank):
                total += 1
            pace()
            if rank == 0:
                dist.send(total, 1)
            else:
                dist.recv(total, 0)
        total.item()
    """
    crash(world, run, dedent(cell))
    assert list(world.resume()) == [40, 40]


def test_a_graph_that_crosses_iterations_is_never_silently_cut(shared_world, run):
    world = shared_world
    on(world, run.setup())
    cell = "w = torch.ones(1, requires_grad=True)\nh = w * 1\nfor step in range(40):\n    h = h * w\n    pace()\nh.backward()"
    crash(world, run, cell)
    with pytest.raises(nbdist.RankError, match="autograd graph from before the resume"):
        world.resume()


def test_a_stopped_cell_does_not_keep_the_world_from_being_resized(make_world, run):
    world = make_world(2)
    on(world, run.setup())
    stop(world, run)
    before = training.weights(world)
    world.resize(3)
    assert training.weights(world) == before
    with pytest.raises(ValueError, match=r"resize 2|nothing to resume"):
        world.resume()


# Retries


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_retries_end_with_the_undisturbed_result_and_say_what_they_cost(shared_world, run, kind, capsys):
    world = shared_world
    expected = run.undisturbed(world, kind=kind)
    future = run.begin(world, retry=2)
    kill(world, 1)
    run.wait_for_steps(4)
    run.make_safe_point(world)
    kill(world, 0, 1)
    run.release()
    assert list(future.result(90)) == expected
    said = "".join(capsys.readouterr())
    assert "Retry 1 of 2" in said and "Retry 2 of 2" in said and "SIGKILL" in said and "which cost" in said
    assert (run.home / "above-0").read_text() == "."


def test_the_last_crash_is_raised_and_can_still_be_resumed(shared_world, run):
    world = shared_world
    on(world, run.setup())
    cell = "for step in range(5):\n    train()\n    if step == 3 and not os.path.exists(f'{home}/ok'):\n        die(1)\nstep"
    with pytest.raises(nbdist.RankCrashed, match="resume"):
        world.execute(cell, retry=1)
    (run.home / "ok").touch()
    assert list(world.resume()) == [4, 4]
    assert on(world, "scheduler.last_epoch") == [5, 5]


def test_a_cell_without_a_loop_says_so_and_is_run_again_as_torchrun_would(shared_world, run, capsys):
    world = shared_world
    expected = run.undisturbed(world, "train(6); weights()")
    cell = "train(3); count = int(os.environ['TORCHELASTIC_RESTART_COUNT']); count or die(1); train(3); weights()"
    assert on(world, cell, retry=1) == expected
    assert "cannot be resumed. A retry runs it again" in "".join(capsys.readouterr())
    assert on(world, "count") == [1, 1]


def test_a_loop_that_cannot_be_resumed_exactly_says_so_as_it_starts(shared_world, run, capsys):
    world = shared_world
    on(world, run.setup())
    on(world, "stream = (torch.ones(4, 6) for _ in range(3))")
    on(world, "for x in stream:\n    learn(x)", retry=1)
    assert "The loop in line 1 draws from a file, or from a generator" in "".join(capsys.readouterr())


def test_functions_are_retried_too(shared_world):
    def crash_at_first():
        import os

        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
        return os.environ["RANK"]

    assert list(shared_world.run(crash_at_first, retry=1)) == ["0", "1"]


def test_retry_needs_snapshots(make_world):
    with pytest.raises(ValueError, match="add --snapshots auto"):
        make_world(1, snapshots="off").execute("1", retry=1)
