"""Which plain cells go to the ranks after `%distributed auto on`. `auto_splitting` sorts out the lines of those."""

import difflib
import re
import sys
from typing import Any

from .._compat import ipython
from .._output import tables
from .._session import shared
from .._variables.ledger import RANK_NAMES
from . import auto_splitting

_OURS = re.compile(r"run_line_magic\('(distributed'|(re|un)?load_ext', 'nbdist|config', 'Distributed)")
_RAN_HERE = "it ran there before `auto on`. For the ranks, start it with `%%distributed`"
_USES_NBDIST = "it has a line that steers nbdist. For the ranks, put its Python in a cell of its own"
_PRELOADED = {"torch", "dist", "nbdist"}


class AutoMode:
    def __init__(self, shell: Any) -> None:
        self.on = False
        self._shell = shell
        # A cell that ran in the notebook before `auto on` stays there. It is known by its id, or else by its code.
        self._staying: set[str] = set()
        self._texts: set[str] = set()
        # This is the code of the cells that ran before the extension was loaded, whose ids were not seen.
        self._earlier = {python.strip() for python in shell.history_manager.input_hist_parsed}
        self._note = ""  # for the cell that is about to run
        self._why_it_stays = ""

    def switch(self, on: bool) -> list[str]:
        """Turn auto mode on or off. Return the lines to show the user."""
        was_on = self.on
        self.on = on
        if not on:
            return ["Cells now run in the notebook."]
        lines = ["Cells now run on the ranks, unless they start with `%%local` or ran in the notebook before this."]
        if was_on:
            lines.append(
                "It was on already, so any new cell above this one has run on the ranks. "
                "Start such a cell with `%%local`."
            )
        return lines

    def forget_cell(self) -> None:
        self._staying.discard(ipython.running_cell_id(self._shell) or "")

    def begin_cell(self) -> None:
        self._note = ""
        self._why_it_stays = ""

    def route(self, python: str) -> str:
        """Return what the notebook runs for the cell."""
        cell = ipython.running_cell_id(self._shell)
        code = python.strip()
        if not self.on:
            if cell:
                self._staying.add(cell)
            else:
                self._texts.add(code)
            return python
        if not code:
            return python
        if _OURS.search(code):
            self._why_it_stays = _USES_NBDIST
            return python
        if cell and code in self._earlier:
            self._staying.add(cell)
            self._earlier.remove(code)
        if cell in self._staying:
            self._why_it_stays = _RAN_HERE
            return python

        own_python = auto_splitting.without_commands(code)
        if own_python and (code in self._texts or code in self._earlier):
            self._note = (
                "This stays in the notebook, where it ran before `auto on`. For the ranks, add `%%distributed`."
            )
            self._why_it_stays = _RAN_HERE
            return python
        if own_python and self._looks_like_an_edit(own_python):
            self._note = "This runs on the ranks. If it is an edit of a cell above `auto on`, start it with `%%local`."
        return auto_splitting.split(python, self._shell)

    def _looks_like_an_edit(self, python: str) -> bool:
        known = [auto_splitting.without_commands(code)[:2000] for code in self._texts | self._earlier]
        return bool(difflib.get_close_matches(python[:2000], known, 1, 0.8))

    def before_cell(self) -> None:
        if self._note:
            tables.say([self._note])

    def after_error(self, error: BaseException | None) -> None:
        if not self._why_it_stays or not isinstance(error, NameError):
            return
        session = shared.current()
        name = str(error.name)
        if name in _PRELOADED | RANK_NAMES or (session is not None and session.holds(name)):
            print(f"This cell ran in the notebook, since {self._why_it_stays}.", file=sys.stderr)
