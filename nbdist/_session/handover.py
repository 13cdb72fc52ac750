"""What the process in charge of a named world leaves with its host, so that another can take over at any moment.

Whoever takes over has none of the notebook's objects. So all variables become the ranks' own, as after a load.
"""

import pickle
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from .._collectives.groups import GroupCounts, Groups
from .._environment.options import Options
from .._faults.repair import Repairer
from .._launch.named import wire
from .._launch.named.link import HostedLauncher, HostLink
from .._pool.pool import Pool
from .._pool.startup import Startup, StartupRecord
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.spill import IN_MEMORY
from .._snapshots.points import Point, RankState, Step, Timeline
from .._snapshots.snapshotter import Snapshotter, Stored
from .._variables import places
from .._variables.ledger import Ledger, Origin, Slot
from .._variables.notebook_objects import Namespace
from . import everywhere, tasks
from .autosave import Autosaver, SaveHistory
from .requests import CellRequest, Code, Function
from .steered import Steered

FOLLOWS_NOTEBOOK = -1  # as a slot's `since`: if the new notebook has this name, its value is sent


class RunUnderWay(NamedTuple):
    request: CellRequest  # without the notebook's values
    step: Step
    runs: Mapping[int, m.Run]
    began: float


class Handover(NamedTuple):
    options: Options
    startup: StartupRecord
    groups: GroupCounts
    stored: Stored
    slots: list[dict[str, Slot]]
    down: frozenset[int]
    is_apart: bool
    setups: list[everywhere.Setup]
    setups_run: list[set[int]]
    saves: SaveHistory
    cut_short: CellRequest | None
    steered: Steered
    running: RunUnderWay | None


class Takeover(NamedTuple):
    """What a process has got when it has just been put in charge."""

    link: HostLink
    attachment: wire.Attachment
    earlier: Handover


class JournalledWorld(Protocol):
    """The part of `CellRunner` that is handed over."""

    pool: Pool
    startup: Startup
    ledger: Ledger
    groups: Groups
    repairer: Repairer
    snapshotter: Snapshotter
    autosaver: Autosaver
    cut_short: CellRequest | None
    steered: Steered

    def setups(self) -> list[everywhere.Setup]: ...


class Journal:
    """Sends the host a new `Handover` before each step that the old one would not describe. Other worlds have none.

    A repair or a restore has too many steps for that, and leaves the world *unsettled* until it is over. A takeover
    waits for that. If the process in charge dies meanwhile, its successor takes all ranks back to a snapshot.
    """

    def __init__(self, world: JournalledWorld) -> None:
        launcher = world.pool.launcher
        self._host = launcher if isinstance(launcher, HostedLauncher) else None
        self._world = world
        self._running: RunUnderWay | None = None
        self._is_settled = True

    def note_run(self, request: CellRequest, step: Step, runs: Mapping[int, m.Run]) -> None:
        is_part_of_repair = not request.course.cell and not self._is_settled
        if self._host is None or is_part_of_repair:
            return
        self._running = RunUnderWay(_portable(request), step, runs, time.monotonic())
        self._is_settled = True
        self.write()

    def go_on_with(self, running: RunUnderWay | None, *, is_settled: bool) -> None:
        self._running = running
        self._is_settled = is_settled

    def note_retry(self, request: CellRequest) -> None:
        if self._running is not None:
            self._running = self._running._replace(request=replace(self._running.request, course=request.course))
        self.unsettle()

    def unsettle(self) -> None:
        self._is_settled = False
        self.write()

    def settle(self) -> None:
        self._is_settled = True
        self.write()

    def note_idle(self) -> None:
        self.go_on_with(None, is_settled=True)
        self.write()

    def write(self) -> None:
        if self._host is None:
            return
        world = self._world
        snapshotter = world.snapshotter
        handover = Handover(
            options=world.startup.options,
            startup=world.startup.record(),
            groups=world.groups.counts(),
            stored=Stored(
                _without_twins(snapshotter.timeline),
                snapshotter.stores,
                snapshotter.evidence,
                snapshotter.stopped_at_safe_point,
            ),
            slots=[_present_slots(world, rank) for rank in range(len(world.ledger.ranks))],
            down=world.pool.down,
            is_apart=world.repairer.apart,
            setups=[setup._replace(made={}) for setup in world.setups()],
            setups_run=[holdings.setups for holdings in world.ledger.ranks],
            saves=world.autosaver.history,
            cut_short=world.cut_short,
            steered=world.steered.portable(),
            running=self._running,
        )
        self._host.keep(pickle.dumps(handover, 5), is_settled=self._is_settled)


class _PackedFunction:
    """Stands for a function that travels only as bytes."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self) -> None:
        raise AssertionError("only the ranks have this function")


def _portable(request: CellRequest) -> CellRequest:
    """Return the request without any object of the user's."""
    task = request.task
    packed = None
    if not isinstance(task, Code):
        if request.course.retries:
            packed = tasks.Tasks((request.packed or tasks.pack(request, IN_MEMORY)).by_rank)
        name = getattr(getattr(task, "function", None), "__name__", "fn")
        task = Function(_PackedFunction(name), (), {}, mapped=isinstance(task, Function) and task.mapped)
    return replace(request, task=task, namespace=Namespace(), packed=packed)


def _present_slots(world: JournalledWorld, rank: int) -> dict[str, Slot]:
    """A number, an import or a definition that came from the notebook is nobody's work, so a new notebook's wins."""
    slots = world.ledger.ranks[rank].slots
    last = world.snapshotter.timeline.last.ranks.get(rank, RankState.empty()).all_records()
    own = _own_slots(slots)
    for name, slot in own.items():
        is_definition = name in last and s.DEFINITION in last[name].traits
        is_fixed = slot.inert or is_definition or name.startswith(places.PREFIX)
        if slots[name].since == FOLLOWS_NOTEBOOK or (slots[name].origin is Origin.COPY and is_fixed):
            slot.since = FOLLOWS_NOTEBOOK
    return own


def _own_slots(slots: Mapping[str, Slot]) -> dict[str, Slot]:
    own = {}
    for name, slot in slots.items():
        if slot.origin is Origin.LOST:
            own[name] = Slot(Origin.LOST, 0, hidden=True, resized=slot.resized)
        elif not slot.hidden:
            own[name] = Slot(Origin.OWN, 0, inert=slot.inert, set_up=slot.set_up, deleted=slot.deleted)
    return own


def _without_twins(timeline: Timeline) -> Timeline:
    copy = Timeline(0)
    copy.points = list(map(as_ranks_own, timeline.points))
    copy.undone = [list(map(as_ranks_own, stretch)) for stretch in timeline.undone]
    return copy


def as_ranks_own(point: Point) -> Point:
    states: dict[int, Any] = {}
    for rank, state in point.ranks.items():
        records = {name: record._replace(twins={}) for name, record in state.all_records().items()}
        states[rank] = RankState(records, _own_slots(state.slots), {}, state.store, state.survey)
    return replace(point, ranks=states)
