"""Reads torch's flight recorder, which lists a rank's latest collectives."""

import math
import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .capabilities import Capability

_native: Any = torch._C._distributed_c10d
_SAME_SIZE = {"all_reduce", "broadcast", "reduce"}
_SAME_SIZE_IN_GLOO = {"all_gather": "input", "gather": "input", "scatter": "output"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8"}

RECORDER = Capability(
    lambda: (_native._dump_fr_trace, dist.is_nccl_available() and _native._dump_nccl_trace),
    "the flight recorder cannot be read, so some deadlocks go unnoticed, and only `--check` compares collectives",
)


class Entry(NamedTuple):
    group: str
    number: int  # counts gloo's sends and receives too
    finished: bool
    name: str
    details: tuple[tuple[str, str], ...]  # on which all members must agree
    lines: list[tuple[str, int, str]]


@RECORDER.otherwise(list)
def recorded(backend: str, traces: bool) -> list[Entry]:
    """Oldest first."""
    dump = _native._dump_nccl_trace if backend == "nccl" else _native._dump_fr_trace
    # Naming frames would import the compiler, which takes seconds, only to ask it for its generated files.
    if stand_in := traces and "_inductor" not in vars(torch):
        vars(torch)["_inductor"] = object()
    try:
        entries = pickle.loads(dump(True, traces, False)).get("entries", [])
    finally:
        if stand_in:
            del vars(torch)["_inductor"]
    return [_entry(raw, backend) for raw in entries if not raw.get("is_p2p")]


def _entry(raw: dict[str, Any], backend: str) -> Entry:
    name = raw["profiling_name"].partition(":")[2].removesuffix("_base").lstrip("_")
    side = "input" if name in _SAME_SIZE else _SAME_SIZE_IN_GLOO.get(name) if backend == "gloo" else None
    details: tuple[tuple[str, str], ...] = ()
    if side and raw[f"{side}_sizes"]:
        dtype, elements = raw[f"{side}_dtypes"][0], sum(map(math.prod, raw[f"{side}_sizes"]))
        details = (("size", str(elements)), ("dtype", _DTYPES.get(dtype, dtype.lower())))
    lines = [(one["filename"], one["line"], one["name"]) for one in reversed(raw.get("frames", ()))]
    return Entry(raw["process_group"][0], raw["collective_seq_id"], raw["retired"], name, details, lines)
