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

from IPython.display import DisplayHandle

from .._api.results import results_of
from .._base.errors import BadOption
from .._environment.option_checks import rank_list, seconds
from .._output import views
from .._serialize import definitions
from .._session import background, requests, shared
from .._session.requests import Code
from .._session.session import Run, Session
from .._tools import profiles, tables
from .._variables import notebook_objects
from . import arguments


def run(given: argparse.Namespace, code: Code) -> None:
    gives = tuple(dict.fromkeys([*given.pull, *([] if given.o is None else [given.o])]))
    _check(given, gives)
    choice = shared.choose(arguments.world_options(given))
    if given.fresh and choice.options.join_file:
        raise BadOption("--fresh cannot start more nodes; use %distributed restart, or add --launcher local")
    ranks = rank_list(given.ranks, choice.placement.size)
    settings = replace(views.defaults, view=given.view or views.defaults.view)
    if given.show is not None:
        settings.show = None if given.show == "all" else rank_list(given.show, choice.placement.size)
    if given.background or given.fresh or choice.session is None:
        background.raise_failure()
    else:
        background.wait(choice.session)
    if given.fresh:
        session, notes = Session(choice.options, choice.placement), list[str]()
    else:
        session, notes = shared.obtain(choice, make_current=True)
    moves = {
        "push": tuple(given.push),
        "pull": tuple(dict.fromkeys(given.pull)),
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
        _keep(ended, given.o, ranks[0])
        if ended.outcome.profiles:
            bundle = tables.profile(ended.outcome.profiles, _save_trace(ended))
            (report.update if placed else report.display)(bundle, raw=True)

    if given.background:
        background.submit(session, request, finish, settings, notes, cell=True)
    else:
        finish(lambda: session.perform(request, settings, notes))


def _check(given: argparse.Namespace, gives: tuple[str, ...]) -> None:
    requests.check_names(gives, sending=False)
    requests.check_names(given.push, sending=True)
    if given.o in given.pull:
        raise BadOption(f"-o and --pull both name `{given.o}`")
    for name in set(given.push) - notebook_objects.visible().keys() if given.push else ():
        raise BadOption(f"cannot push `{name}`: the notebook has no such variable")
    if given.timeout is not None:
        seconds("the timeout", given.timeout)


def _keep(ended: Run, name_of_results: str | None, rank: int) -> None:
    kept = [(name, value, ended.outcome.source) for name, value in ended.outcome.pulled.get(rank, {}).items()]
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
