"""What the options of `%%distributed` do."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from .._api.results import Results, results_of
from .._base.errors import BadOption, Explained
from .._environment.option_checks import rank_list, seconds, whole_number
from .._output import views
from .._output.tables import say
from .._serialize import definitions, global_names
from .._session import background, everywhere, now, requests, shared
from .._session.requests import CellRequest, Code
from .._session.session import FinishedRun, Session
from .._tools import profiles, tables
from .._variables import notebook_objects, parts
from . import arguments, history


def run(given: argparse.Namespace, code: Code) -> None:
    """Run a `%%distributed` cell with the options that were `given`."""
    pulls = _parse_pulls(given.pull)
    gives = tuple(pulls)  # the names that the cell assigns in the notebook
    if given.o is not None and given.o not in pulls:
        gives += (given.o,)
    _check(given, pulls, gives)
    choice = shared.choose(arguments.world_options(given))
    if given.fresh and choice.options.join_file:
        raise BadOption("--fresh cannot start more nodes; use %distributed restart, or add --launcher local")
    ranks = rank_list(given.ranks, choice.placement.size)
    settings = _view_settings(given, choice.placement.size)

    only_pulls = _only_pulls(given, code)
    queues_behind_background = not (given.background or given.fresh or given.now or only_pulls)
    if queues_behind_background and choice.session is not None:
        background.wait(choice.session, "To run a cell in a pause of it, add `--now`.")
    else:
        background.raise_failure()

    notes: list[str] = []
    if given.fresh:
        session = Session(choice.options.for_passing_world(), replace(choice.placement, name=None))
    else:
        session, notes = shared.obtain(choice, make_current=True)
    request = session.request(
        code,
        ranks,
        given.timeout,
        keep=given.o is not None,
        check=given.check,
        profile=given.profile,
        push=tuple(given.push),
        pull=tuple(dict.fromkeys(pulls.values())),
        pull_from=ranks[:1],
        gives=gives,
        retry=given.retry,
        wishes={"o": given.o, "pulls": pulls},
    )
    show_profile = _profile_output(reserve=given.background and given.profile)

    def finish(perform: Callable[[], FinishedRun]) -> None:
        with closing(session) if given.fresh else nullcontext():
            ended = keep(request, perform)
        if ended.outcome.profiles:
            show_profile(tables.profile(ended.outcome.profiles, _save_trace(ended)), raw=True)

    if given.everywhere:
        number = everywhere.new_number()
        request = replace(request, setup=number, remember=False)
        finish(lambda: session.perform(request, settings, notes))
        _run_here_too(session, code, number, request.time)
    elif given.background:
        background.submit(session, request, finish, settings, notes, cell=True)
    elif given.now or (only_pulls and background.running(session)):
        finish(lambda: now.perform(session, request, settings, notes))
    else:
        finish(lambda: session.perform(request, settings, notes))


def resume(session: Session, *, in_background: bool) -> None:
    """Go on with the cell that was cut short, with its `-o` and `--pull`."""
    background.raise_failure()
    (request, lines), backlog = session.prepare_resume()
    if request is None:
        say(lines)
        return
    name_of_results, pulls = _wishes(request)
    gives = tuple(pulls)
    if name_of_results is not None:
        gives += (name_of_results,)
    transfers = replace(
        request.transfers, pull=tuple(dict.fromkeys(pulls.values())), pull_from=request.ranks[:1], gives=gives
    )
    flags = replace(request.flags, keep=name_of_results is not None, profile=False)
    request = replace(request, flags=flags, transfers=transfers)
    if in_background:
        background.submit(session, request, partial(keep, request), None, lines, cell=True, backlog=backlog)
    else:
        keep(request, partial(session.perform, request, None, lines, backlog))


def _wishes(request: CellRequest) -> tuple[str | None, dict[str, str]]:
    """Return the cell's `-o` and `--pull`."""
    wishes = dict(request.course.wishes)
    return wishes.get("o"), wishes.get("pulls", {})


def _parse_pulls(items: list[str]) -> dict[str, str]:
    """Map each name in the notebook to what is pulled into it. An item is `name` or `name=part`."""
    pulls = {}
    for item in items:
        name, equals, part = item.partition("=")
        pulls[name.strip()] = part.strip() if equals else name.strip()
    return pulls


def _view_settings(given: argparse.Namespace, size: int) -> views.Settings:
    settings = replace(views.defaults, view=given.view or views.defaults.view)
    if given.show is not None:
        settings.show = None if given.show == "all" else rank_list(given.show, size)
    return settings


def _only_pulls(given: argparse.Namespace, code: Code) -> bool:
    """Whether the cell does nothing but pull, which it can do while a background cell runs."""
    if given.push or given.o or given.background:
        return False
    return bool(given.pull) and code.python.strip() in ("", "pass")


