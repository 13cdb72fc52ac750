"""Takes a snapshot after each cell, while the user thinks.

The next cell waits for a small one, for up to `LONGEST_WAIT`, so that cells give the same result however quickly they
follow each other. A large one is given up if the cell would wait too long, and the next one goes on from
the files that it has written. The ranks say whether theirs is large.

A point is one snapshot of all ranks, and a step is a cell that ran after it. In a survey, a rank describes each
variable as a record, which lists the chunks of its bytes by hash. A store is a machine's folder for those chunks.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from .._pool.pool import Died, Pending, Pool
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._variables.ledger import Ledger
from . import restoring
from .archive import Archive, Room
from .evidence import Evidence
from .exchanges import Exchange, NotKept, Postponed
from .points import Automatic, Point, RankState, Step, Timeline
from .stores import Store
from .surveying import Surveyor

_log = logging.getLogger(__name__)

PATIENCE = 0.04  # seconds for which a cell waits for a large snapshot
SHARE = 0.05  # or, if that is longer, it waits for this share of the run time that no snapshot covers yet
LONGEST_WAIT = 5.0  # seconds, after which a snapshot counts as large whatever its size
WRITING_SPEED = 1e9  # bytes a second, for a first guess at what a snapshot inside a cell costs
THINKING = 0.3  # seconds of idleness before a slow snapshot begins, since a cell that came at once would abort it


class SnapshotState(Enum):
    """How the last point of the timeline relates to what the ranks hold now."""

    DUE = auto()  # the ranks may have changed since, and a snapshot is to be taken or is under way
    CURRENT = auto()  # the last point holds what the ranks held when they were last idle
    BEHIND = auto()  # it does not, and no snapshot is tried until the next change


class Stored(NamedTuple):
    """All that is known of a world's snapshots."""

    timeline: Timeline
    stores: dict[str, Store]
    evidence: Evidence
    stopped_at_safe_point: int


