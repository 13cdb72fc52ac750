"""What each verb of `%distributed` does."""

from __future__ import annotations

import argparse
import ast
import sys
from collections.abc import Callable

from IPython.display import display

from .._api import worlds
from .._api.world import World
from .._base import text
from .._base.errors import BadOption
from .._environment.options import rank_list
from .._output import tables, views
from .._session import background, requests, status
from .._tools import export
from .._variables.ordinary_cells import Tracker
from . import arguments
from .routing import Router

_LARGEST_STREAM = 200_000  # a notebook server drops more than 1 MB/s of printed text, but not of displays


def perform(given: argparse.Namespace, router: Router, tracker: Tracker) -> None:
    if given.verb == "auto":
        router.auto = given.state == "on"
        _say(
            "Cells now run on the ranks, unless they start with `%%local`."
            if router.auto
            else "Cells now run in the notebook."
        )
    elif given.verb == "export":
        problems = export.write(_current(), tracker.cells, given.file, given.force)
        _say(f"Wrote `{given.file}`.", *(f"Not exported: {problem}." for problem in problems))
    else:
        _VERBS[given.verb](given)


def _current() -> World:
    if (world := worlds.peek()) is None:
        raise BadOption("no ranks are running; start some with %distributed start")
    return world


def _say(*messages: str) -> None:
    display(tables.bundle(messages), raw=True)


def _start(given: argparse.Namespace) -> None:
    world, notes = worlds.obtain(worlds.choose(arguments.world_options(given)), make_current=True)
    world._do(lambda runner: None, notes=notes)
    _say(f"Ready: {world._describe()}.")


def _status(_: argparse.Namespace) -> None:
    world = worlds.peek()
    headline = f"{world._describe()}." if world else "There is no current world."
    waiting = world and not world._driver.runner and world._driver.options.join_file  # for its nodes
    others = [f"Also running: {other._describe()}." for other in worlds.all_open() if other is not world]
    display(tables.bundle([headline, *others], *(world._table() if world and not waiting else ())), raw=True)


def _stop(given: argparse.Namespace) -> None:
    chosen = worlds.all_open() if given.all else list(filter(None, [worlds.peek()]))
    for world in chosen:
        world.close()
    count, left = sum(world._size for world in chosen), len(worlds.all_open())
    stopped = f"Stopped {text.count(count, 'rank')}." if chosen else "There is no current world."
    _say(stopped + (" Other worlds still run; `%distributed stop --all` ends them." if left else ""))


def _restart(given: argparse.Namespace) -> None:
    world = _current()
    world._replay() if given.replay else world.restart()
    cells = len(world._history)
    _say(f"Restarted {world._describe()}" + (f", and replayed {text.count(cells, 'cell')}." if given.replay else "."))


def _stacks(_: argparse.Namespace) -> None:
    print(_current()._aside(status.stacks))


def _log(given: argparse.Namespace) -> None:
    world = _current()
    ranks = rank_list(given.rank, world._size)
    logs = world._aside(lambda runner: {rank: runner.pool.logs.read(rank) for rank in ranks})
    whole = (
        logs[ranks[0]]
        if given.rank is not None
        else "".join(f"--- rank {r} ---\n{log.rstrip()}\n" for r, log in logs.items())
    )
    if views.in_notebook() and len(whole) > _LARGEST_STREAM:
        display({"text/plain": whole}, raw=True)
    else:
        sys.stdout.write(whole or f"Rank {given.rank} has printed nothing.\n")


def _interrupt(_: argparse.Namespace) -> None:
    count = background.interrupt()
    _say(f"Interrupting {text.count(count, 'cell')}." if count else "No cell is running in the background.")


def _debug(given: argparse.Namespace) -> None:
    world = _current()
    if given.rank is None and world._failed_rank is None:
        raise BadOption("no cell has failed on these ranks")
    rank = world._failed_rank if given.rank is None else given.rank
    code = requests.code("get_ipython().debugger()", "<debug>", display=False)
    world._perform(world._request(code, rank, None), views.Settings("text"), remember=False)


def compare(expression: str) -> None:
    try:
        name = ast.unparse(ast.parse(expression, mode="eval"))
    except SyntaxError:
        raise BadOption("compare takes one Python expression, as in %distributed compare model") from None
    world = _current()
    code = requests.code(f"get_ipython().summarise({name}, {name!r})", "<compare>", display=False)
    run = world._perform(world._request(code, None, None, keep=True), remember=False)
    display(tables.comparison(run.outcome.values), raw=True)


_VERBS: dict[str, Callable[[argparse.Namespace], None]] = {
    "start": _start,
    "status": _status,
    "stop": _stop,
    "restart": _restart,
    "stacks": _stacks,
    "log": _log,
    "wait": lambda _: background.wait(),
    "interrupt": _interrupt,
    "debug": _debug,
}
