"""Takes MPS tensors through gloo, which knows only the CPU. torch's own fallback can be silently wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._compat import rank_dispatch, rank_groups


def install(key: str = "MPS", foreign: Callable[[torch.Tensor], bool] = lambda tensor: tensor.is_mps) -> None:
    """`key` is the dispatch key of the `foreign` tensors."""

    def stage(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        if isinstance(value, list):
            return [stage(item, copies) for item in value]
        if not isinstance(value, torch.Tensor) or not foreign(value):
            return value
        if value.layout is not torch.strided:
            raise RuntimeError(f"a {value.layout} tensor on {value.device} cannot go through gloo; move it to the CPU")
        copies.append((value, value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)))
        return copies[-1][1]

    def collective(arguments: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> None:
        results: list[tuple[torch.Tensor, torch.Tensor]] = []
        # An input may be a view of the output, so only results are copied back.
        run(
            {name: stage(value, [] if name.startswith("input") else results) for name, value in arguments.items()}
        ).wait()
        _copy_back(results)

    rank_dispatch.reroute(key, foreign, collective)

    def transfer(method: str, original: Callable[..., Any], group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        work = original(group, stage(list(tensors), copies), *args, **kwargs)
        return rank_groups.WorkThen(work, partial(_copy_back, copies)) if copies and method != "send" else work

    for method in rank_groups.TRANSFERS:  # these must not wait, or a ring of them would deadlock
        rank_groups.wrap(method, partial(transfer, method))


def _copy_back(copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for original, copy in copies:
        original.detach().copy_(copy)
    copies.clear()
