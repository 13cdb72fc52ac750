"""The insides of process groups: their names, their counters, and the methods that are wrapped."""

import atexit
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import lru_cache, wraps
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .capabilities import Capability

c10d: Any = distributed_c10d
_Group: Any = dist.ProcessGroup
_native: Any = torch._C._distributed_c10d

Work = _native.Work
TRANSFERS = ("send", "recv", "recv_anysource")
_CREATION = dict.fromkeys(("group_name", "global_ranks_in_group", "backend"))

_TRACKING = Capability(
    lambda: (
        inspect.signature(c10d._new_process_group_helper).bind_partial(**_CREATION),
        (c10d._world.pg_names, c10d._world.group_count),
    ),
    "a rank that is stuck in a collective cannot be freed, and models and groups must be made again after a crash",
)
NAMING = Capability(lambda: c10d._process_group_name, "the groups of `new_group` must be made again after a fault")
_COUNTING = Capability(
    lambda: (_Group._device_types, _Group._get_backend, _native.Backend._get_sequence_number_for_group),
    "unmatched collectives go unnoticed, and a rank that is stuck in one is not freed",
)
_WRAPPING = Capability(
    lambda: (attrgetter(*TRANSFERS, "monitored_barrier")(_Group), Work.wait),
    "a rank that is stuck in `send` or `recv` is not freed",
)
_HIDING = Capability(lambda: c10d._update_default_pg, "`is_initialized` stays true after `destroy_process_group`")
_RETIMING = Capability(lambda: c10d._set_pg_timeout, "a new collective timeout needs `%distributed restart`")
_ABORTING = Capability(lambda: c10d._abort_process_group, "a repair on NCCL waits for the old groups to finish")
_SKIPPING = Capability(
    lambda: attrgetter("_FrameAction.SKIP", "_FrameExecStrategy", "set_code_exec_strategy")(_frames()),
    "`torch.compile` may warn about nbdist's wrappers of `send`, `recv` and `wait`",
)


