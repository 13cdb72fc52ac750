"""`--profile`."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import profile, record_function

from .._protocol import messages as m
from .._protocol.channel import Caller
from .._protocol.traffic import Call, Lane
from . import profiles


@contextmanager
def profiled(caller: Caller, ranks: tuple[int, ...], folder: str, into: list[profiles.Profile]) -> Iterator[None]:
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
    with tempfile.TemporaryDirectory(dir=folder) as place:
        profiler.export_chrome_trace(path := os.path.join(place, "trace.json"))
        with open(path, errors="replace") as file:
            trace = json.load(file, strict=False)
    costs = {
        one.key: ((one.self_device_time_total or one.self_cpu_time_total) / 1e6, one.count)
        for one in profiler.key_averages()
    }
    into.append(profiles.read(trace, costs))
