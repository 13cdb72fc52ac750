"""What passed between the notebook and the ranks at each cell. `export` needs it, since the source does not tell."""

from collections.abc import Iterable
from typing import NamedTuple


class NameUse(NamedTuple):
    """What one cell did with names on one rank."""

    from_notebook: frozenset[str]  # it read the notebook's value
    own: frozenset[str]  # it read the value that the rank already had
    written: frozenset[str] = frozenset()


class Delivery(NamedTuple):
    """A value was sent, or a change to it."""

    variable: str
    is_current: bool  # or else the variable held it when it was first sent, and may have been assigned since


class Edit(NamedTuple):
    """A rank changed one of the notebook's objects in place."""

    time: float
    token: int
    variable: str


class Trail:
    """Every time in it is that of a cell's request. An undo takes nothing out, since what was sent stays sent."""

    def __init__(self) -> None:
        self.now = 0.0
        self.uses: dict[float, dict[int, NameUse]] = {}
        self.deliveries: dict[float, set[Delivery]] = {}
        self.edits: set[Edit] = set()
        self.conflicts: dict[float, set[str]] = {}  # the variables in which one side's change was given up

    def note_delivery(self, variable: str, *, is_current: bool) -> None:
        self.deliveries.setdefault(self.now, set()).add(Delivery(variable, is_current))

    def note_conflict(self, names: Iterable[str]) -> None:
        self.conflicts.setdefault(self.now, set()).update(names)
