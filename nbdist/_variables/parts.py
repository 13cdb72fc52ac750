"""A variable or a part of one, as `--pull` names it: `model.head.weight`, `losses[-1]`, `state["step"]`."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._base.errors import BadOption
from .._compat import torch_values


def split(part: str) -> tuple[str, list[tuple[bool, Any]]]:
    """Return the variable's name, and the steps after it. Each is (True, an attribute's name), or (False, a key)."""
    steps: list[tuple[bool, Any]] = []
    with suppress(SyntaxError, ValueError):
        node = ast.parse(part, mode="eval").body
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                steps.insert(0, (True, node.attr))
            else:
                steps.insert(0, (False, _key(node.slice)))
            node = node.value
        if isinstance(node, ast.Name):
            return node.id, steps
    raise BadOption(f"{part!r} is not a variable name, or a part of one such as model.head.weight or losses[-1]")


def listed(given: str | Iterable[str]) -> list[str]:
    """Return the variables or parts in a list, or in a string with commas. Raise BadOption unless there is one."""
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
    """Return a string that is the same for all the ways to write one part."""
    with suppress(BadOption):
        return repr(split(part))
    return part


def _key(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(_key(node.lower), _key(node.upper), _key(node.step))
    if isinstance(node, ast.Tuple):
        return tuple(map(_key, node.elts))
    if isinstance(node, ast.Name):  # Reading the options has taken the quotes off a string.
        return node.id
    return None if node is None else ast.literal_eval(node)


def get(part: str, namespace: dict[str, Any]) -> Any:
    """Return the part's value. Wrappers are looked through, so `model.head` needs no `.module` under DDP."""
    name, steps = split(part)
    value = namespace[name]
    for dot, key in steps:
        if dot:
            value = getattr(_unwrap_until(value, key), key)
        else:
            value = _unwrap_until(value, "__getitem__")[key]
    return value


def _unwrap_until(value: Any, attribute: str) -> Any:
    """Take off wrappers until the value has this attribute, or none is left."""
    while not hasattr(value, attribute):
        inner = torch_values.unwrap(value)
        if inner is value:
            break
        value = inner
    return value