class Snapshotter:
    """Decides when to take a snapshot, drives it, and keeps the timeline.

    Its owner is the `CellRunner`, which alone tells it how time passes: `begin_cell`, `end_cell`, `begin_when_idle`,
    `advance`, `settle` and `give_up`. Code that overwrites the ranks' state, such as undo, healing and load, calls
    `finish` or `secure` before and `note_change` after, and works on the `timeline` in between.

    | From    | Event                                                          | To      |
    | ------- | -------------------------------------------------------------- | ------- |
    |         | the ranks start                                                | DUE     |
    | any     | a cell may have changed something, or `note_change` is called  | DUE     |
    | DUE     | a snapshot is kept between cells                               | CURRENT |
    | DUE     | a snapshot is given up, for a cell or because a rank died      | DUE     |
    | DUE     | a snapshot fails or finds no room, or snapshots are off        | BEHIND  |
    | any     | a point is kept inside a cell, which runs on                   | BEHIND  |
    | BEHIND  | `secure` forces a snapshot                                     | DUE     |

    A snapshot is an `Exchange`, of which at most one is under way. It begins only in the state DUE, or when all ranks
    wait in `nbdist.snapshot()` or in a pause. The `Surveyor` makes a point of the ranks' variables, and the `Archive`
    stores it.
    """

    def __init__(self, pool: Pool, ledger: Ledger, startup: Startup, earlier: Stored | None = None) -> None:
        """`earlier` is what another process has stored of the same ranks."""
        self._pool = pool
        self._startup = startup

        # What has been stored
        self.timeline = Timeline(len(ledger.ranks)) if earlier is None else earlier.timeline
        self.evidence = Evidence() if earlier is None else earlier.evidence
        self._surveyor = Surveyor(ledger, startup, self.timeline)
        self._archive = Archive(self.timeline)
        self.stores = self._archive.stores
        if earlier is not None:
            self.stores.update(earlier.stores)
        self.cut_short = 0  # the cell whose automatic points a `resume` may still need
        self.in_progress = 0  # the cell that is running, or is between two retries
        self.stopped_at_safe_point = 0 if earlier is None else earlier.stopped_at_safe_point  # the last such cell
        # This is called before the stores' files change, and after the timeline has.
        self.on_change: Callable[[], None] = lambda: None
        self.sources = self._archive.sources

        # What has happened since
        self.changes = 0  # counts the times that the ranks may have changed
        self.worked = 0.0  # the seconds for which cells have run
        self._state = SnapshotState.DUE
        self._atoms: set[str] | None = None  # the names that were assigned, if nothing else can have changed
        self._running: Step | None = None
        self._is_owed = False  # The next cell must wait for the snapshot, however large that is.
        self._last_activity = 0.0  # when the running cell began or was last stored, or else when the state changed
        self._marks: dict[int, int] = {}  # the ranks that wait in `nbdist.snapshot`, with their requests' numbers

        # The snapshot that is under way
        self._exchange: Exchange[None] | None = None
        self._sent: list[Pending[Any]] = []
        self._began = 0.0
        self._allowance = math.inf  # the seconds that it may take
        self._postponed_for = 0.0  # the seconds that it would have taken, if that was too long
        self._spares_points = False  # No older point gives way to it.
        self._is_forced = False  # `secure` wants it, whatever `--snapshots` says
        self._is_large = False  # between snapshots, this describes the last one
        self._survey_seconds = 0.0  # what a survey of all variables is expected to take

        # What to tell the user
        self.trouble: str | None = None  # why the latest snapshot was not kept
        self._said: set[object] = set()
        self._notes: list[str] = []

        pool.listen(s.Large, self._note_large)
        pool.listen(s.Mark, self._note_mark)

    @property
    def is_off(self) -> bool:
        return self._startup.options.snapshots == "off"

    @property
    def is_current(self) -> bool:
        return self._state is SnapshotState.CURRENT

    @property
    def is_large(self) -> bool:
        return self._is_large

    @property
    def is_under_way(self) -> bool:
        return self._exchange is not None

    @property
    def has_position(self) -> bool:
        """Whether the cell that was cut short can go on from the ranks' present state."""
        last = self.timeline.last
        has_gone_back = last.automatic is not None and last.automatic.position is not None and not last.steps
        return has_gone_back or self.stopped_at_safe_point == self.cut_short

    @property
    def running(self) -> Step | None:
        return self._running

    def _note_large(self, _rank: int, _number: int, _message: s.Large) -> None:
        self._is_large = True

    def _note_mark(self, rank: int, number: int, _message: s.Mark) -> None:
        self._marks[rank] = number

    def take_notes(self) -> list[str]:
        """Return what there is to tell the user since the last call."""
        notes = self._notes
        self._notes = []
        return notes

    # When to take a snapshot

    def begin_cell(self, step: Step) -> None:
        self._running = step
        if step.identity == self.stopped_at_safe_point:
            self.stopped_at_safe_point = 0
        self._is_owed = False
        self._last_activity = time.monotonic()

    def end_cell(self, bound: frozenset[str], read: frozenset[str], *, is_plain: bool, is_undoable: bool) -> None:
        """Note what a cell assigned and read. A plain one used only numbers and strings, and changed nothing else."""
        assert self._running is not None
        self.give_up()
        seconds = time.monotonic() - self._last_activity
        step = self._running._replace(seconds=seconds, bound=bound, read=read)
        self.worked += seconds
        self._running = None
        self._marks = {}
        if is_plain and not bound:
            return
        atoms = bound if is_plain else None
        self._become_due(step if is_undoable else None, atoms)

    def note_change(self, step: Step | None = None) -> None:
        """Call this after anything but a cell has changed the ranks' state. With a `step`, that can be undone."""
        self._become_due(step, atoms=None)

    def insist(self) -> None:
        """Have the next cell wait for the snapshot that is due, however large that is."""
        self._is_owed = True

    def _become_due(self, step: Step | None, atoms: frozenset[str] | None) -> None:
        """`atoms` are the names that were assigned, if nothing else can have changed. Only they need a survey then."""
        if atoms is not None and self._have_only_atoms_changed():
            self._atoms = (self._atoms or set()) | atoms
        else:
            self._atoms = None
        self._state = SnapshotState.DUE
        self.changes += 1
        self._last_activity = time.monotonic()
        if step is not None:
            self.timeline.last.steps.append(step)

    def _have_only_atoms_changed(self) -> bool:
        """Whether the last point holds the present state, apart from the names in `_atoms`."""
        last = self.timeline.last
        if not last.ranks:
            return False
        if self._atoms is not None:
            return True
        return self._state is SnapshotState.CURRENT and not last.steps

    def _stop_trying(self) -> None:
        if self._state is SnapshotState.DUE:
            self._state = SnapshotState.BEHIND

    def _can_begin(self) -> bool:
        return self._state is SnapshotState.DUE and self._exchange is None

    def begin_when_idle(self) -> float | None:
        """Begin the snapshot that is due. Call this while no cell runs.

        A slow one is put off for a moment, since a cell that follows at once would only have it given up. In that
        case, return the seconds after which to call again.
        """
        left = self._last_activity + THINKING - time.monotonic()
        if self._can_begin() and self._is_slow() and left > 0:
            return left
        self._begin()
        return None

    def settle(self, patience: float | None = None) -> None:
        """Free the ranks' main threads for another request: wait for the snapshot for a while, and then give it up.

        `patience` is the longest wait, in seconds. Without it, a small snapshot gets up to `LONGEST_WAIT`, and a
        large one gets a time that grows with the work that it would protect.
        """
        if patience is None and self._is_owed:
            patience = math.inf
        if patience is not None or not self._is_slow():
            self._begin()
        if self._exchange is None:
            return
        if patience is not None:
            self._pool.wait(self._is_over, patience)
        else:
            began = time.monotonic()
            patience = self._patience(began - self._began)
            if not self._pool.wait(lambda: self._is_over() or self._is_large, LONGEST_WAIT):
                self._is_large = True
            self._pool.wait(self._is_over, patience - (time.monotonic() - began))
        self.give_up()

    def finish(self) -> None:
        """Take the snapshot that is due, however long that takes. Only an interrupt or a rank's death cuts it short."""
        self.settle(math.inf)

    def take_in_pause(self, automatic: Automatic, allowance: float, *, spares_points: bool) -> float:
        """Take a snapshot while the running cell pauses.

        If it would take more than `allowance` seconds, leave it and return an estimate of them. Otherwise return 0.
        """
        assert self._running is not None
        self._allowance = allowance
        self._spares_points = spares_points
        self._postponed_for = 0.0
        try:
            self._exchange = self._mark(self._running, automatic)
            self._resume(None)
            self._pool.wait(self._is_over)
            self.give_up()
        finally:
            self._allowance = math.inf
            self._spares_points = False
        return self._postponed_for

    def _is_over(self) -> bool:
        return self._exchange is None or bool(self._pool.job.interrupts)

    def secure(self) -> bool:
        """Before state is overwritten, see that the last point holds it. Return whether it does.

        That point is taken even if snapshots are off. It may exceed `--snapshots`, and the next snapshot then drops it.
        """
        if not self.is_off:
            self.finish()
        if self._state is not SnapshotState.CURRENT:
            self.give_up()
            self._state = SnapshotState.DUE
            self._atoms = None
            self._is_forced = True
            try:
                self.finish()
            finally:
                self._is_forced = False
        self._pool.job.check()
        if self._pool.dead():
            raise Died
        return self._state is SnapshotState.CURRENT

    def _patience(self, spent: float = 0) -> float:
        """Return the seconds for which a cell waits for a large snapshot that has been under way for `spent` seconds.

        One that has run for long gets less, since it is also slow to abandon.
        """
        share = SHARE * sum(step.seconds for step in self.timeline.last.steps)
        return max(min(PATIENCE, 2 * PATIENCE - spent), share)

    def _is_slow(self) -> bool:
        """Whether the next snapshot is expected to be given up before it writes anything, and so to be in vain."""
        return self._is_large and self._atoms is None and self._survey_seconds > 2 * self._patience()

    def _begin(self) -> None:
        if not self._can_begin() or len(self._pool.alive()) != len(self._pool.processes):
            return
        if self.is_off and not self._is_forced:
            self._exchange = self._switch_off()
        else:
            self._exchange = self._take()
        self._began = time.monotonic()
        self._resume(None)

    # Driving the exchange

    def advance(self) -> None:
        """Move the snapshot on, if the ranks have answered. Call this after any news from them."""
        if self._exchange is not None and self._pool.dead(pending.rank for pending in self._sent):
            self.give_up()
        while self._exchange is not None and all(pending.reply is not None for pending in self._sent):
            self._resume({pending.rank: pending.reply for pending in self._sent})
        if self._marks and self._exchange is None:
            self._serve_marks()

    def _serve_marks(self) -> None:
        """Take a snapshot once all ranks wait in `nbdist.snapshot()`. Let them go on if there cannot be one."""
        if len(self._marks) == len(self._pool.processes) and self._running is not None and not self.is_off:
            self._exchange = self._mark(self._running)
            self._resume(None)
        elif self.is_off or self._pool.job.over:
            self._release_marks()

    def _release_marks(self) -> None:
        while self._marks:
            self._pool.reply(*self._marks.popitem(), m.Verdict(go=True))

    def _resume(self, replies: Any) -> None:
        """Give the exchange its replies, and send the requests that it yields next."""
        assert self._exchange is not None
        try:
            requests = self._exchange.send(replies)
            while not requests:
                requests = self._exchange.send({})
            if any(isinstance(request, s.Prune | s.Write) for request in requests.values()):
                self.on_change()
            self._sent = [self._pool.send(rank, request) for rank, request in requests.items()]
        except BaseException as end:
            self._exchange = None
            self._sent = []
            if not isinstance(end, StopIteration):
                self._stop_trying()
                raise
            self.on_change()

    def give_up(self) -> None:
        """Stop the snapshot that is under way, if there is one. It stays due."""
        exchange = self._exchange
        if exchange is None:
            return
        _log.debug("The snapshot is given up.")
        for pending in self._sent:
            if pending.reply is None and pending.role == m.MAIN:
                self._pool.tell(pending.rank, s.Abandon(pending.number))
            self._pool.forget(pending)
        self._exchange = None
        self._sent = []
        exchange.close()

    # The exchanges

    def _switch_off(self) -> Exchange[None]:
        """Forget all points, and delete their files."""
        self.timeline.points = [Point({}, steps=self.timeline.last.steps[-1:])]
        self.timeline.undone = []
        self._state = SnapshotState.BEHIND
        yield from self._archive.tidy()

    def _mark(self, running: Step, automatic: Automatic | None = None) -> Exchange[None]:
        """Take a snapshot inside a cell. The part of the cell that has run counts as a step before the new point."""
        last = self.timeline.last
        steps = last.steps
        so_far = running._replace(seconds=time.monotonic() - self._last_activity)
        steps.append(so_far)
        try:
            self._atoms = None
            yield from self._take(running, automatic)
        finally:
            if last is self.timeline.last:  # no point was added
                steps.remove(so_far)
            else:
                self.changes += 1
                self.worked += so_far.seconds
                self._last_activity = time.monotonic()
            self._pool.job.note(*self.take_notes())
            self._release_marks()

    def _take(self, inside: Step | None = None, automatic: Automatic | None = None) -> Exchange[None]:
        """Survey the ranks, and store the result as a new point. `inside` is the running cell, if there is one."""
        atoms = frozenset(self._atoms or ())
        try:
            point, room = yield from self._survey(atoms, inside)
            if not atoms:
                self._name_unstored(point.ranks.values())
            yield from self._archive.store(point, room)
            point.automatic = automatic
            self._add(point)
        except Postponed as postponed:
            self._postponed_for = postponed.seconds
        except NotKept as failure:
            self._fall_short(failure.subject, failure.trouble)
            yield from self._archive.tidy()  # Or a full disk would stay full.

    def _survey(self, atoms: frozenset[str], inside: Step | None) -> Exchange[tuple[Point, Room]]:
        """Return the new point, and the room that it has. Raises NotKept."""
        is_timed = not atoms and not inside
        try:
            weights = yield from self._surveyor.weigh(atoms, inside)
            if not atoms:
                self._is_large = any(weight.is_large for weight in weights.values())
            room = self._room(min(weight.room for weight in weights.values()))
            self._archive.take_stock(weights)
            self._archive.check_room(weights.values(), room)
            expected = self._archive.new_bytes / WRITING_SPEED
            if expected > self._allowance:
                raise Postponed(expected)
            point = yield from self._surveyor.finish(weights, atoms, inside)
        except GeneratorExit:
            if is_timed:  # All that is known is that it would have taken longer than this.
                self._survey_seconds = max(self._survey_seconds, 1.5 * (time.monotonic() - self._began))
            raise
        if is_timed:
            self._survey_seconds = time.monotonic() - self._began
        return point, room

    def _room(self, safe: int) -> Room:
        """`safe` is what the ranks say that a store can take."""
        option = self._startup.options.snapshots
        if isinstance(option, int) and not self._is_forced:
            return Room(option, may_drop_points=not self._spares_points)
        return Room(safe, may_drop_points=not (self._is_forced or self._spares_points))

    def _add(self, point: Point) -> None:
        last = self.timeline.last
        assigned = {name for step in last.steps for name in step.bound}
        self.evidence.learn(list(last.records().values()), list(point.records().values()), assigned)
        self._surveyor.note_kept(point, assigned)
        self.timeline.add(point)
        self.timeline.drop_automatic([self.cut_short, self.in_progress])
        self.trouble = None
        self._atoms = None
        if self._running is None:
            self._state = SnapshotState.CURRENT
        else:
            self._state = SnapshotState.BEHIND

    # What to tell the user

    def _fall_short(self, subject: str, trouble: str) -> None:
        """Note that this snapshot cannot be kept. The user hears of each `subject` only once."""
        _log.debug("The snapshot is not kept. %s", trouble)
        self._stop_trying()
        self._atoms = None
        self.trouble = trouble
        if not self._is_forced:
            self._once(subject, f"Later work has no snapshot for `undo` or a crash to go back to. {trouble}")

    def _name_unstored(self, states: Iterable[RankState]) -> None:
        """Tell the user, once for each, of the objects that cannot be stored."""
        unstored: dict[str, str] = {}
        for state in states:
            for name, record in state.records.items():
                if state.is_written(name):
                    unstored |= {path: why for path, why in record.unstored.items() if path not in self._said}
        self._said.update(unstored)
        if (parts := restoring.described(unstored)) and not self.is_off:
            self._notes.append(f"Snapshots leave out {parts}.")

    def _once(self, subject: object, note: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._notes.append(note)
