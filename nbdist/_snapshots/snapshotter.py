"""Takes a snapshot after each cell, while the user thinks.

The next cell waits for a small one, for up to `LONGEST_WAIT`, so that cells give the same result however quickly they
follow each other. A large one is given up if the cell would wait too long. The ranks say whether theirs is large.

A point is one snapshot of all ranks, and a step is a cell that ran after it. In a survey, a rank describes each
variable as a record, which lists the chunks of its bytes by hash. A store is a machine's folder for those chunks.
"""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import count
from typing import Any

from .._base import text
from .._collectives.groups import merge_groups
from .._pool.pool import Died, Pending, Pool
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Sources
from .._variables.ledger import Ledger
from . import restoring
from .evidence import Evidence
from .points import MOST_POINTS, Point, RankState, Step, Timeline, survey_of, thinned
from .stores import Files, Store

_log = logging.getLogger(__name__)

PATIENCE = 0.04  # seconds for which a cell waits for a large snapshot
SHARE = 0.05  # or, if that is longer, it waits for this share of the run time that no snapshot covers yet
LONGEST_WAIT = 5.0  # seconds, after which a snapshot counts as large whatever its size
THINKING = 0.3  # seconds of idleness before a slow snapshot begins, since a cell that came at once would abort it

# A conversation with the ranks that never blocks the thread. It yields requests by rank, and is sent the replies.
Exchange = Generator[dict[int, m.Request[Any]], dict[int, Any], None]


class SnapshotState(Enum):
    """How the last point of the timeline relates to what the ranks hold now."""

    DUE = auto()  # the ranks may have changed since, and a snapshot is to be taken or is under way
    CURRENT = auto()  # the last point holds what the ranks held when they were last idle
    BEHIND = auto()  # it does not, and no snapshot is tried until the next change


