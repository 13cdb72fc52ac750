"""Sorts out the lines of a cell in auto mode.

The rule: Python runs on the ranks, and a command runs once, in the notebook. A command is a magic or a shell line at
the cell's top level. One that runs Python, or needs the ranks' variables, has to go to them or fetch those.
"""

import ast
import re
import textwrap
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .._serialize import global_names
from .._session import requests, shared
from .._variables.ledger import RANK_NAMES

AUTOMATIC = "# auto"  # It ends the option line of a `%%distributed` that the user did not write.
_SHELL = "!"
_WRAPPERS = {"time", "capture"}
_RUN_PYTHON = (global_names.CODE_MAGICS | {"run", "psearch"}) - {"config"}
_RESETS = {"reset", "reset_selective"}
# The notebook and each rank have an interpreter of their own.
_SET_UP_AN_INTERPRETER = {
    "config",
    "load_ext",
    "reload_ext",
    "unload_ext",
    "matplotlib",
    "pylab",
    "precision",
    "pprint",
}
_COMMAND_LINE = re.compile(r"^.*get_ipython\(\)\.(system|getoutput|run_\w+_magic)\(.*$", re.MULTILINE)


class Side(Enum):
    """Where a line of the cell runs."""

    NOTEBOOK = auto()
    RANKS = auto()
    RANK_0 = auto()
    BOTH = auto()


@dataclass(frozen=True)
class Command:
    magic: str
    line: str
    body: str | None  # of a cell magic
    source: str  # as IPython rewrote it

    @property
    def wrapped(self) -> str:
        """The Python that `%time` or `%%capture` wraps."""
        return global_names.to_python(self.line if self.body is None else self.body)


def without_commands(python: str) -> str:
    return _COMMAND_LINE.sub("", python).strip()


def split(python: str, shell: Any) -> str:
    """Return what the notebook runs for the cell. Raises SyntaxError as the cell would."""
    requests.code(python, "the cell", display=True)
    return _Splitter(shell).split(python)


def _command(statement: ast.stmt, lines: list[str]) -> Command | None:
    """Return the command that IPython has rewritten into this statement, or None if it is ordinary Python."""
    if not isinstance(statement, ast.Expr | ast.Assign):
        return None
    source = lines[statement.lineno - 1]
    if statement.col_offset or len(source.rstrip().encode()) != statement.end_col_offset:
        return None
    match statement.value:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            match method, [getattr(argument, "value", None) for argument in arguments]:
                case "system" | "getoutput", [str(line)]:
                    return Command(_SHELL, line, None, source)
                case "run_line_magic", [str(magic), str(line)]:
                    return Command(magic, line, None, source)
                case "run_cell_magic", [str(magic), str(line), str(body)]:
                    return Command(magic, line, body, source)
    return None


def _on_ranks(python: str, options: str = "") -> str:
    return f"get_ipython().run_cell_magic('distributed', {f'{options} {AUTOMATIC}'.strip()!r}, {python!r})\n"


