"""The source of what the notebook has run, or of the script that stands in for it."""

import ast
import linecache
from contextlib import suppress

from IPython.core.getipython import get_ipython

from .._serialize import definitions


def sources(start: int = 0) -> list[str]:
    """Return the cells' sources, oldest first. The cell that is running is the last."""
    if (shell := get_ipython()) is not None and shell.history_manager is not None:
        return list(shell.history_manager.input_hist_parsed[start:])
    return ["".join(linecache.getlines(str(definitions.main_namespace().get("__file__"))))]


def assignment_of(name: str) -> str | None:
    """The last statement that assigned the name."""
    for source in reversed(sources()):
        with suppress(SyntaxError, ValueError):
            for node in reversed([node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign)]):
                if any(getattr(part, "id", None) == name for target in node.targets for part in ast.walk(target)):
                    return ast.unparse(node)
    return None
