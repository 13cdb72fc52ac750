"""The `nbdist` command."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

from .._api.results import Results
from .._base import text
from .._base.errors import BadOption, Explained, RankError
from .._environment import option_checks
from .._environment.options import Options
from .._launch.named import registry, wire
from .._magics import arguments, verbs
from .._output import html_page, views
from .._session import attaching, now, requests, saved_state
from .._session.placing import place
from .._session.session import Session
from . import guest, reports

_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nbdist", description="Manage the named worlds of this machine.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, *, has_json: bool = False) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if name not in ("list", "doctor"):
            own.add_argument("world", metavar="NAME")
        if has_json:
            own.add_argument("--json", action="store_true", help="print one JSON value")
        return own

    command("list", "list the named worlds", has_json=True)
    arguments.add_world_options(command("start", "start a named world, and leave it running"))
    command("status", "show a world's ranks and its cell", has_json=True)
    log = command("log", "print what the ranks have printed")
    log.add_argument("rank", type=int, nargs="?", metavar="RANK")
    log.add_argument("-f", "--follow", action="store_true", help="go on until the world ends")
    run = command("exec", "run a cell on the ranks, after the one that is running", has_json=True)
    run.add_argument("code", nargs="?", default="-", metavar="CODE", help="default: standard input")
    run.add_argument("--ranks", type=arguments.ranks, metavar="0,2-3", help="run on these ranks only")
    run.add_argument("--timeout", type=float, metavar="S", help="stop the cell after S seconds")
    run.add_argument("--retry", type=int, default=0, metavar="K", help="after a crash, go on, up to K times")
    run.add_argument("--now", action="store_true", help="run in a pause of the running cell, which then goes on")
    save = command("save", "store the ranks' state, also in the middle of a cell")
    save.add_argument("folder", metavar="DIR")
    save.add_argument("--force", action="store_true", help="replace an earlier save")
    command("stop", "end a world")
    arguments.add_world_options(command("doctor", "try the promises on this machine"))
    return parser


def main() -> None:
    parser = _parser()
    given, others = parser.parse_known_args()
    lacks_code = given.command == "exec" and given.code == "-"
    if lacks_code and len(others) == 1 and not others[0].startswith("--"):
        given.code = others.pop()  # argparse does not look for an optional positional after an option.
    if others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        _perform(given)
    except (BadOption, Explained, SyntaxError, KeyboardInterrupt) as error:
        if getattr(given, "json", False):
            reports.print_json({"ok": False, "error": _described(error)})
        else:
            print(f"nbdist: {error if isinstance(error, BadOption) else _summary(error)}", file=sys.stderr)
        sys.exit(_exit_code(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _exit_code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    return _MISUSED if isinstance(error, BadOption) else _FAILED


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _described(error: BaseException) -> dict[str, Any]:
    rank = error.rank if isinstance(error, RankError) else None
    return {"kind": type(error).__name__, "message": str(error), "rank": rank}


def _perform(given: argparse.Namespace) -> None:
    if given.command == "list":
        reports.list_worlds(as_json=given.json)
    elif given.command == "status":
        reports.status(given.world, as_json=given.json)
    elif given.command == "log":
        reports.log(given.world, given.rank, follows=given.follow)
    elif given.command == "start":
        _start(given)
    elif given.command == "exec":
        _exec(given)
    elif given.command == "save":
        with _in_charge(given) as attached:
            print(*saved_state.save(attached.session, given.folder, given.force), sep="\n")
    elif given.command == "stop":
        _stop(given)
    else:
        verbs.VERBS["doctor"](given)


@contextmanager
def _in_charge(given: argparse.Namespace) -> Iterator[attaching.Attached]:
    attached = guest.attach(given.world, f"`nbdist {given.command}` (process {os.getpid()})", wire.Role.COMMAND)
    try:
        yield attached
    finally:
        attached.session.detach()


def _start(given: argparse.Namespace) -> None:
    sys.path.insert(0, os.getcwd())  # The ranks follow this process, and must find the user's modules.
    options = Options().updated(arguments.world_options(given) | {"name": given.world})
    session = Session(options, place(options))
    session.start_or_close()
    print(f"Ready: {session.describe()}.")
    session.detach()


def _exec(given: argparse.Namespace) -> None:
    if given.now and given.retry:
        raise BadOption("--now cannot go with --retry")
    source = sys.stdin.read() if given.code == "-" else given.code
    code = requests.code(source.removeprefix("\ufeff"), "<exec>", display=True)
    with _in_charge(given) as attached:
        session = attached.session
        request = session.request(code, given.ranks, given.timeout, retry=given.retry)
        if attached.running is not None and not attached.running.done() and not given.now:
            print(f"Waiting for {session.ahead() or 'a cell'}. An interrupt ends only this wait.", file=sys.stderr)
            futures.wait([attached.running])
        settings = views.Settings(views.HIDDEN if given.json else "text")
        if given.now:
            watched = now.watch(session, request, settings)
        else:
            watched = session.watch(session.work_for(request), settings, (), label=request.label)
        if not given.json:
            session.attend(watched)
            return
        failure = None
        try:
            session.attend(watched)
        except (Explained, KeyboardInterrupt) as error:
            failure = error

    transcript = watched.transcript
    results = Results(dict.fromkeys(transcript.panes), transcript)
    ranks = []
    for rank, pane in transcript.panes.items():
        output = results.outputs[rank]
        result = "\n".join(html_page.as_text(shown, transcript) for shown in pane.displays if shown.result)
        texts = {"stdout": output.stdout, "stderr": output.stderr, "result": result or None}
        ranks.append({"rank": rank, **texts, "metrics": results.metrics[rank]})
    error_fields = None if failure is None else _described(failure)
    reports.print_json({"ok": failure is None, "error": error_fields, "notes": transcript.notes, "ranks": ranks})
    if failure is not None:
        sys.exit(_exit_code(failure))


def _stop(given: argparse.Namespace) -> None:
    name = option_checks.world_name(given.world)
    ended = registry.ended()
    if name in ended:
        print(f"The world {name} {ended[name]}")
        registry.remove(name, "ended")
        return
    facts = registry.find(name)
    if registry.mismatch(facts):  # It cannot be attached to, but its host ends it on this signal.
        with suppress(ProcessLookupError):
            os.kill(facts["pid"], signal.SIGTERM)
        while name in registry.running():
            time.sleep(0.05)
        print(f"Stopped {name}.")
        return
    with _in_charge(given) as attached:
        attached.session.close()
    print(f"Stopped {name}, with {text.count(attached.session.size, 'rank')}.")
