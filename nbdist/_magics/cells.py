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
from .._session.session import Run, Session
from .._tools import profiles, tables
from .._variables import notebook_objects, parts
from . import arguments, history


def run(given: argparse.Namespace, code: Code) -> None:
    pulls = {one.partition("=")[0].strip(): one.split("=", 1)[-1].strip() for one in given.pull}
    gives = tuple(dict.fromkeys([*pulls, *([] if given.o is None else [given.o])]))
    _check(given, pulls, gives)
    choice = shared.choose(arguments.world_options(given))
    if given.fresh and choice.options.join_file:
        raise BadOption("--fresh cannot start more nodes; use %distributed restart, or add --launcher local")
    ranks = rank_list(given.ranks, choice.placement.size)
    settings = replace(views.defaults, view=given.view or views.defaults.view)
    if given.show is not None:
        settings.show = None if given.show == "all" else rank_list(given.show, choice.placement.size)
    only_pulls = pulls and code.python.strip() in ("", "pass") and not (given.push or given.o or given.background)
    if given.background or given.fresh or choice.session is None or only_pulls:
        background.raise_failure()
    else:
        background.wait(choice.session)
    if given.fresh:
        session, notes = Session(choice.options, choice.placement), list[str]()
    else:
        session, notes = shared.obtain(choice, make_current=True)
    moves = {
        "push": tuple(given.push),
        "pull": tuple(dict.fromkeys(pulls.values())),
        "pull_from": ranks[:1],
        "gives": gives,
    }
    request = session.request(
        code, ranks, given.timeout, keep=given.o is not None, check=given.check, profile=given.profile, **moves
    )
    report: Any = DisplayHandle()
    if placed := given.background and given.profile and views.in_notebook():
        report.display({}, raw=True)

    def finish(perform: Callable[[], Run]) -> None:
        with closing(session) if given.fresh else nullcontext():
            ended = perform()
        _keep(ended, pulls, given.o, ranks[0])
        history.gifts += [history.Gift(code.label, request.time, gives)] * bool(gives)
        if ended.outcome.profiles:
            bundle = tables.profile(ended.outcome.profiles, _save_trace(ended))
            (report.update if placed else report.display)(bundle, raw=True)

    if given.everywhere:
        request = replace(request, setup=(number := everywhere.new_number()), remember=False)
        finish(lambda: session.perform(request, settings, notes))
        _run_here_too(session, code, number, request.time)
    elif given.background:
        background.submit(session, request, finish, settings, notes, cell=True)
    elif only_pulls and background.running(session):
        finish(lambda: looks.pull(session, request))
    else:
        finish(lambda: session.perform(request, settings, notes))


def _run_here_too(session: Session, code: Code, number: int, began: float) -> None:
    """After the ranks, so that they start from the same values as the notebook."""
    shell: Any = get_ipython()
    if not shell.run_cell(f"{code.python}\npass").success:
        raise Explained("the cell ran on the ranks, but failed in the notebook, so later ranks will not run it.")
    everywhere.add(number, code, began)
    # What both sides have changed in place is found to agree, and what both have assigned stays each side's own.
    reading = replace(code, python="", cell=global_names.Cell(reads=code.cell.reads))
    session.perform(session.request(reading, None, None, leave=tuple(code.cell.stores), setup=number))


def _check(given: argparse.Namespace, pulls: dict[str, str], gives: tuple[str, ...]) -> None:
    for name, part in pulls.items():
        if parts.split(part)[1] and name == part:
            raise BadOption(f"a part needs a name in the notebook, as in --pull part={part}")
    for flag in ("ranks", "background", "fresh", "pull") if given.everywhere else ():
        if getattr(given, flag):
            raise BadOption(f"--everywhere cannot go with --{flag}")
    requests.check_names(gives, sending=False)
    requests.check_names(given.push, sending=True)
    if given.o in pulls:
        raise BadOption(f"-o and --pull both name `{given.o}`")
    for name in set(given.push) - notebook_objects.visible().keys() if given.push else ():
        raise BadOption(f"cannot push `{name}`: the notebook has no such variable")
    if given.timeout is not None:
        seconds("the timeout", given.timeout)


def _keep(ended: Run, pulls: dict[str, str], name_of_results: str | None, rank: int) -> None:
    # Under another name it is a value that the ranks lack, and get like any other.
    sources = {name: ended.outcome.source if name == part else "--pull" for name, part in pulls.items()}
    kept = [(name, ended.outcome.pulled[rank][part], sources[name]) for name, part in pulls.items()]
    if name_of_results is not None:
        kept.append((name_of_results, results_of(ended), "-o"))
    for name, value, source in kept:
        notebook_objects.note_pulled(name, value, source)
        definitions.main_namespace()[name] = value


def _save_trace(ended: Run) -> str:
    """Return a sentence that says where it is."""
    folder, path = "." if os.access(".", os.W_OK) else tempfile.gettempdir(), None
    try:
        descriptor, path = tempfile.mkstemp(".json", time.strftime("profile-%Y%m%d-%H%M%S-"), folder)
        with open(descriptor, "w") as file:
            json.dump(profiles.merge(ended.outcome.profiles), file)
    except OSError as error:
        if path is not None:
            os.unlink(path)
        return f"The trace cannot be written to {os.path.abspath(folder)}: {error.strerror}."
    return f"Open `{os.path.basename(path) if folder == '.' else path}` in Perfetto."
