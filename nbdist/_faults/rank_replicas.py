"""The rank's models after a fault: how far their training got, and how they start over."""

import gc
import sys
from typing import Any

import torch

from .._base import errors
from .._collectives.rank_nccl import NcclCut
from .._compat import rank_functional, rank_groups, rank_models, rank_partitions
from .._environment.rank_device import Device
from .._protocol import regrouping as r
from .._protocol.traffic import GroupSpec, Replica
from . import rank_gate
from .rank_families import Families, is_split
from .rank_gradients import Gradients
from .rank_steps import Steps


class Replicas:
    def __init__(self, namespace: dict[str, Any], device: Device) -> None:
        self._device = device
        self.families = Families(namespace)
        self.steps = Steps()
        self.gradients = Gradients(namespace, self.families, self.steps)

    def begin_cell(self, serial: int) -> None:
        self.families.serial = serial
        self.steps.begin_cell()
        self.gradients.begin_cell()

    def inventory(self, request: r.Inspect, specs: tuple[GroupSpec, ...], nccl_cut: NcclCut) -> r.Inventory:
        """Report on the models."""
        if self._device.is_broken():
            return r.Inventory(specs, 0, broken=True)
        if request.free_activations:
            _free_activations()
        if request.cut:
            rank_functional.settle()
        replicas = tuple(
            Replica(key, mid_backward=rank_models.mid_backward(ddp), syncs_buffers=ddp.will_sync_module_buffers())
            for key, ddp in self.families.live().items()
        )
        found = r.Inventory(specs, names_used=rank_groups.names_used(), replicas=replicas, fsdp_busy=_is_fsdp_busy())
        if request.serial != self.families.serial:  # This rank did not run the cell that failed.
            return found
        optimizers = [value for value in self.families.stepped_values() if isinstance(value, torch.optim.Optimizer)]
        found.steps = self.steps.total
        found.split_steps = tuple(self.steps.counts.get(optimizer, 0) for optimizer in filter(is_split, optimizers))
        found.backward = self.gradients.touched
        found.torn = self.steps.torn
        found.stopped = self.steps.stopped
        found.cut_on_gpu = nccl_cut.may_leave_garbage()
        found.gated = rank_gate.is_on()
        found.uses_optimizer = self.steps.has_begun_any
        if found.cut_on_gpu and found.steps and not found.gated:
            found.torn = True
        return found

    def plan(self, request: r.Plan) -> r.Buckets:
        live = self.families.live().items()
        return r.Buckets({key: rank_models.buckets(ddp) for key, ddp in live if key in request.keys})

    def reset(self, request: r.Reset) -> bool:
        """Bring the models back to the start of an iteration. Return whether an unfinished step was dropped."""
        unfinished = self.gradients.await_step
        for key, ddp in self.families.live().items():
            if key in request.layouts:
                rank_models.renew_reducer(ddp, request.layouts[key])
        if request.fsdp:
            for root in rank_models.fsdp_roots():
                rank_models.reset_fsdp(root)
            for root in rank_partitions.fsdp1_roots():
                rank_partitions.reset_fsdp1(root)
        if request.rewind != self.families.serial or not self.gradients.rewind():
            return False
        for scaler in self.families.stepped_values():
            if isinstance(scaler, torch.GradScaler):
                rank_models.reset_scaler(scaler)
        return unfinished


def _is_fsdp_busy() -> bool:
    if any(map(rank_models.fsdp_busy, rank_models.fsdp_roots())):
        return True
    return any(map(rank_partitions.is_fsdp1_busy, rank_partitions.fsdp1_roots()))


def _free_activations() -> None:
    """Free what a step that ran out of memory has left. Otherwise its rerun would have less than the first try had."""
    error = getattr(sys, "last_value", None)
    if error is not None:
        errors.clear_frames(error)
    gc.collect()
    rank_models.free_saved_tensors(value for value in gc.get_objects() if issubclass(type(value), torch.Tensor))