class Snapshotter:
    """Decides when to take a snapshot, takes it, and keeps the timeline.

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
    | any     | `nbdist.snapshot()` keeps a point inside a cell, which runs on | BEHIND  |
    | BEHIND  | `secure` forces a snapshot                                     | DUE     |

    A snapshot is an `Exchange`, of which at most one is under way. It begins only in the state DUE, or when all ranks
    wait in `nbdist.snapshot()`. The ranks first survey their variables, and then write the chunks that are new.
    """

    def __init__(self, pool: Pool, ledger: Ledger, startup: Startup) -> None:
        self._pool = pool
        self._ledger = ledger
        self._startup = startup

        # What has been stored
        self.timeline = Timeline(len(ledger.ranks))
        self.stores: dict[str, Store] = {}
        self.evidence = Evidence()
        self._store_ranks: dict[str, int] = {}  # for each store, a rank that can delete its files
        self._surveys = count(1)
        self._unstored: tuple[Point, Point] | None = None  # the last point, and a later survey that was not written

        # What has happened since
        self._state = SnapshotState.DUE
        self._atoms: set[str] | None = None  # the names that were assigned, if nothing else can have changed
        self._running: Step | None = None
        self._last_activity = 0.0  # when the running cell began or was last stored, or else when the state changed
        self._marks: dict[int, int] = {}  # the ranks that wait in `nbdist.snapshot`, with their requests' numbers

        # The snapshot that is under way
        self._exchange: Exchange | None = None
        self._sent: list[Pending[Any]] = []
        self._began = 0.0
        self._is_forced = False  # `secure` wants it, whatever `--snapshots` says
        self._is_large = False  # between snapshots, this describes the last one
        self._expected_seconds = 0.0  # for a snapshot of all variables

        # What to tell the user
        self.trouble: str | None = None  # why the latest snapshot was not kept
        self._said: set[object] = set()
        self._notes: list[str] = []

        pool.listen(s.Large, self._note_large)
        pool.listen(s.Mark, self._note_mark)

    @property
    def is_off(self) -> bool:
        return self._startup.options.snapshots == "off"

    def _note_large(self, _rank: int, _number: int, _message: s.Large) -> None:
        self._is_large = True

    def _note_mark(self, rank: int, number: int, _message: s.Mark) -> None:
        self._marks[rank] = number

    def sources(self, store: str, chunks: Iterable[int]) -> Sources:
        """Say where these chunks lie in a store. Those that it lacks are left out."""
        places = self.stores[store].places if store in self.stores else {}
        return Sources({chunk: places[chunk] for chunk in chunks if chunk in places})

    def take_notes(self) -> list[str]:
        """Return what there is to tell the user since the last call."""
        notes = self._notes
        self._notes = []
        return notes

    # When to take a snapshot

    def begin_cell(self, step: Step) -> None:
        self._running = step
        self._last_activity = time.monotonic()

    def end_cell(self, bound: frozenset[str], read: frozenset[str], *, is_plain: bool, is_undoable: bool) -> None:
        """Note what a cell assigned and read. A plain one used only numbers and strings, and changed nothing else."""
        assert self._running is not None
        self.give_up()
        seconds = time.monotonic() - self._last_activity
        step = self._running._replace(seconds=seconds, bound=bound, read=read)
        self._running = None
        self._marks = {}
        if is_plain and not bound:
            return
        atoms = bound if is_plain else None
        self._become_due(step if is_undoable else None, atoms)

    def note_change(self, step: Step | None = None) -> None:
        """Call this after anything but a cell has changed the ranks' state. With a `step`, that can be undone."""
        self._become_due(step, atoms=None)

    def _become_due(self, step: Step | None, atoms: frozenset[str] | None) -> None:
        """`atoms` are the names that were assigned, if nothing else can have changed. Only they need a survey then."""
        if atoms is not None and self._have_only_atoms_changed():
            self._atoms = (self._atoms or set()) | atoms
        else:
            self._atoms = None
        self._state = SnapshotState.DUE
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
        """Whether the next snapshot is expected to take much longer than a cell would wait."""
        return self._is_large and self._atoms is None and self._expected_seconds > 2 * self._patience()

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
            self._sent = [self._pool.send(rank, request) for rank, request in requests.items()]
        except BaseException as end:
            self._exchange = None
            self._sent = []
            if not isinstance(end, StopIteration):
                self._stop_trying()
                raise

    def give_up(self) -> None:
        """Stop the snapshot that is under way, if there is one. It stays due."""
        exchange = self._exchange
        if exchange is None:
            return
        _log.debug("The snapshot is given up.")
        if self._running is None and self._atoms is None:
            # All that is known is that it would have taken longer than this.
            self._expected_seconds = max(self._expected_seconds, 1.5 * (time.monotonic() - self._began))
        for pending in self._sent:
            if pending.reply is None and pending.role == m.MAIN:
                self._pool.tell(pending.rank, s.Abandon(pending.number))
            self._pool.forget(pending)
        self._exchange = None
        self._sent = []
        exchange.close()

    # The exchanges

    def _switch_off(self) -> Exchange:
        """Forget all points, and delete their files."""
        self.timeline.points = [Point({}, steps=self.timeline.last.steps[-1:])]
        self.timeline.undone = []
        self._state = SnapshotState.BEHIND
        for store in self.stores.values():
            store.keep_only(frozenset())
        yield from self._prune(self.stores)

    def _prune(self, names: Iterable[str]) -> Exchange:
        """Have the garbage of these stores removed, and wait until it is gone."""
        stores = {self._store_ranks[name]: self.stores[name] for name in names if self.stores[name].garbage}
        yield {rank: s.Prune(list(store.garbage)) for rank, store in stores.items()}
        for store in stores.values():
            store.garbage.clear()

    def _mark(self, running: Step) -> Exchange:
        """Take a snapshot inside a cell. The part of the cell that has run counts as a step before the new point."""
        steps = self.timeline.last.steps
        so_far = running._replace(seconds=time.monotonic() - self._last_activity)
        steps.append(so_far)
        try:
            self._atoms = None
            yield from self._take(running)
        finally:
            if steps is self.timeline.last.steps:  # no point was added
                steps.remove(so_far)
            else:
                self._last_activity = time.monotonic()
            self._pool.job.note(*self.take_notes())
            self._release_marks()

    def _take(self, inside: Step | None = None) -> Exchange:
        """Survey the ranks, and store the result as a new point. `inside` is the running cell, if there is one."""
        last = self.timeline.last
        atoms = frozenset(self._atoms or ())
        number = next(self._surveys)
        _log.debug("Snapshot %s begins, of %s variables.", number, len(atoms) or "all")
        answers = yield self._surveys_for(atoms, number, in_cell=inside is not None)
        if self._has_failed(answers, "taken"):
            return
        manifests: dict[int, s.Manifest] = dict(sorted(answers.items()))
        states = self._states_of(manifests, atoms, number, inside)
        groups = merge_groups(self._startup.default_group(), [manifest.groups for manifest in manifests.values()])
        names_used = max(manifest.names_used for manifest in manifests.values())
        point = Point(ranks=states, groups=groups, names_used=names_used, inside=inside)
        if atoms:
            point.atoms = last.atoms | atoms
            point.whole_files = last.whole_files if last.atoms else last.files
        else:
            self._drop_steps_without_effect(states, inside)
            self._is_large = any(manifest.is_large for manifest in manifests.values())
        # By store and rank, this has the size of each chunk of the point. A store picks out those that it lacks.
        fresh: dict[str, dict[int, dict[int, int]]] = {}
        for rank, state in states.items():
            self._store_ranks[state.store] = rank
            fresh.setdefault(state.store, {})[rank] = state.chunks(point.atoms)
        yield from self._store(point, fresh, min(manifest.room for manifest in manifests.values()))
        if not atoms and not inside:
            self._expected_seconds = time.monotonic() - self._began
        if not atoms:
            self._name_unstored(states.values())

    def _drop_steps_without_effect(self, states: dict[int, RankState], inside: Step | None) -> None:
        """If this survey equals the last one that was not stored, the cells in between changed nothing.

        They are taken off the last point's steps, so that `undo` does not count them.
        """
        last = self.timeline.last
        if inside is not None:
            self._unstored = None
            return
        if self._unstored is not None:
            after, then = self._unstored
            if after is last and then.has_variables_of(states):
                last.steps[:] = [step for step in last.steps if step in then.steps]
        self._unstored = last, Point(states, steps=list(last.steps))

    def _surveys_for(self, atoms: frozenset[str], number: int, *, in_cell: bool) -> dict[int, m.Request[Any]]:
        """Make each rank's request. If only these atoms were assigned, nothing else is looked at."""
        ranks = self._ledger.ranks
        if atoms:
            return dict.fromkeys(range(len(ranks)), s.Survey(atoms, whole=False))
        remembered = frozenset(state.survey for point in self.timeline.all_points() for state in point.ranks.values())
        return {
            rank: survey_of(holdings, in_cell=in_cell, number=number, remembered=remembered)
            for rank, holdings in enumerate(ranks)
        }

    def _states_of(
        self, manifests: Mapping[int, s.Manifest], atoms: frozenset[str], number: int, inside: Step | None
    ) -> dict[int, RankState]:
        """Turn the ranks' answers into states. A survey of atoms is completed with the last point's other records."""
        ledger = self._ledger
        if inside is None:
            states = restoring.states_of(manifests, ledger)
        else:
            states = {rank: RankState.of(manifests[rank], ledger.ranks[rank], ledger.now) for rank in manifests}
        for rank, state in states.items():
            if atoms:
                old = self.timeline.last.ranks[rank]
                records = {name: record for name, record in old.records.items() if name not in atoms} | state.records
                states[rank] = state._replace(records=records, twins=old.twins, survey=old.survey)
            else:
                states[rank] = state._replace(records=self._sharing_tables(state.records, rank), survey=number)
        return states

    def _sharing_tables(self, records: dict[str, s.VariableRecord], rank: int) -> dict[str, s.VariableRecord]:
        """A model's tables of parts are large and seldom change, so the points share them."""
        earlier = self.timeline.last.records().get(rank, {})
        shared = {}
        for name, record in records.items():
            old = earlier.get(name)
            if old is not None and old.graph == record.graph and (old.ties, old.uses) == (record.ties, record.uses):
                record = record._replace(digests=old.digests, ties=old.ties, uses=old.uses)
            shared[name] = record
        return shared

    def _store(self, point: Point, fresh: dict[str, dict[int, dict[int, int]]], room: int) -> Exchange:
        """Make room for a point, have the ranks write its new chunks, and add it to the timeline.

        `fresh` has the point's chunks with their sizes, by store and by rank. `room` is in bytes, for each store.
        """
        option = self._startup.options.snapshots
        if isinstance(option, int) and not self._is_forced:
            room = option
        stores = {name: self.stores.setdefault(name, Store()) for name in fresh}
        plans = {name: stores[name].plan(fresh[name]) for name in stores}
        files = {name: _files_in(plan) for name, plan in plans.items()}
        added = {name: sum(sum(file.values()) for file in files[name].values()) for name in stores}
        for name, store in stores.items():
            found = store.files_of(chunk for own in fresh[name].values() for chunk in own)
            point.files[name] = found.union(point.whole_files.get(name, ()))

        def needed(points: Sequence[Point], name: str) -> frozenset[str]:
            """The files of a store that these points and the new one use."""
            return frozenset[str]().union(*(other.files.get(name, ()) for other in (*points, point)))

        def size(points: Sequence[Point]) -> int:
            """The bytes that the fullest store would hold, with these points and the new one."""
            return max(store.size(needed(points, name)) + added[name] for name, store in stores.items())

        if not self._make_room(size, room):
            return
        kept = self.timeline.all_points()
        for name, store in stores.items():
            store.keep_only(needed(kept, name))
        _log.debug("The snapshot has %s new bytes to write, and a store may hold %s.", sum(added.values()), room)
        yield from self._prune(name for name, store in stores.items() if store.must_prune(room - added[name]))
        written = False
        try:
            answers = yield _writes(plans.values())
            written = not self._has_failed(answers, "written")
        finally:
            for name, store in stores.items():
                if written:
                    store.add(files[name])
                else:
                    store.discard(files[name])
                point.files[name] |= files[name].keys()
        if written:
            self._add(point)
            _log.debug("The snapshot is kept. It added %s bytes.", sum(added.values()))
        else:  # delete what was written in part, or a full disk would stay full
            yield from self._prune(stores)

    def _make_room(self, size: Callable[[Sequence[Point]], int], room: int) -> bool:
        """Thin out older points, then drop what `redo` needs, until the new one fits. Return whether it does."""
        timeline = self.timeline
        if self._is_forced:
            return size(timeline.all_points()) <= room
        if size([timeline.last]) > room:
            self._note_lack_of_room(size([timeline.last]), room)
            return False
        while len(timeline.points) > MOST_POINTS or size(timeline.all_points()) > room:
            if len(timeline.points) > 1:
                timeline.points = thinned(timeline.points)
            else:
                del timeline.undone[0]
        return True

    def _add(self, point: Point) -> None:
        last = self.timeline.last
        assigned = {name for step in last.steps for name in step.bound}
        self.evidence.learn(list(last.records().values()), list(point.records().values()), assigned)
        self._tell_what_changed(last, point, assigned)
        self.timeline.add(point)
        self._unstored = None
        self.trouble = None
        self._atoms = None
        if self._running is None:
            self._state = SnapshotState.CURRENT
        else:
            self._state = SnapshotState.BEHIND

    def _tell_what_changed(self, last: Point, point: Point, assigned: set[str]) -> None:
        """The ledger knows of assignments. Only snapshots show whether a rank changed its own object in place."""
        stored: set[str] = set()
        changed: set[str] = set()
        earlier = last.records()
        for rank, records in point.records().items():
            for name, record in records.items():
                old = earlier.get(rank, {}).get(name)
                if old is not None:
                    stored.add(name)
                    if old.content != record.content:
                        changed.add(name)
        ledger = self._ledger
        # An assignment counts by itself, unless the notebook has pulled the value since. A later cell that only read
        # the variable is in `stale.used`, and may have changed it again.
        changed_by_cells = (changed - assigned) | (changed & ledger.stale.used)
        if last.steps:
            ledger.stale.note_snapshot(set(filter(ledger.is_ranks_work, changed_by_cells)), stored)

    def _has_failed(self, answers: Mapping[int, object], verb: str) -> bool:
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                cause = text.shorten(f"{answer.kind}: {answer.message}", 200)
                self._fall_short(verb, f"A snapshot could not be {verb} on rank {rank} ({cause}).")
                return True
        return False

    def _note_lack_of_room(self, size: int, room: int) -> None:
        self._fall_short(
            "room",
            f"A snapshot and the one before it would take {text.size(size)}, and they may take {text.size(room)}. "
            f"To allow that, run `%distributed start --snapshots {math.ceil(1.1 * size / (1 << 20))}MiB`.",
        )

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


def _files_in(plan: Mapping[int, Files]) -> Files:
    """Return the files of a store's plan, whichever rank writes them."""
    files: Files = {}
    for own in plan.values():
        files |= own
    return files


def _writes(plans: Iterable[Mapping[int, Files]]) -> dict[int, m.Request[Any]]:
    """Turn the stores' plans, which say which rank writes which files, into requests."""
    requests: dict[int, m.Request[Any]] = {}
    for plan in plans:
        for rank, files in plan.items():
            requests[rank] = s.Write({name: list(chunks) for name, chunks in files.items()})
    return requests
