"""One set of ranks, and the course of a cell on them: send, run, watch, mend, fetch."""

from __future__ import annotations

import gc
import sys
from collections import deque
from dataclasses import replace
from itertools import count

from .._base.errors import BadOption, RankCrashed, RankError, TransferError
from .._environment.options import Options
from .._environment.placement import Placement
from .._pool.job import Code, Outcome, Request, Values
from .._pool.pool import Crew, Died
from .._pool.startup import Setting
from .._protocol import messages as m
from .._protocol import progress
from .._protocol.spill import Parcel, Spill
from .._protocol.traffic import Traffic
from .._serialize import definitions, pickling
from .._variables import fetch, notebook_objects, shipment
from .._variables.ledger import RANK_NAMES, Ledger
from .._variables.sync import Sync
from .._wire.profiles import Profile
from . import diagnosis, reports, tasks
from .record import Record
from .repair import Mechanic
from .watch import Watch

_serials = count(1)  # one sequence for all worlds, since a cell's source is filed under its serial


class Runner:
    def __init__(self, crew: Crew, where: Placement, options: Options) -> None:
        self.crew, self.setting = crew, Setting(crew, where, options)
        self.usable = True
        self._late: deque[tuple[int | None, progress.Event]] = deque(maxlen=200)
        self._noted: set[object] = set()
        self._in_step: dict[int, Traffic] = {}  # the last that was found to match
        self.ledger = Ledger(where.size)
        if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
        crew.gather()
        self._mechanic = Mechanic(crew, self.ledger, self.setting)
        self._mechanic.start()

    def keep_for_later(self, rank: int | None, event: progress.Event) -> None:
        """What the ranks' threads print between cells shows with the next one."""
        self._late.append((rank, event))

    def run(self, request: Request) -> Outcome:
        crew = self.crew
        crew.job.sink(None, progress.Began({rank: self.setting.seats[rank].device for rank in request.ranks}))
        while self._late:
            crew.job.sink(*self._late.popleft())
        crew.poll(0)
        record, moment = None, "before the cell ran"
        try:
            if crew.dead():
                raise Died
            if self._mechanic.apart:
                self._reunite(request.ranks)
            record, moment = self._execute(request), "after the cell ran"
            outcome = Outcome(
                self.ledger.source, fetch.results({r: one.value for r, one in record.finished.items() if one.value})
            )
            outcome.profiles = {r: self._profile(r, one.profile) for r, one in record.finished.items() if one.profile}
            if request.pull:
                outcome.pulled = fetch.variables(crew, request.pull, request.pull_from)
            for name in set(request.pull) & set(request.gives):
                self.ledger.disown(name)
            return outcome
        except Died:
            pass
        except fetch.Missing as missing:
            hint = self.ledger.explain_missing(missing.rank, missing.name, request.namespace)
            raise TransferError(f"rank {missing.rank} has no variable `{missing.name}`. {hint or ''}".strip()) from None
        finally:
            if record is not None:
                record.discard()
        raise self._fail(Record(request.ranks), request, [f"That happened {moment}."])

    def _reunite(self, ranks: tuple[int, ...]) -> None:
        """The world has no process group. A cell for some ranks can do without one, to rescue their variables."""
        crew = self.crew
        rescue = len(ranks) < self.setting.placement.size and crew.down.isdisjoint(ranks)
        if not rescue and crew.launcher.absent() and crew.launcher.expects_return():
            crew.gather()
        if crew.dead():
            raise Died
        if rescue and crew.down:
            return
        lines = self._mend(True)
        if not self.usable or (self._mechanic.apart and not rescue):
            raise RankCrashed("\n".join(["the cell did not run.", *lines]), min(crew.down, default=0))
        for line in lines if not self._mechanic.apart else ():
            crew.job.note(line)

    def _mend(self, rebuild: bool) -> list[str]:
        try:
            return self._mechanic.mend(rebuild)
        except (RankCrashed, BadOption, KeyboardInterrupt) as failure:
            self.usable = False
            return [f"The ranks are gone, and the next cell starts new ones: {failure}"]

    def _profile(self, rank: int, parcel: Parcel) -> Profile:
        profile: Profile = pickling.take(parcel)
        return replace(profile, origin=profile.origin - round(self.crew.launcher.skew(rank) * 1e9))

    def _execute(self, request: Request) -> Record:
        """Raises the cell's error, if it has one."""
        crew, spill, serial = self.crew, self.setting.spill(), next(_serials)
        self.setting.follow(request.ranks)
        packed = request.packed.spilled(spill) if request.packed else tasks.pack(request, spill)
        try:
            with notebook_objects.lock:
                sync, preambles = self._send_variables(request, packed, spill)
            if isinstance(request.task, Code):
                definitions.remember_source(definitions.cell_filename(serial), request.task.label, request.task.python)
            profiled = request.ranks if request.profile else ()
            crew.job.begun.set()
            runs = {
                rank: m.Run(
                    serial,
                    packed.by_rank[rank],
                    preambles[rank],
                    spill.threshold,
                    request.keep,
                    request.check,
                    profiled,
                )
                for rank in request.ranks
            }
            record = Watch(crew, runs, request.timeout, self.setting.options.isolation).run()
        finally:
            packed.discard()
        with notebook_objects.lock:
            for rank in request.ranks:
                if rank not in record.finished:
                    self.ledger.record(rank, _presumed(request, record), frozenset(), request.namespace)
                elif not record.finished[rank].committed:
                    self.ledger.distrust(rank)
                else:
                    assigned = frozenset() if rank in record.failures else _assigned(request, rank)
                    sync.record(rank, record.finished[rank].writes, assigned)
        for note in dict.fromkeys(note for finished in record.finished.values() for note in finished.notes):
            crew.job.note(note)
        record.clash = record.clash or self._find_clash(record)
        if record.failures or record.clash or record.stuck or record.stopped or crew.dead():
            record.discard()
            raise self._fail(record, request, [])
        return record

    def _send_variables(
        self, request: Request, packed: tasks.Tasks, spill: Spill
    ) -> tuple[Sync, dict[int, m.Preamble]]:
        if not request.namespace.quiet:
            notebook_objects.sweep()
        self.ledger.observe(request.namespace)
        sync = Sync(self.ledger, self.crew, request, spill)
        demand, reads = sync.demand, dict.fromkeys(request.push, frozenset[str]())
        assigned: frozenset[str] = frozenset()
        if isinstance(request.task, Code):
            reads, assigned = request.task.cell.reads | reads, request.task.cell.assigned
            demand.attributes |= request.task.cell.attributes
        # What is pulled must be current too, but what the ranks made is never overwritten on its way home.
        pulled = {name for name in set(request.pull) - assigned if not self.ledger.is_written(name, request.pull_from)}
        demand.read(dict.fromkeys(pulled, frozenset[str]()) | reads)
        needed = demand.need(packed.definitions)
        demand.complete()
        self._note_surprises(request, demand.names.keys() & RANK_NAMES)
        return sync, sync.prepare(needed)

    def _note_surprises(self, request: Request, rank_names: set[str]) -> None:
        """Say once what the notebook has, and the ranks do not take from it."""
        values, rank = request.namespace.values, request.ranks[0]
        own = {
            "rank": rank,
            "local_rank": self.setting.seats[rank].local_rank,
            "world_size": self.setting.placement.size,
            "device": self.setting.seats[rank].device,
        }
        for name in sorted((rank_names & values.keys()) - self._noted):
            if str(values[name]) != str(own[name]) or (name.endswith("rank") and self.setting.placement.size > 1):
                self._noted.add(name)
                self.crew.job.note(f"The notebook's `{name}` is not sent: each rank has its own.")
        seed = getattr(sys.modules.get("torch"), "initial_seed", lambda: 1 << 63)()
        if seed < 1 << 32 and "seed" not in self._noted:  # a seed from the system has 64 bits
            self._noted.add("seed")
            self.crew.job.note(
                "The notebook's torch seed does not reach the ranks. To seed them, call torch.manual_seed there."
            )

    def _find_clash(self, record: Record) -> diagnosis.Clash | None:
        crew = self.crew
        if record.stuck or self._mechanic.apart:
            return None
        traffic = {rank: member.traffic for rank, member in crew.members.items()}
        if traffic == self._in_step or (clash := diagnosis.out_of_step(traffic)) is None:
            self._in_step = traffic
            return None
        if crew.dead() and None in clash.calls.values():  # a dead rank's counts are old
            return None
        record.severed = True
        detailed = crew.consult(crew.alive(), m.Probe(traces=True)) if not record.failures else {}
        traffic |= {rank: replace(traffic[rank], recent=one.traffic.recent) for rank, one in detailed.items()}
        return diagnosis.out_of_step(traffic) or clash

    def _fail(self, record: Record, request: Request, aftermath: list[str]) -> BaseException:
        crew = self.crew
        dead = {rank: crew.members[rank] for rank in crew.dead()}
        if record.intrusion and self.setting.options.isolation == "kill":
            self.usable = False
            return RankError(f"{record.intrusion}, so the ranks were ended, and their variables are gone.")
        for rank, failure in record.failures.items():
            if failure.unloadable and not dead and not record.severed:
                return shipment.cannot_unpickle(
                    tasks.named_parts(request, rank), failure.message, crew, rank, self.setting.spill()
                )
        missing = {rank: failure.missing_name for rank, failure in record.failures.items() if failure.missing_name}
        hints = [self.ledger.explain_missing(rank, name, request.namespace) for rank, name in sorted(missing.items())]
        traffic = {rank: member.traffic for rank, member in crew.members.items()}
        damaged = any(failure.from_group and failure.kind != "Refused" for failure in record.failures.values())
        aftermath += self._mend(record.severed or damaged or diagnosis.out_of_step(traffic) is not None)
        return reports.error(record, dead, list(filter(None, hints))[:1], aftermath, request.timeout)


def _assigned(request: Request, rank: int) -> frozenset[str]:
    if isinstance(request.task, Values):
        return frozenset(request.task.by_rank[rank])
    return request.task.cell.assigned if isinstance(request.task, Code) else frozenset()


def _presumed(request: Request, record: Record) -> m.Writes:
    """What a rank may have written before it died in this cell: what the code assigns, and what the others wrote."""
    others = [finished.writes for finished in record.finished.values()]
    bound: dict[str, str | None] = dict.fromkeys(request.task.cell.stores if isinstance(request.task, Code) else ())
    for writes in others:
        bound |= writes.bound
    return m.Writes(bound, frozenset(), (), tuple({name for writes in others for name in writes.edited}))
