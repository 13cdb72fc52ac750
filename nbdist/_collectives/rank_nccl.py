"""Which tensors go through NCCL, and how its groups are aborted.

An abort raises no error for what is under way. It lets the GPU run on, with garbage for the results, and it may hand
that garbage to the other ranks. So a cut has two steps. First all ranks *brace*, and only then does any abort.
"""

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._base import helper_thread
from .._compat import rank_groups
from .._compat.recorder_entries import RecorderEntry


def carries(group: Any, tensor: Any) -> bool:
    """Whether the group sends this tensor through NCCL."""
    return _is_on_gpu(tensor) and "nccl" in rank_groups.backends(group)


def _is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


class _Brace(NamedTuple):
    time: float  # on the recorder's clock
    was_busy: bool  # The GPU had not got through all operations.


class NcclCut:
    """The cut of one set of groups. Any thread may ask whether it has left garbage."""

    def __init__(self, recorded: Callable[[], list[RecorderEntry]]) -> None:
        self._recorded = recorded
        self._brace: _Brace | None = None
        self._aborts: list[Future[Any]] = []

    def brace(self) -> None:
        if self._brace is None and rank_groups.nccl_backends():
            now = time.time()
            self._brace = _Brace(now, was_busy=any(entry.on_device for entry in self._recorded()))

    def abort(self) -> None:
        """Abort all groups at the same time. Each abort waits for the device, which another group's kernel may hold."""
        self.brace()
        if not self._aborts:
            self._aborts = [helper_thread.start(backend.abort) for backend in rank_groups.nccl_backends()]

    def wait_for_aborts(self) -> None:
        futures.wait(self._aborts)

    def may_leave_garbage(self) -> bool:
        """Whether any operation was unfinished when the rank braced, or has been issued since."""
        brace = self._brace
        if brace is None:
            return False
        return brace.was_busy or any(entry.time >= brace.time for entry in self._recorded())
