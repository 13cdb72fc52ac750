"""Follows the loaders that a DistributedSampler feeds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset, DistributedSampler

from .._compat import hugging_face
from .._protocol import observations as o
from .._variables.blocks import ATOMS
from . import rank_digests
from .rank_sender import Sender, users_line

_FIRST_ITEMS = 32
_DEEPEST = 4  # datasets within datasets
_MOST_SAMPLERS = 16  # in one cell


@dataclass
class _Epoch:
    order: object  # It is equal for two epochs with the same order, and None if that is not meant to change.
    place: str
    steps: int = 0  # that its batches have led to


@dataclass
class _Sampling:
    epoch: _Epoch | None = None
    trained: tuple[ref[Any], object] | None = None  # the optimizer and the order, of the last epoch that trained


class LoadingObserver:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self.begin_cell()

    def begin_cell(self) -> None:
        self._samplers: WeakKeyDictionary[Any, _Sampling] = WeakKeyDictionary()
        self._count = 0
        self._latest: _Sampling | None = None  # It gave the last batch, which no step has used yet.

    def note_batch(self, loader: Any, given: int, first_indices: int | None) -> None:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if not isinstance(sampler, DistributedSampler) or sampler.num_replicas < 2:
            sampling = None
        else:
            sampling = self._samplers.get(sampler) or self._add(sampler, loader.dataset)
            if given == 1:
                order = (sampler.seed, sampler.epoch, first_indices) if sampler.shuffle else None
                sampling.epoch = _Epoch(order, users_line())
        if torch.is_grad_enabled():  # An evaluation may come between a batch and its step.
            self._latest = sampling

    def _add(self, sampler: Any, dataset: Any) -> _Sampling:
        sampling = self._samplers[sampler] = _Sampling()
        self._count += 1
        if sampler.num_replicas == dist.get_world_size() and self._count <= _MOST_SAMPLERS:
            digest = rank_digests.of_text(list(_describe(dataset, _DEEPEST)))
            self._sender.send(o.DatasetSeen, digest=digest, seed=sampler.seed if sampler.shuffle else 0)
        return sampling

    def after_step(self, optimizer: Any) -> bool:
        """Return whether a sampler gave the step's batch.

        One step may follow an evaluation's last batch by chance, so an epoch counts as training from its second.
        """
        sampling = self._latest
        self._latest = None
        if sampling is None or sampling.epoch is None:
            return False
        epoch = sampling.epoch
        epoch.steps += 1
        if epoch.steps == 2 and epoch.order is not None:
            trained = (ref(optimizer), epoch.order)
            if trained == sampling.trained:
                self._sender.send(o.OrderRepeated, epoch.place)
            sampling.trained = trained
        return True


def _describe(dataset: Any, depth: int) -> Iterator[object]:
    """Yield what tells two datasets apart. No item is fetched, since that could draw random numbers or take long."""
    length = len(dataset)
    yield length
    yield _first_items(dataset)
    yield hugging_face.first_indices(dataset, _FIRST_ITEMS)
    if not depth:
        return
    for held in getattr(dataset, "__dict__", {}).values():
        parts = [held]
        if isinstance(held, list | tuple) and len(held) < min(length, _FIRST_ITEMS):  # It may hold the columns.
            parts = list(held)
        for part in parts:
            if isinstance(part, Dataset) and hasattr(part, "__len__"):
                yield from _describe(part, depth - 1)
            elif _is_sequence(part) and len(part) == length:
                yield _first_items(part)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, range) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _first_items(values: Any) -> object:
    """A list that has None in it may be a cache, which each rank fills with its own items."""
    if not _is_sequence(values):
        return None
    if isinstance(values, torch.Tensor):
        return rank_digests.of_samples([values[:_FIRST_ITEMS]])
    if isinstance(values, np.ndarray):
        return None if values.dtype.hasobject else rank_digests.of_text(values[:_FIRST_ITEMS].flat[:1024].tobytes())
    if any(item is None for item in islice(values, 1000)):
        return None
    found: list[object] = []
    for leaf in islice(rank_digests.leaves(list(values[:_FIRST_ITEMS])), 4 * _FIRST_ITEMS):
        if isinstance(leaf, torch.Tensor):
            found += rank_digests.of_samples([leaf])
        elif type(leaf) in ATOMS or isinstance(leaf, np.number):
            found.append(leaf)
    return found
