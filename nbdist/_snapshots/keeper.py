"""Takes a snapshot after each cell, while the user thinks, and gives it up if the next cell would wait too long."""

import math
import time
from collections.abc import Generator, Mapping
from typing import Any

from .._base import text
from .._collectives.groups import merge_groups
from .._pool.pool import Pending, Pool
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._variables.ledger import Ledger
from .points import MOST_POINTS, Point, RankState, Step, Timeline, survey_of, thinned
from .stores import Files, Store

PATIENCE, SHARE = 0.04, 0.05  # a cell waits for so many seconds, or for this share of the work that is unprotected
THINKING = 0.3  # seconds of rest before a snapshot begins that the next cell would not wait for

Exchange = Generator[dict[int, m.Request[Any]], dict[int, Any], None]


class Keeper:
    def __init__(self, pool: Pool, ledger: Ledger, startup: Startup) -> None:
        self._pool, self._ledger, self._startup = pool, ledger, startup
        self.timeline = Timeline(len(ledger.ranks))
        self.stores: dict[str, Store] = {}
        self.trouble: str | None = None  # why the latest snapshot was not kept
        self._due = True
        self._atoms: set[str] | None = None  # all that has changed since the last point, if that is known
        self._holders: dict[str, int] = {}  # a rank for each store
        self._exchange: Exchange | None = None
        self._sent: list[Pending[Any]] = []
        self._estimate = self._began = self._rested = 0.0
        self._running: Step | None = None
        self._marks: dict[int, int] = {}  # the ranks that wait in `nbdist.snapshot`, with their questions' numbers
        self._said: set[object] = set()
        self._notes: list[str] = []
        pool.listen(s.Mark, lambda rank, number, _: self._marks.__setitem__(rank, number))

    @property
    def is_off(self) -> bool:
        return self._startup.options.snapshots == "off"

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
        if self._exchange is not None:
            self._pool.wait(
                lambda: self._exchange is None or self._pool.job.interrupts,
                self._patience(time.monotonic() - self._began) if patience is None else patience,
            )
            self.give_up()

    def _patience(self, spent: float = 0) -> float:
        """A snapshot that has already `spent` long is a large one, which is also slow to abandon."""
        share = SHARE * sum(step.seconds for step in self.timeline.last.steps)
        return max(min(PATIENCE, 2 * PATIENCE - spent), share)

    def _is_slow(self) -> bool:
        return self._atoms is None and self._estimate > 2 * self._patience()

    def _begin(self) -> None:
        pool = self._pool
        if self._due and self._exchange is None and len(pool.alive()) == len(pool.processes):
            self._exchange, self._began = self._switch_off() if self.is_off else self._take(), time.monotonic()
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
        self.timeline.points, self._due = [Point({}, steps=self.timeline.last.steps[-1:])], False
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
        ledger, last = self._ledger, self.timeline.last
        atoms = self._atoms and frozenset(self._atoms)
        light = atoms and s.Survey(atoms, whole=False)
        answers = yield {rank: light or survey_of(own, in_cell=bool(inside)) for rank, own in enumerate(ledger.ranks)}
        if self._has_failed(answers, "taken"):
            return
        manifests: dict[int, s.Manifest] = answers
        fresh: dict[str, dict[int, dict[int, int]]] = {}
        states, since_whole = {}, last.atoms | atoms if atoms else frozenset[str]()
        for rank, manifest in manifests.items():
            if manifest.edited and not inside:
                ledger.note_edits(rank, m.Edits(manifest.edited, complete=False))
            states[rank] = state = RankState.of(manifest, ledger.ranks[rank], ledger.now if inside else None)
            self._holders[manifest.store] = rank
            if atoms:
                old = last.ranks[rank]
                records = {name: one for name, one in old.records.items() if name not in atoms} | state.records
                states[rank] = state._replace(records=records, refused=old.refused, twins=old.twins)
            fresh.setdefault(manifest.store, {})[rank] = states[rank].chunks(since_whole)
        groups = merge_groups(self._startup.default_group(), [one.groups for one in manifests.values()])
        point = Point(states, groups, max(one.names_used for one in manifests.values()), inside)
        if atoms:
            point.atoms, point.whole_files = since_whole, last.whole_files if last.atoms else last.files
        yield from self._store(point, fresh, min(one.room for one in manifests.values()))
        if not atoms and not inside:
            self._estimate = time.monotonic() - self._began
        self._name_unstorable(states)

    def _store(self, point: Point, fresh: dict[str, dict[int, dict[int, int]]], room: int) -> Exchange:
        option = self._startup.options.snapshots
        room = option if isinstance(option, int) else room
        stores = {name: self.stores.setdefault(name, Store()) for name in fresh}
        plans = {name: stores[name].plan(fresh[name]) for name in stores}
        files: dict[str, Files] = {
            name: {k: v for own in plan.values() for k, v in own.items()} for name, plan in plans.items()
        }
        added = {name: sum(sum(file.values()) for file in files[name].values()) for name in stores}
        for name, store in stores.items():
            found = store.files_of(chunk for own in fresh[name].values() for chunk in own)
            point.files[name] = found.union(point.whole_files.get(name, ()))

        def needed(points: list[Point], name: str) -> frozenset[str]:
            return frozenset[str]().union(*(one.files.get(name, ()) for one in (*points, point)))

        def size(points: list[Point]) -> int:
            return max(store.size(needed(points, name)) + added[name] for name, store in stores.items())

        points = self.timeline.points
        while len(points) > 1 and (len(points) > MOST_POINTS or size(points) > room):
            if size(points[-1:]) > room:
                break
            points = thinned(points)
        if size(points) > room:
            self._note_lack_of_room(size(points[-1:]), room)
            return
        self.timeline.points = points
        unneeded = {name: store.keep_only(needed(points, name)) for name, store in stores.items()}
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
                store.add(files[name]) if written else store.discard(files[name])
                point.files[name] |= files[name].keys()
        if written:
            self.timeline.points, self.trouble = self.timeline.with_point(point), None
            self._due, self._atoms = False, None
        else:  # or a full disk would stay full
            yield {
                self._holders[name]: s.Prune(store.keep_only(needed(points, name) - files[name].keys()))
                for name, store in stores.items()
            }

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
        self._once(subject, f"Later work has no snapshot for `undo` or a crash to go back to. {trouble}")

    def _name_unstorable(self, states: Mapping[int, RankState]) -> None:
        for state in states.values():
            for name, reason in state.refused.items():
                if reason and state.is_written(name):
                    self._once(("name", name), f"Snapshots leave out `{name}` ({reason}).")

    def _once(self, subject: object, note: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self._notes.append(note)
