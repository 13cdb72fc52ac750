"""Which of the notebook's statements the distributed cells depend on."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._serialize import global_names

# Calls on a module that change how later code behaves.
_SETTING = re.compile(r"seed|^set_|^use_|^chdir$|^setdefault$|^update$|^insert$|^append$")
_ONLY_LOOK = {"print", "display", "len", "repr", "type", "help"}


@dataclass
class Step:
    """A distributed cell, or one top-level statement of an ordinary cell."""

    label: str
    line: int  # of its first line, in its cell
    source: str
    ranks: tuple[int, ...] | None = None  # None for the notebook
    pulls: frozenset[str] = frozenset()  # what it gave the notebook
    pushed: frozenset[str] = frozenset()
    trouble: str = ""  # why it cannot be exported
    tree: ast.Module = field(init=False)
    cell: global_names.Cell = field(init=False)

    def __post_init__(self) -> None:
        self.tree, self.cell = ast.parse(self.source), global_names.of_cell(self.source)

    def latent(self) -> set[str]:
        """What its functions read, whenever they are called."""
        code = compile(self.tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        return {name for inner in global_names.nested(code) for name in global_names.of_code(inner).names}

    def bound(self) -> set[str]:
        return set(self.cell.stores)

    def touched(self, modules: set[str]) -> set[str]:
        """The names whose values it may change in place."""
        found: list[ast.expr] = []
        for node in outside_functions(self.tree):
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                found.append(node)
            elif isinstance(node, ast.Expr | ast.Assign) and isinstance(call := node.value, ast.Call):
                name = getattr(call.func, "attr", getattr(call.func, "id", ""))
                if _root(call.func) in modules:
                    found += [call.func] * bool(_SETTING.search(name)) + call.args[:1] * bool(
                        re.search("_$|shuffle", name)
                    )
                elif name not in _ONLY_LOOK:
                    alone = isinstance(node, ast.Expr)
                    found += [call.func, *call.args] if alone else [call.func] * isinstance(call.func, ast.Attribute)
        return set(map(_root, found))

    def is_setting(self, modules: set[str]) -> bool:
        if re.search(r"run_line_magic\('(env|set_env|cd|run)'", self.source):
            return True
        return bool(self.touched(modules) & modules & {"os", "sys", "torch", "np", "numpy", "random"})


def outside_functions(node: ast.AST) -> list[ast.AST]:
    inner = () if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) else ast.iter_child_nodes(node)
    return [node, *(one for child in inner for one in outside_functions(child))]


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def needed(steps: Sequence[Step], modules: set[str], reserved: frozenset[str]) -> tuple[list[Step], list[str]]:
    """The steps to keep, in order, and what is wrong with them. The ranks never take `reserved` names."""
    pulls: list[set[str]] = []  # before each step
    current: set[str] = set()
    for step in steps:
        pulls.append(set(current))
        current = current | step.pulls if step.ranks is not None else current - step.bound()
    always: set[str] = set()
    while True:
        kept, wanted, problems = list[Step](), set(always), list[str]()
        for step, pulled in zip(reversed(steps), reversed(pulls), strict=True):
            if step.ranks is None:
                changes = (step.bound() | (step.touched(modules) - pulled)) - reserved - {"get_ipython"}
                if not kept or not (changes & wanted or step.is_setting(modules)):
                    continue
                if step.trouble:
                    problems.append(f"{step.label} {step.trouble}")
                    continue
            for name in sorted(pulled & (step.pushed if step.ranks is not None else step.cell.reads.keys())):
                problems.append(
                    f"{step.label}, line {step.line}: `{name}` is the notebook's copy, made by --pull or -o"
                )
            kept.append(step)
            wanted = wanted - step.cell.assigned | step.cell.reads.keys() | step.pushed | always
        if (latent := set().union(*(step.latent() for step in kept))) <= always:
            return kept[::-1], list(dict.fromkeys(problems[::-1]))
        always |= latent
