"""Finds the variables that cells computed from `rank` or `world_size`, which are out of date after a resize.

It reads the cells' syntax trees, and follows assignments. What a loop assigns is a batch or a result, and no setting.
"""

import ast
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

_SOURCES = {"rank", "local_rank", "world_size", "get_rank", "get_world_size", "get_local_rank", "DistributedSampler"}
_SOURCES |= {"RANK", "LOCAL_RANK", "WORLD_SIZE", "global_rank", "process_index", "num_processes", "is_main_process"}
# A resize makes meshes and devices anew, so their arguments do not count.
_REMADE_CALLS = {"init_device_mesh", "DeviceMesh", "to", "cuda", "device"}
_REMADE_KEYWORDS = {"device", "device_id", "device_ids", "output_device", "map_location", "device_map"}
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class SourceLine(NamedTuple):
    cell: str
    source: str


@dataclass
class Found:
    lines: dict[str, SourceLine] = field(default_factory=dict)  # by variable or attribute, in the order of running
    looped: set[str] = field(default_factory=set)  # the variables that were last assigned inside a loop


def find(notebook: Iterable[str], cells: Iterable[tuple[str, str]], models: Collection[str]) -> Found:
    """`notebook` has the ordinary cells, for their functions. `cells` are the ranks', each with its label.

    `models` are the variables that hold weights. A resize keeps them, so what is computed from them is not out of date.
    """
    flow = _RankDependence(models)
    for python in notebook:
        with suppress(SyntaxError, ValueError):
            flow.block([node for node in ast.parse(python).body if isinstance(node, (*_FUNCTIONS, ast.ClassDef))], "")
    for label, python in cells:
        flow.block(ast.parse(python).body, label)
    return flow.found


class _RankDependence:
    """Reads statements in the order in which they ran, and tracks which names depend on the rank."""

    def __init__(self, models: Collection[str], dependent: Iterable[str] = _SOURCES) -> None:
        self.found = Found()
        self.returns_dependent = False
        self._models = models
        self._dependent = set(dependent)

    def block(self, statements: Iterable[ast.stmt], cell: str, branch: ast.stmt | None = None) -> None:
        """`branch` is the `if` around the statements, if it depends on the rank."""
        for statement in statements:
            self._statement(statement, cell, branch)

    def _statement(self, node: ast.stmt, cell: str, branch: ast.stmt | None) -> None:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            self._set(node.name, is_dependent=self._gives_dependent(node))
        elif isinstance(node, _LOOPS):
            for name in _assigned_names(node):
                self._set(name, is_dependent=False)
                self.found.looped.add(name)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value is not None:
            self._assignment(node, node.value, cell, branch)
        elif isinstance(node, ast.Return) and node.value is not None:
            self.returns_dependent |= self._depends(node.value)
        elif isinstance(node, ast.If) and node.orelse and self._depends(node.test):
            self.block([*node.body, *node.orelse], cell, branch or node)
        else:
            for name in ("body", "orelse", "finalbody"):
                self.block(getattr(node, name, ()), cell, branch)

    def _gives_dependent(self, definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
        """Whether what a function returns, or what a class's `__init__` sets, depends on the rank."""
        if isinstance(definition, ast.ClassDef):
            methods = [node for node in definition.body if isinstance(node, _FUNCTIONS)]
            return any(self._gives_dependent(method) for method in methods if method.name == "__init__")
        parameters = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
        inner = _RankDependence((), self._dependent - parameters)
        inner.block(definition.body, "")
        return inner.returns_dependent or any(name.startswith("self.") for name in inner.found.lines)

    def _assignment(self, node: ast.stmt, value: ast.expr, cell: str, branch: ast.stmt | None) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]  # type: ignore[attr-defined]
        for target, own_value in (pair for whole in targets for pair in _matched(whole, value)):
            name = ast.unparse(target)
            is_dependent = self._depends(own_value)
            if branch is not None and _is_setting(own_value):
                self._set(name, is_dependent=True, line=SourceLine(cell, ast.unparse(branch)))
            elif is_dependent:
                shown = node if own_value is value else ast.Assign([target], own_value, lineno=0)
                self._set(name, is_dependent=True, line=SourceLine(cell, ast.unparse(shown)))
            elif not isinstance(node, ast.AugAssign) and not (name in self._models and name in _read_in(own_value)):
                self._set(name, is_dependent=False)

    def _set(self, name: str, *, is_dependent: bool, line: SourceLine | None = None) -> None:
        self.found.looped.discard(name)
        self.found.lines.pop(name, None)
        self._dependent.discard(name)
        if line is not None:
            self.found.lines[name] = line
        if name in _SOURCES or (is_dependent and name not in self._models):
            self._dependent.add(name)

    def _depends(self, value: ast.expr) -> bool:
        return not self._dependent.isdisjoint(_read_in(value))


def _is_setting(value: ast.expr) -> bool:
    """Whether it is a constant other than None. `best = None`, beside a branch that keeps the best weights, is not."""
    return isinstance(value, ast.Constant) and value.value is not None


def _matched(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each single target, with the expression that its value comes from."""
    if isinstance(target, ast.Starred):
        yield from _matched(target.value, value)
    elif not isinstance(target, ast.Tuple | ast.List):
        yield target, value
    elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
        for own_target, own_value in zip(target.elts, value.elts, strict=True):
            yield from _matched(own_target, own_value)
    else:
        for own_target in target.elts:
            yield from _matched(own_target, value)


def _read_in(node: ast.AST) -> Iterator[str]:
    """The names, attributes and keys that an expression reads now. A lambda reads its own only when it is called."""
    if isinstance(node, ast.Lambda) or (isinstance(node, ast.keyword) and node.arg in _REMADE_KEYWORDS):
        return
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _REMADE_CALLS:
        yield from _read_in(node.func)
        return
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute):
        yield ast.unparse(node)
        if node.attr in _SOURCES:
            yield node.attr
    elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isupper():
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _read_in(child)


def _assigned_names(loop: ast.stmt) -> set[str]:
    names = [node for node in ast.walk(loop) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}
