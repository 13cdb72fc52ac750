"""Reads torch's flight recorder, which lists a rank's latest collectives."""

import pickle
from typing import Any

import torch
import torch.distributed as dist

from .capabilities import Capability
from .recorder_entries import RecorderEntry, read

_native: Any = torch._C._distributed_c10d

RECORDER = Capability(
    lambda: (_native._dump_fr_trace, dist.is_nccl_available() and _native._dump_nccl_trace),
    "the flight recorder cannot be read, so some deadlocks go unnoticed, and only `--check` compares collectives",
)


@RECORDER.otherwise(list)
def recorded(backend: str, traces: bool) -> list[RecorderEntry]:
    """Return the backend's entries, oldest first. With `traces`, each says where it was called."""
    dump = _native._dump_nccl_trace if backend == "nccl" else _native._dump_fr_trace
    # Naming frames would import the compiler, which takes seconds, only to ask it for its generated files.
    stand_in = traces and "_inductor" not in vars(torch)
    if stand_in:
        vars(torch)["_inductor"] = object()
    try:
        entries = pickle.loads(dump(True, traces, False)).get("entries", [])
    finally:
        if stand_in:
            del vars(torch)["_inductor"]
    return read(entries, backend)
