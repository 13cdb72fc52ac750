"""What each verb of `%distributed` does."""

from __future__ import annotations

import argparse
import sys

from IPython.display import display

from .._api import worlds
from .._api.world import World
from .._control import status
from .._control.options import rank_list
from .._view import page, views
from .._wire import text
from .._wire.errors import BadOption
from . import arguments

_LARGEST_STREAM = 200_000  # a notebook server drops more than 1 MB/s of printed text, but not of displays


def perform(given: argparse.Namespace) -> None:
    {"start": _start, "status": _status, "stop": _stop, "restart": _restart, "stacks": _stacks, "log": _log}[
        given.verb
    ](given)


def _current() -> World:
    if (world := worlds.peek()) is None:
        raise BadOption("no ranks are running; start some with %distributed start")
    return world


def _say(message: str) -> None:
    display(
        {"text/plain": message, "text/html": page.standalone(page.note(message))}, raw=True
    ) if views.in_notebook() else print(message)


def _start(given: argparse.Namespace) -> None:
    world, notes = worlds.obtain(worlds.choose(arguments.world_options(given)), make_current=True)
    world._do(lambda runner: None, notes=notes)
    _say(f"Ready: {world._describe()}.")


def _status(_: argparse.Namespace) -> None:
    world = worlds.peek()
    headline = f"{world._describe()}." if world else "There is no current world."
    others = [f"Also running: {other._describe()}." for other in worlds.all_open() if other is not world]
    table = world._table() if world else None
    plain = "\n".join([headline, *([page.text_table(*table)] if table else []), *others])
    html = page.note(headline) + (page.table(*table) if table else "") + "".join(map(page.note, others))
    display({"text/plain": plain, "text/html": page.standalone(html)}, raw=True)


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
    logs = world._aside(lambda runner: {rank: runner.crew.logs.read(rank) for rank in ranks})
    whole = (
        logs[ranks[0]]
        if given.rank is not None
        else "".join(f"--- rank {r} ---\n{log.rstrip()}\n" for r, log in logs.items())
    )
    if views.in_notebook() and len(whole) > _LARGEST_STREAM:
        display({"text/plain": whole}, raw=True)
    else:
        sys.stdout.write(whole or f"Rank {given.rank} has printed nothing.\n")
