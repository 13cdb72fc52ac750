"""What `--now` has done to a running cell, kept so that it holds when that cell goes back and runs again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._protocol import messages as m
from .._variables.blocks import ATOMS
from .._variables.notebook_objects import Namespace
from .requests import CellRequest


class Change(NamedTuple):
    """A cell that changed variables in a pause."""

    request: CellRequest  # Its namespace has only the values that it read, and that the paused cell's lacked.
    moments: Mapping[int, m.Moment]  # where each rank had paused
    has_succeeded: bool


@dataclass
class Steered:
    cell: int = 0
    changes: list[Change] = field(default_factory=list)
    reassigned: set[str] = field(default_factory=set)  # what the notebook assigned between the cell's start and a pause

    def planned_pauses(self, cell: int, rank: int) -> frozenset[m.Moment]:
        if cell != self.cell:
            return frozenset()
        return frozenset(change.moments[rank] for change in self.changes if rank in change.moments)

    def portable(self) -> "Steered":
        """Return a copy that holds no object of the user's."""
        changes = []
        for change in self.changes:
            namespace = change.request.namespace
            atoms = {name: value for name, value in namespace.values.items() if type(value) in ATOMS}
            request = replace(change.request, namespace=Namespace(atoms, namespace.assignments))
            changes.append(change._replace(request=request))
        return replace(self, changes=changes)
