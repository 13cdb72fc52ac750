"""The messages about snapshots inside a cell, and about going on from one.

a pause:  WantPause,  an Offer from each rank,  the requests of a snapshot or a save,  a Verdict
"""

from typing import NamedTuple

from . import messages as m
from .course import PositionSummary
from .traffic import Traffic

POSITION = "_nbdist_position"  # the variable that says where a cell's loops are


class WantPause(m.Control[Traffic]):
    """Have the rank pause at its next chance. The reply counts what it has issued so far."""

    number: int  # 0 calls the pause off
    between_steps: bool = False  # A loop that has no safe points may pause too.


class Offer(m.Request[m.Verdict]):
    """From a rank that has paused. It answers the requests of a snapshot or a save until it has the verdict."""

    number: int
    traffic: Traffic
    where: str
    position: PositionSummary | None  # None if the cell cannot go on from here
    is_in_loop: bool  # A loop that has safe points is under way.


class FoundPosition(NamedTuple):
    summary: PositionSummary | None
    needs_replay: bool = False  # A generator must first be run again to its place.


class FindPosition(m.Request[FoundPosition]):
    pass
