"""Lets an iterator over a DataLoader keep its place. Saved folders name the functions here.

Such an iterator cannot be pickled. But it can be made again: from the same loader, under the random state that it was
first made under, and by skipping what it had given. For that, each iterator notes where it came from.
"""

import copy
import logging
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from types import GeneratorType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, dataloader

from .capabilities import Capability
from .recipes import Recipe, in_place

_log = logging.getLogger(__name__)

_Base: Any = getattr(dataloader, "_BaseDataLoaderIter", None)
# The attributes that we give an iterator.
_ORIGIN = "_nbdist_origin"  # how it began
_PENDING = "_nbdist_pending"  # the stored state from which it will be made again at its first use
_TRACKING = Capability(
    lambda: (_Base._reset, _Base._next_index, _Base.__next__), "snapshots leave out iterators over a DataLoader"
)


class _Origin:
    """How one iterator began. While it is made again, the same hooks set the random state in place of noting it."""

    def __init__(self, loader: Any) -> None:
        # A loader may hold its iterator. With a copy there is no cycle, which would keep the workers running.
        self.loader = object.__new__(type(loader))
        vars(self.loader).update(vars(loader), _iterator=None)
        self.moments: dict[str, bytes] = {}
        self.is_replayed = False
        self.drawn = 0
        self.first: int | None = None  # a hash of its first indices, or of the first batch of an IterableDataset

    def reach(self, moment: str) -> None:
        if self.is_replayed and moment in self.moments:
            _set_randomness(self.loader, self.moments[moment])
        else:
            self.moments[moment] = _randomness(self.loader)


@_TRACKING.otherwise()
def track(digest: Callable[[Any], int], on_batch: Callable[[Any, Any, int, int | None], None]) -> None:
    """Have every iterator note how it began, and how far it has got. `digest` hashes a batch.

    `on_batch` gets the batch, the loader, how many batches the iterator has given, and a hash of its first indices.
    """
    begin = _Base.__init__
    reset = _Base._reset
    next_index = _Base._next_index
    next_batch = _Base.__next__

    @wraps(begin)
    def tracked_begin(self: Any, loader: Any) -> None:
        if _ORIGIN not in vars(self):
            vars(self)[_ORIGIN] = _Origin(loader)
        vars(self)[_ORIGIN].reach("begin")
        begin(self, loader)

    @wraps(reset)
    def tracked_reset(self: Any, *args: Any, **kwargs: Any) -> None:
        origin = getattr(self, _ORIGIN)
        origin.drawn = 0
        origin.first = None
        origin.reach("reset")
        reset(self, *args, **kwargs)

    @wraps(next_index)
    def tracked_next_index(self: Any) -> Any:
        origin = vars(self)[_ORIGIN]
        if not origin.drawn:
            # A sampler draws its order only when it is first asked for an index.
            origin.reach("first index")
        index = next_index(self)
        if not origin.drawn and not isinstance(self._dataset, IterableDataset):
            origin.first = xxhash.xxh3_64_intdigest(repr(index).encode())
        origin.drawn += 1
        return index

    @wraps(next_batch)
    def tracked_next_batch(self: Any) -> Any:
        batch = next_batch(self)
        if self._num_yielded == 1 and isinstance(self._dataset, IterableDataset):
            try:
                vars(self)[_ORIGIN].first = digest(batch)
            except Exception:
                _log.debug("A first batch could not be hashed, and goes unchecked.", exc_info=True)
        origin = vars(self)[_ORIGIN]
        on_batch(batch, origin.loader, self._num_yielded, origin.first)
        return batch

    _Base.__getattr__ = _resume_for
    _Base.__init__ = tracked_begin
    _Base._reset = tracked_reset
    _Base._next_index = tracked_next_index
    _Base.__next__ = tracked_next_batch


def _deciders(loader: Any) -> list[dict[str, Any]]:
    """Return the attributes of the objects that decide the order of the batches."""
    inner_sampler = getattr(loader.batch_sampler, "__dict__", {}).get("sampler")
    holders = (loader, loader.sampler, loader.batch_sampler, inner_sampler, loader.dataset)
    return [getattr(holder, "__dict__", {}) for holder in holders]


def _randomness(loader: Any) -> bytes:
    """Capture the process's generators, and the generators and numbers (an epoch, a seed) that the deciders hold."""
    own = []
    for attributes in _deciders(loader):
        numbers = {name: item for name, item in attributes.items() if type(item) is int}
        generators = {name: state_of(item) for name, item in attributes.items() if issubclass(type(item), GENERATORS)}
        own.append((numbers, generators))
    return pickle.dumps((random.getstate(), np.random.get_state(), state_of(torch.default_generator), own), 4)