@_TRACKING.otherwise()
def on_creation(around: Callable[[str, list[int], str, Any], AbstractContextManager[Any]]) -> None:
    """Make every group inside `around(name, members, backend, timeout)`. The default group lists no members."""
    helper = c10d._new_process_group_helper
    signature = inspect.signature(helper)

    @wraps(helper)
    def create(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("group_desc") == "mesh_default":
            # Where there is CUDA, torch 2.10 gives a gloo world's mesh NCCL, which refuses ranks that share a GPU.
            given["backend"] = dist.get_backend()
        with around(given["group_name"], given["global_ranks_in_group"], str(given["backend"]), given.get("timeout")):
            return helper(**given)

    c10d._new_process_group_helper = create


@_TRACKING.otherwise(dict)
def by_name() -> dict[str, Any]:
    """Return the live groups of which this rank is a member."""
    return {name: group for group, name in list(c10d._world.pg_names.items())}


@_TRACKING.otherwise(int)
def names_used() -> int:
    """Groups are named by this counter, so it must advance alike on every rank."""
    return int(c10d._world.group_count)


@_TRACKING.otherwise()
def set_names_used(count: int) -> None:
    c10d._world.group_count = count


@NAMING.otherwise(nullcontext)
@contextmanager
def named(name: str) -> Iterator[None]:
    """Give the next group this name. DeviceMesh and compiled code find their groups by it."""
    original = c10d._process_group_name
    c10d._process_group_name = lambda *args, **kwargs: name
    try:
        yield
    finally:
        c10d._process_group_name = original


@_HIDING.otherwise()
def set_default(group: Any) -> None:
    c10d._update_default_pg(group)


@_RETIMING.otherwise()
def set_timeout(group: Any, seconds: float) -> None:
    c10d._set_pg_timeout(timedelta(seconds=seconds), group)


@_COUNTING.otherwise(dict)
def backends(group: Any) -> dict[str, Any]:
    """Return the group's gloo and NCCL backends, by name."""
    found = {}
    for device in group._device_types:
        with suppress(RuntimeError):
            backend = group._get_backend(device)
            found[backend.name()] = backend
    return {name: backend for name, backend in found.items() if name in ("gloo", "nccl")}


def issued(backend: Any) -> int:
    """How many operations a backend was given. gloo counts sends and receives too; NCCL does not."""
    return int(backend._get_sequence_number_for_group())


def store_of(group: Any) -> Any:
    return c10d._world.pg_map[group][1]


def is_batching(group: Any) -> bool:
    """Whether the group only collects its operations for now, to issue them all at once."""
    return group in c10d._world.pg_coalesce_state


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def nccl_backends() -> list[Any]:
    return [own["nccl"] for own in map(backends, by_name().values()) if "nccl" in own]


def destroy_all(destroy: Callable[[], None]) -> None:
    if _ABORTING and nccl_backends():
        c10d._abort_process_group()  # an orderly shutdown would wait for the other ranks
    elif dist.is_initialized():
        destroy()


def new_group(members: Sequence[int], timeout: timedelta | None, backend: str) -> None:
    order: dict[str, Any] = {} if list(members) == sorted(members) else {"sort_ranks": False}  # not in every torch
    dist.new_group(list(members), timeout, backend, **order)


def replace_function(original: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Put ours in the place of one of torch.distributed's functions, in each of its modules that has imported it."""
    for namespace in distributed_namespaces(len(sys.modules)):
        if namespace.get(original.__name__) is original:
            namespace[original.__name__] = wraps(original)(ours)


@lru_cache(maxsize=1)
def distributed_namespaces(_modules: int) -> list[dict[str, Any]]:
    """List the globals of torch.distributed's modules. Pass the number of all modules, which is the cache's key.

    Call it before a fork too. In the child, a walk over all modules would copy their pages.
    """
    found = [module for name, module in list(sys.modules.items()) if name.startswith("torch.distributed")]
    return [getattr(module, "__dict__", {}) for module in found]


@_WRAPPING.otherwise()
def wrap(method: str, around: Callable[..., Any]) -> None:
    """Have `around(original, self, ...)` stand in for a method of groups or of their works."""
    owner = Work if method in ("wait", "get_future") else _Group
    original = getattr(owner, method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    never_compile(wrapper)
    setattr(owner, method, wraps(original)(wrapper))


@_SKIPPING.otherwise()
def never_compile(function: Callable[..., Any], with_callees: bool = True) -> None:
    """Keep torch.compile from tracing it, without importing the compiler."""
    actions = _frames()._FrameAction
    strategy = _frames()._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
    _frames().set_code_exec_strategy(function.__code__, strategy)


def _frames() -> Any:
    return torch._C._dynamo.eval_frame


def roots(frames: Iterable[FrameType]) -> dict[str, int | None]:
    """Return, by name, the root within its group of each collective that these frames are in."""
    own = [frame for frame in frames if frame.f_code.co_filename == c10d.__file__]
    return {frame.f_code.co_name: getattr(frame.f_locals.get("opts"), "rootRank", None) for frame in own}


def is_called_by_python(frame: FrameType | None) -> bool:
    """Whether the operation that is being dispatched here comes from one of torch.distributed's own functions."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nbdist."):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename == c10d.__file__ and frame.f_code.co_name[0] != "_"


class WorkThen(Work):  # type: ignore[misc, valid-type]
    """A work that calls `then` once it has been waited for."""

    def __init__(self, work: Any, then: Callable[[], None]) -> None:
        super().__init__()
        self._work = work
        self._then = then

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        done = self._work.wait(*args, **kwargs)
        self._then()
        return done

    def _source_rank(self) -> Any:
        return self._work._source_rank()


def import_compiler() -> None:
    """Import torch's compiler before a fork. Any optimizer or DDP model needs it, and it takes as long as torch."""
    with suppress(ImportError, AttributeError):  # This only saves time, as does skipping its log line at exit.
        atexit.unregister(importlib.import_module("torch._dynamo.utils").dump_compile_times)
