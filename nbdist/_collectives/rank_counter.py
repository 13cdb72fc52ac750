"""Counts a rank's collectives, and tells which of them it waits for.

Collectives are read from torch's own counters and flight recorder, so they cost nothing extra. The recorder
omits gloo's sends and receives, so those few methods are wrapped.

The user's threads issue the operations, while the control thread calls `activity` to answer the notebook's probes.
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
from .._compat.recorder_entries import RecorderEntry
from .._protocol.traffic import Activity, Call, Lane, Route, Traffic, Wait
from . import numbering, rank_nccl, rank_sockets, rank_threads

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LONG_TRANSFER = 1 << 20  # bytes


@dataclass
class _Transfer:
    """A send or a receive on gloo."""

    wait: Wait
    severed: threading.Event  # set once its group has been cut
    # A cut wakes no receive from any rank, and no transfer that is half way. A helper thread waits for those.
    ignores_cuts: bool


class CollectiveCounter:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._transfers: WeakKeyDictionary[Any, _Transfer] = WeakKeyDictionary()
        self._tally = 0
        self.members: dict[str, tuple[int, ...]] = {}  # by the group's name
        self.restart()

    def wrap_transfers_and_waits(self) -> None:
        for method in rank_groups.TRANSFERS:
            rank_groups.wrap(method, partial(self._transfer, method))
        rank_groups.wrap("monitored_barrier", self._monitored_barrier)
        rank_groups.wrap("wait", self._wait)

    def restart(self) -> None:
        """Count from zero, for groups that are about to be made."""
        self.severed = threading.Event()  # set once those groups have been cut
        self._began = time.time()
        self._abandoned = False  # A helper thread was left behind in a wait.
        self._issued: dict[Lane, int] = {}  # kept after a group is destroyed, for a slower member to see
        self._uncounted: Counter[Lane] = Counter()  # what torch counts, but is no collective
        self._recent: dict[Lane, dict[int, Call]] = {}
        self._pending: list[Wait] = []  # as of the last reading of the recorder
        self._unfinished: tuple[Wait, ...] = ()  # as of the last report
        # The recorder may have more to tell although no count has moved. NCCL's sends move none, and another thread
        # may have read it just as a collective was counted but not yet entered.
        self._must_reread = False
        self._frozen: dict[Lane, int] = {}  # torch's counts from before the uncounted operation that is under way
        self._inside: Wait | None = None
        self._waits_for_gpu = False
        self._sent: Counter[Route] = Counter()
        self._received: Counter[Route] = Counter()
        self.begin_cell(self._tally)

    def begin_cell(self, tally: int) -> None:
        self._issued_before_cell = dict(self._issued)
        self._thread_failed = False
        self._counts_at_last_probe: dict[Lane, int] | None = None
        if tally != self._tally:
            self._tally = tally
            self._sent = Counter()
            self._received = Counter()
            for transfer in self._transfers.values():  # It is matched, so it needs nothing more of any rank.
                transfer.wait = transfer.wait._replace(ordinal=0)

    @contextmanager
    def inside(self, name: str, lane: Lane) -> Iterator[None]:
        """Count an operation that torch does not, and that blocks until all members come."""
        self._issued[lane] = self._issued.get(lane, 0) + 1
        with self.waiting_in(Wait(name, lane, self._issued[lane])):
            yield

    def note_arrival(self, lane: Lane) -> None:
        """Count the one operation of a lane that has no others."""
        self._issued[lane] = 1

    @contextmanager
    def waiting_in(self, wait: Wait) -> Iterator[None]:
        """Show the rank as blocked in this operation, unless only a background thread of the user's is."""
        if rank_threads.is_background():
            yield
            return
        outer = self._inside
        self._inside = wait
        try:
            yield
        finally:
            self._inside = outer

    @contextmanager
    def waiting_for_gpu(self) -> Iterator[None]:
        """Show the rank as blocked in whichever NCCL operations are unfinished."""
        self._waits_for_gpu = not rank_threads.is_background()
        try:
            yield
        finally:
            self._waits_for_gpu = False

    def lanes(self, group: Any) -> dict[Lane, Any]:
        """Return the group's lanes, each with its backend. A group that we have not seen being made has none."""
        name = group.group_name
        if name not in self.members:
            return {}
        return {Lane(name, self.members[name], kind): backend for kind, backend in rank_groups.backends(group).items()}

    def _transfer(self, method: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        """Count a send or a receive, and remember its work for `_wait`."""
        lanes = self.lanes(group)
        if not lanes:
            return original(group, *args, **kwargs)
        name = group.group_name
        members = self.members[name]
        # The arguments are (tensors, peer, tag), or (tensors, tag) for a receive from any rank.
        tensors, *numbers = (*args, *kwargs.values())
        peer: Any = None
        if len(numbers) == 2 and 0 <= numbers[0] < len(members):
            peer = members[numbers[0]]
        on_gpu = rank_nccl.carries(group, tensors[0])
        tag = 0 if on_gpu else numbers[-1]  # NCCL ignores tags.
        sends = method == "send"
        if sends:
            route = Route(name, members, source=self._rank, target=peer, tag=tag)
        else:
            route = Route(name, members, source=peer, target=self._rank, tag=tag)
        counts = self._sent if sends else self._received
        counts[route] += 1  # This comes first, since NCCL may block in the call.
        self._must_reread |= on_gpu
        try:
            with self._not_counted(lanes):
                work = original(group, *args, **kwargs)
        except BaseException:
            counts -= Counter([route])
            raise
        if on_gpu:
            self._must_reread = True
        elif work is not None:
            wait = Wait("send" if sends else "recv", route, counts[route])
            ignores_cuts = route.source is None or _dense_bytes(tensors) >= _LONG_TRANSFER
            self._transfers[work] = _Transfer(wait, self.severed, ignores_cuts)
        return work

    def _wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `Work.wait`, so that the wait can be seen, and can be left after a cut.

        The control thread recognises a waiting thread by this being its top frame (see `_blocked_in`). So the waiting
        must not move into another Python function.
        """
        try:
            transfer = self._transfers.get(work)
            if transfer is None:
                severed = self.severed
                cut_ends_it = rank_sockets.CUT_WAKES
            else:
                severed = transfer.severed
                cut_ends_it = rank_sockets.CUT_WAKES and not transfer.ignores_cuts and not severed.is_set()
            if cut_ends_it:
                return original(work, *args, **kwargs)
            done = threading.Lock()  # Unlike an Event or a Future, a lock waits without a frame of its own.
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
        """Keep out of the lanes' counts what torch counts inside this. Not all members issue it."""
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
        """Return how many collectives each live lane has been given."""
        counts = {}
        for group in rank_groups.by_name().values():
            for lane, backend in self.lanes(group).items():
                torchs_count = self._frozen[lane] if lane in self._frozen else rank_groups.issued(backend)
                counts[lane] = torchs_count - self._uncounted[lane]
        return counts

    def counts(self) -> Traffic:
        """Report only how much the rank has issued, which is quick."""
        with self._lock:
            issued = self._issued | self._counts()
            return Traffic(issued=issued, sent=dict(self._sent), received=dict(self._received), tally=self._tally)

    def traffic(self, traces: bool = False, brief: bool = False) -> Traffic:
        """Report what the rank has issued.

        Reading the recorder at every probe would slow training. So a `brief` report has only the counts if those have
        moved since the last one, which shows well enough that the rank is not stuck.
        """
        # The threads come before the counts, so that those hold all that a thread did if it has just ended.
        threads = rank_threads.users(self._blocked_in)
        with self._lock:
            counts = self._counts()
            is_moving = brief and self._counts_at_last_probe not in (None, counts)
            self._counts_at_last_probe = counts if brief else None
            if is_moving:
                self._unfinished = ()
                recent = {}
            else:
                self._catch_up(counts, traces)
                self._unfinished = tuple(self._pending)
                recent = self._recent
            thread_waits = [wait for blocked_in, _ in threads for wait in self._waits_of_thread(blocked_in)]
            return Traffic(
                issued=self._issued | counts,
                recent=recent,
                sent=dict(self._sent),
                received=dict(self._received),
                names_used=rank_groups.names_used(),
                tally=self._tally,
                threads=tuple(thread_waits),
                background=any(in_distributed for _, in_distributed in threads),
            )

    def _catch_up(self, counts: dict[Lane, int], traces: bool) -> None:
        """Read the recorder, unless it can have nothing new."""
        has_issued_more = not counts.items() <= self._issued.items()
        may_have_changed = has_issued_more or self._pending or self._must_reread
        if traces or may_have_changed:
            self._read_recorder(counts, traces)
            self._must_reread = threading.current_thread() is not threading.main_thread()
        self._issued.update(counts)

    def _waits_of_thread(self, blocked_in: tuple[Wait, ...] | None) -> tuple[Wait | None, ...]:
        """Turn what `_blocked_in` gave into entries of `Traffic.threads`, where None is a thread that may yet act."""
        if blocked_in is None:
            return (None,)
        return blocked_in or self._unfinished or (None,)

    def _blocked_in(self, top: FrameType) -> tuple[Wait, ...] | None:
        """Return what a thread with this top frame waits for, or None if it waits for no work.

        A collective cannot be told from its work, and gives an empty tuple.
        """
        if top.f_code is not CollectiveCounter._wait.__code__:
            return None
        transfer = self._transfers.get(top.f_locals["work"])
        return () if transfer is None else (transfer.wait,)

    def recorded(self, kind: str, traces: bool = False) -> list[RecorderEntry]:
        entries = rank_recorder.recorded(kind, traces)
        if kind == "nccl":  # Its aborted operations stay unfinished, under the name that their group has again.
            return [entry for entry in entries if entry.time >= self._began]
        return entries

    def _read_recorder(self, counts: dict[Lane, int], traces: bool) -> None:
        kinds = {lane.kind for lane in counts}
        entries = {kind: self.recorded(kind, traces) for kind in kinds}
        self._recent = {}
        self._pending = []
        if counts != self._counts():  # The main thread is moving, so it is not stuck.
            return
        transfers = {**self._sent, **self._received}
        for lane, count in counts.items():
            numbered = numbering.collectives(entries[lane.kind], lane, count)
            if numbered:
                self._recent[lane] = numbering.calls(numbered)
            self._pending += numbering.oldest_unfinished(entries[lane.kind], lane, numbered, self._rank, transfers)

    def has_left_work(self) -> bool:
        """Whether operations go on in gloo that a cut has not ended."""
        if rank_sockets.CUT_WAKES:
            return False
        self.traffic()
        return self._abandoned or bool(self._pending)

    def activity(self, request: int, traces: bool, brief: bool) -> Activity:
        """Report where the main thread is, and what it may be waiting for. Called on the control thread.

        Nothing gives up the GIL while it has the main thread's frames. One that outlived its call would keep the
        user's objects alive and free them on this thread, and freeing a DDP model here can deadlock with its backward.
        """
        frames = list(stacks.walk(sys._current_frames().get(threading.main_thread().ident or 0)))
        lines = stacks.places(frames)
        roots = rank_groups.roots(frames)
        parked = rank_threads.is_parked(frames)
        blocked_in = self._blocked_in(frames[0]) if frames else None
        del frames

        traffic = self.traffic(traces, brief)
        file = lines[-1][0] if lines else ""
        in_torch = file.startswith(_TORCH) or torch_text.is_generated(file)
        blocked = blocked_in is not None
        pending = self._unfinished
        if self._inside is not None:
            pending = (self._inside,)
            blocked = True
        elif blocked_in:
            pending = blocked_in
        elif self._waits_for_gpu:
            pending = tuple(wait for wait in pending if wait.on_gpu)
            blocked = True
        elif not rank_recorder.RECORDER and (blocked or file.startswith(_TORCH + "autograd")):
            # Without the recorder, the last collective of each lane that this cell has used may be unfinished.
            moved = traffic.issued.items() - self._issued_before_cell.items()
            pending = tuple(Wait("a collective", lane, count) for lane, count in moved if count)
        elif not (blocked or in_torch):  # What another thread waits for does not hold this one up.
            pending = tuple(wait for wait in pending if wait not in traffic.threads)
        elif len(pending) == 1 and isinstance(pending[0].on, Lane):
            _add_root(traffic, pending[0].on, roots)
        cpu = time.process_time() - time.thread_time()
        return Activity(
            request=request,
            stack=stacks.from_lines(lines),
            traffic=traffic,
            pending=pending,
            blocked=blocked,
            in_torch=in_torch,
            parked=parked,
            thread_failed=self._thread_failed,
            cpu=cpu,
            clock=time.monotonic(),
        )


def _dense_bytes(tensors: list[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_sparse)


def _add_root(traffic: Traffic, lane: Lane, roots: dict[str, int | None]) -> None:
    """Add its root to the collective that the main thread is in. The recorder lacks it, and a wrong one hangs."""
    ordinal = traffic.issued[lane]
    call = traffic.recent.get(lane, {}).get(ordinal)
    if call is None or "root" in dict(call.details):
        return
    root = roots.get(call.name)
    if root is not None:
        traffic.recent[lane][ordinal] = call._replace(details=(*call.details, ("root", str(lane.members[root]))))
