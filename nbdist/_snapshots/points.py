"""The states that the ranks can go back to, and the cells that lie between them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._base import text
from .._protocol import snapshots as s
from .._protocol.traffic import GroupSpec
from .._variables import changes, places
from .._variables.ledger import Holdings, Origin, Slot, Twin

MOST_POINTS = 20
WRITTEN = (Origin.OWN, Origin.EDITED)


class Step(NamedTuple):
    """A cell, a call or a load."""

    serial: int
    label: str
    python: str
    time: float  # that of its request
    ranks: tuple[int, ...]
    seconds: float = 0.0
    bound: frozenset[str] = frozenset()  # the names that it assigned or deleted
    read: frozenset[str] = frozenset()

    def __str__(self) -> str:
        lines = [line.strip() for line in self.python.splitlines() if line.strip()]
        gist = lines[0][:40] + " ..." * (len(lines) > 1 or len(lines[0]) > 40) if lines else ""
        return f"`{gist}`" if self.label.startswith("<") else self.label + f" (`{gist}`)" * bool(gist)


def listed(steps: Iterable[Step]) -> str:
    *others, last = map(str, steps)
    others = others if len(others) < 4 else [others[0], text.count(len(others) - 1, "more cell")]
    return f"{', '.join(others)} and {last}" if others else last


class RankState(NamedTuple):
    """One rank's variables, with what the ledger said of them."""

    records: dict[str, s.Record]
    refused: dict[str, str]
    slots: dict[str, Slot]
    twins: dict[int, Twin]
    store: str = ""

    @classmethod
    def of(cls, manifest: s.Manifest, holdings: Holdings, now: int | None = None) -> "RankState":
        """`now` is given inside a cell, of whose writes the ledger has not heard."""
        slots = {name: replace(slot) for name, slot in holdings.slots.items()}
        for name in manifest.written if now is not None else ():
            slots[name] = Slot(Origin.OWN, now or 0)
        tokens = changes.as_sent((token for one in manifest.records.values() for token in one.twins), holdings.twins)
        twins = {token: replace(holdings.twins[token]) for token in tokens}
        for token in manifest.edited & twins.keys():
            twins[token].edited = True
        return cls(manifest.records, manifest.refused, slots, twins, manifest.store)

    def chunks(self, names: Iterable[str] = ()) -> dict[int, int]:
        """Of these records, or of all."""
        records = [self.records[name] for name in names or self.records if name in self.records]
        return {chunk: size for record in records for chunk, size in record.parts()}

    def is_written(self, name: str) -> bool:
        return name in self.slots and self.slots[name].origin in WRITTEN

    def differing(self, other: "RankState") -> set[str]:
        """The variables that the rank has written, in either state, and that are not the same in both."""
        names = {*self.records, *self.refused, *other.records, *other.refused}
        return {n for n in names if (self.is_written(n) or other.is_written(n)) and self._look(n) != other._look(n)}

    def _look(self, name: str) -> object:
        return self.records[name].content if name in self.records else name in self.refused


def survey_of(holdings: Holdings, **more: bool) -> s.Survey:
    shown = {name: slot for name, slot in holdings.slots.items() if not (slot.hidden or name.startswith(places.PREFIX))}
    names = frozenset(name for name, slot in shown.items() if slot.origin in WRITTEN)
    return s.Survey(names, frozenset(shown) - names, **more)


@dataclass
class Point:
    ranks: dict[int, RankState]  # none, if snapshots were off
    groups: tuple[GroupSpec, ...] = ()
    names_used: int = 1
    inside: Step | None = None  # the cell that marked it
    steps: list[Step] = field(default_factory=list)  # what ran between it and the next point
    files: dict[str, frozenset[str]] = field(default_factory=dict)  # by store
    atoms: frozenset[str] = frozenset()  # all that was assigned since the last snapshot of every variable
    whole_files: dict[str, frozenset[str]] = field(default_factory=dict)  # that one's, if it is not this one

    def has_variables_of(self, ranks: Mapping[int, RankState]) -> bool:
        return bool(self.ranks) and not any(state.differing(self.ranks[rank]) for rank, state in ranks.items())

    def __str__(self) -> str:
        if self.inside is not None:
            return f"an `nbdist.snapshot()` in {self.inside}"
        return f"before {self.steps[0]}" if self.steps else "after the last cell"


class Timeline:
    def __init__(self, size: int) -> None:
        self.points = [Point({rank: RankState({}, {}, {}, {}) for rank in range(size)})]

    @property
    def last(self) -> Point:
        return self.points[-1]

    def with_point(self, new: Point) -> list[Point]:
        """Cells that changed no variable leave no point."""
        last = self.last
        if not last.ranks or not last.steps or last.has_variables_of(new.ranks):
            new.inside = new.inside and last.inside if last.ranks else new.inside
            return [*self.points[:-1], new]
        return [*self.points, new]

    def go_back(self, point: Point) -> list[Step]:
        """Return the steps that are undone."""
        at = next(index for index, one in enumerate(self.points) if one is point)
        undone = distinct(step for one in self.points[at:] for step in one.steps)
        self.points[at:] = [replace(point, steps=[])]
        return undone


def distinct(steps: Iterable[Step]) -> list[Step]:
    return list({step.serial: step for step in steps}.values())


def thinned(points: list[Point]) -> list[Point]:
    """Without one of those before the last two. The marks of one cell go first, or they would push out its start."""
    marks = [at for at, one in enumerate(points[:-2]) if at and one.inside]
    if not marks:
        return points[1:]
    before, mark = points[marks[0] - 1 : marks[0] + 1]
    return [
        *points[: marks[0] - 1],
        replace(before, steps=distinct(before.steps + mark.steps)),
        *points[marks[0] + 1 :],
    ]
