"""The `--everywhere` cells, which each rank of each world runs before its first other cell."""

from itertools import count
from typing import NamedTuple

from .._base import sources
from .._variables import notebook_objects
from .requests import Code

_numbers = count(sources.first_serial())  # A named world has the cells of one notebook after another.


class Setup(NamedTuple):
    number: int
    code: Code
    time: float
    made: dict[str, object]  # the identities of what it assigned in the notebook


cells: list[Setup] = []


def new_number() -> int:
    return next(_numbers)


def add(number: int, code: Code, time: float) -> None:
    """Register a cell that the ranks and the notebook have both run. It replaces an earlier one with the same code."""
    values = notebook_objects.visible()
    with notebook_objects.lock:
        made = {name: notebook_objects.identity(values[name]) for name in code.cell.stores & values.keys()}
    others = [cell for cell in cells if cell.code.python != code.python]
    cells[:] = [*others, Setup(number, code, time, made)]


def superseded(setup: Setup, values: dict[str, object]) -> list[str]:
    """Return the names that the cell made, and that the notebook has since assigned again or deleted."""
    names = []
    with notebook_objects.lock:
        for name, old in setup.made.items():
            if name not in values or notebook_objects.identity(values[name]) != old:
                names.append(name)
    return names
