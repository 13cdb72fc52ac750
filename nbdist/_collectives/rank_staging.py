"""Takes a device's tensors through gloo by way of the CPU.

gloo knows no MPS, and torch's fallback for that can be silently wrong. It knows CUDA only in some collectives, and its
send and receive hand a GPU's address to the socket.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._compat import rank_dispatch, rank_groups

_LEFT_TO_GLOO = {"cuda": ("all_reduce", "broadcast", "barrier")}  # so that DDP still overlaps its gradients


def install(device: str) -> None:
    """From now on, tensors on this type of device are copied to the CPU for each operation, and back after it."""

    def foreign(tensor: torch.Tensor) -> bool:
        return tensor.device.type == device

    def stage(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Return the argument with CPU copies for its tensors, and add each original with its copy to `copies`."""
        if isinstance(value, list):
            return [stage(item, copies) for item in value]
        if not isinstance(value, torch.Tensor) or not foreign(value):
            return value
        if value.layout is not torch.strided:
            raise RuntimeError(f"a {value.layout} tensor on {value.device} cannot go through gloo; move it to the CPU")
        copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        copies.append((value, copy))
        return copy

    def collective(operation: rank_dispatch.Operation, issue: Callable[[rank_dispatch.Operation], Any]) -> Any:
        direct = operation.name in ("send", "recv", *_LEFT_TO_GLOO.get(device, ()))
        if direct or not any(map(foreign, operation.tensors)) or "nccl" in rank_groups.backends(operation.group):
            return issue(operation)
        results: list[tuple[torch.Tensor, torch.Tensor]] = []
        # An input may be a view of the output, so only results are copied back.
        given = operation.arguments.items()
        staged = {name: stage(value, [] if name.startswith("input") else results) for name, value in given}
        rank_dispatch.wait(issue(operation.on_cpu(staged)))
        _copy_back(results)
        return rank_dispatch.finished(operation)

    rank_dispatch.add(collective)

    def transfer(method: str, original: Callable[..., Any], group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if "nccl" in rank_groups.backends(group):
            return original(group, tensors, *args, **kwargs)
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        work = original(group, stage(list(tensors), copies), *args, **kwargs)
        if method == "send" or not copies:
            return work
        return rank_groups.WorkThen(work, partial(_copy_back, copies))

    for method in rank_groups.TRANSFERS:  # Unlike the collectives, these must not wait, or a ring would deadlock.
        rank_groups.wrap(method, partial(transfer, method))


def _copy_back(copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for original, copy in copies:
        original.detach().copy_(copy)
    copies.clear()
