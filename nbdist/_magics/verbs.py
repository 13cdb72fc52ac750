"""What each verb of `%distributed` does."""

import argparse
import ast
import sys
from collections.abc import Callable

from IPython.display import display

from .._base import text
from .._base.errors import BadOption, Explained
from .._environment import option_checks
from .._environment.option_checks import rank_list
from .._launch.named import registry
from .._output import tables, views
from .._session import attaching, background, doctor, now, requests, resize, saved_state, shared, status
from .._session.session import Session
from .._snapshots import folder, inventory
from .._tools.spread_pictures import picture
from .._tools.tables import comparison
from .._variables import parts
from .._variables.ordinary_cells import Tracker
from . import arguments, cells, history
from .routing import Router

_LARGEST_STREAM = 200_000  # A notebook server drops more than 1 MB/s of printed text, but not of displays.


def perform(given: argparse.Namespace, router: Router, tracker: Tracker) -> None:
    if given.verb == "auto":
        _say(*router.auto.switch(given.state == "on"))
    elif given.verb == "export":
        history.write_script(_current(), given, tracker)
    else:
        VERBS[given.verb](given)


def _current() -> Session:
    session = shared.current()
    if session is None:
        shared.refuse_if_left({})
        raise BadOption("no ranks are running; start some with %distributed start")
    return session


def _say(*messages: str) -> None:
    tables.say(messages)


def _start(given: argparse.Namespace) -> None:
    shared.forget_left()
    session, notes = shared.obtain(shared.choose(arguments.world_options(given)), make_current=True)
    session.start(notes)
    _say(f"Ready: {session.describe()}.")


def _status(_: argparse.Namespace) -> None:
    session = shared.current()
    if session is None:
        headline = shared.why_none()
        has_table = False
    else:
        headline = f"{session.describe()}."
        has_table = session.running or session.options.launcher == "local"  # Otherwise it waits for its nodes.
        headline = f"{headline} {session.describe_nodes()}".strip()
    others = [f"Also running: {other.describe()}." for other in shared.all_open() if other is not session]
    for name in registry.running():
        if shared.named(name) is None:
            others.append(
                f"The world {name} runs without this notebook. To take it up, run `%distributed attach {name}`."
            )
    table = status.table(session.status()) if session and has_table else ()
    display(tables.bundle([headline, *others], *table), raw=True)


def _stop(given: argparse.Namespace) -> None:
    if given.all:
        chosen = shared.all_open()
    else:
        current = shared.current()
        chosen = [current] if current else []
    for session in chosen:
        session.close()
    absence = shared.why_none()
    shared.forget_left()
    count = sum(session.size for session in chosen)
    message = f"Stopped {text.count(count, 'rank')}." if chosen else absence
    if shared.all_open():
        message += " Other worlds still run; `%distributed stop --all` ends them."
    _say(message)


def _restart(given: argparse.Namespace) -> None:
    if given.replay:
        return history.replay(_current(), given.cells)
    if given.cells:
        raise BadOption("--cells chooses what to replay, so add --replay")
    session = _current()
    session.restart()
    _say(f"Restarted {session.describe()}.")


def _load(given: argparse.Namespace) -> None:
    path = option_checks.path("the folder", given.folder)
    saved = folder.read(path)
    into = () if given.into is None else parts.listed(given.into)
    choice = shared.choose({} if shared.current() else {"n": len(saved.ranks)})
    session, notes = shared.obtain(choice, make_current=True)
    _say(*saved_state.load(session, path, saved, into, notes))


def _undo(given: argparse.Namespace) -> None:
    _say(*_current().undo(given.steps))


def _redo(_: argparse.Namespace) -> None:
    _say(*_current().redo())


def _save(given: argparse.Namespace) -> None:
    _say(*saved_state.save(_current(), given.folder, given.force))


def _resume(given: argparse.Namespace) -> None:
    cells.resume(_current(), in_background=given.background)


def _attach(given: argparse.Namespace) -> None:
    attaching.attach_notebook(given.world, cells.keep)


def _detach(_: argparse.Namespace) -> None:
    session = _current()
    session.detach()
    name = session.options.name
    _say(f"The world {name} goes on without this notebook. To take it up again, run `%distributed attach {name}`.")


def _resize(given: argparse.Namespace) -> None:
    _say(*resize.resize(_current(), given.n))


def _who(_: argparse.Namespace) -> None:
    notes, rows = now.who(_current())
    display(tables.bundle(notes, inventory.HEADER, rows), raw=True)


def _doctor(given: argparse.Namespace) -> None:
    _, healthy = doctor.examine(arguments.world_options(given), lambda line: print(line, flush=True))
    if not healthy:
        raise Explained("a check failed. The table above can go into a bug report as it is.")


def _stacks(_: argparse.Namespace) -> None:
    print(_current().stacks())


def _log(given: argparse.Namespace) -> None:
    session = _current()
    ranks = rank_list(given.rank, session.size)
    logs = {rank: session.log(rank) for rank in ranks}
    headed = (f"--- rank {rank} ---\n{log.rstrip()}\n" for rank, log in logs.items())
    whole = "".join(headed) if given.rank is None else logs[ranks[0]]
    if views.in_notebook() and len(whole) > _LARGEST_STREAM:
        display({"text/plain": whole}, raw=True)
    else:
        sys.stdout.write(whole or f"Rank {given.rank} has printed nothing.\n")


def _interrupt(_: argparse.Namespace) -> None:
    count = background.interrupt()
    _say(f"Interrupting {text.count(count, 'cell')}." if count else "No cell is running in the background.")


def _debug(given: argparse.Namespace) -> None:
    session = _current()
    if given.rank is None and session.failed_rank is None:
        raise BadOption("no cell has failed on these ranks")
    rank = session.failed_rank if given.rank is None else given.rank
    code = requests.tool("get_ipython().debugger()", "debug")
    session.perform(session.request(code, rank, None, remember=False), views.Settings("text"))


def look(verb: str, expression: str) -> None:
    try:
        name = ast.unparse(ast.parse(expression, mode="eval"))
    except SyntaxError:
        raise BadOption(f"{verb} takes one Python expression, as in %distributed {verb} model") from None
    found = now.summaries(_current(), verb, name)
    display(comparison(found) if verb == "compare" else picture(name, found), raw=True)


VERBS: dict[str, Callable[[argparse.Namespace], None]] = {
    "start": _start,
    "status": _status,
    "stop": _stop,
    "restart": _restart,
    "undo": _undo,
    "redo": _redo,
    "resume": _resume,
    "attach": _attach,
    "detach": _detach,
    "save": _save,
    "load": _load,
    "resize": _resize,
    "who": _who,
    "doctor": _doctor,
    "stacks": _stacks,
    "log": _log,
    "wait": lambda _: background.wait(),
    "interrupt": _interrupt,
    "debug": _debug,
}
