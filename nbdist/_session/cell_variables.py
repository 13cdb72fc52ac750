"""A cell's dealings with `_variables`: what the ranks are sent before it, and what the ledger is told after it."""

from collections.abc import Mapping

from .._base import collector
from .._faults.cell_record import CellRecord
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol.spill import Spill
from .._variables import notebook_objects, parts, places, staleness
from .._variables.ledger import RANK_NAMES, Ledger
from .._variables.needs import Needs
from .._variables.sync import Sync
from .notes import Notes
from .requests import CellRequest, Code, Values
from .tasks import Tasks


class CellVariables:
    def __init__(self, pool: Pool, ledger: Ledger, notes: Notes) -> None:
        self._pool = pool
        self._ledger = ledger
        self._notes = notes

    def stage(
        self, request: CellRequest, packed: Tasks, spill: Spill, *, is_in_pause: bool = False
    ) -> tuple[Sync, dict[int, m.Preamble]]:
        """Send the ranks the notebook's values that they lack for a cell.

        Nothing changes on a rank until it gets its preamble, which goes with the cell and commits the values.
        """
        namespace = request.namespace
        with notebook_objects.lock, collector.paused():
            if not namespace.quiet:
                notebook_objects.sweep()
            self._ledger.observe(namespace)
            self._ledger.trail.now = request.time
            needs = Needs(self._ledger, self._pool, request.ranks, namespace, request.push)
            sync = Sync(self._ledger, self._pool, needs, spill)
            sync.leave_to_ranks(request.transfers.leave)

            patched = [name for name in namespace.values if name.startswith(places.PREFIX)]
            reads = dict.fromkeys((*request.push, *patched), frozenset[str]())
            assigned = frozenset[str]()
            if isinstance(request.task, Code):
                reads = request.task.cell.reads | reads
                assigned = request.task.cell.assigned
                needs.attributes |= request.task.cell.attributes
            needs.read(reads)
            definitions = needs.need(packed.definitions)

            # What is pulled must be up to date too. But a value that the ranks made is never overwritten for a pull.
            pulled = {parts.split(part)[0] for part in request.transfers.pull} - assigned - needs.names.keys()
            needs.read(
                {name: frozenset() for name in pulled if not self._ledger.is_written(name, request.transfers.pull_from)}
            )
            needs.complete()
            self._notes.on_what_stays_behind(request, needs.names.keys() & RANK_NAMES)
            return sync, sync.prepare(definitions, stores(request), pulled, is_in_pause=is_in_pause)

    def without_staging(self, request: CellRequest, spill: Spill) -> Sync:
        """Return a Sync for a cell whose values another process has sent."""
        needs = Needs(self._ledger, self._pool, request.ranks, request.namespace, ())
        return Sync(self._ledger, self._pool, needs, spill)

    def begin_cell(self, request: CellRequest, sync: Sync) -> None:
        """Note what the cell is likely to change, since the notebook may use its own copy while the cell runs."""
        if isinstance(request.task, Code):
            names = reached(request, sync)
            self._ledger.stale.in_flux = staleness.likely_changes(request.task.python, names, request.namespace.values)

    def end_cell(self) -> None:
        self._ledger.stale.in_flux = set()

    def note_setup_begun(self, request: CellRequest) -> None:
        """An `--everywhere` cell counts as run once it has begun, so that one which fails is not run again."""
        if request.setup is not None:
            for rank in request.ranks:
                self._ledger.note_setup(rank, request.setup)

    def enter_writes(self, request: CellRequest, sync: Sync, record: CellRecord) -> None:
        """Tell the ledger what each rank wrote, whether the cell succeeded or not."""
        with notebook_objects.lock:
            self._note_uses(request, sync, {rank: finished.writes for rank, finished in record.finished.items()})
            for rank in request.ranks:
                finished = record.finished.get(rank)
                if finished is None:
                    sync.record(rank, _presumed_writes(request, record), None, finished=False)
                elif not finished.committed:
                    self._ledger.distrust(rank)
                else:
                    assigned = None if rank in record.failures else _assigned(request, rank)
                    sync.record(rank, finished.writes, assigned)
                    if request.setup is not None:
                        self._ledger.mark_as_set_up(rank, stores(request) | set(request.transfers.leave))

    def enter_writes_so_far(self, request: CellRequest, sync: Sync, writes: Mapping[int, m.Writes]) -> None:
        """Like `enter_writes`, for a cell that pauses."""
        with notebook_objects.lock:
            self._note_uses(request, sync, writes)
            for rank, own in writes.items():
                sync.record(rank, own, None)

    def _note_uses(self, request: CellRequest, sync: Sync, writes: Mapping[int, m.Writes]) -> None:
        """Record for `export` whose values the cell read. Call this before the ledger learns what the cell wrote."""
        if not request.remember or not isinstance(request.task, Code):
            return
        uses = self._ledger.trail.uses.setdefault(request.time, {})
        for rank, own in writes.items():
            use = uses.get(rank) or self._ledger.use_of(rank, sync.needs.names)
            uses[rank] = use._replace(written=use.written.union(request.task.cell.assigned, own.bound, own.deleted))


def reached(request: CellRequest, sync: Sync) -> set[str]:
    """The names of the values that the cell can reach, directly or through the functions that it calls."""
    labels = [value.label for value in sync.needs.values(request.ranks[0])]
    return {*sync.needs.names, *labels}


def _assigned(request: CellRequest, rank: int) -> frozenset[str]:
    """The names that the request has certainly assigned if it succeeded."""
    if isinstance(request.task, Values):
        return frozenset(request.task.by_rank[rank])
    if isinstance(request.task, Code):
        return request.task.cell.assigned
    return frozenset()


def stores(request: CellRequest) -> frozenset[str]:
    """The names that the request's code may assign."""
    if isinstance(request.task, Code):
        return request.task.cell.stores
    return frozenset()


def _presumed_writes(request: CellRequest, record: CellRecord) -> m.Writes:
    """What a rank may have written before it died in this cell: what the code assigns, and what the others wrote."""
    others = [finished.writes for finished in record.finished.values()]
    bound: dict[str, str | None] = dict.fromkeys(stores(request))
    changed = frozenset[int]()
    for writes in others:
        bound |= writes.bound
        changed |= writes.edits.changed
    edits = m.Edits(changed, complete=all(writes.edits.complete for writes in others))
    return m.Writes(bound=bound, atoms=frozenset(), deleted=(), edits=edits)
