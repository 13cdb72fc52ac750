"""`--profile`."""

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
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (profiler := profile()).start()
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
        except Exception as error:  # the cell has run, and its results count
            cause = spill.lack_of_room("the trace", folder) or f"could not read the trace ({text.summary(error)})."
            notes.append(f"There is no profile: nbdist {cause}")


def _costs(profiler: profile) -> dict[str, tuple[float, int]]:
    spent = profiler.key_averages()
    return {one.key: ((one.self_device_time_total or one.self_cpu_time_total) / 1e6, one.count) for one in spent}
