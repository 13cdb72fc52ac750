"""Notices the files that the user's code writes, and shards that it gives to `torch.save`."""

import os
import socket
import sys
from collections.abc import Iterator
from functools import wraps
from itertools import islice
from types import FrameType
from typing import Any

import torch

from .._base import debug_log, stacks
from .._compat import torch_values
from .._protocol import observations as o
from . import rank_digests
from .rank_sender import Sender

_MOST_FILES = 200  # in one cell
_MOST_ARGUMENTS = 16
_MOST_VALUES = 10_000  # that are looked at in what is saved


class FileObserver:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._is_auditing = False
        self._seen: set[tuple[str, int]] = set()
        self._steps_left = 0  # until the notebook is told that the rank has trained on

    def begin_cell(self) -> None:
        """An audit hook cannot be removed, so a world whose advice is off never gets one."""
        self._seen = set()
        self._steps_left = 0
        if not self._is_auditing:
            self._is_auditing = True
            sys.addaudithook(self._audit_hook())

    def _audit_hook(self) -> Any:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and arguments[2] & os.O_TRUNC:
                self._note(arguments[0], None)

        return hook

    def watch_torch_save(self) -> None:
        """It opens its file in C++, which no audit hook sees."""
        original = torch.save

        @wraps(original)
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            original(obj, f, *args, **kwargs)
            self._note(f if isinstance(f, str | os.PathLike) else getattr(f, "name", None), obj)

        torch.save = torch.serialization.save = save

    def _note(self, file: Any, saved: Any) -> None:
        if not self._sender.is_on() or not isinstance(file, str | bytes | os.PathLike):
            return
        with debug_log.ignoring_errors("noting a file that is written"):
            path = os.path.abspath(os.fsdecode(file))
            is_ordinary = os.path.isfile(path) or not os.path.exists(path)
            if not is_ordinary or path.endswith(".lock") or path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
                return
            holders = _shard_holders(saved)
            if (path, holders) in self._seen or len(self._seen) >= _MOST_FILES or not _is_named_by_user(path):
                return
            self._seen.add((path, holders))
            self._sender.send(
                o.FileWritten, host=socket.gethostname(), path=os.path.realpath(path), shard_holders=holders
            )
            if holders:
                self._steps_left = 2

    def after_step(self) -> None:
        if self._steps_left:
            self._steps_left -= 1
            if not self._steps_left:
                self._sender.send(o.StepsTaken)


def _is_named_by_user(path: str) -> bool:
    """Whether the user's code opens it, or has given it or its folder to a library. That leaves out their caches."""
    called = None
    for frame in stacks.walk(sys._getframe()):
        filename = frame.f_code.co_filename
        if stacks.is_hidden(filename):
            continue
        if stacks.is_users(filename):
            return called is None or any(path.startswith(named) for named in _paths_among_arguments(called))
        called = frame
    return False


def _paths_among_arguments(frame: FrameType) -> Iterator[str]:
    for value in frame.f_locals.values():
        leaves = [value]
        if type(value) in (tuple, dict) and len(value) <= _MOST_ARGUMENTS:  # It may be `*args` or `**kwargs`.
            leaves = list(islice(rank_digests.leaves(value), _MOST_ARGUMENTS))
        for leaf in leaves:
            if isinstance(leaf, str | os.PathLike) and os.fspath(leaf):
                yield os.path.abspath(leaf)


def _shard_holders(saved: Any) -> int:
    """Return how many ranks have different parts of the most divided tensor in it, or 0."""
    most = 0
    for value in islice(rank_digests.leaves(saved), _MOST_VALUES):
        tensors = value.parameters() if isinstance(value, torch.nn.Module) else [value]
        most = max([most, *map(_holders_of, filter(torch_values.is_dtensor, tensors))])
    return most if most > 1 else 0


def _holders_of(dtensor: Any) -> int:
    holders = 1
    for dimension, placement in enumerate(dtensor.placements):
        if not placement.is_replicate():
            holders *= dtensor.device_mesh.size(dimension)
    return holders
