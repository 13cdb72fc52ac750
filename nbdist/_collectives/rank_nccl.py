"""What NCCL needs beyond gloo: a communicator from the start, and an abort that cannot deadlock."""

import threading
from concurrent.futures import Future
from typing import Any

import torch

from .._base import helper_thread
from .._compat import rank_groups


def connect(group: Any, severed: threading.Event) -> None:
    """Connect a new group now. NCCL would do so in its first operation, where nothing can see the wait or end it."""
    backend = rank_groups.backends(group).get("nccl")
    if backend is not None:
        meet(rank_groups.store_of(group), group.size(), severed)
        backend.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))


def meet(store: Any, size: int, severed: threading.Event) -> None:
    """Wait until all members have come, as a barrier does. Unlike NCCL's own wait, a cut ends this one."""
    arrived = store.add("nbdist-arrived", 1)
    while arrived < size:
        if severed.wait(0.005):
            raise RuntimeError("not all members came to make this group (Connection closed by peer)")
        arrived = store.add("nbdist-arrived", 0)


def abort_all() -> list[Future[Any]]:
    """Abort all groups at the same time. Each abort waits for the device, which another group's kernel may hold."""
    return [helper_thread.start(backend.abort) for backend in rank_groups.nccl_backends()]
