"""`save` and `load`, as the user asks for them."""

import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from concurrent import futures

from .._base import text
from .._base.errors import BadOption, RankCrashed, interruption
from .._environment import option_checks
from .._output.notice import Notice
from .._pool.pool import Died
from .._protocol import snapshots
from .._snapshots import folder as folders
from .._snapshots import leftovers, loading, restoring, version_1
from .._snapshots.loading_version_1 import Version1
from .._snapshots.saving import Saving
from .._variables.notebook_objects import Namespace
from . import rescue, resuming, state
from .cell_runner import CellRunner
from .session import Session

_Saved = tuple[Saving, list[str]]


def save(session: Session, folder: str | os.PathLike[str], force: bool, *, in_turn: bool = False) -> list[str]:
    """Return the lines to show the user. A running cell is saved at its next pause, unless this goes `in_turn`."""
    path = option_checks.path("the folder", folder)
    if snapshots.mark is not None:
        raise BadOption("a rank cannot save a world; run %distributed save DIR in the notebook")
    folders.check_target(path, force)

    def between_cells(runner: CellRunner, namespace: Namespace) -> _Saved:
        return state.on_all_ranks(runner, namespace, lambda: state.save(runner, path, session.history.sources()))

    saved = None if in_turn else _save_in_pause(session, path)
    saving, notes = saved or session.with_state(between_cells)
    session.saved_folders.add(path)
    names = restoring.public(saving.saved.spreads)
    size = text.size(sum(os.path.getsize(os.path.join(path, name)) for name in saving.saved.files))
    heading = f"Saved {text.count(len(names), 'variable')} of {text.count(session.size, 'rank')} to {path} ({size})."
    return [heading, *notes]


def _save_in_pause(session: Session, path: str) -> _Saved | None:
    """Return None if no cell runs, or if it ends without a pause."""

    def work(runner: CellRunner, where: str) -> _Saved:
        saving, notes = state.save(runner, path, session.history.sources())
        return saving, [f"That is the state at {where} of {runner.pool.job.label}, which goes on.", *notes]

    if not session.busy:
        return None
    future = session.at_safe_point(work)
    notice = Notice()
    try:
        while not futures.wait([future], 0.1).done:
            if not session.busy and future.cancel():
                return None
            notice.say(None if future.running() else f"the end of an iteration of {session.ahead() or 'a cell'}")
    except KeyboardInterrupt:
        outcome = "Nothing was saved." if future.cancel() else "The save has begun, and goes on."
        raise interruption(f"stopped waiting. {outcome}") from None
    finally:
        notice.say(None)
    try:
        return future.result()
    except Died:
        raise RankCrashed(f"a rank died meanwhile, so {path} is as it was. Save again.") from None


def save_for_good(session: Session, spare_name: str) -> str:
    """Save a world that is about to end with nobody there. Return a sentence on how to go on, if it has any state."""

    def work(runner: CellRunner, namespace: Namespace) -> str:
        autosaver = runner.autosaver
        if not runner.begin_saving(()).has_variables:
            return ""
        folder = autosaver.folder_for_present() or rescue.spare_folder(spare_name)
        autosaver.write(folder)
        words = f"To go on, run %distributed load {shlex.quote(folder)}"
        point = autosaver.safe_point_behind()
        if point is None:
            return words
        resuming.go_back(runner, point, namespace, is_secured=False)
        folder = autosaver.folder() or rescue.spare_folder(spare_name)
        autosaver.write(folder)
        return f"Its last cell can be resumed from {folder}, which is a little older. {words}"

    return session.with_state(lambda runner, names: state.on_all_ranks(runner, names, lambda: work(runner, names)))


def load(
    session: Session,
    path: str,
    saved: folders.SavedState | version_1.Saved,
    into: Sequence[str] = (),
    notes: Iterable[str] = (),
) -> list[str]:
    """Return the lines to show the user."""
    heading = f"Loaded {path} onto {text.count(session.size, 'rank')}."
    chosen: loading.Loading
    if isinstance(saved, version_1.Saved) and into:
        raise BadOption(
            f"{path} is from an earlier nbdist, and has no state dicts for --into. Save it again once it is "
            f"loaded: %distributed load {shlex.quote(path)}"
        )
    if isinstance(saved, version_1.Saved):
        chosen = Version1(path, saved, session.size)
    elif into:
        chosen = loading.LoadingInto(path, saved, session.size, into)
        heading = f"Loaded {path} into {text.names(into)}."
    else:
        chosen = loading.LoadingVariables(path, saved, session.size)
    if not session.has_reviewed_leftovers:
        session.has_reviewed_leftovers = True
        notes = [*notes, *leftovers.review(but=path)]

    def work(runner: CellRunner, namespace: Namespace) -> list[str]:
        lines = state.load(runner, namespace, chosen, f"the load of {path}")
        return lines if into else [*lines, *_after_whole_load(runner, path)]

    lines = session.with_state(work, notes=notes)
    session.saved_folders.add(path)
    if isinstance(saved, folders.SavedState) and not into:
        session.history.note_load(path, saved.lines.values())
    else:
        session.history.note_load(path, None)
    return [heading, *lines]


def _after_whole_load(runner: CellRunner, path: str) -> list[str]:
    lines = []
    runner.note_cut_short(None)
    if leftovers.is_leftover(path):
        lines += _use_up_leftover(runner, path)
    else:
        runner.autosaver.note_saved(path)
    position = resuming.find_position(runner).summary
    if position is not None and position.course.world_size == runner.startup.placement.size:
        lines.append(f"To go on with {position.label} from {position.where}, run `%distributed resume`.")
    return lines


def _use_up_leftover(runner: CellRunner, path: str) -> list[str]:
    """It goes only once this world would leave the same state behind in its turn."""
    runner.autosaver.note_unsaved()
    runner.snapshotter.finish()
    if not runner.autosaver.has_announced or not runner.snapshotter.is_current:
        return ["The folder stays for up to three days, since these ranks have no snapshot to take its place."]
    shutil.rmtree(path)
    return ["That folder is gone now, so keep the state with `%distributed save DIR`."]
