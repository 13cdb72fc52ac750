"""Runs a cell under torch.profiler, for `--profile`."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.profiler import profile, record_function

from .._base import text
from .._compat import torch_trace
from .._protocol import messages as m
from .._protocol import spill
from .._protocol.channel import Caller
from .._protocol.traffic import Call, Lane
from . import profiles


@contextmanager
def profiled(
    caller: Caller, ranks: tuple[int, ...], folder: str, into: list[profiles.Profile], notes: list[str]
) -> Iterator[None]:
    """Profile the block and append the result to `into`, or append to `notes` why there is none."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise Kineto announces each start and stop.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        profiler = profile()
        profiler.start()
    try:
        # Profilers take unequal times to start, which must not count as waiting for a straggler.
        caller.ask(m.Intent(Lane("profile", ranks, "check"), 1, Call("the profiler's start"), blocking=True))
        with record_function(profiles.CELL):
            yield
    finally:
        profiler.stop()
    with ExitStack() as cleanup:
        try:
            path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory(dir=folder)), "trace.json")
            profiler.export_chrome_trace(path)
            trace = torch_trace.parse(Path(path).read_text("utf-8", errors="replace"))
            into.append(profiles.read(trace, _costs(profiler)))
        except Exception as error:  # The cell has run, so it must not fail for lack of a profile.
            cause = spill.lack_of_room("the trace", folder) or f"could not read the trace ({text.summary(error)})."
            notes.append(f"There is no profile: nbdist {cause}")


def _costs(profiler: profile) -> dict[str, tuple[float, int]]:
    """Return each operator's self time in seconds, and its number of calls."""
    costs = {}
    for operator in profiler.key_averages():
        microseconds = operator.self_device_time_total or operator.self_cpu_time_total
        costs[operator.key] = (microseconds / 1e6, operator.count)
    return costs
