"""A named world outlives its kernel, and can be managed from a shell."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from long_runs import LOOP, Shell
from support import Kernel, is_gone, until


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell


def notebook(shell):
    kernel = Kernel(shell.folder, **shell.environment)
    kernel.run("%load_ext nbdist")
    return kernel


def pids(shell, name):
    return [rank["pid"] for rank in shell.json("status", name)["ranks"]]


def test_training_outlives_its_kernels_and_is_retried_with_nobody_attached(world, run, shell):
    expected = run.undisturbed(world, kind="fsdp")
    with notebook(shell) as first:
        first.run(f"%%distributed -n 2 --name llama\n{run.setup('fsdp')}")
        [before, _] = first.ranks("weights()")
        first.run("note = 'from the first notebook'")
        run.hold()
        first.start(f"%%distributed --retry 2 -o results\nprint(note){LOOP}")
        run.wait_for_steps()
        first.manager.signal_kernel(signal.SIGKILL)
    os.kill(pids(shell, "llama")[1], signal.SIGKILL)
    until(lambda: any("Retry 1 of 2" in note for note in shell.json("status", "llama")["cell"]["notes"]), 60)
    run.wait_for_steps()

    with notebook(shell) as second, notebook(shell) as third:
        attached = second.run("%distributed attach llama")
        second.wait(lambda: attached.has_sent("from the first notebook") and attached.has_sent("Retry 1 of 2"))
        third.run("%distributed attach llama")
        run.release()
        third.run("%distributed wait")
        assert third.value("list(results)") == expected
        assert third.value("[row['loss'] for row in results.metrics[0]]") == expected[0][1]
        assert "was taken over by process" in second.fail("%%distributed\n1").text + str(second.cells)

        third.run("%distributed undo")
        assert third.ranks("weights()") == [before] * 2
        ranks = pids(shell, "llama")
        third.run("%distributed stop")
        assert all(map(is_gone, ranks)) and not shell.names()
        assert not list(third.temp.glob("nbdist-*"))


@pytest.mark.long
def test_a_kernel_restart_and_a_detach_leave_the_cell_running(run, shell):
    with notebook(shell) as kernel:
        kernel.run("import torch\nscale = 2\ntable = torch.ones(3)")
        kernel.run(f"%%distributed -n 2 --name a\n{run.setup()}\nheld = [table * scale, table]")
        run.hold()
        kernel.start("%%distributed\nfor step in range(10**6):\n    learn(data[:4][0])")
        run.wait_for_steps()
        kernel.manager.restart_kernel()
        kernel.client.wait_for_ready(60)
        run.wait_for_steps(15)

        kernel.run("%load_ext nbdist\nscale = 5")
        assert "The world a runs without this notebook" in kernel.run("%distributed status").text
        assert "is running already" in str(kernel.fail("%%distributed -n 2 --name a\n1").messages)
        kernel.run("%distributed attach a")
        kernel.run("%distributed detach")
        assert "%distributed attach a" in str(kernel.fail("%%distributed\n1").messages)
        run.wait_for_steps()
        kernel.run("%distributed attach a\n%distributed interrupt")
        assert kernel.ranks("held[0].sum().item(), held[1] is table, scale") == [(6, True, 5)] * 2
        assert "replicas agree" in kernel.run("%distributed compare model").text.lower()
        kernel.run("%distributed resume --background")
        run.wait_for_steps()
        assert "running" in shell("status", "a")


@pytest.mark.long
def test_an_idle_world_saves_says_where_and_ends(shell):
    shell("start", "idle", "-n", "2", "--linger", "4s")
    shell("exec", "idle", "kept = torch.tensor(rank + 5)")
    until(lambda: not shell.names(), 60)
    line = re.search("%distributed load .*", shell("list"))[0]
    with notebook(shell) as kernel:
        assert line in str(kernel.fail("%distributed attach idle").messages)
        kernel.run(line)
        assert kernel.ranks("kept.item()") == [5, 6]


def test_the_commands(shell, run):
    assert shell("list") == "No world runs.\n"
    assert "there is no world named a" in shell("status", "a", code=2)
    (shell.folder / "mine.py").write_text("value = 7")
    assert shell("start", "a", "-n", "2").startswith("Ready: a, with 2 ranks")
    assert "is running already" in shell("start", "a", code=2)
    runtime = Path(shell.environment["NBDIST_RUNTIME_DIR"])
    assert runtime.stat().st_mode & 0o077 == 0

    follower = shell.start("log", "a", "--follow")
    printed = shell("exec", "a", stdin="\ufeffimport mine\r\nkept = mine.value + rank\r\nprint('has', kept)\r\n")
    assert printed.splitlines() == ["[rank 0] has 7", "[rank 1] has 8"] or "[rank 1] has 8\n[rank 0] has 7" in printed
    answer = shell.json("exec", "a", "nbdist.report(loss=float('nan')); kept")
    assert [(rank["result"], rank["metrics"]) for rank in answer["ranks"]] == [(own, [{"loss": "nan"}]) for own in "78"]
    error = shell.json("exec", "a", "1 / (rank - 1)", code=1)["error"]
    assert (error["kind"], error["rank"]) == ("RankError", 1)

    shell("exec", "a", run.setup())
    run.hold()
    running = shell.start("exec", "a", "for step in range(10**6): learn(data[:4][0])")
    run.wait_for_steps()
    [listed] = shell.json("list")
    assert (listed["state"], listed["attached"][:13]) == ("running", "`nbdist exec`")
    assert shell("log", "a", "1").startswith("[rank 1] has 8")
    assert running.poll() is None
    assert "which goes on" in shell("save", "a", "middle")
    assert "was taken over by `nbdist save`" in running.communicate(timeout=30)[1]
    run.wait_for_steps()

    published = json.loads((runtime / "a.json").read_text())
    ranks = pids(shell, "a")
    with (runtime / "a.json").open("r+") as file:
        json.dump(published | {"software": published["software"] | {"nbdist": "99.0"}}, file)
        file.truncate()
    assert "runs nbdist 99.0 where this is" in shell("exec", "a", "1", code=2)
    shell("stop", "a")
    assert all(map(is_gone, ranks))
    assert "[rank 0] has 7" in follower.communicate(timeout=30)[0]
