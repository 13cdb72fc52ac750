"""A cell that runs in a pause of another."""

import re
import signal

import pytest
from long_runs import LOOP, LongRun, Shell, kill
from support import Kernel, in_thread, on, until

import nbdist

LOWER = "optimizer.param_groups[0]['lr'] /= factor; scheduler.last_epoch"
EVALUATE = """
model.eval()
torch.set_grad_enabled(False)
score = model(torch.randn(4, 6) + random.random() + np.random.rand()).sum()
dist.all_reduce(score)
nbdist.report(score=score)
scheduler.last_epoch
"""


@pytest.fixture
def run(tmp_path):
    return LongRun(tmp_path)


@pytest.fixture(scope="module")
def world():
    with nbdist.World(2, device="cpu") as world:
        yield world


def now(world, source, **options):
    return on(world, source, now=True, **options)


def scripted(world, run, step, cell=LOOP, kind="ddp"):
    """Return the values of a run that divides its learning rate by 10 right after this step, counted from 0."""
    hook = f"""
def lower(*_):
    if scheduler.last_epoch == {step}:
        optimizer.param_groups[0]['lr'] /= 10
optimizer.register_step_post_hook(lower)
"""
    on(world, run.setup(kind) + hook)
    return on(world, cell)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp1", "tp", "zero"])
def test_cells_that_look_fail_or_deadlock_leave_the_run_bit_for_bit(world, run, kind):
    expected = run.undisturbed(world, kind=kind)
    future = run.begin(world)
    [step] = set(now(world, EVALUATE))
    assert now(world, "len(losses) == scheduler.last_epoch, torch.is_grad_enabled()") == [(True, True)] * 2
    assert len(set(now(world, "weights()"))) == 1
    with pytest.raises(nbdist.RankError, match=r"(?s)ZeroDivisionError.*goes on"):
        now(world, "model(torch.ones(4, 6)).sum() + 1 / rank")
    with pytest.raises(nbdist.Deadlock, match="goes on"):
        now(world, "rank or dist.barrier()")
    with pytest.raises(nbdist.RankTimeout):
        now(world, "time.sleep(600)", timeout=0.2)
    assert now(world, "scheduler.last_epoch", ranks=1)[0] > step
    run.release()
    results = future.result(90)
    assert list(results) == expected
    assert [row["loss"] for row in results.metrics[0]] == expected[0][1]


def test_evaluating_leaves_batch_norm_and_its_syncing_as_they_were(world, run, capsys):
    setup = "model = DDP(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))\n"
    setup += "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
    cell = setup + LOOP + "model.module[1].running_mean.tolist()"
    expected = run.undisturbed(world, cell)
    future = run.begin(world, cell)
    now(world, EVALUATE)
    now(world, EVALUATE)
    run.release()
    assert list(future.result(90)) == expected
    assert "changed" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("kind", "cell"), [("fsdp", LOOP), ("ddp", "train(120, pace); weights()")], ids=["loop", "function"]
)
def test_a_change_equals_the_scripts_and_holds_after_a_retry(main, world, run, kind, cell):
    on(world, run.setup(kind))
    future = run.begin(world, cell, retry=2)
    main("factor = 10")
    [step] = set(now(world, LOWER))
    for _ in range(2):
        kill(world, 1)
        run.wait_for_steps(step + 3)
    run.release()
    assert list(future.result(90)) == scripted(world, run, step, cell, kind)


def test_the_job_keeps_its_values_until_a_cell_reads_the_notebooks(main, world, run):
    main("scale = 1; step = 'stale'; model = nn.Linear(1, 1)")
    on(world, run.setup())
    cell = "seen = []\nfor step in range(10**6):\n    learn(data[:4][0])\n    seen.append(scale)\n"
    future = run.begin(world, cell + "    if seen[-5:] == [2] * 5: break\nseen", retry=1)
    main("scale = 2")
    assert now(world, "step == len(seen), type(model).__name__") == [(True, "DistributedDataParallel")] * 2
    run.wait_for_steps()
    assert now(world, "set(seen)") == [{1}] * 2
    [step] = set(now(world, "scale; step"))
    run.wait_for_steps()
    kill(world, 0)
    assert list(future.result(90)) == [[1] * step + [2] * 5] * 2


def test_a_crash_in_the_pause_is_the_jobs_and_is_retried(world, run):
    expected = run.undisturbed(world)
    future = run.begin(world, retry=1)
    with pytest.raises(nbdist.RankCrashed, match="That is a crash of"):
        now(world, "die(1); dist.barrier()")
    run.release()
    assert list(future.result(90)) == expected


