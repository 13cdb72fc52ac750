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
    """Within this, every operation is announced to the notebook's `check`, and raises Refused if that says no."""
    lock = threading.Lock()
    ordinals: Counter[tuple[bool, Lane | Route]] = Counter()  # Sends are counted apart from receives.

    def layer(operation: rank_dispatch.Operation, issue: Callable[[rank_dispatch.Operation], Any]) -> Any:
        before(operation.name, operation.group.group_name, operation.arguments)
        return issue(operation)

    def before(name: str, group: str, given: dict[str, Any]) -> None:
        members = groups.counter.members.get(group)
        if members is None:
            return
        on: Lane | Route
        if name == "send":
            on = Route(group, members, source=groups.rank, target=members[given["dst"]], tag=given["tag"])
        elif name == "recv":
            source = members[given["src"]] if "src" in given else None
            on = Route(group, members, source=source, target=groups.rank, tag=given["tag"])
        else:
            on = Lane(group, members, "check")
        # Autograd's threads have no frames of the user's, so the main thread's say where the call comes from.
        lines = stacks.places(stacks.walk(sys._current_frames().get(threading.main_thread().ident or 0)))
        call = Call(name, rank_dispatch.details(name, given, members), stacks.from_lines(lines))
        blocking = isinstance(on, Lane) and not given.get("async_op", True)
        with lock:
            ordinals[name == "send", on] += 1
            ordinal = ordinals[name == "send", on]
        sizes = rank_dispatch.sizes(name, given, members)
        verdict = caller.ask(m.Intent(on=on, ordinal=ordinal, call=call, blocking=blocking, sizes=sizes))
        if not verdict.go:
            raise Refused(f"{call} was stopped before it ran")

    with rank_dispatch.added(layer):
        yield
