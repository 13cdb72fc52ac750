"""Finds `step = 0` between two calls of the Python API, which leaves no trace if `step` was 0 already."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from .._serialize import definitions, global_names

_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class _Call(NamedTuple):
    file: str
    line: int
    instruction: int


_last = _Call("", 0, 0)


def since_last_call() -> frozenset[str]:
    """Return the names that the top level of the script or cell has surely assigned since it last called nbdist."""
    global _last
    frame, is_direct = _top_level()
    if frame is None:
        return frozenset()
    previous = _last
    current = _Call(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)
    _last = current
    if previous.file != current.file:
        return frozenset()
    # Two calls from one line prove that a loop has come round only if the very same instruction made both.
    is_repeated = is_direct and previous == current
    if previous.line == current.line and not is_repeated:
        return frozenset()
    return _assigned("".join(linecache.getlines(current.file)), previous.line, current.line)


def _top_level() -> tuple[FrameType | None, bool]:
    """Return the frame of the script or cell, and whether it called nbdist with no function of the user's between."""
    frame = inspect.currentframe()
    direct = True
    while frame and not (frame.f_code.co_name == "<module>" and frame.f_globals is definitions.main_namespace()):
        direct &= frame.f_globals.get("__name__", "").partition(".")[0] == "nbdist"
        frame = frame.f_back
    return frame, direct


@lru_cache(maxsize=64)
def _assigned(source: str, earlier: int, line: int) -> frozenset[str]:
    """Return the names that are surely assigned on the way from the `earlier` line to this one."""
    passed: list[ast.stmt] = []
    with suppress(SyntaxError, ValueError):
        has_looped = False  # whether a loop around both calls has come round
        for before, holder in _way_to(ast.parse(global_names.to_python(source)), line):
            if has_looped:
                passed += before
            else:
                passed += [statement for statement in before if statement.lineno > earlier]
            if isinstance(holder, _LOOPS) and line <= earlier and _spans(holder, earlier):
                passed = []
                has_looped = True
            elif line == earlier and not hasattr(holder, "body") and _repeats(holder):
                return frozenset()
    return global_names.surely_assigned(passed)


def _way_to(node: ast.AST, line: int) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
    """For each block around the line, from the outside in: the statements before it, and the one that holds it."""
    for block in (getattr(node, name, []) for name in ("body", "orelse", "finalbody")):
        for index, statement in enumerate(block):
            if _spans(statement, line):
                yield block[:index], statement
                yield from _way_to(statement, line)
                return


def _repeats(statement: ast.stmt) -> bool:
    """Whether one run of the statement can make the same call several times."""
    return any(isinstance(part, ast.comprehension) or getattr(part, "id", "") == "map" for part in ast.walk(statement))


def _spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)
