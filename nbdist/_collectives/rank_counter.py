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
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._base import helper_thread, stacks
from .._compat import rank_groups, rank_recorder, torch_text
from .._compat.recorder_entries import Entry
from .._protocol.traffic import Activity, Call, Lane, Route, Traffic, Wait
from . import numbering, rank_sockets, rank_threads

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LONG_TRANSFER = 1 << 20  # bytes


@dataclass
class _Transfer:
    wait: Wait
    severed: threading.Event  # set once its group has been cut
    # A cut wakes no receive from any rank, and no transfer that is half way. A helper thread waits for those.
    deaf: bool


class CollectiveCounter:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._transfers: WeakKeyDictionary[Any, _Transfer] = WeakKeyDictionary()
        self._tally = 0
        self.members: dict[str, tuple[int, ...]] = {}
        self.restart()
        for method in rank_groups.TRANSFERS:
            rank_groups.wrap(method, partial(self._transfer, method))
        rank_groups.wrap("monitored_barrier", self._monitored_barrier)
        rank_groups.wrap("wait", self._wait)

    def restart(self) -> None:
        self.severed, self._began, self._abandoned = threading.Event(), time.time(), False
        self._issued: dict[Lane, int] = {}  # kept after a group is destroyed, for a slower member to see
        self._uncounted: Counter[Lane] = Counter()  # what torch counts, but is no collective
        self._recent: dict[Lane, dict[int, Call]] = {}
        self._pending: list[Wait] = []
        self._unfinished: tuple[Wait, ...] = ()  # as of the last report
        # Another thread may read the recorder just as a collective is counted but not yet entered, so it is read again.
        self._glanced = False
        self._frozen: dict[Lane, int] = {}
        self._inside: Wait | None = None
        self._sent: Counter[Route] = Counter()
        self._received: Counter[Route] = Counter()
        self.begin_cell(self._tally)

    def begin_cell(self, tally: int) -> None:
        self._issued_before, self._thread_failed = dict(self._issued), False
        self._probed: dict[Lane, int] | None = None
        if tally != self._tally:
            self._tally, self._sent, self._received = tally, Counter(), Counter()
            for transfer in self._transfers.values():  # it is matched, so it needs nothing more of any rank
                transfer.wait = transfer.wait._replace(ordinal=0)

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
        tensors, *numbers = (*args, *kwargs.values())
        peer: Any = members[numbers[0]] if len(numbers) == 2 and 0 <= numbers[0] < len(members) else None
        source, target = (self._rank, peer) if sends else (peer, self._rank)
        on_gpu = tensors[0].is_cuda and any(lane.kind == "nccl" for lane in lanes)
        route = Route(name, members, source, target, 0 if on_gpu else numbers[-1])  # NCCL ignores tags
        with self._not_counted(lanes):
            work = original(group, *args, **kwargs)
        counts = self._sent if sends else self._received
        counts[route] += 1
        self._glanced |= on_gpu
        if work is not None and not on_gpu:
            wait = Wait("send" if sends else "recv", route, counts[route])
            long = source is None or sum(tensor.nbytes for tensor in tensors if not tensor.is_sparse) >= _LONG_TRANSFER
            self._transfers[work] = _Transfer(wait, self.severed, long)
        return work

    def _wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        """This frame under `Work.wait` shows the control thread what another one waits for."""
        try:
            transfer = self._transfers.get(work)
            severed = transfer.severed if transfer else self.severed
            if rank_sockets.CUT_WAKES and (transfer is None or not (transfer.deaf or severed.is_set())):
                return original(work, *args, **kwargs)
            done = threading.Lock()  # waiting on this adds no frame
            done.acquire()
            outcome = helper_thread.start(partial(original, work, *args, **kwargs))
            outcome.add_done_callback(lambda _: done.release())
            while not done.acquire(timeout=0.1):
                if severed.is_set():
                    self._abandoned = True
                    raise RuntimeError(
                        f"this {transfer.wait.name if transfer else 'collective'} was cut off by a fault before it had "
                        "finished (Connection closed by peer). Start it again on all its ranks."
                    )
            return outcome.result()
        except Exception:
            self._thread_failed |= threading.current_thread() is not threading.main_thread()
            raise

    def _monitored_barrier(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        lane = Lane(group.group_name, self.members.get(group.group_name, ()), "monitor")
        with self._not_counted(self.lanes(group)), self.inside("monitored_barrier", lane):
            return self._wait(original, group, *args, **kwargs)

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

    def traffic(self, traces: bool = False, brief: bool = False) -> Traffic:
        """If `brief` and the counts have moved, only those: reading the recorder at every probe slows training."""
        # Before the counts, so that those hold all that a thread did if it has just ended.
        threads = rank_threads.users(self._blocked_in)
        with self._lock:
            counts = self._counts()
            moving, self._probed = brief and self._probed not in (None, counts), counts if brief else None
            if not moving:
                if traces or self._pending or self._glanced or not counts.items() <= self._issued.items():
                    self._read_recorder(counts, traces)
                    self._glanced = threading.current_thread() is not threading.main_thread()
                self._issued.update(counts)
            self._unfinished = () if moving else tuple(self._pending)
            waits: list[Wait | None] = []
            for own, _ in threads:
                waits += [None] if own is None else own or self._unfinished or [None]
            counted = (self._issued | counts, {} if moving else self._recent, dict(self._sent), dict(self._received))
            background = any(inside for _, inside in threads)
            return Traffic(*counted, rank_groups.names_used(), self._tally, tuple(waits), background)

    def _blocked_in(self, top: FrameType) -> tuple[Wait, ...] | None:
        """None if this frame waits for no work. A collective is not known by its work, and gives an empty tuple."""
        if top.f_code is not CollectiveCounter._wait.__code__:
            return None
        return () if (transfer := self._transfers.get(top.f_locals["work"])) is None else (transfer.wait,)

    def _recorded(self, kind: str, traces: bool) -> list[Entry]:
        """NCCL's aborted operations stay unfinished, under the name that their group has again."""
        entries = rank_recorder.recorded(kind, traces)
        return [one for one in entries if one.time >= self._began] if kind == "nccl" else entries

    def _read_recorder(self, counts: dict[Lane, int], traces: bool) -> None:
        entries = {kind: self._recorded(kind, traces) for kind in {lane.kind for lane in counts}}
        self._recent, self._pending = {}, []
        if counts != self._counts():  # the main thread is moving, so it is not stuck
            return
        transfers = {**self._sent, **self._received}
        for lane, count in counts.items():
            if numbered := numbering.collectives(entries[lane.kind], lane, count):
                self._recent[lane] = numbering.calls(numbered)
            self._pending += numbering.oldest_unfinished(entries[lane.kind], lane, numbered, self._rank, transfers)

    def on_gpu_since(self) -> float | None:
        """When the oldest unfinished NCCL operation was issued, on the monotonic clock."""
        times = [0 if one.after_gap else one.time for one in self._recorded("nccl", False) if not one.finished]
        return min(times) - time.time() + time.monotonic() if times else None

    def has_left_work(self) -> bool:
        """Whether operations go on in gloo that a cut has not ended."""
        if rank_sockets.CUT_WAKES:
            return False
        self.traffic()
        return self._abandoned or bool(self._pending)

    def activity(self, request: int, traces: bool, brief: bool) -> Activity:
        """Called on the control thread.

        Nothing gives up the GIL while it has the main thread's frames. One that outlived its call would keep the
        user's objects alive and free them on this thread, and freeing a DDP model here can deadlock with its backward.
        """
        frames = list(stacks.walk(sys._current_frames().get(threading.main_thread().ident or 0)))
        lines, roots, parked = stacks.places(frames), rank_groups.roots(frames), rank_threads.is_parked(frames)
        transfer = self._blocked_in(frames[0]) if frames else None
        del frames
        traffic, blocked, file = self.traffic(traces, brief), transfer is not None, lines[-1][0] if lines else ""
        pending, in_torch = self._unfinished, file.startswith(_TORCH) or torch_text.is_generated(file)
        if self._inside is not None:
            pending, blocked = (self._inside,), True
        elif transfer:
            pending = transfer
        elif not rank_recorder.RECORDER and (blocked or file.startswith(_TORCH + "autograd")):
            moved = traffic.issued.items() - self._issued_before.items()  # the last of each may be unfinished
            pending = tuple(Wait("a collective", lane, count) for lane, count in moved if count)
        elif not (blocked or in_torch):
            pending = tuple(wait for wait in pending if wait not in traffic.threads)
        elif len(pending) == 1 and isinstance(lane := pending[0].on, Lane):
            _add_root(traffic, lane, roots)
        state = (pending, blocked, in_torch, parked, self._thread_failed)
        cpu = time.process_time() - time.thread_time()
        return Activity(request, stacks.from_lines(lines), traffic, *state, cpu, time.monotonic())


def _add_root(traffic: Traffic, lane: Lane, roots: dict[str, int | None]) -> None:
    """Of the collective that the main thread is in. The recorder lacks it, and a wrong one hangs."""
    ordinal = traffic.issued[lane]
    call = traffic.recent.get(lane, {}).get(ordinal)
    if call and (root := roots.get(call.name)) is not None and "root" not in dict(call.details):
        traffic.recent[lane][ordinal] = call._replace(details=(*call.details, ("root", str(lane.members[root]))))
