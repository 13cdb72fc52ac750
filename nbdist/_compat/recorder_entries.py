"""The entries of torch's flight recorder, as gloo and NCCL write them."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_SAME_SIZE = {"all_reduce", "broadcast", "reduce"}
_SAME_SIZE_IN_GLOO = {"all_gather": "input", "gather": "input", "scatter": "output"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8"}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


class Entry(NamedTuple):
    group: str
    number: int  # in gloo it counts sends and receives too. NCCL's have the number of the collective before them
    finished: bool
    name: str
    details: tuple[tuple[str, str], ...]  # on which all members must agree
    lines: list[tuple[str, int, str]]
    peer: int | None  # of a send or receive, within the group
    time: float
    after_gap: bool  # it is the first, and older ones have been dropped


def read(raw: Iterable[dict[str, Any]], backend: str) -> list[Entry]:
    """Oldest first. NCCL runs a group's operations in order, and ends a batch with the only entry that can finish."""
    entries, finished, raw = list[Entry](), set[str](), list(raw)
    for one in reversed(raw):
        group, name = one["process_group"][0], one["profiling_name"].partition(":")[2].removesuffix("_base").lstrip("_")
        if backend == "nccl" and one["state"] == "completed":  # it also retires what has failed or timed out
            finished.add(group)
        transfer = _TRANSFER.fullmatch(name)
        if one.get("is_p2p") and not (transfer and backend == "nccl"):
            continue
        done = group in finished if backend == "nccl" else one["retired"]
        lines = [(frame["filename"], frame["line"], frame["name"]) for frame in reversed(one.get("frames", ()))]
        when = (one["time_created_ns"] / 1e9, one is raw[0] and one["record_id"] > 0)
        what = (transfer[1] if transfer else name, _details(one, name, backend), lines)
        entries.append(
            Entry(group, one["collective_seq_id"], done, *what, int(transfer[2]) if transfer else None, *when)
        )
    return entries[::-1]


def _details(raw: dict[str, Any], name: str, backend: str) -> tuple[tuple[str, str], ...]:
    side = "input" if name in _SAME_SIZE else _SAME_SIZE_IN_GLOO.get(name) if backend == "gloo" else None
    if not side or not raw[f"{side}_sizes"]:
        return ()
    dtype, elements = raw[f"{side}_dtypes"][0], sum(map(math.prod, raw[f"{side}_sizes"]))
    return ("size", str(elements)), ("dtype", _DTYPES.get(dtype, dtype.lower()))
