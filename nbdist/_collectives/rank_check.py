"""`--check`: each collective waits for the notebook to compare it with the other members'."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._base import stacks
from .._compat import rank_dispatch
from .._protocol import messages as m
from .._protocol.channel import Caller
from .._protocol.traffic import Call, Lane, Route
from .rank_process_groups import RankGroups


class Refused(RuntimeError):
    """`--check` stopped a collective."""


@contextmanager
def checking(caller: Caller, groups: RankGroups) -> Iterator[None]:
    lock = threading.Lock()
    ordinals: Counter[tuple[bool, Lane | Route]] = Counter()

    def layer(operation: rank_dispatch.Operation, issue: Callable[[rank_dispatch.Operation], Any]) -> Any:
        before(operation.name, operation.group.group_name, operation.arguments)
        return issue(operation)

    def before(name: str, group: str, given: dict[str, Any]) -> None:
        if (members := groups.counter.members.get(group)) is None:
            return
        on: Lane | Route = Lane(group, members, "check")
        if name == "send":
            on = Route(group, members, groups.rank, members[given["dst"]], given["tag"])
        elif name == "recv":
            on = Route(group, members, members[given["src"]] if "src" in given else None, groups.rank, given["tag"])
        lines = stacks.places(stacks.walk(sys._current_frames().get(threading.main_thread().ident or 0)))
        call = Call(name, rank_dispatch.details(name, given, members), stacks.from_lines(lines))
        blocking = isinstance(on, Lane) and not given.get("async_op", True)
        with lock:
            ordinals[name == "send", on] += 1
            ordinal = ordinals[name == "send", on]
        if not caller.ask(m.Intent(on, ordinal, call, blocking, rank_dispatch.sizes(name, given, members))).go:
            raise Refused(f"{call} was stopped before it ran")

    with rank_dispatch.added(layer):
        yield
