"""Which plain cells, and which of their lines, go to the ranks after `%distributed auto on`."""

import difflib
import re
from typing import Any

from .._compat import ipython
from .._output import tables
from .._session import requests, shared

AUTOMATIC = "# auto"  # ends the option line of a cell that had none
_CALL = r"get_ipython\(\)\."
_OURS = re.compile(r"run_line_magic\('(distributed'|(re|un)?load_ext', 'nbdist|config', 'Distributed)")
_INSTALLS = "pip|conda|mamba|micromamba|uv"
_FILES = "cd|pushd|popd|mkdir|rmdir|rm|cp|mv|ls|cat|pwd|hist|history|who|whos"
_ONCE = re.compile(rf"{_CALL}run_line_magic\('({_INSTALLS}|{_FILES})',.*")
_WHOLE_CELL = re.compile(rf"{_CALL}run_cell_magic\('(writefile|file|bash|sh|script|system|sx|!)',.*")
_COMMAND = re.compile(rf"{_CALL}(system|getoutput)\(.*")


class AutoMode:
    def __init__(self, shell: Any) -> None:
        self.on, self._shell = False, shell
        self._staying: set[str] = set()  # the ids of the cells that ran here before it was on
        self._texts: set[str] = set()  # and the code of those that had none
        self._earlier = {python.strip() for python in shell.history_manager.input_hist_parsed}  # than the extension

    def switch(self, on: bool) -> list[str]:
        again, self.on = on and self.on, on
        if not on:
            return ["Cells now run in the notebook."]
        said = "Cells now run on the ranks, unless they start with `%%local` or ran in the notebook before this."
        doubt = (
            "It was on already, so any new cell above this one has run on the ranks. Start such a cell with `%%local`."
        )
        return [said, *[doubt] * again]

    def forget_cell(self) -> None:
        self._staying.discard(ipython.running_cell_id(self._shell) or "")

    def route(self, python: str) -> str:
        cell, code = ipython.running_cell_id(self._shell), python.strip()
        if not self.on:
            self._staying.add(cell) if cell else self._texts.add(code)
        if not self.on or not code or cell in self._staying or _OURS.search(code):
            return python
        lines = [line for line in python.splitlines() if line.strip() and not line.lstrip().startswith("#")]
        if all(_ONCE.fullmatch(line) or _WHOLE_CELL.fullmatch(line) or _COMMAND.fullmatch(line) for line in lines):
            return _once(python)
        if cell and code in self._earlier:
            self._staying.add(cell)
            self._earlier.remove(code)
            return python
        if code in self._texts or code in self._earlier:
            tables.say(
                ["This stays in the notebook, where it ran before `auto on`. For the ranks, add `%%distributed`."]
            )
            return python
        if difflib.get_close_matches(code[:2000], [one[:2000] for one in self._texts | self._earlier], 1, 0.8):
            tables.say(["This runs on the ranks. If it is an edit of a cell above `auto on`, start it with `%%local`."])
        return _split(python)


def _on_ranks(python: str, options: str = "") -> str:
    requests.code(python, "the cell", display=True)
    return f"get_ipython().run_cell_magic('distributed', {options + AUTOMATIC!r}, {python!r})\n"


def _once(python: str) -> str:
    if (session := shared.current()) is None or not session.running:
        return python
    expanded = re.findall(r"[{$]\{?(\w+)", python) if _COMMAND.search(python) else []
    if any(name in ("rank", "local_rank", "world_size") or session.holds(name) for name in expanded):
        return _on_ranks(python, "--ranks 0 ")
    return python + "\nget_ipython().run_line_magic('distributed', 'who')\n" * bool(re.search(r"\('whos?',", python))


def _split(python: str) -> str:
    """Installs, and what acts on files at the cell's top, run here first. A later `%cd` moves both sides."""
    before, lines, after, at_top = [], python.split("\n"), [], True
    for index, line in enumerate(lines):
        magic = match[1] if (match := _ONCE.fullmatch(line)) else None
        if magic and (at_top or magic in _INSTALLS.split("|")):
            before.append(f"{line}\n")
            lines[index] = ""
        elif magic == "cd":
            after.append(f"{line}\n")
        at_top &= bool(magic) or not line.strip() or line.startswith("#")
    return "".join([*before, _on_ranks("\n".join(lines)), *after])
