"""Moves a session's state to another number of ranks, or else leaves it on as many as before.

The old ranks end before the new ones start, since the same GPUs may have to hold both. In between, the only copy of the
state is a saved folder among the temp files.
"""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._base import text
from .._base.errors import BadOption, Explained, RankCrashed, interruption
from .._snapshots import folder as folders
from .._snapshots import loading, resizing
from .._snapshots.evidence import Evidence
from .._snapshots.points import chunks_of
from .._snapshots.resizing import Fate
from .._snapshots.saving import Saving
from .._variables.ledger import Ledger
from .._variables.notebook_objects import Namespace
from . import state
from .autosave import SaveHistory
from .cell_runner import CellRunner
from .placing import place
from .requests import CellRequest
from .session import Session

_log = logging.getLogger(__name__)

_SUGGESTED_FOLDER = "before-resize"


class _Packed(NamedTuple):
    """All that is left of the old ranks."""

    folder: str
    saving: Saving
    ledger: Ledger
    evidence: Evidence
    saves: SaveHistory


def resize(session: Session, size: int) -> list[str]:
    """Move the session to `size` ranks. Return the lines to show the user."""
    old_options = session.options
    old_placement = session.asked
    options = old_options.for_same_world({"n": size})
    placement = place(options)
    if size == session.size:
        return [f"The world has {text.count(size, 'rank')} already."]
    _log.debug("Resizing from %s ranks to %s.", session.size, size)
    packed = _pack(session, size)
    try:
        session.reopen(options, placement)
        lines = _unpack(session, packed)
    except (Explained, BadOption, RuntimeError, KeyboardInterrupt) as failure:
        _log.debug("The resize failed, so the state goes back to %s ranks.", old_placement.size, exc_info=True)
        try:
            session.reopen(old_options, old_placement)
            lines = _unpack(session, packed)
        except (Explained, BadOption, RuntimeError, KeyboardInterrupt):
            session.reopen(old_options, old_placement)
            line = f"%distributed load {shlex.quote(packed.folder)}"
            raise RankCrashed(
                f"{failure}\nThe only copy of the state is now in a folder. To go on, run `{line}`."
            ) from None
        shutil.rmtree(packed.folder)
        back = " ".join([f"The state is back on {text.count(session.size, 'rank')}, which are new.", *lines])
        if isinstance(failure, KeyboardInterrupt):
            raise interruption(f"the resize was stopped. {back}") from None
        raise RankCrashed(f"the resize failed: {failure}\n{back}") from None
    shutil.rmtree(packed.folder)
    _log.debug("Resized to %s ranks.", size)
    session.history.requests = list(_for_size(session.history.requests, old_placement.size, size))
    return [f"Resized to {session.describe()}.", *lines]


def _pack(session: Session, size: int) -> _Packed:
    """Save the old ranks' state to a temp folder, or raise BadOption if it would not fit `size` ranks."""
    folder = tempfile.mkdtemp(prefix="saved-by-nbdist-")

    def work(runner: CellRunner, namespace: Namespace) -> _Packed:
        check = partial(_check, size=size, saved_folders=session.saved_folders)
        saving = state.save_for_resize(runner, namespace, folder, session.history.sources(), check)
        return _Packed(folder, saving, runner.ledger, runner.snapshotter.evidence, runner.autosaver.history)

    try:
        return session.with_state(work)
    except BaseException:
        shutil.rmtree(folder)
        raise


def _unpack(session: Session, packed: _Packed) -> list[str]:
    """Start the session's new ranks, and load the state into them."""

    def work(runner: CellRunner, namespace: Namespace) -> list[str]:
        runner.ledger.go_on_from(packed.ledger)
        chosen = loading.LoadingVariables(packed.folder, packed.saving.saved, session.size, packed.saving.states)
        lines = state.load(runner, namespace, chosen, None)
        runner.pool.job.check()
        runner.snapshotter.evidence = packed.evidence
        runner.autosaver.history = packed.saves
        return lines

    return session.with_state(work)


def _check(saving: Saving, *, size: int, saved_folders: Iterable[str]) -> None:
    """Raises BadOption if the resize would lose a tensor that no other copy holds."""
    saved = saving.saved
    save = f"%distributed save {folders.free_name(_SUGGESTED_FOLDER)}"
    if cause := loading.misfit(saved):
        into = loading.into_line(folders.free_name(_SUGGESTED_FOLDER), saved)
        steps = [
            save,
            "%distributed stop",
            f"%distributed start -n {size}",
            "(run the cells that build the model)",
            into,
        ]
        raise BadOption("\n  ".join([f"{cause} To take the weights along by name:", *steps]))
    if cause := loading.pending(saved):
        raise BadOption(f"{cause} Finish the step, or drop them with `zero_grad()`, and resize again")
    remade = resizing.with_fate(loading.fates(saved), Fate.DROPPED)
    elsewhere = _chunks_in(saved_folders)
    if names := resizing.endangered(saved.ranks, saved.own_parts, size, elsewhere, saving.looped | remade):
        ranks = text.who(range(size, len(saved.ranks)))
        raise BadOption(
            f"{text.names(names)} holds tensors that would go with {ranks}. Nothing was changed. To do without them, "
            f"run `del {', '.join(sorted(names))}` on the ranks. To keep them, resize again after: {save}"
        )


def _chunks_in(saved_folders: Iterable[str]) -> set[int]:
    chunks: set[int] = set()
    for folder in saved_folders:
        with suppress(BadOption):  # it has been removed
            saved = folders.describe(folder)
            if isinstance(saved, folders.SavedState):
                chunks.update(chunks_of(record for records in saved.ranks for record in records.values()))
    return chunks


def _for_size(history: Iterable[CellRequest], old_size: int, size: int) -> Iterable[CellRequest]:
    """Adapt the history. A cell that ran on all ranks still does, and one whose ranks are all gone is dropped."""
    for request in history:
        ranks = tuple(rank for rank in request.ranks if rank < size)
        if len(request.ranks) == old_size:
            ranks = tuple(range(size))
        if ranks:
            yield replace(request, ranks=ranks)
