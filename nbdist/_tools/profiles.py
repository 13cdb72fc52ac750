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
    in_collectives: float  # the seconds in which a collective ran and no operator did
    operators: dict[str, tuple[float, int]]  # self time and calls
    origin: int  # the wall clock's nanoseconds at the events' zero
    events: list[dict[str, Any]]

    @property
    def computing(self) -> float:
        return self.seconds - self.in_collectives


def read(trace: dict[str, Any], operators: dict[str, tuple[float, int]]) -> Profile:
    """Summarize one rank's Chrome trace. A collective that overlaps with computation does not count as waiting."""
    spans = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    annotations = [event for event in spans if event.get("cat") == "user_annotation"]
    cell = next(event for event in annotations if event["name"] == CELL)

    waits = [event for event in spans if _COLLECTIVE.match(event["name"])]
    kernels = [event for event in spans if event.get("cat") == "kernel"]
    work = [event for event in kernels if not _COLLECTIVE.match(event["name"])]
    if not work:  # Without a GPU, the work is done by the operators on the cell's thread.
        cpu_operators = [event for event in spans if event["name"].startswith("aten::")]
        work = [event for event in cpu_operators if event["tid"] == cell["tid"]]
    return Profile(
        seconds=cell["dur"] / 1e6,
        in_collectives=_seconds_covered([*waits, *work], cell) - _seconds_covered(work, cell),
        operators={name: cost for name, cost in operators.items() if _is_computation(name)},
        origin=trace.get("baseTimeNanoseconds", 0),
        events=trace["traceEvents"],
    )


def _is_computation(operator: str) -> bool:
    return operator != CELL and not _COLLECTIVE.match(operator)


def _seconds_covered(events: Iterable[dict[str, Any]], cell: dict[str, Any]) -> float:
    """Return for how much of the cell at least one of the events was running."""
    end = cell["ts"] + cell["dur"]
    intervals = sorted((event["ts"], min(end, event["ts"] + event["dur"])) for event in events)
    microseconds = 0.0
    counted_until = cell["ts"]
    for first, last in intervals:
        microseconds += max(0, last - max(first, counted_until))
        counted_until = max(counted_until, last)
    return microseconds / 1e6


def straggler(profiles: Mapping[int, Profile]) -> int | None:
    """Return the rank that the others wait for, if it stands out by a tenth of the cell."""
    slowest = max(profiles, key=lambda rank: profiles[rank].computing)
    others = [profile.computing for rank, profile in profiles.items() if rank != slowest]
    lead = profiles[slowest].computing - statistics.median(others) if others else 0
    return slowest if lead > 0.1 * profiles[slowest].seconds else None


def top_operators(profiles: Mapping[int, Profile], count: int) -> list[tuple[str, float, float]]:
    """Return the costliest operators' names, each with its self time and its calls, averaged over the ranks."""
    seconds: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for profile in profiles.values():
        for name, (spent, called) in profile.operators.items():
            seconds[name] = seconds.get(name, 0) + spent
            calls[name] += called
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)[:count]
    return [(name, seconds[name] / len(profiles), calls[name] / len(profiles)) for name in ranked]


def merge(profiles: Mapping[int, Profile]) -> dict[str, Any]:
    """Return one Chrome trace with a process for each rank, on one clock and with ids that do not collide."""
    origin = min(profile.origin for profile in profiles.values())
    merged = []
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
            if isinstance(event.get("id"), int):
                moved["id"] = event["id"] * 1000 + rank
            merged.append(event | moved)
    return {"traceEvents": merged, "displayTimeUnit": "ms", "baseTimeNanoseconds": origin}
