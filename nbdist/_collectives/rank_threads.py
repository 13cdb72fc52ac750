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
from .._compat import rank_groups

T = TypeVar("T")
_DISTRIBUTED = os.path.dirname(dist.__file__)
_WAITING = (threading.__file__, queue.__file__, os.path.dirname(concurrent.futures.__file__))


def users(describe: Callable[[FrameType], T]) -> list[tuple[T, bool]]:
    """List the threads that are in the user's code or in torch.distributed.

    Each comes as what `describe` makes of its top frame, and whether it is in torch.distributed. That leaves out the
    threads that libraries keep standing, such as tqdm's monitor. Autograd's threads are unknown to Python.
    """
    found = []
    for thread in threading.enumerate():
        if thread is threading.main_thread() or thread.name.startswith("nbdist-"):
            continue
        frames = list(stacks.walk(sys._current_frames().get(thread.ident or 0)))
        if not frames:
            continue
        files = [frame.f_code.co_filename for frame in frames]
        in_distributed = any(file.startswith(_DISTRIBUTED) for file in files)
        if in_distributed or any(map(stacks.is_users, files)) or _is_users_timer(thread):
            found.append((describe(frames[0]), in_distributed))
    return found


def is_background() -> bool:
    """Whether the caller is on a thread that the main one need not wait for. It does wait for autograd's."""
    is_main = threading.current_thread() is threading.main_thread()
    return not is_main and not rank_groups.is_in_backward()


def _is_users_timer(thread: threading.Thread) -> bool:
    """Whether it is a Timer that will call the user's code. Until it fires, that code is on no stack."""
    if not isinstance(thread, threading.Timer):
        return False
    function = getattr(thread.function, "func", thread.function)  # It may be a partial.
    code = getattr(function, "__code__", None)
    return code is not None and (stacks.is_users(code.co_filename) or code.co_filename.startswith(_DISTRIBUTED))


def is_parked(frames: list[FrameType]) -> bool:
    """Whether the user's code waits, with no timeout, for a thread, a future, a queue or an event."""
    waits = list(takewhile(lambda frame: frame.f_code.co_filename.startswith(_WAITING), frames))
    if not 0 < len(waits) < len(frames):
        return False
    caller = frames[len(waits)]
    if not stacks.is_users(caller.f_code.co_filename):
        return False
    return all(frame.f_locals.get("timeout") in (None, -1) for frame in waits)
