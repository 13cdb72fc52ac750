"""What torch.profiler saw on each rank: a summary, and one trace for all."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

CELL = "cell"  # the span that covers the user's code
_COLLECTIVE = re.compile(r"gloo:|nccl", re.IGNORECASE)


class Profile(NamedTuple):
    seconds: float
    in_collectives: float  # and in no operator at the same time
    operators: dict[str, tuple[float, int]]  # self time and calls
    origin: int  # the wall clock's nanoseconds at the events' zero
    events: list[dict[str, Any]]

    @property
    def computing(self) -> float:
        return self.seconds - self.in_collectives


def read(trace: dict[str, Any], operators: dict[str, tuple[float, int]]) -> Profile:
    spans = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    cell = next(event for event in spans if event["name"] == CELL and event.get("cat") == "user_annotation")
    start, end = cell["ts"], cell["ts"] + cell["dur"]

    def covered(events: Iterable[dict[str, Any]]) -> float:
        total, reach = 0.0, start
        for first, last in sorted((event["ts"], min(end, event["ts"] + event["dur"])) for event in events):
            total, reach = total + max(0, last - max(first, reach)), max(reach, last)
        return total / 1e6

    waits = [event for event in spans if _COLLECTIVE.match(event["name"])]
    kernels = [event for event in spans if event.get("cat") == "kernel" and not _COLLECTIVE.match(event["name"])]
    work = kernels or [event for event in spans if event["name"].startswith("aten::") and event["tid"] == cell["tid"]]
    own = {name: cost for name, cost in operators.items() if name != CELL and not _COLLECTIVE.match(name)}
    exposed = covered([*waits, *work]) - covered(work)
    return Profile(cell["dur"] / 1e6, exposed, own, trace.get("baseTimeNanoseconds", 0), trace["traceEvents"])


def straggler(profiles: Mapping[int, Profile]) -> int | None:
    """The rank that the others wait for, if it stands out by a tenth of the cell."""
    slowest = max(profiles, key=lambda rank: profiles[rank].computing)
    others = [one.computing for rank, one in profiles.items() if rank != slowest]
    lead = profiles[slowest].computing - statistics.median(others) if others else 0
    return slowest if lead > 0.1 * profiles[slowest].seconds else None


def top_operators(profiles: Mapping[int, Profile], count: int) -> list[tuple[str, float, float]]:
    """Names, with their mean self time and calls for a rank."""
    seconds: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for name, (spent, called) in (item for one in profiles.values() for item in one.operators.items()):
        seconds[name] = seconds.get(name, 0) + spent
        calls[name] += called
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)[:count]
    return [(name, seconds[name] / len(profiles), calls[name] / len(profiles)) for name in ranked]


def merge(profiles: Mapping[int, Profile]) -> dict[str, Any]:
    """A Chrome trace with a process for each rank, on one clock."""
    origin, merged = min(one.origin for one in profiles.values()), []
    for rank, profile in sorted(profiles.items()):
        merged.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        merged.append({"ph": "M", "name": "process_sort_index", "pid": rank, "args": {"sort_index": rank}})
        threads: dict[tuple[Any, Any], int] = {}
        for event in profile.events:
            if event.get("ph") == "M" and event["name"] != "thread_name":
                continue
            if event.get("cat") == "Trace" or not isinstance(event.get("tid"), int):  # the profiler's own marks
                continue
            thread = threads.setdefault((event["pid"], event["tid"]), 1000 * (rank + 1) + len(threads))
            moved = {"pid": rank, "tid": thread, "ts": event.get("ts", 0) + (profile.origin - origin) / 1000}
            merged.append(
                event | moved | ({"id": event["id"] * 1000 + rank} if isinstance(event.get("id"), int) else {})
            )
    return {"traceEvents": merged, "displayTimeUnit": "ms", "baseTimeNanoseconds": origin}
