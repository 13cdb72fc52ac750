import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import nbformat
import pytest
from support import NO_GPU

FOLDER = Path(__file__).parent.parent / "notebooks"
SHOWN = {
    "quickstart": r"\[ranks 0-3\] sum of all weights.*Net: held-out accuracy (9[5-9]|100)",
    "one_to_many": r"keeps them in step.*the same batches.*same order in two epochs.*divides differs.*The two models agree: True",
    "collectives": r"\[ranks 0-3\] all_reduce: \[60.0, 64.0.*\[rank 3\] reduce_scatter: \[72.0\].*\[rank 0\] heard from rank 3",
    "sharding": r"\[0:16, 64:128\].*The replicas agree.*optimizer state.*reversed is \[6, 2, 9, 5, 1, 4, 1, 3\]",
    "faults": r"RankError: rank 1 raised NameError.*Deadlock: rank 0 waits.*RankCrashed: rank 2.*loss: nan.*Undid Cell.*loss: 0\.0.*The replicas agree",
    "overnight": r"undisturbed: (\w+).*Resuming Cell.*resumed: \1.*Retry 1 of 3.*retried: \1.*has run for.*Attached to overnight.*attached: \1",
    "finetune": r"Taken while.*at optimizer step.*\n(1\d of 16 right[^\n]*).*Undid .*\n\1",
    "hosted": r"Ready: 2 ranks on cpu.*accuracy: (9[5-9]|100)",
    "api": r"rate is 0.3\n.*\[rank 0\] (final loss [\d.]+).*Rank 1 is the straggler.*\n\1",
}


def test_every_notebook_is_run():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == SHOWN.keys()


# Other tests cover what these teach.
LONG = ("api", "collectives", "faults", "finetune", "hosted", "overnight")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] if name in LONG else []) for name in SHOWN]
)
def test_a_notebook_runs_and_shows_what_it_teaches(name):
    if name == "finetune":
        try:
            huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
        except OSError:
            pytest.skip("the Hugging Face hub is out of reach")
    command = [sys.executable, FOLDER / "run.py", FOLDER / f"{name}.ipynb"]
    environment = os.environ | NO_GPU | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert re.search(SHOWN[name], printed, re.DOTALL), printed
    assert not re.search(r"Warning|Not exported|not the ranks'|leave out|does not reach", printed), printed


@pytest.mark.parametrize("name", SHOWN)
def test_a_notebook_is_saved_with_a_picture_and_no_path(name):
    cells = [cell for cell in nbformat.read(FOLDER / f"{name}.ipynb", 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    assert not any(re.search(r"%distributed debug|breakpoint\(|input\(", cell.source) for cell in cells)
    outputs = str([cell.outputs for cell in cells])
    assert "image/" in outputs and not re.search(r"site-packages|(?<![\w+/])/(home|root|tmp|Users|work)/", outputs)


def test_what_the_lessons_write_in_a_clone_fails_no_check(tmp_path):
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(FOLDER.parent / name, tmp_path)
    (tmp_path / "notebooks/runs").mkdir(parents=True)
    for name in ("train.py", "profile-1.json", "runs/1.zip"):
        (tmp_path / "notebooks" / name).write_text("import os,sys")
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    for check in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *check, "."], cwd=tmp_path, check=True)
    assert not subprocess.check_output(["git", "status", "--short", "notebooks"], cwd=tmp_path)
