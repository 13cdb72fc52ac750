"""The package, its layers and its manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_script

import nbdist
from nbdist._magics import arguments
from nbdist._session import shared

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_has_every_option_verb_and_export():
    reference = (ROOT / "docs/reference.md").read_text()
    options = [action.option_strings[0] for action in arguments.cell_parser()._actions]
    verbs = list(arguments.line_parser()._actions[0].choices)
    methods = [name for cls in (nbdist.World, nbdist.Results) for name in vars(cls) if not name.startswith("_")]
    assert [
        name for name in (*options, *verbs, *methods, *nbdist.__all__) if not re.search(f"[`@]{name}\\b", reference)
    ] == []


def test_only_the_designs_names_are_public():
    assert dir(nbdist) == sorted([*nbdist.__all__, "map"]) and all(getattr(nbdist, name) for name in nbdist.__all__)
    assert [path.name for path in (ROOT / "nbdist").iterdir() if not path.name.startswith("_")] == ["py.typed"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_manuals_examples_run(kernel, page):
    examples = re.findall(r"```python\n(.*?)```(?:\n```text\n(.*?)```)?", page.read_text(), re.DOTALL)
    cells = [kernel.run(source) for source, _ in examples]
    for cell, (_, printed) in zip(cells, examples, strict=True):
        assert set(printed.splitlines()) <= set(cell.text.splitlines())
    assert page.name != "README.md" or cells[-1].text == "[ranks 0-3] 10.0"


def test_the_manuals_cluster_lines_are_valid():
    lines = re.findall(r"(?m)^%distributed (.*)", (ROOT / "docs/clusters.md").read_text())
    chosen = [
        shared.choose(arguments.world_options(arguments.line_parser().parse_args(line.split()))) for line in lines
    ]
    assert [choice.placement.launcher for choice in chosen] == ["slurm", "ssh", "torchrun", "ray"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / file if file else page).exists()
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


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
