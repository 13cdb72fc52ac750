"""The magics' command lines."""

import argparse
import difflib
import re
import shlex
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NoReturn

from .._base.errors import BadOption
from .._environment.options import DECLARED, MAX_RANKS, Effect
from .._output.views import MODES

# A comment starts with a "#" that begins a word outside quotes.
_BEFORE_COMMENT = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|(?<=\S)#|[^#])*""")


class Parser(argparse.ArgumentParser):
    verbs: Collection[str] = ()

    def __init__(self, prog: str, **options: Any) -> None:
        options["formatter_class"] = partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=100)
        options.update(add_help=False, allow_abbrev=False)
        super().__init__(prog, **options)

    def error(self, message: str) -> NoReturn:
        raise BadOption(f"{message} (see {self.prog.split()[0]}?)")


def check_kind(words: list[str], verbs: Collection[str], *, in_cell: bool) -> None:
    """Explain the commonest slips: one percent sign too many or too few, and a misspelled verb."""
    first = words[0] if words else ""
    if in_cell:
        if first in verbs:
            raise BadOption(f"{first} is a verb of the line magic, which has one percent sign: %distributed {first}")
    elif first.startswith("-"):
        raise BadOption("to run a cell, write %%distributed; to start ranks without one, write %distributed start")
    elif first not in verbs:
        close = difflib.get_close_matches(first, verbs, 1)
        if close:
            raise BadOption(f"unknown verb {first!r}; did you mean {close[0]!r}?")


def uncommented(line: str) -> str:
    match = _BEFORE_COMMENT.match(line)
    return match[0] if match else line


def split(line: str) -> list[str]:
    try:
        words = shlex.split(line.replace("\xa0", " "))
    except ValueError as error:
        raise BadOption(f"cannot read the options: {str(error).lower()}") from None
    joined: list[str] = []
    for word in words:
        if joined and _continues_list(joined[-1], word):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _continues_list(previous: str, word: str) -> bool:
    """Whether a space beside a comma has split one value, as in `--pull a, b`."""
    return word.startswith(",") or (previous.endswith(",") and not word.startswith("-"))


def ranks(value: str, what: str = "ranks") -> tuple[int, ...]:
    chosen: list[int] = []
    for part in value.strip("[]() ").rstrip(",").split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if match is None or not int(match[1]) <= int(match[2] or match[1]) < 1000 * MAX_RANKS:
            raise argparse.ArgumentTypeError(f"expected {what} such as 0,2-3, not {value!r}")
        chosen += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(chosen)


def shown_ranks(value: str) -> tuple[int, ...] | str:
    return value if value == "all" else ranks(value)


def _names(value: str) -> list[str]:
    """Split at the commas that are not inside square brackets."""
    return [name.strip() for name in re.split(r",(?![^\[]*\])", value.rstrip(", "))]


def _number(kind: Callable[[str], Any], what: str) -> Callable[[str], Any]:
    def convert(value: str) -> Any:
        try:
            return kind(value)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {what}, not {value!r}") from None

    return convert


def _assignment(value: str) -> tuple[str, str]:
    name, equals, content = value.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {value!r}")
    return name, content


def _sbatch_option(value: str) -> tuple[str, str]:
    return _assignment(value if "=" in value else f"{value}=")


_whole = _number(int, "a whole number")
_seconds = _number(float, "a number of seconds")


def add_world_options(parser: argparse.ArgumentParser) -> None:
    groups = {effect: parser.add_argument_group(effect.value) for effect in Effect}
    reading: dict[type, Any] = {int: _whole, float: _seconds, dict: _assignment}
    for name, (effect, kind, help, _) in DECLARED.items():
        flag = f"--{name.replace('_', '-')}" if len(name) > 1 else f"-{name}"
        action = "append" if kind.typed is dict else "store"
        read = _sbatch_option if name == "slurm" else reading.get(kind.typed, str)
        groups[effect].add_argument(flag, action=action, type=read, metavar=kind.shown, help=help)


def world_options(parsed: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(parsed, name) for name in DECLARED}
    return {name: dict(value) if isinstance(value, list) else value for name, value in given.items()}


