"""The rules of docs/architecture.md, whose table gives the order of the packages."""

import ast
import graphlib
import importlib.util
import re
from collections import Counter
from pathlib import Path

from support import run_script

ROOT = Path(__file__).parent.parent
ORDER = re.findall(r"^\| `(_\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in ROOT.glob("nbdist/_*/**/*.py")
    if path.stem != "__init__"
}
# Documented by Python or IPython, despite the underscore.
PUBLIC = {"_replace", "_make", "_asdict", "_exit", "_getframe", "_current_frames", "_render_traceback_"}


def imports(module):
    """Those inside functions count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from TREES.keys() & {source, *(f"{source}.{alias.name}" for alias in node.names)}


def runs_on_a_rank(module):
    return module.startswith("nbdist._rank.") or ".rank_" in module


def test_imports_run_one_way_and_the_notebook_loads_no_torch(tmp_path):
    graph = {module: set(imports(module)) for module in TREES}
    edges = [(user, used) for user in graph for used in graph[user]]
    place = {module: ORDER.index(module.split(".")[1]) for module in graph}
    assert set(place.values()) == set(range(len(ORDER)))
    assert [(user, used) for user, used in edges if place[used] > place[user]] == []
    assert [(user, used) for user, used in edges if runs_on_a_rank(used) and not runs_on_a_rank(user)] == []
    graphlib.TopologicalSorter(graph).prepare()
    notebooks = ", ".join(module for module in graph if not runs_on_a_rank(module))
    assert run_script(tmp_path, f"import sys, {notebooks}; print('torch' in sys.modules)").stdout == "False\n"


def test_only_compat_reaches_into_what_is_private():
    found = []
    for module, tree in TREES.items():
        uses = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in uses if getattr(node.value, "id", "") in ("self", "cls")}
        private = {node.attr for node in uses if re.fullmatch(r"_[^_].*", node.attr)} - own - PUBLIC
        found += [] if "._compat." in module else [(module, name) for name in private]
    assert found == []


def test_no_two_classes_share_a_name():
    names = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, uses in Counter(names).items() if uses > 1] == []
