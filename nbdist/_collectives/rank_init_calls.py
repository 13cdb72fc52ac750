"""Lets code written for torchrun call `init_process_group` and `destroy_process_group`.

Initialising adopts the ready group. Destroying only hides it until the cell ends, so models that hold it go on
working, and the next cell has a group again.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._compat import rank_groups
from .._protocol.traffic import GroupSpec


class InitCalls:
    def __init__(self, rank: int, default: Callable[[], GroupSpec]) -> None:
        self._rank = rank
        self._default = default
        self._hidden: Any = None  # the default group, while the cell takes it for destroyed
        self._retimed = False  # The cell has given the default group another timeout.
        # These stay torch's own functions.
        self.init = dist.init_process_group
        self.destroy = dist.destroy_process_group

    def install(self) -> None:
        signature = inspect.signature(self.init)

        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self._adopt(signature.bind(*args, **kwargs).arguments)

        def destroy_process_group(group: Any = None) -> None:
            if dist.is_initialized() and (group is None or group is dist.group.WORLD):
                self._hidden = dist.group.WORLD
                rank_groups.set_default(None)
            else:
                self.destroy(group)

        rank_groups.replace_function(self.init, init_process_group)
        rank_groups.replace_function(self.destroy, destroy_process_group)

    def _adopt(self, given: dict[str, Any]) -> None:
        problem = objection(given, self._rank, self._default())
        if problem is not None:
            raise ValueError(f"init_process_group cannot adopt the ready process group: {problem}")
        self._reveal()
        if given.get("timeout") is not None:
            rank_groups.set_timeout(dist.group.WORLD, given["timeout"].total_seconds())
            self._retimed = True

    def _reveal(self) -> None:
        if self._hidden is not None:
            rank_groups.set_default(self._hidden)
            self._hidden = None

    def end_cell(self) -> None:
        self._reveal()
        if self._retimed:
            seconds = self._default().timeout
            if seconds is not None:
                rank_groups.set_timeout(dist.group.WORLD, seconds)
        self._retimed = False


def objection(given: dict[str, Any], rank: int, ready: GroupSpec) -> str | None:
    """Say how the arguments of `init_process_group` ask for something other than the ready group, if they do."""
    size = len(ready.members)
    on_nccl = "nccl" in ready.backend
    if int(given.get("world_size", -1)) not in (-1, size):
        return f"it asks for {given['world_size']} ranks, and this world has {size}. Leave it out, or use -n."
    if int(given.get("rank", -1)) not in (-1, rank):
        return f"it asks for rank {given['rank']}, and this is rank {rank}. Pass rank=rank."
    if given.get("pg_options") is not None:
        return "it has no pg_options. Pass them to dist.new_group."
    backend = str(given.get("backend") or "").lower().replace(" ", "")
    fitting = {"nccl", "cuda:nccl", "cpu:gloo"} if on_nccl else {"gloo", "cpu:gloo", "cuda:gloo"}
    if backend not in ("", "undefined") and not fitting.issuperset(backend.split(",")):
        has = "NCCL" if on_nccl else "gloo"
        return f"it asks for {backend}, and this world uses {has}. Leave the backend out, or choose it with --backend."
    return None