def cell_parser() -> Parser:
    parser = Parser(
        "%%distributed",
        usage="%(prog)s [options]",
        description="Run this cell on every rank of a world, whose variables last from cell to cell.\n\n"
        "The cell sees the notebook's variables that it reads, and `rank`, `local_rank`, `world_size`,\n"
        "`device`, `torch`, `dist` and `nbdist`. The process group is ready.",
    )
    add = parser.add_argument_group("options for this cell").add_argument
    add("--ranks", type=ranks, metavar="0,2-3", help="run on these ranks only")
    add("-o", metavar="NAME", help="keep each rank's last expression in the notebook, as Results")
    add_names = partial(add, type=_names, action="extend", default=[], metavar="a,b")
    add_names("--pull", help="afterwards, copy these from the lowest rank that ran; w=model.weight takes a part")
    add_names("--push", help="send the notebook's values, even over newer ones on the ranks")
    add("--timeout", type=_seconds, metavar="S", help="stop the cell after S seconds")
    add("--retry", type=_whole, default=0, metavar="K", help="after a crash, go back and go on, up to K times")
    add("--fresh", action="store_true", help="run on new ranks that end with the cell")
    add("--everywhere", action="store_true", help="run in the notebook too, and on each rank that starts later")
    add("--background", action="store_true", help="return at once, and keep updating the output; later cells queue")
    add("--now", action="store_true", help="run in a pause of the background cell, which then goes on")
    add("--profile", action="store_true", help="profile the cell on every rank, and write one merged trace")
    add("--check", action="store_true", help="verify that the ranks agree on each collective before it runs")
    add("--show", type=shown_ranks, metavar="0,2-3", help="show only these ranks' output, or all; errors always show")
    add(
        "--view",
        choices=MODES,
        metavar="|".join(MODES),
        help="widget stays live after the cell; text prints labelled lines",
    )
    add_world_options(parser)
    return parser


def line_parser() -> Parser:
    parser = Parser("%distributed", usage="%(prog)s VERB", description="Manage the worlds that %%distributed runs on.")
    verbs = parser.add_subparsers(title="verbs", dest="verb", metavar="VERB", prog="%distributed")

    def verb(name: str, help: str, switch: str | None = None) -> Parser:
        own = verbs.add_parser(name, help=help)
        if switch is not None:
            own.add_argument(switch, action="store_true")
        return own

    add_world_options(verb("start", "start a world, or switch to it; takes the world options of %%%%distributed"))
    verb("status", "list the current world's ranks, and the other worlds")
    verb("stop", "end the current world; with --all, every world", "--all")
    restart = verb("restart", "replace the ranks; with --replay, rerun the cells that had succeeded", "--replay")
    undo = verb("undo", "undo [K]: go back to before the last K cells that changed the ranks' variables")
    undo.add_argument("steps", type=_whole, nargs="?", default=1, metavar="K")
    verb("redo", "take back the last undo")
    verb("resume", "resume [--background]: go on with the cell that was cut short", "--background")
    verb("attach", "attach NAME: take up a named world, with its running cell").add_argument("world", metavar="NAME")
    verb("detach", "leave the current named world running")
    verb("save", "save DIR [--force]: store the ranks' state, also in mid-run", "--force").add_argument(
        "folder", metavar="DIR"
    )
    load = verb("load", "load DIR [--into a,b]: bring saved state back, or put it into these objects")
    load.add_argument("folder", metavar="DIR")
    load.add_argument("--into", type=_names, action="extend", metavar="a,b")
    verb("resize", "resize N: go on with N ranks, and the state").add_argument("n", type=_whole, metavar="N")
    verb("who", "list the ranks' variables, and what is lost or has no snapshot")
    verb("wait", "wait for the background cells, and raise the error of one that failed")
    verb("interrupt", "stop the background cells")
    debug = verb("debug", "debug [RANK]: debug the last failure, by default on the rank that caused it")
    debug.add_argument("rank", type=_whole, nargs="?")
    verb("compare", "compare EXPR: tabulate a tensor, module, optimizer or nested value across ranks")
    verb("show", "show EXPR: draw how a tensor, model or optimizer is spread over the ranks")
    auto = verb("auto", "auto on|off: run plain cells on the ranks, and %%%%local ones in the notebook")
    auto.add_argument("state", choices=("on", "off"))
    export = verb("export", "export FILE [--force]: write the cells that succeeded as a torchrun script", "--force")
    export.add_argument("file")
    for own in (restart, export):
        own.add_argument("--cells", type=partial(ranks, what="cell numbers"), metavar="3,5-9")
    add_world_options(verb("doctor", "try the promises on this machine, with ranks of its own; takes world options"))
    verb("stacks", "show where each rank is")
    verb("log", "log [RANK]: show all that a rank has printed").add_argument("rank", type=_whole, nargs="?")
    parser.verbs = list(verbs.choices)
    return parser
