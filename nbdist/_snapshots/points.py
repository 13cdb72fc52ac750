"""The states that the ranks can go back to, and the cells that lie between them."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._base import text
from .._protocol import snapshots as s
from .._protocol.course import PositionSummary
from .._protocol.traffic import GroupSpec
from .._variables import changes, places
from .._variables.ledger import Holdings, Origin, Slot, Twin

MOST_POINTS = 20
WRITTEN = (Origin.OWN, Origin.EDITED)
NO_RECORDS: Mapping[str, s.VariableRecord] = {}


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
    cell: int = 0  # the same for all runs of a cell that is retried or resumed
    is_resumed: bool = False  # It began in the middle of its cell.

    @property
    def identity(self) -> int:
        return self.cell or self.serial

    def __str__(self) -> str:
        if self.is_resumed:
            return f"the resumed part of {self._replace(is_resumed=False)}"
        lines = [line.strip() for line in self.python.splitlines() if line.strip()]
        if not lines:
            return self.label
        gist = lines[0][:40]
        if len(lines) > 1 or len(lines[0]) > 40:
            gist += " ..."
        if self.label.startswith("<"):
            return f"`{gist}`"
        return f"{self.label} (`{gist}`)"


def listed(steps: Iterable[Step]) -> str:
    *others, last = map(str, steps)
    if len(others) > 3:
        others = [others[0], text.count(len(others) - 1, "more cell")]
    return text.joined([*others, last])


class RankState(NamedTuple):
    """One rank's variables, with what the ledger said of them."""

    records: dict[str, s.VariableRecord]
    slots: dict[str, Slot]
    twins: dict[int, Twin]
    store: str = ""
    survey: int = 0  # the number under which the rank remembers its living objects
    # If the state must be able to outlive the notebook: the notebook's values that none of the `records` holds.
    copies: Mapping[str, s.VariableRecord] = NO_RECORDS

    @classmethod
    def empty(cls) -> "RankState":
        return cls({}, {}, {})

    @classmethod
    def of(cls, manifest: s.Manifest, holdings: Holdings, now: int | None = None) -> "RankState":
        """`now` is given inside a cell, of whose writes the ledger has not heard."""
        slots = {name: replace(slot) for name, slot in holdings.slots.items()}
        if now is not None:
            slots |= {name: Slot(Origin.OWN, now) for name in manifest.written}
        held = (token for record in manifest.records.values() for token in record.twins)
        twins = {token: replace(holdings.twins[token]) for token in changes.as_sent(held, holdings.twins)}
        for token in manifest.edited & twins.keys():
            twins[token].edited = True
        return cls(manifest.records, slots, twins, manifest.store)

    def chunks(self, names: Iterable[str] = ()) -> dict[int, int]:
        """Return the chunks of these variables, or of all if none is named, each with its size."""
        records = self.all_records()
        wanted = names or records
        return chunks_of(records[name] for name in wanted if name in records)

    def all_records(self) -> dict[str, s.VariableRecord]:
        return {**self.copies, **self.records}

    def is_written(self, name: str) -> bool:
        return name in self.slots and self.slots[name].origin in WRITTEN

    def is_like(self, other: "RankState") -> bool:
        """Whether a cell that led from one state to the other changed nothing but the random generators."""
        for name in self.records.keys() | other.records.keys():
            if (self.is_written(name) or other.is_written(name)) and self._contents(name) != other._contents(name):
                return False
        return self._settings() == other._settings()

    def _contents(self, name: str) -> object:
        record = self.records.get(name)
        return record and (record.content, record.progress)

    def _settings(self) -> dict[s.Part, int]:
        if s.SETTINGS not in self.records:
            return {}
        digests = self.records[s.SETTINGS].digests.items()
        settings = {}
        for (path, step), digest in digests:
            is_entry = path == s.SETTINGS and step.startswith("[")
            if is_entry and not step.startswith(f"[{s.INCIDENTAL}"):
                settings[path, step] = digest
        return settings


