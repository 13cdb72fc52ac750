"""The messages of a pause, in which the ranks of a running cell set it aside and do other work.

Expect  ->  Paused  ->  SetAside, any requests as between cells, TakeUp  ->  the Verdict on Paused
"""

from collections.abc import Callable

from . import messages as m
from .traffic import Traffic

STEP = "optimizer step"
REPORT = "report"
reach: Callable[[str], None] | None = None  # set on a rank


class Expect(m.Control[m.Done]):
    is_wanted: bool
    from_step: int = 0  # Earlier steps are passed by, since another rank is past them.


class Paused(m.Request[m.Verdict]):
    moment: m.Moment
    traffic: Traffic
    is_planned: bool  # The cell's Run has asked for it.


class SetAside(m.Request[m.Writes]):
    """The reply has what the cell has written since it began, or was last taken up."""

    marker: int  # It ends the cell's output so far, as a serial would.


class TakeUp(m.Request[m.Done]):
    pass
