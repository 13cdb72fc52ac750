"""Whatever goes wrong in nbdist itself ends in a note or an error, and never in a hang."""

import pytest
from support import on, run_script, sums_rightly, unshared, until

from nbdist._faults.watch import Watch
from nbdist._output.views import TextView
from nbdist._pool.pool import Pool


def broken(*_, **__):
    raise KeyError("a bug")


@pytest.mark.parametrize("data", ["{'method': 'update', 'state': 5}", "[1]", "{'state': {}, 'buffer_paths': 3}"])
def test_a_widgets_bad_message_is_reported(world, gate, capsys, data):
    source = f"import ipywidgets, threading; w = ipywidgets.Label(); send = lambda: open('{gate}').read() or w.comm.send({data})"
    on(world, f"{source}\n(thread := threading.Thread(target=send)).start()", ranks=1)
    gate.write_text("")
    until(lambda: on(world, "1") and "Some output of rank 1 could not be shown" in capsys.readouterr().err)
    assert sums_rightly(world)


def test_a_view_that_fails_does_not_stop_the_cell(world, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(TextView, "paint", lambda *_, **__: (tmp_path / "painted").touch() or broken())
    assert on(world, f"import os\nwhile not os.path.exists('{tmp_path}/painted'): pass\nrank") == [0, 1]
    assert "could not be drawn (KeyError" in capsys.readouterr().err


def test_one_error_while_idle_costs_nothing(world, monkeypatch, capsys):
    on(world, "kept = rank")
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "_take", lambda *_: patch.undo() or broken())
        world.status()
    assert on(world, "kept") == [0, 1] and "while the ranks were idle (KeyError" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_errors_without_end_close_the_world(world, monkeypatch):
    monkeypatch.setattr(Pool, "_take", broken)
    with pytest.raises(RuntimeError, match="closed after an error in nbdist"):
        world.status()
    with pytest.raises(RuntimeError, match="closed"):
        on(world, "1")


def test_an_error_in_mid_cell_ends_the_ranks_and_says_so(world, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyError, match="a bug"):
        patch.setattr(Watch, "_probe", broken)
        on(world, "rank or dist.barrier()")
    assert "had to end them" in capsys.readouterr().err and sums_rightly(world)


def test_a_full_temp_folder_is_named_and_costs_no_variable(tmp_path):
    (temp := tmp_path / "temp").mkdir()
    script = """
        import contextlib, os, tempfile, nbdist
        from nbdist._session.requests import code
        world = nbdist.World(2)
        world.execute("kept = rank; print('first')")
        with contextlib.suppress(OSError), open(filler := tempfile.gettempdir() + "/filler", "wb", 0) as file:
            while True: file.write(bytes(4096))
        world.execute("print('x' * 10_000)")
        print("LOG", world._session.log(0)[-400:].replace("\\n", " "))
        run = world._session.perform(world._session.request(code("7", "", display=False), None, None, keep=True, profile=True))
        print("PROFILE", run.outcome.values, *run.transcript.notes)
        for name, attempt in {"START": lambda: nbdist.World(2), "REPAIR": lambda: world.execute("rank or dist.barrier()")}.items():
            try:
                attempt()
            except nbdist.RankError as error:
                print(name, str(error).replace("\\n", " "))
        os.unlink(filler)
        assert list(world.execute("dist.barrier(); print('last'); kept")) == [0, 1]
        print("LATER", world._session.log(0)[-400:].replace("\\n", " "))
    """
    prefix = unshared("--mount", f"mount -t tmpfs -o size=8m none {temp}")
    said = dict(
        line.split(" ", 1) for line in run_script(tmp_path, script, prefix=prefix, TMPDIR=str(temp)).stdout.splitlines()
    )
    for name in ("LOG", "PROFILE", "START", "REPAIR", "LATER"):
        assert f"{temp}: No space left on device" in said[name], said[name]
    assert said["PROFILE"].startswith("{0: 7, 1: 7}") and said["LATER"].endswith("last ")
