"""The package, its layers and its manual."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_script

import nbdist
from nbdist._notebook import arguments

ROOT = Path(__file__).parent.parent
BELOW = {"_wire": set(), "_rank": {"_wire"}, "_launchers": {"_wire"}, "_view": {"_wire"}}
BELOW["_control"] = {"_launchers", "_wire"}
BELOW["_api"] = {"_control", "_view", *BELOW["_control"]}
BELOW["_notebook"] = {"_api", *BELOW["_api"]}


@pytest.mark.parametrize("package", BELOW)
def test_imports_run_one_way(package):
    used = set()
    for path in (ROOT / "nbdist" / package).rglob("*.py"):
        depth = len(path.relative_to(ROOT / "nbdist").parts)
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        used |= {(node.module or "").partition(".")[0] for node in imports if node.level == depth}
    assert used <= BELOW[package]


def test_the_reference_has_every_option_verb_and_export():
    reference = (ROOT / "docs/reference.md").read_text()
    options = [action.option_strings[0] for action in arguments.cell_parser()._actions]
    verbs = list(arguments.line_parser()._actions[0].choices)
    methods = [name for cls in (nbdist.World, nbdist.Results) for name in vars(cls) if not name.startswith("_")]
    assert [
        name for name in (*options, *verbs, *methods, *nbdist.__all__) if not re.search(f"[`@]{name}\\b", reference)
    ] == []


def test_the_manuals_examples_run(kernel):
    for page in ("README.md", "docs/reference.md", "docs/output.md", "docs/sweeps.md"):
        cells = [
            kernel.run(source) for source in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        ]
        assert cells and (page != "README.md" or cells[-1].text == "[ranks 0-3] 10.0")


def test_the_quickstart_scores_above_95_percent():
    command = [sys.executable, "notebooks/run.py", "notebooks/quickstart.ipynb"]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "[ranks 0-3] sum of all weights" in printed
    assert float(re.search(r"Net: held-out accuracy ([\d.]+)%", printed)[1]) > 95


def test_the_wheel_works_outside_the_checkout(tmp_path):
    install = [
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        ROOT,
    ]
    subprocess.run([sys.executable, *install], check=True)
    assert (tmp_path / "site/nbdist/py.typed").exists()
    script = f"""
        import nbdist
        results = nbdist.launch(lambda: nbdist.__file__, n=2)
        assert all(path.startswith("{tmp_path}") for path in results) and "<style>" in results._repr_html_()
    """
    run_script(tmp_path, script, PYTHONPATH=str(tmp_path / "site"))
