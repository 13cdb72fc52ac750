"""Sees every collective before it runs, those that C++ issues for DDP and DTensor included."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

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


@contextmanager
def intercept(before: Callable[[str, dict[str, Any]], None]) -> Iterator[None]:
    """Call `before(operation, arguments by name)` ahead of each one. It may raise."""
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