class _Splitter:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._session = shared.current()
        self._assigned: set[str] = set()  # on the ranks, by the cell's earlier lines
        self._has_python = False
        self._loads_extension = False

    def split(self, python: str) -> str:
        """Return code for the notebook, in which each run of statements for the ranks has become a distributed cell."""
        lines = python.split("\n")
        statements = [(statement, _command(statement, lines)) for statement in ast.parse(python).body]
        self._has_python |= any(command is None for _, command in statements)

        pieces = []
        waiting: list[ast.stmt] = []  # for the ranks
        start = 0  # the index of their first line
        for statement, command in statements:
            side = Side.RANKS if command is None else self._side(command)
            if command is None or side is Side.RANKS:
                waiting.append(statement)
                self._assigned |= global_names.of_cell(ast.unparse(statement)).stores
                continue
            if waiting:
                stretch = "\n" * start + "\n".join(lines[start : statement.lineno - 1])
                # Only the value of a cell's last line may show, so `pass` hides that of an earlier one.
                pieces.append(_on_ranks(f"{stretch}\npass" if isinstance(waiting[-1], ast.Expr) else stretch))
            pieces.append(self._run_command(command, side, "\n" * (statement.lineno - 1)))
            waiting = []
            start = statement.lineno
        if waiting:
            pieces.append(_on_ranks("\n" * start + "\n".join(lines[start:])))
        return "".join(pieces)

    def _side(self, command: Command) -> Side:
        if command.magic in ("distributed", "local"):
            return Side.NOTEBOOK
        if command.magic in _WRAPPERS:
            return Side.NOTEBOOK if self._wraps_a_command(command) else Side.RANKS
        if command.magic in _RUN_PYTHON:
            return Side.RANKS
        if command.magic in _RESETS | _SET_UP_AN_INTERPRETER:
            self._loads_extension |= command.magic.endswith("load_ext")
            # The ranks follow the notebook's autoreload by themselves.
            return Side.NOTEBOOK if command.line.strip() == "autoreload" else Side.BOTH

        needed = self._variables_of_ranks(command)
        if command.magic in (_SHELL, "sx", "system"):
            if self._has_python and needed & {"rank", "local_rank"}:
                return Side.RANKS
            return Side.RANK_0 if needed else Side.NOTEBOOK
        magic = self._shell.find_magic(command.magic, "line" if command.body is None else "cell")
        if getattr(magic, "__module__", "").startswith(("IPython.", "ipykernel.")):
            return Side.RANKS if needed & RANK_NAMES else Side.NOTEBOOK

        # Any word of an extension's magic may be a variable. A magic that is unknown here may be the ranks' own.
        names_theirs = any(map(self._is_on_ranks, re.findall(r"\w+", f"{command.line} {command.body or ''}")))
        is_unknown = magic is None and not self._loads_extension
        if names_theirs or is_unknown or getattr(magic, "needs_local_scope", False):
            return Side.RANKS
        return Side.NOTEBOOK

    def _wraps_a_command(self, wrapper: Command) -> bool:
        try:
            statements = ast.parse(wrapper.wrapped).body
        except SyntaxError:
            return False
        commands = (_command(statement, wrapper.wrapped.split("\n")) for statement in statements)
        return any(self._side(command) is not Side.RANKS for command in commands if command is not None)

    def _variables_of_ranks(self, command: Command) -> set[str]:
        names = set(global_names.of_cell(command.source).reads)
        if command.magic == "store" and not command.line.startswith("-"):
            names.update(command.line.partition(">")[0].split())
        return set(filter(self._is_on_ranks, names))

    def _is_on_ranks(self, name: str) -> bool:
        if name in RANK_NAMES or name in self._assigned:
            return True
        return self._session is not None and self._session.holds(name)

    def _run_command(self, command: Command, side: Side, padding: str) -> str:
        """Return the notebook's code for a command. `padding` is the blank lines that keep its line number on ranks."""
        if side is Side.RANK_0:
            return _on_ranks(padding + command.source, "--ranks 0")
        if command.magic in _RESETS:
            return self._reset(command)
        if side is Side.BOTH:
            return f"{command.source}\n{_on_ranks(padding + command.source)}"
        if command.magic in _WRAPPERS:
            inside = self.split(command.wrapped)
            if command.body is None:
                return f"get_ipython().run_line_magic({command.magic!r}, {inside.strip()!r})\n"
            return f"get_ipython().run_cell_magic({command.magic!r}, {command.line!r}, {inside!r})\n"

        python = f"{command.source}\n"
        if command.magic != "distributed":
            needed = self._variables_of_ranks(command)
            if needed:
                python = _on_ranks("pass", f"--pull {','.join(sorted(needed))}") + python
        if command.magic in ("who", "whos") and self._has_ranks():
            python += "get_ipython().run_line_magic('distributed', 'who')\n"
        return python

    def _has_ranks(self) -> bool:
        return bool(self._assigned) or (self._session is not None and self._session.running)

    def _reset(self, command: Command) -> str:
        """Return code that resets the notebook and the ranks, after asking the user once for both."""
        if not self._has_ranks():
            return f"{command.source}\n"
        forced = f"get_ipython().run_line_magic({command.magic!r}, {f'-f {command.line}'!r})\n"
        both = _on_ranks(forced) + forced
        if re.search(r"(^|\s)-\w*f", command.line):
            return both
        question = "Delete the variables, in the notebook and on the ranks (y/[n])?"
        return f"if get_ipython().ask_yes_no({question!r}, default='n'):\n{textwrap.indent(both, '    ')}"
