"""The `--everywhere` cells, which each rank of each world runs before its first other cell."""

from itertools import count
from typing import NamedTuple

from .._variables import notebook_objects
from .requests import Code

_numbers = count(1)


class Setup(NamedTuple):
    number: int
    code: Code
    time: float
    made: dict[str, object]  # the identities of what it assigned in the notebook


cells: list[Setup] = []


def new_number() -> int:
    return next(_numbers)


def add(number: int, code: Code, time: float) -> None:
    """Call this once the notebook has run it too. It takes the place of an equal cell."""
    values = notebook_objects.visible()
    with notebook_objects.lock:
        made = {name: notebook_objects.identity(values[name]) for name in code.cell.stores & values.keys()}
    cells[:] = [*(one for one in cells if one.code.python != code.python), Setup(number, code, time, made)]


def superseded(setup: Setup, values: dict[str, object]) -> list[str]:
    """The names that the notebook has assigned or deleted since."""
    with notebook_objects.lock:
        return [
            name
            for name, old in setup.made.items()
            if name not in values or notebook_objects.identity(values[name]) != old
        ]
