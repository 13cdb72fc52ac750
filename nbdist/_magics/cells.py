"""What the options of `%%distributed` do."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from .._api.results import results_of
from .._base.errors import BadOption, Explained
from .._environment.option_checks import rank_list, seconds
from .._output import views
from .._serialize import definitions, global_names
from .._session import background, everywhere, looks, requests, shared
from .._session.requests import Code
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
    queues_behind_background = not (given.background or given.fresh or only_pulls)
    if queues_behind_background and choice.session is not None:
        background.wait(choice.session)
    else:
        background.raise_failure()

    notes: list[str] = []
    if given.fresh:
        session = Session(choice.options, choice.placement)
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
    )
    show_profile = _profile_output(reserve=given.background and given.profile)

    def finish(perform: Callable[[], FinishedRun]) -> None:
        with closing(session) if given.fresh else nullcontext():
            ended = perform()
        _keep(ended, pulls, given.o, ranks[0])
        if gives:
            history.gifts.append(history.Gift(code.label, request.time, gives))
        if ended.outcome.profiles:
            show_profile(tables.profile(ended.outcome.profiles, _save_trace(ended)), raw=True)

    if given.everywhere:
        number = everywhere.new_number()
        request = replace(request, setup=number, remember=False)
        finish(lambda: session.perform(request, settings, notes))
        _run_here_too(session, code, number, request.time)
    elif given.background:
        background.submit(session, request, finish, settings, notes, cell=True)
    elif only_pulls and background.running(session):
        finish(lambda: looks.pull(session, request))
    else:
        finish(lambda: session.perform(request, settings, notes))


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
        for flag in ("ranks", "background", "fresh", "pull"):
            if getattr(given, flag):
                raise BadOption(f"--everywhere cannot go with --{flag}")
    requests.check_names(gives, sending=False)
    requests.check_names(given.push, sending=True)
    if given.o in pulls:
        raise BadOption(f"-o and --pull both name `{given.o}`")
    if given.push:
        for name in set(given.push) - notebook_objects.visible().keys():
            raise BadOption(f"cannot push `{name}`: the notebook has no such variable")
    if given.timeout is not None:
        seconds("the timeout", given.timeout)


def _keep(ended: FinishedRun, pulls: dict[str, str], name_of_results: str | None, rank: int) -> None:
    """Assign in the notebook what the cell pulled from `rank`, and its results if `-o` names them."""
    kept = []
    for name, part in pulls.items():
        # Under another name it is a value that the ranks lack, and will get like any other.
        source = ended.outcome.source if name == part else "--pull"
        kept.append((name, ended.outcome.pulled[rank][part], source))
    if name_of_results is not None:
        kept.append((name_of_results, results_of(ended), "-o"))
    for name, value, source in kept:
        notebook_objects.note_pulled(name, value, source)
        definitions.main_namespace()[name] = value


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