def _set_randomness(loader: Any, captured: bytes) -> None:
    python_state, numpy_state, torch_state, own = pickle.loads(captured)
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    set_state(torch.default_generator, torch_state)
    for attributes, (numbers, generators) in zip(_deciders(loader), own, strict=True):
        attributes.update(numbers)
        for name in generators.keys() & attributes.keys():
            set_state(attributes[name], generators[name])


GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)


@contextmanager
def _randomness_kept(loader: Any) -> Iterator[None]:
    before = _randomness(loader)
    try:
        yield
    finally:
        _set_randomness(loader, before)


def recipe(iterator: Any) -> Recipe | None:
    if _PENDING in vars(iterator):
        return in_place(object.__new__, (type(iterator),), vars(iterator)[_PENDING], set_pending)
    origin = vars(iterator).get(_ORIGIN)
    if origin is None:
        return None
    state = {"loader": origin.loader}
    if hasattr(type(iterator), "state_dict"):  # torchdata's iterators know their own place
        state["state_dict"] = iterator.state_dict()
    else:
        state["random"] = tuple(origin.moments.items())
        state["first"] = origin.first
        state["yielded"] = iterator._num_yielded
        state["drawn"] = 0 if iterator._num_workers else origin.drawn
        inner = getattr(vars(iterator).get("_dataset_fetcher"), "dataset_iter", None)
        if inner is not None and type(inner) is not GeneratorType:
            state["inner"] = inner
    return in_place(object.__new__, (type(iterator),), state, set_pending)


def set_pending(iterator: Any, state: dict[str, Any]) -> None:
    """The iterator is made again at its first use. Only then is the rank sure to have all that its dataset reads."""
    if "_workers" in vars(iterator):
        iterator._shutdown_workers()
    vars(iterator).clear()
    vars(iterator).update({_PENDING: state, "_shutdown": True})  # so that its `__del__` has nothing to do


def _resume_for(iterator: Any, attribute: str) -> Any:
    """This is the iterators' `__getattr__`, which any use of a pending one comes to."""
    state = vars(iterator).get(_PENDING)
    if state is None or not attribute.startswith("_") or attribute.startswith(("__", "_ipython", "_repr")):
        raise AttributeError(f"{type(iterator).__name__!r} object has no attribute {attribute!r}")
    vars(iterator).clear()
    try:
        _resume(iterator, state)
    except BaseException:
        set_pending(iterator, state)
        raise
    return getattr(iterator, attribute)


def _resume(iterator: Any, state: dict[str, Any]) -> None:
    loader = state["loader"]
    origin = vars(iterator)[_ORIGIN] = _Origin(loader)
    origin.loader = loader
    with _randomness_kept(loader):
        if "state_dict" in state:
            type(iterator).__init__(iterator, loader, copy.deepcopy(state["state_dict"]))
            return
        origin.moments = dict(state["random"])
        origin.is_replayed = True
        try:
            type(iterator).__init__(iterator, loader)
            is_exact = not _skip(iterator, state) or origin.first == state["first"]
        except StopIteration:
            is_exact = False
        finally:
            origin.is_replayed = False
    if not is_exact:
        raise RuntimeError(
            "this iterator cannot go back to its stored place, because its loader does not give the same batches "
            "twice. Make a new one with `iter(loader)`."
        )
    iterator._num_yielded = state["yielded"]
    origin.first = state["first"]


def _skip(iterator: Any, state: dict[str, Any]) -> bool:
    """Bring a new iterator to the stored place. Return whether it went past the first batch to get there."""
    dataset = iterator._dataset
    is_iterable = isinstance(dataset, IterableDataset)
    keeps_its_own_place = is_iterable and ("inner" in state or hasattr(dataset, "load_state_dict"))
    if not iterator._num_workers and keeps_its_own_place:
        # The dataset, or its own iterator, has been restored to its place already.
        iterator._dataset_fetcher.dataset_iter = state.get("inner", iterator._dataset_fetcher.dataset_iter)
        vars(iterator)[_ORIGIN].drawn = state["drawn"]
        return False
    if not iterator._num_workers and not is_iterable:
        for _ in range(state["drawn"]):
            iterator._next_index()
    elif not is_iterable and state["yielded"] == _length(iterator):
        # The epoch is over, so only what the workers have begun on is read.
        iterator._sampler_iter = iter(())
        for _ in iterator:
            pass
    else:
        # Workers and generators have state that only reading the batches brings back.
        for _ in range(state["yielded"]):
            next(iterator)
    return True


def _length(iterator: Any) -> int | None:
    with suppress(TypeError):
        return len(iterator)
    return None


def has_not_begun(value: Any) -> bool:
    """Whether it is a loader with no iterator. Asking that for its state would start one, and draw random numbers."""
    return isinstance(value, dataloader.DataLoader) and value._iterator is None


def has_lasting_workers(value: Any) -> bool:
    return _Base is not None and isinstance(value, _Base) and bool(vars(value).get("_persistent_workers"))
