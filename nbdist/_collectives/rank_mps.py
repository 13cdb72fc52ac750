"""Takes MPS tensors through gloo, which knows only the CPU. torch's own fallback can be silently wrong."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from .._compat import rank_dispatch, rank_groups


def is_mps(tensor: torch.Tensor) -> bool:
    return tensor.is_mps


def install(key: str = "MPS", foreign: Callable[[torch.Tensor], bool] = is_mps) -> None:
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

    def wrap(method: str) -> None:
        original = getattr(dist.ProcessGroup, method)

        @wraps(original)
        def transfer(group: Any, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
            copies: list[tuple[torch.Tensor, torch.Tensor]] = []
            work = original(group, stage(list(tensors), copies), *args, **kwargs)
            return _Receipt(work, copies) if copies and method != "send" else work

        setattr(dist.ProcessGroup, method, transfer)

    for method in ("send", "recv", "recv_anysource"):  # these must not wait, or a ring of them would deadlock
        wrap(method)


def _copy_back(copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for original, copy in copies:
        original.detach().copy_(copy)


class _Receipt(rank_groups.Work):  # type: ignore[misc]
    def __init__(self, work: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__()
        self._work, self._copies = work, copies

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        done = self._work.wait(*args, **kwargs)
        copies, self._copies = self._copies, []
        _copy_back(copies)
        return done

    def _source_rank(self) -> Any:
        return self._work._source_rank()
