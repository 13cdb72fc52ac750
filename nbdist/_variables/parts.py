"""A variable or a part of one, as `--pull` names it: `model.head.weight`, `losses[-1]`, `state["step"]`."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._base.errors import BadOption
from .._compat import torch_values


def split(part: str) -> tuple[str, list[tuple[bool, Any]]]:
    """The variable, and each attribute or key after it."""
    steps: list[tuple[bool, Any]] = []
    try:
        node = ast.parse(part, mode="eval").body
        while isinstance(node, ast.Attribute | ast.Subscript):
            steps.insert(0, (True, node.attr) if isinstance(node, ast.Attribute) else (False, _key(node.slice)))
            node = node.value
        if isinstance(node, ast.Name):
            return node.id, steps
    except (SyntaxError, ValueError):
        pass
    raise BadOption(f"{part!r} is not a variable name, or a part of one such as model.head.weight or losses[-1]")


def listed(given: str | Iterable[str]) -> list[str]:
    """At least one variable or part, from a list or from a string with commas. Raises BadOption."""
    if isinstance(given, str):
        given = re.split(r",(?![^\[]*\])", given.rstrip(", "))
    found = []
    for part in given:
        if not isinstance(part, str):
            raise BadOption(f"give the names of variables, such as 'model', and not a {type(part).__name__}")
        split(part.strip())
        found.append(part.strip())
    if not found:
        raise BadOption("name at least one variable, such as 'model'")
    return found


def canonical(part: str) -> str:
    """The same for all ways to write one part."""
    with suppress(BadOption):
        return repr(split(part))
    return part


def _key(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(_key(node.lower), _key(node.upper), _key(node.step))
    if isinstance(node, ast.Tuple):
        return tuple(map(_key, node.elts))
    # Reading the options has taken the quotes off a string.
    return node.id if isinstance(node, ast.Name) else node and ast.literal_eval(node)


def get(part: str, namespace: dict[str, Any]) -> Any:
    """The names are those of the plain model, whatever wraps it."""
    name, steps = split(part)
    value = namespace[name]
    for dot, key in steps:
        while not hasattr(value, key if dot else "__getitem__") and (inner := torch_values.unwrap(value)) is not value:
            value = inner
        value = getattr(value, key) if dot else value[key]
    return value
