"""Sees every collective before it runs, those that C++ issues for DDP and DTensor included."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .capabilities import Capability

_OPERATIONS = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_coalesced",
    "gather_": "gather",
    "scatter_": "scatter",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_coalesced",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
_EVEN = {"all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "gather", "scatter", "send", "recv"}
_DISPATCH = Capability(
    lambda: (
        [getattr(torch.ops.c10d, name).default._schema for name in _OPERATIONS],
        (torch._C._dispatch_keyset_full_after, torch.library.Library._destroy, dist.ProcessGroup.unbox),
    ),
    "`--check` and the mps device cannot be used",
)


@contextmanager
def intercept(before: Callable[[str, dict[str, Any]], None]) -> Iterator[None]:
    """Call `before(operation, arguments by name)` ahead of each one. It may raise."""
    _DISPATCH.require()
    library = torch.library.Library("c10d", "IMPL")
    try:
        for name, public in _OPERATIONS.items():
            kernel = _kernel(getattr(torch.ops.c10d, name).default, public, before)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


def _kernel(operator: Any, public: str, before: Callable[[str, dict[str, Any]], None]) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    reductions = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        given["process_group"] = dist.ProcessGroup.unbox(given["process_group"])
        if "reduce_op" in given:
            given["reduce_op"] = reductions[given["reduce_op"].op()]
        before(public, given)
        return operator.redispatch(keys & below, *args, **kwargs)

    return kernel


_libraries: list[Any] = []  # a registration lasts as long as its library


def reroute(
    key: str, foreign: Callable[[Any], bool], detour: Callable[[dict[str, Any], Callable[..., Any]], None]
) -> None:
    """Hand every collective with a `foreign` tensor to `detour(arguments by name, run)`, which must finish it.

    `run(arguments)` issues it, and returns its work.
    """
    _DISPATCH.require()
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name, public in _OPERATIONS.items():
        if public not in ("send", "recv"):
            library.impl(
                name, _detour(getattr(torch.ops.c10d, name).default, key, foreign, detour), key, with_keyset=True
            )


def _detour(operator: Any, key: str, foreign: Callable[[Any], bool], detour: Callable[..., None]) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, key))
    native: Any = torch._C._distributed_c10d

    def run(arguments: dict[str, Any]) -> Any:
        returned = operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments.values())
        return native.Work.unbox(returned[1] if isinstance(returned, tuple) else returned)

    def kernel(keys: Any, *args: Any) -> Any:
        if not any(map(foreign, _tensors(dict(zip(names, args, strict=False)), ""))):
            return operator.redispatch(keys & below, *args)
        detour(dict(zip(names, args, strict=False)), run)
        future: Any = torch.futures.Future()
        future.set_result([args[0]] if isinstance(args[0], torch.Tensor) else args[0])
        work = native._create_work_from_future(future).boxed()
        return (args[0], work) if len(operator._schema.returns) == 2 else work

    return kernel


def _tensors(given: dict[str, Any], *prefixes: str) -> list[Any]:
    found = [value for key, value in given.items() if key.startswith(prefixes)]
    while any(isinstance(item, list) for item in found):
        found = [inner for item in found for inner in (item if isinstance(item, list) else [item])]
    return [item for item in found if hasattr(item, "numel")]


def details(name: str, given: dict[str, Any], members: tuple[int, ...]) -> tuple[tuple[str, str], ...]:
    details: dict[str, object] = {}
    tensors = _tensors(given, "output") if name == "scatter" else _tensors(given, "tensors", "input")
    if name.startswith("all_gather"):
        details["total size"] = sum(tensor.numel() for tensor in _tensors(given, "output"))
    elif name in _EVEN or name.startswith("reduce_scatter"):
        details["size"] = sum(tensor.numel() for tensor in tensors)
    if tensors:
        details["dtype"] = str(tensors[0].dtype).removeprefix("torch.")
    if "reduce_op" in given:
        details["op"] = given["reduce_op"]
    if "root_rank" in given and 0 <= given["root_rank"] < len(members):
        details["root"] = members[given["root_rank"]]
    return tuple((key, str(value)) for key, value in details.items())


def sizes(name: str, given: dict[str, Any], members: tuple[int, ...]) -> dict[int, tuple[int, int]]:
    """For operations that may be uneven: how many elements go to each peer, and how many are expected of it."""

    def shares(side: str) -> list[int]:
        tensors = _tensors(given, side)
        if len(tensors) == len(members):
            return [tensor.numel() for tensor in tensors]
        splits = given.get(f"{side}_split_sizes")
        row = math.prod(tensors[0].shape[1:])
        return [split * row for split in splits] if splits else [tensors[0].numel() // len(members)] * len(members)

    if name == "all_to_all":
        outgoing, incoming = shares("input"), shares("output")
    elif name == "all_gather":
        outgoing, incoming = [_tensors(given, "input")[0].numel()] * len(members), shares("output")
    else:
        return {}
    return dict(zip(members, zip(outgoing, incoming, strict=False), strict=False))