def chunks_of(records: Iterable[s.VariableRecord]) -> dict[int, int]:
    """Return the records' chunks, each with its size."""
    return {chunk: size for record in records for chunk, size in record.sized_chunks()}


def survey_of(holdings: Holdings, *, with_copies: bool = False, rehearse: bool = False, **more: Any) -> s.Survey:
    """Make the request for a survey of the variables that a rank has written, or with `with_copies` of all.

    Only a save or a load asks for the copies or for a rehearsal.
    """
    shown = {}
    for name, slot in holdings.slots.items():
        if not slot.hidden and not name.startswith(places.PREFIX):
            shown[name] = slot
    written = frozenset(name for name, slot in shown.items() if slot.origin in WRITTEN)
    return s.Survey(
        names=frozenset(shown) if with_copies else written,
        copies=frozenset(shown) - written,
        rehearse=rehearse,
        for_folder=with_copies or rehearse,
        **more,
    )


class Automatic(NamedTuple):
    """Describes a snapshot that a running cell took by itself."""

    where: str
    position: PositionSummary | None  # None if the cell cannot go on from it


@dataclass
class Point:
    """One snapshot of all ranks, and the steps that ran after it."""

    ranks: dict[int, RankState]  # none, if snapshots were off
    groups: tuple[GroupSpec, ...] = ()
    names_used: int = 1
    inside: Step | None = None  # the cell that marked it
    automatic: Automatic | None = None
    taken_at: float = field(default_factory=time.monotonic)
    steps: list[Step] = field(default_factory=list)  # what ran between it and the next point
    files: dict[str, frozenset[str]] = field(default_factory=dict)  # by store
    samples: dict[str, frozenset[int]] = field(default_factory=dict)  # by store, those of its chunks. See `s.Weight`
    atoms: frozenset[str] = frozenset()  # all that was assigned since the last snapshot of every variable
    whole_files: dict[str, frozenset[str]] = field(default_factory=dict)  # that snapshot's files, if it is another

    def has_variables_of(self, ranks: Mapping[int, RankState]) -> bool:
        return bool(self.ranks) and all(state.is_like(self.ranks[rank]) for rank, state in ranks.items())

    def records(self) -> dict[int, dict[str, s.VariableRecord]]:
        return {rank: state.records for rank, state in self.ranks.items()}

    @property
    def is_passed_over(self) -> bool:
        """Whether it only divides a cell that `undo` takes back as a whole."""
        if self.automatic is None or self.inside is None:
            return False
        return not self.steps or self.steps[0].identity == self.inside.identity

    def __str__(self) -> str:
        if self.automatic is not None and self.inside is not None:
            return f"{self.automatic.where} of {self.inside.label}"
        if self.inside is not None:
            return f"an `nbdist.snapshot()` in {self.inside}"
        if self.steps:
            return f"before {self.steps[0]}"
        return "after the last cell"


