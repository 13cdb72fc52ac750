"""Keeps the garbage of a cut NCCL collective out of the model.

On gloo, a rank cannot step before its gradients have arrived. On NCCL it would queue the step behind the all-reduce,
and an abort would let that step run. So wherever a collective's result is about to reach the weights or the buffers,
the rank waits for its GPU, and raises if the groups have been cut. That costs what `loss.item()` costs.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._collectives import rank_nccl
from .._collectives.rank_process_groups import RankGroups
from .._compat import rank_dispatch, rank_groups
from .rank_steps import Steps

_POLL_PERIOD = 50e-6  # seconds


def is_on() -> bool:
    return os.environ.get("NBDIST_STEP_WAIT", "").strip().lower() not in ("off", "0", "false", "no")


class Gate:
    def __init__(self, groups: RankGroups) -> None:
        self._groups = groups
        self._issued_at_last_wait = 0
        self._pid = os.getpid()

    def install(self, steps: Steps) -> None:
        """Call this before `steps` hooks the optimizers, so that a step counts only once it has passed the gate."""
        steps.gate = self._before_step
        register_optimizer_step_post_hook(self._after_step)
        rank_dispatch.add_if_possible(self._broadcast, ["broadcast"])
        scaled_step = torch.GradScaler.step

        @wraps(scaled_step)
        def step(*args: Any, **kwargs: Any) -> Any:
            """A scaler would take garbage for an overflow. It would skip the step, and lower its scale."""
            steps.pass_gate()
            return scaled_step(*args, **kwargs)

        torch.GradScaler.step = step  # type: ignore[method-assign]

    def _before_step(self) -> None:
        if self._applies():
            self._wait()

    def _after_step(self, *_: object) -> None:
        """Some steps, such as ZeRO's, issue collectives themselves. If one is cut, the step must count as half done."""
        if self._applies() and _issued() != self._issued_at_last_wait:
            self._wait()

    def _broadcast(self, operation: rank_dispatch.Operation, issue: Callable[[Any], Any]) -> Any:
        """DDP broadcasts a model's buffers from C++, and queues their copy into the model at once."""
        work = issue(operation)
        is_native = not rank_groups.is_called_by_python(sys._getframe())
        if is_native and rank_nccl.carries(operation.group, operation.tensors[0]) and self._applies():
            rank_dispatch.wait(work)
            self._wait()
        return work

    def _applies(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        if os.getpid() != self._pid:  # A forked worker may train on the CPU, and cannot use CUDA.
            return False
        return is_on() and not torch.cuda.is_current_stream_capturing()

    def _wait(self) -> None:
        """Wait for all that is queued on the current stream. Unlike `synchronize`, this can be interrupted."""
        queued: Any = torch.cuda.Event()
        queued.record()
        cut = self._groups.nccl_cut
        with self._groups.counter.waiting_for_gpu():
            while not queued.query() and not cut.may_leave_garbage():
                time.sleep(_POLL_PERIOD)
        if cut.may_leave_garbage():
            raise RuntimeError("a collective was cut off before its result had arrived (communicator was aborted)")
        self._issued_at_last_wait = _issued()


def _issued() -> int:
    return sum(map(rank_groups.issued, rank_groups.nccl_backends()))
