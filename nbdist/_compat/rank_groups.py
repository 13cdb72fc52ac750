"""The insides of process groups: their names, counters and flight recorder."""

import atexit
import importlib
import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

c10d: Any = distributed_c10d
_native: Any = torch._C._distributed_c10d

Work = _native.Work


def on_creation(around: Callable[[str, list[int], str, Any], AbstractContextManager[Any]]) -> None:
    """Make every group inside `around(name, members, backend, timeout)`. The default group lists no members."""
    helper = c10d._new_process_group_helper
    signature = inspect.signature(helper)

    @wraps(helper)
    def create(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        with around(given["group_name"], given["global_ranks_in_group"], str(given["backend"]), given.get("timeout")):
            return helper(*args, **kwargs)

    c10d._new_process_group_helper = create


def by_name() -> dict[str, Any]:
    """The live groups of which this rank is a member."""
    return {name: group for group, name in list(c10d._world.pg_names.items())}


def names_used() -> int:
    """Groups are named by this counter, so it must advance alike on every rank."""
    return int(c10d._world.group_count)


def set_names_used(count: int) -> None:
    c10d._world.group_count = count


@contextmanager
def named(name: str) -> Iterator[None]:
    """Give the next group this name. DeviceMesh and compiled code find their groups by it."""
    original = c10d._process_group_name
    c10d._process_group_name = lambda *args, **kwargs: name
    try:
        yield
    finally:
        c10d._process_group_name = original


def set_default(group: Any) -> None:
    c10d._update_default_pg(group)


def set_timeout(group: Any, seconds: float) -> None:
    c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def backends(group: Any) -> dict[str, Any]:
    found = {}
    for device in group._device_types:
        with suppress(RuntimeError):
            backend = group._get_backend(device)
            found[backend.name()] = backend
    return {name: backend for name, backend in found.items() if name in ("gloo", "nccl")}


def issued(backend: Any) -> int:
    """How many operations a backend was given. gloo counts sends and receives too; NCCL does not."""
    return int(backend._get_sequence_number_for_group())


def recorded(backend: str, traces: bool) -> list[dict[str, Any]]:
    """The latest collectives, oldest first. None are known on a torch without the flight recorder."""
    dump = getattr(_native, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace", None)
    # Naming frames would import the compiler, which takes seconds, only to ask it for its generated files.
    if stand_in := traces and "_inductor" not in vars(torch):
        vars(torch)["_inductor"] = object()
    try:
        entries = pickle.loads(dump(True, traces, False)).get("entries", []) if dump else []
    finally:
        if stand_in:
            del vars(torch)["_inductor"]
    return [entry for entry in entries if not entry.get("is_p2p")]


def abort(group: Any) -> None:
    """Free the streams that wait on a group's NCCL kernels."""
    if (backend := backends(group).get("nccl")) is not None:
        backend.abort()


def destroy_all(destroy: Callable[[], None]) -> None:
    if any("nccl" in backends(group) for group in by_name().values()):
        c10d._abort_process_group()  # an orderly shutdown would wait for the other ranks
    elif dist.is_initialized():
        destroy()


def import_compiler() -> None:
    """Any optimizer or DDP model imports it, which takes as long as importing torch."""
    utils = importlib.import_module("torch._dynamo.utils")
    atexit.unregister(getattr(utils, "dump_compile_times", import_compiler))  # a quarter of a second, for a log line


def hide_from_compiler(function: Any) -> Any:
    """Keep torch.compile from tracing a wrapper of ours, without importing the compiler."""
    with suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
