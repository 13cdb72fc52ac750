"""Takes a snapshot after each cell, while the user thinks.

The next cell always waits for a small one, so that cells give the same result however quickly they follow each other.
A large one is given up if the cell would wait too long.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from .._base import text
from .._collectives.groups import merge_groups
from .._pool.pool import Died, Pending, Pool
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._variables.ledger import Ledger
from . import restoring
from .evidence import Evidence
from .points import MOST_POINTS, Point, RankState, Step, Timeline, survey_of, thinned
from .stores import Files, Store

PATIENCE, SHARE = 0.04, 0.05  # a cell waits for so many seconds, or for this share of the work that is unprotected
LONGEST_WAIT = 5.0  # seconds, after which a snapshot counts as large whatever its size
THINKING = 0.3  # seconds of rest before a snapshot begins that the next cell would not wait for

Exchange = Generator[dict[int, m.Request[Any]], dict[int, Any], None]


class Snapshotter:
    def __init__(self, pool: Pool, ledger: Ledger, startup: Startup) -> None:
        self._pool, self._ledger, self._startup = pool, ledger, startup
        self.timeline = Timeline(len(ledger.ranks))
        self.stores: dict[str, Store] = {}
        self.evidence = Evidence()
        self.trouble: str | None = None  # why the latest snapshot was not kept
        self._due = True
        self._is_large = False  # the snapshot that is under way, or else the last one
        self._is_forced = False
        self._is_current = False  # the last point holds the present state
        self._surveys = count(1)
        self._unstored: tuple[Point, Point] | None = None  # the last point, and the latest survey after it
        self._atoms: set[str] | None = None  # all that has changed since the last point, if that is known
        self._holders: dict[str, int] = {}  # a rank for each store
        self._exchange: Exchange | None = None
        self._sent: list[Pending[Any]] = []
        self._estimate = self._began = self._rested = 0.0
        self._running: Step | None = None
        self._marks: dict[int, int] = {}  # the ranks that wait in `nbdist.snapshot`, with their questions' numbers
        self._said: set[object] = set()
        self._notes: list[str] = []
        pool.listen(s.Large, self._note_large)
        pool.listen(s.Mark, lambda rank, number, _: self._marks.__setitem__(rank, number))

    @property
    def is_off(self) -> bool:
        return self._startup.options.snapshots == "off"

    def _note_large(self, _rank: int, _number: int, _message: s.Large) -> None:
        self._is_large = True

    def sources(self, store: str, chunks: Iterable[int]) -> s.Sources:
        """Where those of these chunks lie that the store has."""
        places = self.stores[store].places if store in self.stores else {}
        return s.Sources({chunk: places[chunk] for chunk in chunks if chunk in places})

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def begin_cell(self, step: Step) -> None:
        self._running, self._rested = step, time.monotonic()

    def end_cell(self, bound: frozenset[str], read: frozenset[str], *, plain: bool, counts: bool) -> None:
        """A cell that `counts` can be undone."""
        assert self._running is not None
        self.give_up()
        step = self._running._replace(seconds=time.monotonic() - self._rested, bound=bound, read=read)
        self._running, self._marks = None, {}
        if bound or not plain:
            self.note_change(step if counts else None, bound if plain else None)

    def note_change(self, step: Step | None, atoms: frozenset[str] | None = None) -> None:
        """`atoms` are the names that were assigned, if nothing else can have changed."""
        last = self.timeline.last
        if atoms is None or (self._atoms is None and (self._due or last.steps)) or not last.ranks:
            self._atoms = None
        else:
            self._atoms = (self._atoms or set()) | atoms
        self._due, self._rested = True, time.monotonic()
        self._is_current = False
        last.steps += filter(None, [step])

    def rest(self) -> float | None:
        """While no cell runs. Return the seconds after which to call again."""
        left = self._rested + THINKING - time.monotonic()
        if self._due and self._exchange is None and self._is_slow() and left > 0:
            return left
        self._begin()
        return None

    def settle(self, patience: float | None = None) -> None:
        """Before any other request to the ranks' main threads."""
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

    def _is_over(self) -> bool:
        return self._exchange is None or bool(self._pool.job.interrupts)

    def secure(self) -> bool:
        """Before state is overwritten, see that the last point holds it. Return whether it does.

        That point may exceed `--snapshots`, and goes with the next one if it does.
        """
        if not self.is_off:
            self.settle(math.inf)
        if not self._is_current:
            self.give_up()
            self._due = self._is_forced = True
            self._atoms = None
            try:
                self.settle(math.inf)
            finally:
                self._is_forced = False
        self._pool.job.check()
        if self._pool.dead():
            raise Died
        return self._is_current

    def _patience(self, spent: float = 0) -> float:
        """A snapshot that has already `spent` long is a large one, which is also slow to abandon."""
        share = SHARE * sum(step.seconds for step in self.timeline.last.steps)
        return max(min(PATIENCE, 2 * PATIENCE - spent), share)

    def _is_slow(self) -> bool:
        return self._is_large and self._atoms is None and self._estimate > 2 * self._patience()

    def _begin(self) -> None:
        pool = self._pool
        if self._due and self._exchange is None and len(pool.alive()) == len(pool.processes):
            self._exchange = self._switch_off() if self.is_off and not self._is_forced else self._take()
            self._began = time.monotonic()
            self._resume(None)

    def advance(self) -> None:
        """After any news from the ranks."""
        if self._exchange is not None and self._pool.dead(one.rank for one in self._sent):
            self.give_up()
        while self._exchange is not None and all(one.reply is not None for one in self._sent):
            self._resume({one.rank: one.reply for one in self._sent})
        if self._marks and self._exchange is None:
            self._serve_marks()

    def _serve_marks(self) -> None:
        if len(self._marks) == len(self._pool.processes) and self._running is not None and not self.is_off:
            self._exchange = self._mark(self._running)
            self._resume(None)
        elif self.is_off or self._pool.job.over:
            self._release_marks()

    def _release_marks(self) -> None:
        while self._marks:
            self._pool.reply(*self._marks.popitem(), m.Verdict(go=True))

    def _resume(self, replies: Any) -> None:
        assert self._exchange is not None
        try:
            while not (requests := self._exchange.send(replies)):
                replies = {}
            self._sent = [self._pool.send(rank, request) for rank, request in requests.items()]
        except BaseException as end:
            self._exchange, self._sent = None, []
            if not isinstance(end, StopIteration):
                self._due = False
                raise

    def give_up(self) -> None:
        if self._exchange is None:
            return
        if self._running is None and self._atoms is None:
            self._estimate = max(self._estimate, 1.5 * (time.monotonic() - self._began))
        for one in self._sent:
            if one.reply is None and one.role == m.MAIN:
                self._pool.tell(one.rank, s.Abandon(one.number))
            self._pool.forget(one)
        exchange, self._exchange, self._sent = self._exchange, None, []
        exchange.close()

    def _switch_off(self) -> Exchange:
        self.timeline.points = [Point({}, steps=self.timeline.last.steps[-1:])]
        self.timeline.undone = []
        self._due = self._is_current = False
        holders, self._holders = self._holders, {}
        yield {holders[name]: s.Prune(self.stores.pop(name).keep_only(frozenset())) for name in holders}

    def _mark(self, running: Step) -> Exchange:
        steps = self.timeline.last.steps
        steps.append(so_far := running._replace(seconds=time.monotonic() - self._rested))
        try:
            self._atoms = None
            yield from self._take(running)
        finally:
            if steps is self.timeline.last.steps:
                steps.remove(so_far)
            else:
                self._rested = time.monotonic()
            self._pool.job.note(*self.take_notes())
            self._release_marks()

    def _take(self, inside: Step | None = None) -> Exchange:
        last = self.timeline.last
        atoms = frozenset(self._atoms or ())
        number = next(self._surveys)
        answers = yield self._surveys_for(atoms, number, in_cell=inside is not None)
        if self._has_failed(answers, "taken"):
            return
        manifests: dict[int, s.Manifest] = dict(sorted(answers.items()))
        states = self._states_of(manifests, atoms, number, inside)
        groups = merge_groups(self._startup.default_group(), [manifest.groups for manifest in manifests.values()])
        point = Point(states, groups, max(manifest.names_used for manifest in manifests.values()), inside)
        if atoms:
            point.atoms = last.atoms | atoms
            point.whole_files = last.whole_files if last.atoms else last.files
        else:
            self._drop_looks(states, inside)
            self._is_large = any(manifest.is_large for manifest in manifests.values())
        fresh: dict[str, dict[int, dict[int, int]]] = {}
        for rank, state in states.items():
            self._holders[state.store] = rank
            fresh.setdefault(state.store, {})[rank] = state.chunks(point.atoms)
        yield from self._store(point, fresh, min(manifest.room for manifest in manifests.values()))
        if not atoms and not inside:
            self._estimate = time.monotonic() - self._began
        if not atoms:
            self._name_unstored(states.values())

    def _drop_looks(self, states: dict[int, RankState], inside: Step | None) -> None:
        """A survey that found no room or no time to be stored can still show that later cells only looked."""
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
        """If only these atoms were assigned, they are all that is looked at."""
        ranks = self._ledger.ranks
        if atoms:
            return dict.fromkeys(range(len(ranks)), s.Survey(atoms, whole=False))
        remembered = frozenset(state.survey for point in self.timeline.all_points() for state in point.ranks.values())
        options = {"in_cell": in_cell, "number": number, "remembered": remembered}
        return {rank: survey_of(holdings, **options) for rank, holdings in enumerate(ranks)}  # type: ignore[arg-type]

    def _states_of(
        self, manifests: Mapping[int, s.Manifest], atoms: frozenset[str], number: int, inside: Step | None
    ) -> dict[int, RankState]:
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

    def _sharing_tables(self, records: dict[str, s.Record], rank: int) -> dict[str, s.Record]:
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
        option = self._startup.options.snapshots
        if isinstance(option, int) and not self._is_forced:
            room = option
        stores = {name: self.stores.setdefault(name, Store()) for name in fresh}
        plans = {name: stores[name].plan(fresh[name]) for name in stores}
        files: dict[str, Files] = {
            name: {file: chunks for own in plan.values() for file, chunks in own.items()}
            for name, plan in plans.items()
        }
        added = {name: sum(sum(file.values()) for file in files[name].values()) for name in stores}
        for name, store in stores.items():
            found = store.files_of(chunk for own in fresh[name].values() for chunk in own)
            point.files[name] = found.union(point.whole_files.get(name, ()))

        def needed(points: Sequence[Point], name: str) -> frozenset[str]:
            return frozenset[str]().union(*(other.files.get(name, ()) for other in (*points, point)))

        def size(points: Sequence[Point]) -> int:
            return max(store.size(needed(points, name)) + added[name] for name, store in stores.items())

        if not self._make_room(size, room):
            return
        kept = self.timeline.all_points()
        unneeded = {name: store.keep_only(needed(kept, name)) for name, store in stores.items()}
        prunes: dict[int, m.Request[Any]] = {
            self._holders[name]: s.Prune(gone) for name, gone in unneeded.items() if gone
        }
        if max(added.values()) > s.CHUNK:
            yield prunes
        else:  # so little that it need not wait for the room
            for rank, prune in prunes.items():
                self._pool.tell(rank, prune)
        written = False
        try:
            orders = {rank: own for plan in plans.values() for rank, own in plan.items()}
            answers = yield {rank: s.Write({k: list(v) for k, v in own.items()}) for rank, own in orders.items()}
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
        else:  # or a full disk would stay full
            yield {
                self._holders[name]: s.Prune(store.keep_only(needed(kept, name) - files[name].keys()))
                for name, store in stores.items()
            }

    def _make_room(self, size: Callable[[Sequence[Point]], int], room: int) -> bool:
        """Drop the oldest points, and then what `redo` needs, until the new one fits. Return whether it does."""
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
        self._due = False
        self._atoms = None
        self._is_current = self._running is None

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
        self._due, self._atoms, self.trouble = False, None, trouble
        if not self._is_forced:
            self._once(subject, f"Later work has no snapshot for `undo` or a crash to go back to. {trouble}")

    def _name_unstored(self, states: Iterable[RankState]) -> None:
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
