import os
import subprocess
import sys
from pathlib import Path

import nbformat
import torch
from support import NO_GPU


def torchrun(folder, size, script):
    """With nbdist out of reach."""
    (folder / "nbdist.py").write_text("raise ImportError('the script must not need nbdist')")
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={size}",
        "--standalone",
        "--local-addr=127.0.0.1",
        script,
    ]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | NO_GPU | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr + (folder / script).read_text()
    return done.stdout


def test_the_exported_quickstart_trains_to_the_same_weights(new_kernel):
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/quickstart.ipynb", 4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    for source in sources[: sources.index("%distributed stop")]:
        new_kernel.run(source.replace("-n 4", "-n 4 --threads 1"))
    new_kernel.run("%%distributed --ranks 0\ntorch.save(model.state_dict(), 'weights.pt')")
    assert new_kernel.run("%distributed export train.py").text == "Wrote `train.py`."
    (weights := new_kernel.folder / "weights.pt").rename(expected := new_kernel.folder / "expected.pt")
    torchrun(new_kernel.folder, 4, "train.py")
    torch.testing.assert_close(torch.load(weights), torch.load(expected), rtol=0, atol=0)


def test_only_what_the_ranks_depend_on_is_exported(new_kernel):
    kernel = new_kernel
    kernel.run(
        "import math; unrelated = 1\ncfg = {'k': 1}\nrank = 9\n\n@(lambda f: f)\ndef f(x):  # kept\n    return x * scale + cfg['k']"
    )
    kernel.run("%load_ext nbdist\nscale = 2\nprint(cfg); import weakref; dead = weakref.proxy(set())")
    kernel.run("%%distributed --pull total\n%time total = [f(rank)]")
    kernel.fail("%%distributed\nfailed = 1 / 0")
    kernel.run("scale = 3; cfg.update(k=math.floor(5.5)); total.append(100)")
    kernel.run("%%distributed --ranks 1\ntext = '''a\nb'''\nprint(total, f(1), repr(text))\n!echo {text!r}")
    said = kernel.run("%distributed export 'my script.py'").text
    assert said.count("Not exported") == 1 and "Cell In[6], line 5: a magic or shell command" in said
    source = (kernel.folder / "my script.py").read_text()
    assert "# kept" in source and not any(
        word in source for word in ("unrelated", "failed", "print(cfg)", "100", "rank = 9")
    )
    assert "[3] 8 'a\\nb'" in torchrun(kernel.folder, 2, "my script.py")

    (kernel.folder / "my script.py").write_text("precious")
    assert "--force" in kernel.fail("%distributed export 'my script.py'").error["evalue"]
    assert (kernel.folder / "my script.py").read_text() == "precious"
    kernel.run("derived = len(total)\nglobals()['conjured'] = 1")
    kernel.run("%%distributed\nderived + conjured")
    said = kernel.run("%distributed export 'my script.py' --force").text
    assert "line 1: `total` is the notebook's copy" in said and "defines `conjured`" in said


def test_export_and_replay_name_what_they_leave_out(kernel):
    def number(cell):
        return cell.reply["execution_count"]

    other = kernel.run("%%distributed -n 1 --pull foreign\nforeign = 5")
    kernel.run("import nbdist as nb, os\nfrom nbdist import report\nsizes = [1]")
    broken = kernel.fail("sizes.append(2); 1 / 0")
    kernel.fail("unused = 1; 1 / 0")
    first = kernel.run(
        "%%distributed -n 2 --threads 3 --env 'WORD=a \"b\"'\nlog = [*sizes]; nb.report(a=1); report(b=2)"
    )
    failed = kernel.fail("%%distributed\nlog.append(3); 1 / 0")
    stopped = kernel.start("%%distributed\nlog.append(4); print('begun'); __import__('time').sleep(600)")
    kernel.wait(lambda: stopped.has_sent("begun\\n"))
    kernel.manager.interrupt_kernel()
    kernel.finish(stopped)
    last = kernel.run("%%distributed\nlog, os.environ['WORD'], torch.get_num_threads()  # é")
    kernel.run("%%distributed\nforeign")
    said = kernel.run("%distributed export all.py").text
    for cell, words in (
        (other, "gave the notebook `foreign`"),
        (broken, "failed in the notebook"),
        (failed, "failed"),
        (stopped, "was interrupted"),
    ):
        assert f"Not exported: Cell In[{number(cell)}] {words}" in said
    assert said.count("in the notebook") == 1
    cells = f"--cells {number(first)},{number(stopped)}-{number(last)}"
    assert "foreign" not in kernel.run(f"%distributed export some.py {cells}").text
    assert """rank 1: ([1], 'a "b"', 3)""" in torchrun(kernel.folder, 2, "some.py")
    (kernel.folder / "nbdist.py").unlink()
    assert "--cells names no cell" in kernel.fail("%distributed restart --replay --cells 99999").error["evalue"]
    said = kernel.run(f"%distributed restart --replay {cells}").text
    assert said.count("Replaying Cell") == 2 and said.count("Not replayed") == 3 and kernel.ranks("log") == [[1, 2]] * 2
