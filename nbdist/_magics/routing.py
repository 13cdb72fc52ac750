"""Decides, before a cell runs, whether it goes to the ranks."""

import ast
import re
from typing import Any

from IPython.core.error import UsageError

from .._serialize import global_names
from .._session import requests
from . import hints
from .auto_mode import AutoMode

_CELL_MAGIC = re.compile(r"get_ipython\(\)\.run_cell_magic(\('(?:distributed|local)', .*\))\s*")
_MISPLACED = re.compile(r"^\s*get_ipython\(\)\.run_line_magic\('%distributed'", re.MULTILINE)


class Router:
    def __init__(self, shell: Any) -> None:
        self.auto = AutoMode(shell)
        self._shell = shell
        self._depth = 0  # how many cells are running, since a cell may run another
        self._routed = ""  # what the notebook is to run for the latest cell
        self._hooks: dict[str, Any] = {
            "pre_execute": self._enter,
            "post_execute": self._leave,
            "pre_run_cell": self._before_cell,
            "post_run_cell": self._after_cell,
        }
        shell.input_transformers_post.append(self._route)
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)

    def close(self) -> None:
        self._shell.input_transformers_post.remove(self._route)
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth = max(0, self._depth - 1)

    def _before_cell(self, info: Any) -> None:
        """Give the notes for a cell. `_route` cannot, since IPython may transform a cell more than once."""
        if info.store_history and self._depth <= 1:
            self.auto.before_cell()
            if not _CELL_MAGIC.fullmatch(self._routed):
                hints.before_cell(self._routed)

    def _after_cell(self, result: Any) -> None:
        if result is not None and not self._depth:
            self.auto.after_error(result.error_in_exec)
            hints.after_error(result.error_in_exec)

    def runs_on_ranks(self, cell: str) -> bool:
        return cell.lstrip().startswith("%%distributed") or (self.auto.on and not cell.lstrip().startswith("%%local"))

    def _route(self, lines: list[str]) -> list[str]:
        if self._depth:
            return self._rewritten(lines)
        self._routed = ""
        self.auto.begin_cell()
        lines = self._rewritten(lines)
        self._routed = "".join(lines)
        return lines

    def _rewritten(self, lines: list[str]) -> list[str]:
        """Return what the notebook runs for a cell.

        A distributed cell is compiled here already, so that a syntax error shows as in any cell: once, with no stack.
        """
        python = "".join(lines)
        if match := _CELL_MAGIC.fullmatch(python):
            magic, line, body = ast.literal_eval(match[1])
            if magic == "distributed":
                self.auto.forget_cell()
                requests.code(body, "the cell", display=True, skipped=1)
                if not body:  # IPython refuses an empty body, but `--pull` alone is useful.
                    return [f"get_ipython().run_cell_magic('distributed', {line!r}, 'pass')\n"]
            elif not line.partition("#")[0].strip():
                return global_names.to_python("\n" + body).splitlines(keepends=True)
        elif _MISPLACED.search(python):
            raise UsageError("%%distributed must be the cell's first line, with not even a comment above it")
        elif not self._depth:  # Code that a running cell hands to IPython, as `%time` does, stays where that cell is.
            return self.auto.route(python).splitlines(keepends=True)
        return lines
