"""The messages of an inspection: a look at ranks in the middle of a cell, while all pause at a step or a report."""

from collections.abc import Callable

from . import messages as m

STEP, REPORT = "optimizer step", "report"
reach: Callable[[str], None] | None = None  # set on a rank


class Expect(m.Control[m.Done]):
    """While `inspector` is true, the rank pauses wherever it can."""

    inspector: bool


class Paused(m.Request[m.Verdict]):
    """Until the verdict, the main thread answers requests that only look."""

    kind: str
    count: int


class Summarise(m.Request[object]):
    verb: str
    expression: str
