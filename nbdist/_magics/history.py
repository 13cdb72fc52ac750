"""`export` and `restart --replay`: the cells that ran, and what they leave out."""

import argparse
import re
from typing import NamedTuple

from .._base import text
from .._base.errors import BadOption
from .._output import tables
from .._session import everywhere
from .._session.requests import CellRequest, Code
from .._session.session import Session
from .._tools import export
from .._tools.export import LeftOut
from .._variables.ordinary_cells import Ordinary, Tracker


class Gift(NamedTuple):
    """What a cell of any world has assigned in the notebook."""

    label: str
    time: float
    names: tuple[str, ...]


gifts: list[Gift] = []


def _choose(session: Session, numbers: tuple[int, ...] | None) -> tuple[list[CellRequest], list[LeftOut]]:
    """Return the cells with these `In [n]` numbers, or all for None, and what is then left out."""

    def is_chosen(request: CellRequest) -> bool:
        number = re.search(r"\[(\d+)\]", request.label)
        return numbers is None or (number is not None and int(number[1]) in numbers)

    cells = session.history.cells()
    chosen = list(filter(is_chosen, cells))
    if numbers and not chosen:
        known = ", ".join(request.label for request in cells[-20:]) or "none"
        raise BadOption(f"--cells names no cell that succeeded on these ranks. Those are: {known}")
    others = [request for request in cells if not is_chosen(request)]
    left_out = [LeftOut(request.label, request.time, "is not among --cells") for request in others]
    return chosen, sorted([*left_out, *session.history.omissions()], key=lambda item: item.time)


def _cells_on_ranks(chosen: list[CellRequest], size: int) -> list[export.CellOnRanks]:
    """Describe the chosen cells for an export, along with all that ran with `--everywhere`."""
    cells = [
        export.CellOnRanks(
            label=request.label,
            python=request.task.python,
            time=request.time,
            ranks=request.ranks,
            gives=request.gives,
            push=request.push,
            shows=request.task.display,
        )
        for request in chosen
        if isinstance(request.task, Code)
    ]
    all_ranks = tuple(range(size))
    for setup in everywhere.cells:
        code = setup.code
        cells.append(export.CellOnRanks(code.label, code.python, setup.time, all_ranks, gives=(), push=(), shows=True))
    return cells


def write_script(session: Session, given: argparse.Namespace, tracker: Tracker) -> None:
    chosen, left_out = _choose(session, given.cells)
    ran = _cells_on_ranks(chosen, session.size)
    cells = list(tracker.cells)
    exported_times = {request.time for request in chosen}
    for gift in gifts:
        if gift.time in exported_times:
            continue
        # A stand-in assigns those names, so that whatever depends on them is reported as a problem.
        trouble = f"gave the notebook {text.names(gift.names)}, from another world or a cell that is left out"
        cells.append(Ordinary(gift.label, " = ".join([*gift.names, "None"]), gift.time, trouble))
    problems = export.write(
        where=session.placement,
        options=session.options,
        ran=ran,
        cells=cells,
        trail=session.trail,
        left_out=left_out,
        file=given.file,
        force=given.force,
    )
    tables.say([f"Wrote `{given.file}`.", *(f"Not exported: {problem}." for problem in problems)])


def replay(session: Session, numbers: tuple[int, ...] | None) -> None:
    def announce(request: CellRequest) -> None:
        assert isinstance(request.task, Code)
        first = text.shorten(request.task.python.strip().partition("\n")[0], 60)
        tables.say([f"Replaying {request.label}: {first}"])

    chosen, left_out = _choose(session, numbers)
    session.replay(chosen, announce)
    done = f"Restarted {session.describe()}, and replayed {text.count(len(chosen), 'cell')}."
    tables.say([done, *(f"Not replayed: {item}." for item in left_out)])
