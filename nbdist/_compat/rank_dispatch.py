"""Sees every collective before it runs, those that C++ issues for DDP and DTensor included.

Wrapping torch.distributed's Python functions would miss those. But all pass through torch's dispatcher, so a kernel is
registered there for each operator. It hands the operation through the *layers*, and then on to the real backend.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import rank_groups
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
# The operations in which all parties must pass the same number of elements.
_EVEN = {"all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "gather", "scatter", "send", "recv"}
_DISPATCH = Capability(
    lambda: (
        [getattr(torch.ops.c10d, name).default._schema for name in _OPERATIONS],
        (torch._C._dispatch_keyset_full_after, torch.library.Library._destroy, dist.ProcessGroup.unbox),
    ),
    "`--check`, Macs, and GPUs under gloo cannot be used, and NCCL can hang in a first send or receive",
)


class Operation(NamedTuple):
    name: str
    arguments: dict[str, Any]
    keys: Any

    @property
    def group(self) -> Any:
        return dist.ProcessGroup.unbox(self.arguments["process_group"])

    @property
    def tensors(self) -> list[Any]:
        return _tensors(self.arguments, "")

    def on_cpu(self, arguments: dict[str, Any]) -> "Operation":
        return Operation(self.name, arguments, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


# It gets an operation and what issues one, and returns the work, which is opaque.
Layer = Callable[[Operation, Callable[[Operation], Any]], Any]
# Both are by operator. One that has no layer has no kernel of ours, and so costs what it does without nbdist.
_layers: dict[str, list[Layer]] = {name: [] for name in _OPERATIONS}  # the outermost comes last
_libraries: dict[str, Any] = {}  # A registration lasts as long as its library.


def add(layer: Layer, operations: Collection[str] = _OPERATIONS.values()) -> None:
    """Put a layer around these operations, which go by their public names."""
    _DISPATCH.require()
    for name, public in _OPERATIONS.items():
        if public not in operations:
            continue
        if name not in _libraries:
            _libraries[name] = torch.library.Library("c10d", "IMPL")
            _libraries[name].impl(name, _kernel(name), "BackendSelect", with_keyset=True)
        _layers[name].append(layer)


@_DISPATCH.otherwise()
def add_if_possible(layer: Layer, operations: Collection[str]) -> None:
    add(layer, operations)


@contextmanager
def added(layer: Layer) -> Iterator[None]:
    add(layer)
    try:
        yield
    finally:
        for name, layers in _layers.items():
            layers.remove(layer)
            if not layers:
                _libraries.pop(name)._destroy()


def _kernel(name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    public = _OPERATIONS[name]
    layers = _layers[name]
    names = [argument.name for argument in operator._schema.arguments]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def issue(depth: int, operation: Operation) -> Any:
        if depth:
            return layers[depth - 1](operation, partial(issue, depth - 1))
        returned = operator.redispatch(operation.keys, *operation.arguments.values())
        return returned[1] if isinstance(returned, tuple) else returned

    def kernel(keys: Any, *args: Any) -> Any:
        work = issue(len(layers), Operation(public, dict(zip(names, args, strict=False)), keys & below))
        return (args[0], work) if len(operator._schema.returns) == 2 else work

    rank_groups.never_compile(kernel)
    return kernel


def wait(work: Any) -> None:
    unboxed = rank_groups.Work.unbox(work)
    if unboxed is not None:  # NCCL makes no work for an operation that it puts on the caller's own stream.
        unboxed.wait()


def finished(operation: Operation) -> Any:
    """Make a finished work, whose future holds the operation's own results."""
    future: Any = torch.futures.Future()
    results = next(iter(operation.arguments.values()))
    future.set_result([results] if isinstance(results, torch.Tensor) else results)
    native: Any = torch._C._distributed_c10d
    return native._create_work_from_future(future).boxed()


def _tensors(given: dict[str, Any], *prefixes: str) -> list[Any]:
    """List the tensors in the arguments whose names start with one of the prefixes."""
    return _tensors_in([value for key, value in given.items() if key.startswith(prefixes)])


def _tensors_in(values: list[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, list):
            found += _tensors_in(value)
        elif hasattr(value, "numel"):
            found.append(value)
    return found


def details(name: str, given: dict[str, Any], members: tuple[int, ...]) -> tuple[tuple[str, str], ...]:
    """Return the facts about a call on which all members must agree."""
    details: dict[str, object] = {}
    tensors = _tensors(given, "output") if name == "scatter" else _tensors(given, "tensors", "input")
    if name.startswith("all_gather"):
        details["total size"] = sum(tensor.numel() for tensor in _tensors(given, "output"))
    elif name in _EVEN or name.startswith("reduce_scatter"):
        details["size"] = sum(tensor.numel() for tensor in tensors)
    if tensors:
        details["dtype"] = str(tensors[0].dtype).removeprefix("torch.")
    if "reduce_op" in given:
        reductions = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
        details["op"] = reductions[given["reduce_op"].op()]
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
        if splits:
            return [split * row for split in splits]
        return [tensors[0].numel() // len(members)] * len(members)

    if name == "all_to_all":
        outgoing = shares("input")
    elif name == "all_gather":
        outgoing = [_tensors(given, "input")[0].numel()] * len(members)
    else:
        return {}
    incoming = shares("output")
    return dict(zip(members, zip(outgoing, incoming, strict=False), strict=False))
