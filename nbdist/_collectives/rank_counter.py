"""Counts a rank's collectives, and tells which of them it waits for.

Collectives are read from torch's own counters and flight recorder, so they cost nothing extra. The recorder
omits gloo's sends and receives, so those few methods are wrapped.
"""

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from .._base import stacks
from .._compat import rank_groups, rank_recorder, torch_text
from .._protocol.traffic import Activity, Call, Lane, Route, Traffic, Wait

_TORCH = os.path.dirname(torch.__file__) + os.sep


class CollectiveCounter:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._works: WeakKeyDictionary[Any, Wait] = WeakKeyDictionary()
        self._wildcards: WeakSet[Any] = WeakSet()
        self.members: dict[str, tuple[int, ...]] = {}
        self.restart()
        for method in rank_groups.TRANSFERS:
            rank_groups.wrap(method, partial(self._transfer, method))
        rank_groups.wrap("monitored_barrier", self._monitored_barrier)
        rank_groups.wrap("wait", self._wait)

    def restart(self) -> None:
        self.severed = threading.Event()
        self._issued: dict[Lane, int] = {}  # kept after a group is destroyed, for a slower member to see
        self._uncounted: Counter[Lane] = Counter()  # what torch counts, but is no collective
        self._recent: dict[Lane, dict[int, Call]] = {}
        self._pending: list[Wait] = []
        # Another thread may read the recorder just as a collective is counted but not yet entered, so it is read again.
        self._glanced = False
        self._frozen: dict[Lane, int] = {}
        self._inside: Wait | None = None
        self.begin_cell()

    def begin_cell(self) -> None:
        self._issued_before = dict(self._issued)
        self._probed: dict[Lane, int] | None = None
        self._sent: Counter[Route] = Counter()
        self._received: Counter[Route] = Counter()

    @contextmanager
    def inside(self, name: str, lane: Lane) -> Iterator[None]:
        """Count an operation that torch does not, and that blocks until all members come."""
        self._issued[lane] = self._issued.get(lane, 0) + 1
        self._inside = Wait(name, lane, self._issued[lane])
        try:
            yield
        finally:
            self._inside = None

    def lanes(self, group: Any) -> dict[Lane, Any]:
        name = group.group_name
        known = name in self.members
        return {Lane(name, self.members[name], kind): one for kind, one in rank_groups.backends(group).items() if known}

    def _transfer(self, method: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if not (lanes := self.lanes(group)):
            return original(group, *args, **kwargs)
        name, members, sends = group.group_name, self.members[group.group_name], method == "send"
        _, *numbers = (*args, *kwargs.values())
        peer: Any = members[numbers[0]] if len(numbers) == 2 and 0 <= numbers[0] < len(members) else None
        source, target = (self._rank, peer) if sends else (peer, self._rank)
        route = Route(name, members, source, target, numbers[-1])
        with self._not_counted(lanes):
            work = original(group, *args, **kwargs)
        counts = self._sent if sends else self._received
        counts[route] += 1
        if work is not None:
            self._works[work] = Wait("send" if sends else "recv", route, counts[route])
            if route.source is None:
                self._wildcards.add(work)
        return work

    def _wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        """This frame under `Work.wait` shows the control thread what the main one waits for."""
        if not self._wildcards or work not in self._wildcards:
            return original(work, *args, **kwargs)
        # A receive from any rank is tied to no socket, so a cut would not free it. A thread waits in our place.
        done, outcome, severed = threading.Lock(), Future[Any](), self.severed
        done.acquire()
        outcome.add_done_callback(lambda _: done.release())
        threading.Thread(target=_settle, args=(outcome, partial(original, work, *args, **kwargs)), daemon=True).start()
        while not done.acquire(timeout=0.02):
            if severed.is_set():
                raise RuntimeError("Connection closed by peer")
        return outcome.result()

    def _monitored_barrier(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        lane = Lane(group.group_name, self.members.get(group.group_name, ()), "monitor")
        with self._not_counted(self.lanes(group)), self.inside("monitored_barrier", lane):
            return original(group, *args, **kwargs)

    @contextmanager
    def _not_counted(self, lanes: dict[Lane, Any]) -> Iterator[None]:
        before = {lane: rank_groups.issued(backend) for lane, backend in lanes.items()}
        with self._lock:
            self._frozen.update(before)
        try:
            yield
        finally:
            with self._lock:
                for lane, backend in lanes.items():
                    self._uncounted[lane] += rank_groups.issued(backend) - before[lane]
                    self._frozen.pop(lane, None)

    def _counts(self) -> dict[Lane, int]:
        return {
            lane: (self._frozen[lane] if lane in self._frozen else rank_groups.issued(backend)) - self._uncounted[lane]
            for group in rank_groups.by_name().values()
            for lane, backend in self.lanes(group).items()
        }

    def traffic(self, traces: bool = False) -> Traffic:
        with self._lock:
            counts = self._counts()
            if traces or self._pending or self._glanced or not counts.items() <= self._issued.items():
                self._read_recorder(counts, traces)
                self._glanced = threading.current_thread() is not threading.main_thread()
            self._issued.update(counts)
            sent, received = dict(self._sent), dict(self._received)
            return Traffic(dict(self._issued), self._recent, sent, received, rank_groups.names_used(), _in_background())

    def _moving(self) -> Traffic | None:
        """Only the counts, if they have moved. Reading the recorder at every probe would slow training down."""
        with self._lock:
            before, self._probed = self._probed, self._counts()
            if before in (None, self._probed):
                return None
            sent, received = dict(self._sent), dict(self._received)
            return Traffic(self._issued | self._probed, {}, sent, received, rank_groups.names_used(), _in_background())

    def _read_recorder(self, counts: dict[Lane, int], traces: bool) -> None:
        """The recorder's own numbers include gloo's sends, so entries are numbered back from the latest."""
        entries = {kind: rank_recorder.recorded(kind, traces) for kind in {lane.kind for lane in counts}}
        self._recent, self._pending = {}, []
        if counts != self._counts():  # the main thread is moving, so it is not stuck
            return
        for lane, count in counts.items():
            own = [entry for entry in entries[lane.kind] if entry.group == lane.group]
            if not own or not count or own[-1].number <= count - 1:
                continue  # none, or the latest has its number but is not recorded yet
            numbered = list(zip(range(count, 0, -1), reversed(own), strict=False))
            self._recent[lane] = {n: Call(one.name, one.details, stacks.from_lines(one.lines)) for n, one in numbered}
            self._pending += [Wait(one.name, lane, n) for n, one in numbered if not one.finished][-1:]

    def activity(self, request: int, traces: bool, brief: bool) -> Activity:
        """Called on the control thread."""
        lines, blocked, transfer, roots = self._look()
        file = lines[-1][0] if lines else ""
        if (traffic := self._moving() if brief else None) is not None:
            pending: tuple[Wait, ...] = ()
        else:
            traffic, pending = self.traffic(traces), tuple(self._pending)
        if self._inside is not None:
            pending, blocked = (self._inside,), True
        elif transfer is not None:
            pending = (transfer,)
        elif not rank_recorder.RECORDER and (blocked or file.startswith(_TORCH + "autograd")):
            moved = traffic.issued.items() - self._issued_before.items()  # the last of each may be unfinished
            pending = tuple(Wait("a collective", lane, count) for lane, count in moved if count)
        elif len(pending) == 1 and isinstance(lane := pending[0].on, Lane):
            _add_root(traffic, lane, roots)
        in_torch = file.startswith(_TORCH) or torch_text.is_generated(file)
        cpu, stack = time.process_time() - time.thread_time(), stacks.from_lines(lines)
        return Activity(request, stack, traffic, pending, blocked, in_torch, cpu, time.monotonic())

    def _look(self) -> tuple[list[tuple[str, int, str]], bool, Wait | None, dict[str, int | None]]:
        """The main thread's stack, whether it waits, for which transfer, and the roots of the collectives it is in.

        Nothing here gives up the GIL, and no frame gets out. One that outlived its call would keep the user's
        objects alive and free them on this thread, and freeing a DDP model here can deadlock with its backward.
        """
        frames = list(stacks.walk(sys._current_frames().get(threading.main_thread().ident or 0)))
        blocked = bool(frames) and frames[0].f_code is CollectiveCounter._wait.__code__
        transfer = self._works.get(frames[0].f_locals["work"]) if blocked else None
        return stacks.places(frames), blocked, transfer, rank_groups.roots(frames)


def _settle(outcome: Future[Any], compute: Callable[[], Any]) -> None:
    try:
        outcome.set_result(compute())
    except Exception as error:
        outcome.set_exception(error)


def _add_root(traffic: Traffic, lane: Lane, roots: dict[str, int | None]) -> None:
    """Of the collective that the main thread is in. The recorder lacks it, and a wrong one hangs."""
    ordinal = traffic.issued[lane]
    call = traffic.recent.get(lane, {}).get(ordinal)
    if call and (root := roots.get(call.name)) is not None and "root" not in dict(call.details):
        traffic.recent[lane][ordinal] = call._replace(details=(*call.details, ("root", str(lane.members[root]))))


def _in_background() -> bool:
    """Whether a thread of the user's, such as an asynchronous checkpoint, is inside torch.distributed."""
    # Autograd's threads, which work for the main one, are not listed.
    users = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("nbdist-")}
    users.discard(threading.main_thread().ident)
    return bool(users) and any(
        frame.f_code.co_filename.startswith(_TORCH + "distributed")
        for thread, top in sys._current_frames().items()
        if thread in users
        for frame in stacks.walk(top)
    )
