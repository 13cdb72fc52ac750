"""Completion and help for the ranks' variables, inside a distributed cell."""

import re
from collections.abc import Callable
from typing import Any

from IPython.utils.tokenutil import token_at_cursor

from .._base import debug_log
from .._compat import ipython
from .._protocol import messages as m
from .._session import shared
from . import arguments

_PATIENCE = 0.5  # seconds, for a rank that holds the GIL
_DOTTED = re.compile(r"(?<![\w.)\]])((?:[^\W\d]\w*\.)*)(\w*)$")
_KEY = re.compile(r"""(?<![\w.)\]])([^\W\d][\w.]*)\[\s*["']([^"']*)$""")
_RANKS = re.compile(r"\s*%%distributed\b.*--ranks[ =]+(\d+(?:\s*[-,]\s*\d+)*)")


def _look_up(request: m.Control[m.R], cell: str) -> list[m.R]:
    """Ask the ranks on which the cell would run, and return the answers that are not empty."""
    with debug_log.ignoring_errors("asking the ranks for completion or help"):
        session = shared.current()
        if session is not None and session.running:
            chosen = _RANKS.match(cell)
            ranks = arguments.ranks(chosen[1]) if chosen else range(session.size)
            return [answer for answer in session.consult(request, _PATIENCE, ranks) if answer]
    return []


class Completion:
    def __init__(self, shell: Any, runs_on_ranks: Callable[[str], bool]) -> None:
        self._runs_on_ranks = runs_on_ranks
        self._remove_completer = ipython.add_completer(shell, self._complete)
        self._kernel = getattr(shell, "kernel", None)
        if self._kernel is not None:  # The kernel is patched, since the shell's own hooks are not told which cell asks.
            self._inspect = self._kernel.do_inspect
            self._kernel.do_inspect = self._do_inspect

    def close(self) -> None:
        self._remove_completer()
        if self._kernel is not None:
            self._kernel.do_inspect = self._inspect

    def _complete(self, cell: str, line: str) -> tuple[str, list[str]]:
        """Return the fragment before the cursor, and the dict keys or names that complete it."""
        subscript = _KEY.search(line)
        if subscript and self._runs_on_ranks(cell):
            owner, start = subscript.groups()
            keys = set[str]().union(*_look_up(m.Complete(owner, keys=True), cell))
            return start, sorted(key for key in keys if key.startswith(start))
        match = _DOTTED.search(line)
        if match is None or not match[0] or not self._runs_on_ranks(cell):
            return "", []
        owner, start = match.groups()
        answers = _look_up(m.Complete(owner.rstrip(".")), cell)
        # Attributes come from the first rank that has the object, and variables from all.
        names = set[str]().union(*(answers[:1] if owner else answers))
        if not start:
            return start, sorted(name for name in names if not name.startswith("_"))
        return start, sorted(name for name in names if name.startswith(start))

    def _do_inspect(self, code: str, cursor_pos: int, detail_level: int = 0, *args: Any, **kwargs: Any) -> Any:
        name = token_at_cursor(code, cursor_pos)
        if name and self._runs_on_ranks(code):
            found = _look_up(m.Describe(name, detail_level), code)
            if found:
                return {"status": "ok", "found": True, "data": {"text/plain": found[0]}, "metadata": {}}
        return self._inspect(code, cursor_pos, detail_level, *args, **kwargs)