def test_ranks_that_nothing_ties_together_pause_at_the_same_step(world, run):
    cell = """
        import os, time
        own = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        steps = 0
        is_over = False
        while not is_over:
            steps += 1
            own.step()
            open(f"{home}/step", "a").write(".")
            time.sleep(0.001 + rank / 500)
    """
    on(world, run.setup())
    future = in_thread(on, world, cell)
    run.wait_for_steps(40)
    assert len(set(now(world, "is_over = True; steps"))) == 1
    future.result(90)


def test_in_a_notebook_a_change_is_marked_and_named_and_an_interrupt_spares_the_job(kernel, run, gate):
    kernel.run(f"%%distributed -n 2\n{run.setup()}")
    run.hold()
    job = kernel.run(
        "%%distributed --background\nfor step in range(10**6): nbdist.report(loss=learn(data[:4][0]), step=step)"
    )
    run.wait_for_steps()
    waiting = kernel.start("%%distributed\n1")
    kernel.wait(lambda: waiting.has_sent("add `--now`"))
    kernel.manager.interrupt_kernel()
    kernel.finish(waiting)

    assert "changed" not in kernel.run(f"%%distributed --now{EVALUATE}").text
    kernel.run("factor = 10")
    steering = kernel.run(f"%%distributed --now -o step_then\n{LOWER}")
    assert "It changed `optimizer`," in steering.text
    step = kernel.value("step_then[0]")
    kernel.wait(lambda: re.search(rf"┆ Cell In\[\d+\] at step {step}<", job.html))

    blocked = kernel.start(f"%distributed compare (print('blocks') or open('{gate}').read())")
    kernel.wait(lambda: blocked.has_sent("blocks"))
    kernel.manager.interrupt_kernel()
    assert kernel.finish(blocked).error["ename"] == "KeyboardInterrupt"
    assert "waits in barrier" in kernel.fail("%distributed compare (rank or dist.barrier())").traceback
    run.wait_for_steps()
    assert "cannot go with --retry" in str(kernel.fail("%%distributed --now --retry 1\n1").messages)

    kernel.run("%distributed interrupt")
    kernel.run("%%distributed\n1")
    exported = kernel.run(f"%distributed export {run.home}/train.py").text
    assert f"changed `optimizer` at optimizer step {step + 1} of Cell" in exported
    assert "blocks" not in job.text and "score" not in job.text


def test_a_model_that_was_pulled_in_mid_run_is_not_sent_back_by_a_retry(kernel, run):
    kernel.run("torch.manual_seed(0); net = nn.Linear(6, 1)")
    setup = run.setup() + "model = DDP(net); optimizer = torch.optim.SGD(net.parameters(), 0.01)"
    cell = "for step in range(60):\n    learn(data[rank::20][0])\nnet.weight.tolist()"
    kernel.run(f"%%distributed -n 2\n{setup}")
    expected = kernel.ranks(cell)
    kernel.run("%distributed undo")
    run.hold()
    kernel.run(f"%%distributed --background --retry 1 -o found\n{cell}")
    run.wait_for_steps()
    kernel.run("%%distributed --pull net")
    kernel.run("%%distributed --now\nnet(torch.ones(6))")
    kernel.fail("%%distributed --now\ndie(0)")
    run.release()
    kernel.run("%distributed wait")
    assert kernel.value("list(found)") == kernel.ranks("net.weight.tolist()") == expected


@pytest.mark.long
def test_a_change_holds_in_a_named_world_whose_kernel_dies_in_a_pause(world, run, tmp_path):
    cell = "train(120, pace)"
    with Shell(tmp_path) as shell:
        with Kernel(tmp_path, **shell.environment) as kernel:
            kernel.run("%load_ext nbdist")
            kernel.run(f"%%distributed -n 2 --name a\n{run.setup()}")
            run.hold()
            kernel.run(f"%%distributed --background --retry 1\n{cell}")
            run.wait_for_steps()
            kernel.run("factor = 10")
            [step] = set(kernel.ranks(LOWER, "--now"))
            sleeping = kernel.start("%%distributed --now\nprint('asleep', rank); time.sleep(600)")
            kernel.wait(lambda: sleeping.has_sent("asleep 1"))
            kernel.manager.signal_kernel(signal.SIGKILL)
        run.wait_for_steps()
        until(lambda: shell.stand_in("a"))
        shell("exec", "a", "--now", "die(1)", code=1)
        run.release()
        found = [rank["result"] for rank in shell.json("exec", "a", "weights()")["ranks"]]
    assert found == list(map(repr, scripted(world, run, step, f"{cell}; weights()")))
