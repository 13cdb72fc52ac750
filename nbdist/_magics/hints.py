"""Hints for an ordinary cell that needs a variable of the ranks, or uses an older one of the same name."""

import ast
import sys
from contextlib import suppress
from types import FunctionType, ModuleType

from .._base import text
from .._serialize import definitions, global_names
from .._session import shared

_RUN_ON_RANKS = {"distributed", "launch", "map", "run", "submit", "sweep"}


def before_cell(python: str) -> None:
    session = shared.current()
    if session is None:
        return
    with suppress(SyntaxError, ValueError):
        for note in session.notes_on_definitions(python):
            print(note, file=sys.stderr, flush=True)
    stale = session.take_stale(_names_used(python))
    if not stale:
        return
    note = f"This cell uses the notebook's {text.names(stale)}, not the ranks'."
    pulled = sorted(filter(session.can_pull, stale))
    if pulled:
        note += f" To get theirs, run: %%distributed --pull {','.join(pulled)}"
    print(note, file=sys.stderr, flush=True)


def after_error(error: BaseException | None) -> None:
    session = shared.current()
    if session is None or not isinstance(error, NameError):
        return
    name = str(error.name)
    if session.holds(name):
        pull = f", or add --pull {name} to one" if session.can_pull(name) else ""
        print(f"`{name}` is on the ranks. Use it in a %%distributed cell{pull}.", file=sys.stderr)


def _names_used(python: str) -> list[str]:
    """Return the variables whose values the cell reads in the notebook, also through the notebook's functions."""
    try:
        local_part = _LocalPart().visit(ast.parse(python))
        names = list(global_names.of_cell(ast.unparse(ast.fix_missing_locations(local_part))).reads)
    except (SyntaxError, ValueError, RecursionError):
        return []
    namespace = definitions.main_namespace()
    for name in names:  # The list grows as functions are found.
        value = namespace.get(name)
        if type(value) is FunctionType and value.__globals__ is namespace:
            names += global_names.of_code(value.__code__).names.difference(names)
    return [name for name in names if name in namespace]


class _LocalPart(ast.NodeTransformer):
    """Takes out what names a variable without reading the notebook's value."""

    def visit_Delete(self, node: ast.Delete) -> ast.AST:
        parts = [target for target in node.targets if not isinstance(target, ast.Name)]
        return ast.Delete(parts) if parts else ast.Pass()

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node:
            case ast.Assign([ast.Name(name)], ast.Lambda() as function):
                # As a definition, its body counts only if the cell goes on to use it.
                return ast.parse(f"def {name}({ast.unparse(function.args)}): return ({ast.unparse(function.body)})")
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(map(_sends_to_ranks, node.decorator_list)):
            node.body = [ast.Pass()]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _sends_to_ranks(node.func):
            node.args = node.args[1:]
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "fn"]
        return self.generic_visit(node)


def _sends_to_ranks(callee: ast.expr) -> bool:
    """Whether it is a function or method of nbdist's whose first argument runs on the ranks."""
    if isinstance(callee, ast.Call):
        return _sends_to_ranks(callee.func)
    root = global_names.root_name(callee)
    value = definitions.main_namespace().get(root)
    if type(value) is FunctionType:
        return str(value.__module__).startswith("nbdist.") and value.__name__ in _RUN_ON_RANKS
    home = value.__name__ if type(value) is ModuleType else type(value).__module__
    is_ours = root == "nbdist" or home.partition(".")[0] == "nbdist"
    return is_ours and isinstance(callee, ast.Attribute) and callee.attr in _RUN_ON_RANKS
