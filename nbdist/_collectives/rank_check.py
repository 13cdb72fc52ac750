"""`--check`: each collective waits for the notebook to compare it with the other members'."""

import math
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._base import stacks
from .._compat import rank_dispatch
from .._protocol import messages as m
from .._protocol.channel import Caller
from .._protocol.traffic import Call, Lane, Route
from .rank_process_groups import RankGroups

_EVEN = {"all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "gather", "scatter", "send", "recv"}


class Refused(RuntimeError):
    """`--check` stopped a collective."""


@contextmanager
def checking(caller: Caller, groups: RankGroups) -> Iterator[None]:
    lock = threading.Lock()
    ordinals: Counter[tuple[bool, Lane | Route]] = Counter()

    def before(name: str, given: dict[str, Any]) -> None:
        group = given["process_group"].group_name
        if (members := groups.counter.members.get(group)) is None:
            return
        on: Lane | Route = Lane(group, members, "check")
        if name == "send":
            on = Route(group, members, groups.rank, members[given["dst"]], given["tag"])
        elif name == "recv":
            on = Route(group, members, members[given["src"]] if "src" in given else None, groups.rank, given["tag"])
        lines = stacks.places(stacks.walk(sys._current_frames().get(threading.main_thread().ident or 0)))
        call = Call(name, _details(name, given, members), stacks.from_lines(lines))
        blocking = isinstance(on, Lane) and not given.get("async_op", True)
        with lock:
            ordinals[name == "send", on] += 1
            ordinal = ordinals[name == "send", on]
        if not caller.ask(m.Intent(on, ordinal, call, blocking, _sizes(name, given, members))).go:
            raise Refused(f"{call} was stopped before it ran")

    with rank_dispatch.intercept(before):
        yield


def _tensors(given: dict[str, Any], *prefixes: str) -> list[Any]:
    found = [value for key, value in given.items() if key.startswith(prefixes)]
    while any(isinstance(item, list) for item in found):
        found = [inner for item in found for inner in (item if isinstance(item, list) else [item])]
    return [item for item in found if hasattr(item, "numel")]


def _details(name: str, given: dict[str, Any], members: tuple[int, ...]) -> tuple[tuple[str, str], ...]:
    details: dict[str, object] = {}
    tensors = _tensors(given, "output") if name == "scatter" else _tensors(given, "tensors", "input")
    if name.startswith("all_gather"):
        details["total size"] = sum(tensor.numel() for tensor in _tensors(given, "output"))
    elif name in _EVEN or name.startswith("reduce_scatter"):
        details["size"] = sum(tensor.numel() for tensor in tensors)
    if tensors:
        details["dtype"] = str(tensors[0].dtype).removeprefix("torch.")
    if "reduce_op" in given:
        details["op"] = given["reduce_op"]
    if "root_rank" in given and 0 <= given["root_rank"] < len(members):
        details["root"] = members[given["root_rank"]]
    return tuple((key, str(value)) for key, value in details.items())


def _sizes(name: str, given: dict[str, Any], members: tuple[int, ...]) -> dict[int, tuple[int, int]]:
    """For operations that may be uneven: how many elements go to each peer, and how many are expected of it."""

    def shares(side: str) -> list[int]:
        tensors = _tensors(given, side)
        if len(tensors) == len(members):
            return [tensor.numel() for tensor in tensors]
        splits = given.get(f"{side}_split_sizes")
        row = math.prod(tensors[0].shape[1:])
        return [split * row for split in splits] if splits else [tensors[0].numel() // len(members)] * len(members)

    if name == "all_to_all":
        outgoing, incoming = shares("input"), shares("output")
    elif name == "all_gather":
        outgoing, incoming = [_tensors(given, "input")[0].numel()] * len(members), shares("output")
    else:
        return {}
    return dict(zip(members, zip(outgoing, incoming, strict=False), strict=False))
