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
