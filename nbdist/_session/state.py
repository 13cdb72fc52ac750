"""Undo, redo, save, load and who, as work for a world's thread."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from .._base.errors import TransferError
from .._snapshots import inventory, undo
from .._snapshots.loading import Loading
from .._snapshots.points import Step
from .._snapshots.saving import Saving
from .._variables.notebook_objects import Namespace
from . import requests
from .cell_runner import CellRunner, serials
from .requests import CellRequest

_log = logging.getLogger(__name__)

T = TypeVar("T")
Cells = Sequence[tuple[str, str]]  # those that have run on the ranks, each with its label


def on_all_ranks(runner: CellRunner, namespace: Namespace, work: Callable[[], T]) -> T:
    request = CellRequest(requests.NO_CODE, tuple(runner.pool.processes), namespace)
    return runner.with_ready_ranks(request, work)


def take_back(runner: CellRunner, namespace: Namespace, count: int) -> undo.TimelineMove:
    if runner.repairer.is_beyond_repair:
        request = CellRequest(requests.NO_CODE, tuple(runner.pool.processes), namespace)
        return runner.recovery.undo_on_new_ranks(request, count)

    def work() -> undo.TimelineMove:
        with restoring(runner):
            return undo.undo(runner.pool, runner.ledger, runner.snapshotter, count, namespace)

    return on_all_ranks(runner, namespace, work)


def redo(runner: CellRunner, namespace: Namespace) -> undo.TimelineMove:
    def work() -> undo.TimelineMove:
        with restoring(runner):
            return undo.redo(runner.pool, runner.ledger, runner.snapshotter, namespace)

    return on_all_ranks(runner, namespace, work)


@contextmanager
def restoring(runner: CellRunner) -> Iterator[None]:
    """Reset the DDP models after a restore. It may have reached only some ranks, and all must begin a step alike."""
    runner.journal.unsettle()
    try:
        yield
    except TransferError:
        runner.repairer.reset_models()
        raise
    runner.repairer.reset_models()


def save(runner: CellRunner, folder: str, cells: Cells) -> tuple[Saving, list[str]]:
    """The ranks must be idle, or wait in a pause."""
    saving = runner.begin_saving(cells)
    saving.check_replacing(folder)
    notes = saving.write(folder)
    runner.autosaver.note_saved(folder)
    return saving, notes


def save_for_resize(
    runner: CellRunner, namespace: Namespace, folder: str, cells: Cells, check: Callable[[Saving], None]
) -> Saving:
    def work() -> Saving:
        saving = runner.begin_saving(cells, for_resize=True)
        check(saving)
        saving.write(folder)
        return saving

    return on_all_ranks(runner, namespace, work)


def load(runner: CellRunner, namespace: Namespace, loading: Loading, label: str | None) -> list[str]:
    """Load saved state on all ranks, or on none if any of them fails.

    `label` names the load for `undo`. It is None in a resize, where the new ranks have nothing to go back to.
    """
    pool = runner.pool
    ledger = runner.ledger
    snapshotter = runner.snapshotter

    def work() -> list[str]:
        _log.debug("Loading %s, saved by %s ranks, onto %s.", loading.folder, loading.old_size, loading.size)
        runner.send(loading.wanted_from_notebook(namespace), tuple(pool.processes), namespace)
        is_secured = snapshotter.secure()
        if groups := loading.missing_groups(snapshotter.timeline.last.groups, runner.startup.placement.torch_backend):
            runner.repairer.add_groups(groups)
        guard = undo.all_or_nothing(
            pool, ledger, snapshotter, namespace, "load", is_secured=is_secured, advice=loading.advice
        )
        with restoring(runner), guard:
            lines = loading.restore(pool, ledger, namespace)
        _log.debug("Loaded %s.", loading.folder)
        step = None
        if label is not None:
            step = Step(
                serial=next(serials), label=label, python="", time=time.monotonic(), ranks=tuple(pool.processes)
            )
        snapshotter.note_change(step)
        if label is None:  # A resize is about to delete its folder.
            snapshotter.finish()
        else:  # The snapshot may be taken while the user thinks, but a crash in the next cell must find it.
            snapshotter.insist()
        return lines

    return on_all_ranks(runner, namespace, work)


def who(runner: CellRunner, namespace: Namespace) -> tuple[list[str], list[list[object]]]:
    def work() -> tuple[list[str], list[list[object]]]:
        runner.snapshotter.finish()
        runner.snapshotter.take_notes()  # these are dropped, since the table says the same
        return inventory.take(runner.pool, runner.ledger, runner.snapshotter)

    return on_all_ranks(runner, namespace, work)