def _profile_output(reserve: bool) -> Callable[..., object]:
    """Return the function that displays a profile. A background cell must `reserve` its place before it returns."""
    handle: Any = DisplayHandle()
    show: Callable[..., object] = handle.display
    if reserve and views.in_notebook():
        handle.display({}, raw=True)
        show = handle.update
    return show


def _run_here_too(session: Session, code: Code, number: int, began: float) -> None:
    """Run an `--everywhere` cell in the notebook. The ranks ran it first, so both start from the same values."""
    shell: Any = get_ipython()
    if not shell.run_cell(f"{code.python}\npass").success:
        raise Explained("the cell ran on the ranks, but failed in the notebook, so later ranks will not run it.")
    everywhere.add(number, code, began)
    # An empty cell that reads the same variables lets the ranks' ledger catch up. It finds that what both sides changed
    # in place agrees, and it leaves each side the values that it assigned itself.
    reading = replace(code, python="", cell=global_names.Cell(reads=code.cell.reads))
    session.perform(session.request(reading, None, None, leave=tuple(code.cell.stores), setup=number))


def _check(given: argparse.Namespace, pulls: dict[str, str], gives: tuple[str, ...]) -> None:
    for name, part in pulls.items():
        if parts.split(part)[1] and name == part:
            raise BadOption(f"a part needs a name in the notebook, as in --pull part={part}")
    if given.everywhere:
        for flag in ("ranks", "background", "fresh", "pull", "retry"):
            if getattr(given, flag):
                raise BadOption(f"--everywhere cannot go with --{flag}")
    if given.now:
        for flag in ("background", "fresh", "everywhere", "retry", "check", "profile"):
            if getattr(given, flag):
                raise BadOption(f"--now cannot go with --{flag}")
    if given.fresh and (given.name or given.autosave):
        raise BadOption("the ranks of --fresh end with the cell, so they take neither --name nor --autosave")
    whole_number("the number of retries", given.retry, 0)
    requests.check_names(gives, sending=False)
    requests.check_names(given.push, sending=True)
    if given.o in pulls:
        raise BadOption(f"-o and --pull both name `{given.o}`")
    if given.push:
        for name in set(given.push) - notebook_objects.visible().keys():
            raise BadOption(f"cannot push `{name}`: the notebook has no such variable")
    if given.timeout is not None:
        seconds("the timeout", given.timeout)


def keep(request: CellRequest, perform: Callable[[], FinishedRun]) -> FinishedRun:
    """Wait for a cell, and assign in the notebook what it pulled, and its results if `-o` names them.

    An interrupt is how people end their training. So then too, `-o` gets the cell's output and metrics.
    """
    name_of_results, pulls = _wishes(request)
    try:
        ended = perform()
    except KeyboardInterrupt as stop:
        transcript = getattr(stop, "transcript", None)
        if name_of_results is not None and transcript is not None and transcript.panes:
            _give(request, [(name_of_results, Results(dict.fromkeys(transcript.panes), transcript), "-o")])
        raise
    kept: list[tuple[str, Any, object]] = []
    for name, part in pulls.items():
        # Under another name it is a value that the ranks lack, and will get like any other.
        source = ended.outcome.source if name == part else "--pull"
        kept.append((name, ended.outcome.pulled[request.ranks[0]][part], source))
    if name_of_results is not None:
        kept.append((name_of_results, results_of(ended), "-o"))
    _give(request, kept)
    return ended


def _give(request: CellRequest, values: list[tuple[str, Any, object]]) -> None:
    """Assign values in the notebook. Each comes with its name, and with what marks it as the ranks' work."""
    for name, value, source in values:
        notebook_objects.note_pulled(name, value, source)
        definitions.main_namespace()[name] = value
    if values:
        first_run = min([request.time, *request.earlier_runs])
        history.gifts.append(history.Gift(request.label, first_run, tuple(name for name, _, _ in values)))


def _save_trace(ended: FinishedRun) -> str:
    """Write the merged trace to a file. Return a sentence that says where it is."""
    folder = "." if os.access(".", os.W_OK) else tempfile.gettempdir()
    path = None
    try:
        descriptor, path = tempfile.mkstemp(".json", time.strftime("profile-%Y%m%d-%H%M%S-"), folder)
        with open(descriptor, "w") as file:
            json.dump(profiles.merge(ended.outcome.profiles), file)
    except OSError as error:
        if path is not None:
            os.unlink(path)
        return f"The trace cannot be written to {os.path.abspath(folder)}: {error.strerror}."
    return f"Open `{os.path.basename(path) if folder == '.' else path}` in Perfetto."
