"""What the options of `%%distributed` do."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from dataclasses import replace
from typing import Any

from IPython.display import DisplayHandle

from .._api import worlds
from .._api.world import Run, World
from .._base.errors import BadOption
from .._environment.options import rank_list, seconds
from .._output import tables, views
from .._pool.job import Code
from .._serialize import definitions
from .._session import background, requests
from .._tools import profiles
from .._variables import notebook_objects
from . import arguments


def run(given: argparse.Namespace, code: Code) -> None:
    gives = tuple(dict.fromkeys([*given.pull, *([] if given.o is None else [given.o])]))
    _check(given, gives)
    choice = worlds.choose(arguments.world_options(given))
    if given.fresh and choice.options.join_file:
        raise BadOption("--fresh cannot start more nodes; use %distributed restart, or add --launcher local")
    ranks = rank_list(given.ranks, choice.placement.size)
    settings = replace(views.defaults, view=given.view or views.defaults.view)
    if given.show is not None:
        settings.show = None if given.show == "all" else rank_list(given.show, choice.placement.size)
    if given.background or given.fresh or choice.world is None:
        background.raise_failure()
    else:
        background.wait(choice.world)
    if given.fresh:
        world, notes = World._unstarted(choice.options, choice.placement), list[str]()
    else:
        world, notes = worlds.obtain(choice, make_current=True)
    moves = {
        "push": tuple(given.push),
        "pull": tuple(dict.fromkeys(given.pull)),
        "pull_from": ranks[:1],
        "gives": gives,
    }
    request = world._request(
        code, ranks, given.timeout, keep=given.o is not None, check=given.check, profile=given.profile, **moves
    )
    report: Any = DisplayHandle()

    def finish(ended: Run | None) -> None:
        if given.fresh:
            world.close()
        if ended is not None:
            _keep(ended, given.o, ranks[0])
        if ended is not None and given.profile:
            bundle = tables.profile(ended.outcome.profiles, _save_trace(ended))
            (report.update if given.background and views.in_notebook() else report.display)(bundle, raw=True)

    if given.background:
        if given.profile and views.in_notebook():
            report.display({}, raw=True)
        background.start(world, request, settings, notes, finish)
        return
    ended = None
    try:
        ended = world._perform(request, settings, notes)
    finally:
        finish(ended)


def _check(given: argparse.Namespace, gives: tuple[str, ...]) -> None:
    requests.check_names(gives, sending=False)
    requests.check_names(given.push, sending=True)
    if given.o in given.pull:
        raise BadOption(f"-o and --pull both name `{given.o}`")
    for name in set(given.push) - notebook_objects.Namespace.capture().values.keys() if given.push else ():
        raise BadOption(f"cannot push `{name}`: the notebook has no such variable")
    if given.timeout is not None:
        seconds("the timeout", given.timeout)


def _keep(ended: Run, name_of_results: str | None, rank: int) -> None:
    kept = [(name, value, ended.outcome.source) for name, value in ended.outcome.pulled.get(rank, {}).items()]
    if name_of_results is not None:
        kept.append((name_of_results, ended.results(), "-o"))
    for name, value, source in kept:
        notebook_objects.note_snapshot(name, value, source)
        definitions.main_namespace()[name] = value


def _save_trace(ended: Run) -> str:
    folder = "." if os.access(".", os.W_OK) else None
    descriptor, path = tempfile.mkstemp(".json", time.strftime("profile-%Y%m%d-%H%M%S-"), folder)
    with open(descriptor, "w") as file:
        json.dump(profiles.merge(ended.outcome.profiles), file)
    return os.path.basename(path) if folder else path
