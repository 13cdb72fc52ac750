"""Which of a rank's threads work for the user, and whether its main thread only waits for them.

No frame may outlive a call of these: see `CollectiveCounter.activity`.
"""

import concurrent.futures
import os
import queue
import sys
import threading
from collections.abc import Callable
from itertools import takewhile
from types import FrameType
from typing import TypeVar

import torch.distributed as dist

from .._base import stacks

T = TypeVar("T")
_DISTRIBUTED = os.path.dirname(dist.__file__)
_WAITING = (threading.__file__, queue.__file__, os.path.dirname(concurrent.futures.__file__))


def users(describe: Callable[[FrameType], T]) -> list[tuple[T, bool]]:
    """For each in the user's code or in torch.distributed: its top frame, described, and whether it is the latter.

    That leaves out what libraries keep standing, such as tqdm's monitor. Autograd's threads are not listed at all.
    """
    found = []
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and not thread.name.startswith("nbdist-"):
            frames = list(stacks.walk(sys._current_frames().get(thread.ident or 0)))
            files = [frame.f_code.co_filename for frame in frames]
            inside = any(file.startswith(_DISTRIBUTED) for file in files)
            if frames and (inside or any(map(stacks.is_users, files)) or _is_users_timer(thread)):
                found.append((describe(frames[0]), inside))
    return found


def _is_users_timer(thread: threading.Thread) -> bool:
    """Until it fires, its function is on no stack."""
    if not isinstance(thread, threading.Timer):
        return False
    code = getattr(getattr(thread.function, "func", thread.function), "__code__", None)
    return code is not None and (stacks.is_users(code.co_filename) or code.co_filename.startswith(_DISTRIBUTED))


def is_parked(frames: list[FrameType]) -> bool:
    """Whether the user's code waits, with no timeout, for a thread, a future, a queue or an event."""
    waits = list(takewhile(lambda frame: frame.f_code.co_filename.startswith(_WAITING), frames))
    if not 0 < len(waits) < len(frames) or not stacks.is_users(frames[len(waits)].f_code.co_filename):
        return False
    return all(frame.f_locals.get("timeout") in (None, -1) for frame in waits)
