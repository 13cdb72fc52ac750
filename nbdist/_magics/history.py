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
    def is_chosen(request: CellRequest) -> bool:
        number = re.search(r"\[(\d+)\]", request.label)
        return numbers is None or (number is not None and int(number[1]) in numbers)

    if not (chosen := list(filter(is_chosen, session.history))) and numbers:
        known = ", ".join(one.label for one in session.history[-20:]) or "none"
        raise BadOption(f"--cells names no cell that succeeded on these ranks. Those are: {known}")
    others = [LeftOut(one.label, one.time, "is not among --cells") for one in session.history if not is_chosen(one)]
    return chosen, sorted([*others, *session.left_out], key=lambda one: one.time)


def write_script(session: Session, given: argparse.Namespace, tracker: Tracker) -> None:
    chosen, left_out = _choose(session, given.cells)
    ran = [
        export.CellOnRanks(one.label, one.task.python, one.time, one.ranks, one.gives, one.push, one.task.display)
        for one in chosen
        if isinstance(one.task, Code)
    ]
    whole = tuple(range(session.size))
    ran += [export.CellOnRanks(code.label, code.python, time, whole, (), (), True) for code, time in everywhere.runs()]
    cells, own = list(tracker.cells), {one.time for one in chosen}
    for gift in (gift for gift in gifts if gift.time not in own):
        trouble = f"gave the notebook {text.names(gift.names)}, from another world or a cell that is left out"
        cells.append(Ordinary(gift.label, " = ".join([*gift.names, "None"]), gift.time, trouble))
    problems = export.write(
        session.placement, session.options, ran, cells, session.trail, left_out, given.file, given.force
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
    tables.say([done, *(f"Not replayed: {one}." for one in left_out)])
