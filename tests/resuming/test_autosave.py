"""The autosave, saves in mid-run, and what a world without either leaves behind."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import nbformat
import pytest
import training
from long_runs import LOOP
from support import NO_GPU, Kernel, is_gone, on, until


def index_of(folder):
    return (folder / "nbdist.json").read_text() if (folder / "nbdist.json").exists() else ""


def test_a_save_in_mid_run_can_be_resumed_elsewhere_and_does_not_disturb_the_run(make_world, run, capsys):
    world = make_world(2)
    expected = run.undisturbed(world, kind="fsdp")
    future = run.begin(world)
    world.save(run.home / "middle")
    run.release()
    assert list(future.result(90)) == expected
    assert re.search(r"That is the state at the end of iteration \d+ of the loop", capsys.readouterr().out)

    other = make_world(2)
    other.load(run.home / "middle")
    assert "run `%distributed resume`" in capsys.readouterr().out
    assert list(other.resume()) == expected


def test_the_autosave_follows_cells_and_undo_and_writes_only_what_changed(make_world, run):
    folder = run.home / "auto"
    world = make_world(2, autosave=folder)
    on(world, run.setup() + "\nfrozen = torch.arange(2.0**22)")
    large = {path: path.stat().st_mtime_ns for path in folder.iterdir() if path.stat().st_size > 2**23}
    assert large
    on(world, "train(2)")
    trained = training.weights(world)
    on(world, "train(2)")
    world.undo()
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir() if path.stat().st_size > 2**23} == large
    listed = json.loads(index_of(folder))["state"]["files"]
    assert {path.name for path in folder.iterdir()} == {"nbdist.json", *listed}

    other = make_world(2)
    other.load(folder)
    assert training.weights(other) == trained
    assert on(other, "frozen[-1].item()") == [2**22 - 1] * 2


def test_an_autosave_never_replaces_a_save_that_it_did_not_load(make_world, run, capsys):
    folder = run.home / "auto"
    with make_world(1, autosave=folder) as first:
        on(first, "weights = torch.ones(3)")
    before = index_of(folder)
    second = make_world(1, autosave=folder)
    on(second, "weights = torch.zeros(3)")
    on(second, "weights += 5")
    assert index_of(folder) == before
    assert "holds an earlier save, which stays as it is" in "".join(capsys.readouterr())
    second.load(folder)
    assert on(second, "weights += 1; weights.sum().item()") == [6]
    assert index_of(folder) != before


def test_a_failing_autosave_is_named_and_the_training_goes_on(make_world, run, capsys):
    world = make_world(1, autosave=run.home / "parent/auto")
    (run.home / "parent").write_text("Now it is a file.")
    on(world, "weights = torch.ones(3)")
    assert on(world, "weights.sum().item()") == [3]
    assert "The autosave failed" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"autosave_every": "soon"}, "a time such as 90s"),
        ({"autosave": "/dev/null/x"}, "no folder that you can write to"),
        ({"name": "../x"}, "up to 40 letters"),
        ({"linger": "1h30"}, "a unit after each number"),
    ],
)
def test_bad_options_are_refused_at_once(make_world, options, words):
    with pytest.raises(ValueError, match=words):
        make_world(1, **options)


def kill_kernel(kernel):
    """Return once its ranks and their folder are gone too."""
    pids = [int(path.read_text()) for path in kernel.folder.glob("pid-*")]
    kernel.manager.signal_kernel(signal.SIGKILL)
    until(lambda: all(map(is_gone, pids)))
    until(lambda: all("-left-" in path.name for path in kernel.temp.glob("nbdist-*")))


NOTE_PIDS = "\nwith open(f'{home}/pid-{rank}', 'w') as file: file.write(str(os.getpid()))\ndel file"


def test_a_killed_kernel_costs_no_training_under_autosave(world, run, tmp_path):
    expected = run.undisturbed(world)
    with Kernel(tmp_path) as kernel:
        kernel.run("%load_ext nbdist\n%distributed start -n 2 --autosave auto --autosave-every 0.5s")
        kernel.run(f"%%distributed\n{run.setup()}{NOTE_PIDS}")
        run.hold()
        kernel.start(f"%%distributed -o results{LOOP}")
        for _ in range(2):
            before = index_of(tmp_path / "auto")
            until(lambda before=before: index_of(tmp_path / "auto") != before)
        run.wait_for_steps()
        kill_kernel(kernel)
    run.release()
    with Kernel(tmp_path) as kernel:
        kernel.run("%load_ext nbdist")
        assert re.search(
            "from the end of iteration .* `%distributed resume`", kernel.run("%distributed load auto").text
        )
        kernel.run("%distributed resume")
        assert kernel.value("list(results)") == expected
    assert (run.home / "above-0").read_text() == "."


def test_unsaved_work_is_left_behind_privately_and_goes_when_it_is_loaded(run, tmp_path):
    with Kernel(tmp_path, NBDIST_KEEP_AFTER="0.3") as kernel:
        kernel.run("%load_ext nbdist\nimport torch\nbias = torch.ones(2)")
        kernel.run(f"%%distributed -n 2\n{run.setup('fsdp')}{NOTE_PIDS}")
        [trained, _] = kernel.ranks("train(3); time.sleep(0.4); held = [bias]; weights()")
        kernel.run("%distributed who")
        kill_kernel(kernel)
        [home] = kernel.temp.glob("nbdist-*")
    assert home.stat().st_mode & 0o077 == 0
    [leftover] = home.iterdir()
    old = home / "00000000-old"
    old.mkdir()
    os.utime(old, (0, time.time() - 3.1 * 24 * 3600))

    with Kernel(tmp_path) as kernel:
        kernel.run("%load_ext nbdist")
        line = re.search("`(%distributed load .*?)`", kernel.run("%distributed start -n 2").text)[1]
        assert list(home.iterdir()) == [leftover]
        kernel.run(line)
        assert kernel.ranks("weights(), held[0].sum().item()") == [(trained, 2)] * 2
        assert not leftover.exists()
        kernel.run("%distributed stop")
    assert not list(home.iterdir())


def test_a_stopped_cell_keeps_its_results_and_is_exported_as_far_as_it_ran(new_kernel, run):
    kernel = new_kernel  # An export has all of a kernel's history.
    kernel.run("%load_ext nbdist\nimport torch")
    kernel.run(f"%%distributed -n 2\n{run.setup()}")
    run.hold()
    cell = kernel.start(f"%%distributed -o results{LOOP}")
    run.wait_for_steps(12)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).traceback.rstrip().endswith("run `%distributed resume`.")
    run.release()
    [(weights, losses), _] = kernel.ranks("weights(), losses")
    assert kernel.value("[row['loss'] for row in results.metrics[0]]") == losses

    kernel.run("%%distributed\nprint('weights', weights(), len(losses))")
    kernel.run(f"%distributed export {run.home}/train.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | NO_GPU | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([*command, run.home / "train.py"], env=environment, text=True)
    assert f"weights {weights} {len(losses)}" in printed

    kernel.run("%distributed resume --background\n%distributed wait")
    assert kernel.value("len(results.metrics[0]), len(results[0][1])") == (120, 120)


def test_a_background_cell_that_nbclient_cuts_off_does_not_look_finished(tmp_path):
    sources = ["%load_ext nbdist", "%%distributed -n 1 --background\nimport time; print('begun'); time.sleep(600)"]
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), tmp_path / "a.ipynb")
    command = [sys.executable, "-m", "jupyter", "execute", "--inplace", "a.ipynb"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | NO_GPU, capture_output=True, text=True, check=True)
    outputs = nbformat.read(tmp_path / "a.ipynb", 4).cells[1].outputs
    assert "not finished yet" in "".join(output.get("data", {}).get("text/plain", "") for output in outputs)
    assert "was still running, and ends unfinished" in done.stderr
