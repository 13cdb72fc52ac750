"""The entries of torch's flight recorder, as gloo and NCCL write them."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

# The collectives whose inputs have one size on all ranks. gloo demands that of some more, each on one side.
_SAME_SIZE = {"all_reduce", "broadcast", "reduce"}
_SAME_SIZE_IN_GLOO = {"all_gather": "input", "gather": "input", "scatter": "output"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8"}
_PUBLIC_NAMES = {"all_reduce_barrier": "barrier"}
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


class RecorderEntry(NamedTuple):
    group: str
    number: int  # gloo counts sends and receives too. NCCL gives them the number of the collective before them.
    finished: bool
    name: str
    details: tuple[tuple[str, str], ...]  # on which all members must agree
    lines: list[tuple[str, int, str]]
    peer: int | None  # of a send or receive, within the group
    time: float
    on_device: bool  # NCCL has given it to the GPU, which has not got through it


def read(raw: Iterable[dict[str, Any]], backend: str) -> list[RecorderEntry]:
    """Parse a dump of the recorder. Like that, the result has the oldest entry first.

    NCCL ends a batch with the only entry that can ever be marked as completed. But it runs a group's operations in
    order, so all before a completed one have finished too. That is why the dump is read from its end.

    An entry also reads as completed while the host is still blocked in its call, since it asks an event that has not
    been recorded yet. So the newest counts as finished only once torch's watchdog has retired it.
    """
    records = list(raw)
    entries = []
    groups_with_completed: set[str] = set()
    groups_with_finished: set[str] = set()
    for record in reversed(records):
        group = record["process_group"][0]
        if backend == "nccl" and record["state"] == "completed":  # Its "retired" is also true of what has failed.
            groups_with_completed.add(group)
            if record["retired"] or record is not records[-1]:
                groups_with_finished.add(group)
        # As in "nccl:_all_gather_base" and "nccl:send 0->1".
        name = record["profiling_name"].partition(":")[2].removesuffix("_base").lstrip("_")
        name = _PUBLIC_NAMES.get(name, name)
        transfer = _TRANSFER.fullmatch(name)
        if record.get("is_p2p") and not (transfer and backend == "nccl"):
            continue
        details = _details(record, name, backend)
        peer = None
        if transfer:
            name = transfer[1]
            peer = int(transfer[2])
        finished = group in groups_with_finished if backend == "nccl" else record["retired"]
        frames = reversed(record.get("frames", ()))
        entry = RecorderEntry(
            group=group,
            number=record["collective_seq_id"],
            finished=finished,
            name=name,
            details=details,
            lines=[(frame["filename"], frame["line"], frame["name"]) for frame in frames],
            peer=peer,
            time=record["time_created_ns"] / 1e9,
            on_device=backend == "nccl" and group not in groups_with_completed,
        )
        entries.append(entry)
    return entries[::-1]


def _details(raw: dict[str, Any], name: str, backend: str) -> tuple[tuple[str, str], ...]:
    """Return the size and the dtype, for a collective whose members must agree on them."""
    if name in _SAME_SIZE:
        side = "input"
    elif backend == "gloo" and name in _SAME_SIZE_IN_GLOO:
        side = _SAME_SIZE_IN_GLOO[name]
    else:
        return ()
    if not raw[f"{side}_sizes"]:
        return ()
    dtype = raw[f"{side}_dtypes"][0]
    elements = sum(map(math.prod, raw[f"{side}_sizes"]))
    return ("size", str(elements)), ("dtype", _DTYPES.get(dtype, dtype.lower()))
