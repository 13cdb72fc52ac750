"""Passes what a cell does on to the observers, and keeps their errors from the user's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._base import debug_log
from .._collectives.rank_counter import CollectiveCounter
from .._faults.rank_replicas import Replicas
from .._protocol import messages as m
from .._protocol import observations as o
from .._variables import parallel
from .rank_files import FileObserver
from .rank_loading import LoadingObserver
from .rank_sender import Sender
from .rank_training import TrainingObserver

_GUARD = debug_log.ignoring_errors("observing a cell")


class Observer:
    def __init__(
        self,
        namespace: dict[str, Any],
        replicas: Replicas,
        counter: CollectiveCounter,
        device: torch.device,
        post: Callable[[o.Observation], None],
    ) -> None:
        self._namespace = namespace
        self._steps = replicas.steps
        self._sender = Sender(namespace, post)
        self._training = TrainingObserver(self._sender, replicas.families, counter, device)
        self._loading = LoadingObserver(self._sender)
        self.files = FileObserver(self._sender)
        replicas.steps.before_step = self._before_step
        replicas.steps.after_step = self._after_step
        replicas.gradients.on_backward = self._before_backward

    @contextmanager
    def observing(self, run: m.Run) -> Iterator[None]:
        if not run.is_observed:
            yield
            return
        for observer in (self._training, self._loading, self.files):
            observer.begin_cell()
        self._sender.serial = run.serial
        try:
            yield
        finally:
            with _GUARD:
                self._training.end_cell()
                self._note_trained_models()
            self._sender.serial = None

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        serial = self._sender.serial
        self._sender.serial = None
        self._training.suspend()
        try:
            yield
        finally:
            self._sender.serial = serial

    def note_batch(self, batch: Any, loader: Any, given: int, first_indices: int | None) -> None:
        if self._sender.is_on():
            with _GUARD:
                self._loading.note_batch(loader, given, first_indices)
                self._training.note_batch(batch)

    def _before_backward(self, losses: Any) -> None:
        if self._sender.is_on():
            with _GUARD:
                self._training.before_backward(losses)

    def _before_step(self, optimizer: Any) -> None:
        if self._sender.is_on():
            with _GUARD:
                self._training.before_step(optimizer)

    def _after_step(self, optimizer: Any) -> None:
        if self._sender.is_on():
            with _GUARD:
                self.files.after_step()
                self._training.after_step(optimizer, has_sampler=self._loading.after_step(optimizer))

    def _note_trained_models(self) -> None:
        """A model that another one holds, as a wrapper does, is left to that one."""
        if not self._steps.counts:
            return
        variables = {name: value for name, value in list(self._namespace.items()) if name[0] != "_"}
        stepped = {optimizer: set(map(id, parallel.parameters(optimizer))) for optimizer in self._steps.counts}
        models = {name: value for name, value in variables.items() if issubclass(type(value), torch.nn.Module)}
        inner: set[int] = set()
        for model in models.values():
            inner.update(id(part) for part in model.modules() if part is not model)
        classes = {}
        optimizers = {}
        for name, model in models.items():
            own = set(map(id, model.parameters()))
            trainers = {id(optimizer) for optimizer, ids in stepped.items() if not ids.isdisjoint(own)}
            if trainers and id(model) not in inner:
                kinds = {kind for part in model.modules() for kind in type(part).__mro__}
                classes[name] = frozenset(kind.__qualname__ for kind in kinds if kind.__module__ == "__main__")
                optimizers[name] = tuple(other for other, value in variables.items() if id(value) in trainers)
        if any(classes.values()):
            self._sender.send(o.ModelsTrained, classes=classes, optimizers=optimizers)