class Timeline:
    def __init__(self, size: int) -> None:
        self.points = [Point({rank: RankState.empty() for rank in range(size)})]
        # For each undo that can be taken back, oldest first: the points from where it arrived to where it began.
        self.undone: list[list[Point]] = []

    @property
    def last(self) -> Point:
        return self.points[-1]

    def all_points(self) -> list[Point]:
        return [*self.points, *(point for stretch in self.undone for point in stretch)]

    def add(self, new: Point) -> None:
        """Append a point. If no step has changed a variable since the last one, it replaces that one."""
        last = self.last
        if last.ranks and last.steps and not last.has_variables_of(new.ranks):
            self.points.append(new)
            self.undone.clear()
            return
        if last.ranks and new.inside is not None:
            new.inside = last.inside
            new.automatic = new.automatic if last.automatic else None
        elif last.automatic is not None and not last.steps:  # The ranks have gone back to it.
            new.inside = last.inside
            new.automatic = last.automatic
        self.points[-1] = new

    def automatic_points(self, cell: int) -> list[Point]:
        """Return those that this cell took, latest first."""
        taken = []
        for point in reversed(self.points):
            is_inside = point.inside is not None and point.inside.identity == cell
            if is_inside and point.automatic is not None:
                taken.append(point)
        return taken

    def safe_point(self, cell: int) -> Point | None:
        """Return the latest point from which this cell can go on."""
        for point in self.automatic_points(cell):
            if point.automatic is not None and point.automatic.position is not None:
                return point
        return None

    def before(self, cell: int) -> Point | None:
        """Return the point from just before the latest run of this cell that did not begin at one of its own points."""
        for point in reversed(self.points):
            is_between_cells = bool(point.ranks) and point.inside is None
            if is_between_cells and point.steps and point.steps[0].identity == cell:
                return point
        return None

    def base_of(self, cell: int) -> Point | None:
        """Return the latest point from which this cell can go on, or run again."""
        points = [point for point in (self.safe_point(cell), self.before(cell)) if point is not None]
        return max(points, key=lambda point: point.taken_at, default=None)

    def steps_of_cell(self, cell: int) -> list[Step]:
        return [step for point in self.points for step in point.steps if step.identity == cell]

    def steps_after(self, cell: int) -> list[Step]:
        """Return the steps since this cell last ran, or none if the timeline does not have that cell."""
        later: list[Step] = []
        for step in reversed([step for point in self.points for step in point.steps]):
            if step.identity == cell:
                return distinct(reversed(later))
            later.append(step)
        return []

    def drop_automatic(self, unfinished: Iterable[int]) -> None:
        """Drop the automatic points, except for the last point and those that an unfinished cell may still need."""
        needed: list[Point | None] = []
        for cell in unfinished:
            needed += [self.safe_point(cell), *self.automatic_points(cell)[:1]]
        for at in reversed(range(1, len(self.points) - 1)):
            point = self.points[at]
            if point.is_passed_over and not any(point is other for other in needed):
                self.points[at - 1].steps = joined(self.points[at - 1].steps, point.steps)
                del self.points[at]

    def go_back(self, point: Point, *, can_redo: bool) -> list[Step]:
        """Return the steps that are undone. With `can_redo`, the last point holds the present state."""
        at = next(index for index, other in enumerate(self.points) if other is point)
        stretch = self.points[at:]
        self.points[at:] = [replace(point, steps=[])]
        if can_redo:
            self.undone.append(stretch)
        else:
            self.undone.clear()
        return steps_of(stretch)

    def go_forward(self) -> list[Step]:
        """Return the steps that are redone."""
        stretch = self.undone.pop()
        self.points[-1:] = stretch
        return steps_of(stretch)


def steps_of(points: Iterable[Point]) -> list[Step]:
    return distinct(step for point in points for step in point.steps)


def distinct(steps: Iterable[Step]) -> list[Step]:
    """Make one step of all the parts of a cell."""
    whole: dict[int, Step] = {}
    for step in steps:
        first = whole.get(step.identity, step)
        whole[step.identity] = step._replace(time=first.time, is_resumed=first.is_resumed)
    return list(whole.values())


def joined(earlier: list[Step], later: list[Step]) -> list[Step]:
    """Join the steps on both sides of a point. If it lay inside a cell, that cell's two parts become one step."""
    if not earlier or not later or earlier[-1].identity != later[0].identity:
        return earlier + later
    first = earlier[-1]
    second = later[0]
    whole = second._replace(
        time=first.time,
        seconds=first.seconds + second.seconds,
        bound=first.bound | second.bound,
        is_resumed=first.is_resumed,
    )
    return [*earlier[:-1], whole, *later[1:]]


def thinned(points: list[Point]) -> list[Point]:
    """Return the points without the one that is missed least.

    That is the oldest `nbdist.snapshot()` before the last two points, or else the oldest point. Otherwise a cell that
    takes many snapshots would push out the point from before it.
    """
    for at in range(1, len(points) - 2):
        if points[at].inside:
            merged = replace(points[at - 1], steps=steps_of(points[at - 1 : at + 1]))
            return [*points[: at - 1], merged, *points[at + 1 :]]
    return points[1:]
