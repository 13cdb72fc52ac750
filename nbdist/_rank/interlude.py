"""Sets a paused cell aside, so that the rank can work as it does between cells, and then takes that cell up again."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import filterfalse

import torch

from .._compat import rank_models
from .._output import rank_capture
from .._protocol import messages as m
from .._protocol import output, pauses
from .._snapshots import rank_process
from .parts import RankParts


class Interlude:
    def __init__(self, parts: RankParts) -> None:
        self._parts = parts
        self._to_take_up = ExitStack()

    def set_aside(self, request: pauses.SetAside) -> m.Writes:
        """A notebook that takes a named world over may ask for this a second time."""
        self.end()
        parts = self._parts
        replicas = parts.replicas
        enter = self._to_take_up.enter_context
        parts.variables.identify_classes(replicas.families.serial)
        enter(parts.interrupts.set_aside())
        enter(parts.observer.set_aside())
        enter(_attributes_kept(replicas.steps))
        enter(_attributes_kept(replicas.gradients))
        self._to_take_up.callback(setattr, replicas.families, "serial", replicas.families.serial)
        self._to_take_up.callback(parts.spare_descriptors.hold)
        parts.spare_descriptors.release()
        enter(_output_apart(request.marker))
        return enter(parts.variables.set_aside())

    def take_up(self, _: pauses.TakeUp) -> m.Done:
        self.end()
        return m.Done()

    def end(self) -> None:
        self._to_take_up.close()


@contextmanager
def _attributes_kept(holder: object) -> Iterator[None]:
    """The holder must begin each cell with new containers, and not by emptying its old ones."""
    before = dict(vars(holder))
    try:
        yield
    finally:
        vars(holder).update(before)


@contextmanager
def _output_apart(marker: int) -> Iterator[None]:
    reports = rank_capture.reports
    rank_capture.emit(output.InterludeEdge(is_over=False))
    rank_capture.end(marker)
    try:
        yield
    finally:
        rank_capture.emit(output.InterludeEdge(is_over=True))
        rank_capture.begin(reports)


@contextmanager
def leaving_no_trace(parts: RankParts) -> Iterator[None]:
    """Around a cell that runs in a pause: put back what merely evaluating a model changes."""
    device = parts.device.torch
    random_state = rank_process.capture(device)
    modules = (value for value in gc.get_objects() if issubclass(type(value), torch.nn.Module))
    modes = [(weakref.ref(module), vars(module)["training"]) for module in modules if "training" in vars(module)]
    issued = parts.groups.counter.counts().issued
    idle_roots = [root for root in rank_models.fsdp_roots() if not rank_models.fsdp_busy(root)]
    with ExitStack() as stack:
        for ddp in parts.replicas.families.live().values():
            stack.enter_context(rank_models.buffer_sync_kept(ddp))
        try:
            with torch.enable_grad():
                yield
        finally:
            rank_process.restore(random_state, device)
            for reference, is_training in modes:
                module = reference()
                if module is not None:
                    vars(module)["training"] = is_training
            # FSDP2 leaves weights gathered after a forward pass, for a backward pass that is not going to come.
            if parts.groups.counter.counts().issued != issued:
                for root in filterfalse(rank_models.fsdp_busy, idle_roots):
                    rank_models.reset_fsdp(root)
