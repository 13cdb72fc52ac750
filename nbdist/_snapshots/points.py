"""The states that the ranks can go back to, and the cells that lie between them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
        chosen = names or self.records
        return chunks_of(self.records[name] for name in chosen if name in self.records)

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


@dataclass
class Point:
    """One snapshot of all ranks, and the steps that ran after it."""

    ranks: dict[int, RankState]  # none, if snapshots were off
    groups: tuple[GroupSpec, ...] = ()
    names_used: int = 1
    inside: Step | None = None  # the cell that marked it
    steps: list[Step] = field(default_factory=list)  # what ran between it and the next point
    files: dict[str, frozenset[str]] = field(default_factory=dict)  # by store
    samples: dict[str, frozenset[int]] = field(default_factory=dict)  # by store, those of its chunks. See `s.Weight`
    atoms: frozenset[str] = frozenset()  # all that was assigned since the last snapshot of every variable
    whole_files: dict[str, frozenset[str]] = field(default_factory=dict)  # that snapshot's files, if it is another

    def has_variables_of(self, ranks: Mapping[int, RankState]) -> bool:
        return bool(self.ranks) and all(state.is_like(self.ranks[rank]) for rank, state in ranks.items())

    def records(self) -> dict[int, dict[str, s.VariableRecord]]:
        return {rank: state.records for rank, state in self.ranks.items()}

    def __str__(self) -> str:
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
        self.points[-1] = new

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
    return list({step.serial: step for step in steps}.values())


def thinned(points: list[Point]) -> list[Point]:
    """Return the points without the one that is missed least.

    That is the oldest `nbdist.snapshot()` before the last two points, or else the oldest point. Otherwise a cell that
    takes many snapshots would push out the point from before it.
    """
    for at in range(1, len(points) - 2):
        if points[at].inside:
            joined = replace(points[at - 1], steps=steps_of(points[at - 1 : at + 1]))
            return [*points[: at - 1], joined, *points[at + 1 :]]
    return points[1:]
