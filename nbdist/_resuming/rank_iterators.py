"""What a loop's iterator is made of, and what that means for a resume."""

import gc
import inspect
import io
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from .._compat import rank_loaders
from .._compat.rank_bars import BarIterator
from .rank_replay import RecordedGenerator

_WRAPPERS = (enumerate, zip, map, filter)


def layers(iterator: Any) -> Iterator[Any]:
    """Yield the iterator and those that it draws from, as `enumerate` and `zip` do."""
    yield iterator
    if isinstance(iterator, BarIterator):
        yield from layers(iterator.source)
    elif isinstance(iterator, RecordedGenerator):
        yield from layers(iterator.iterator)
    elif type(iterator) in _WRAPPERS or type(iterator).__module__ == "itertools":
        for held in gc.get_referents(iterator):
            if type(held) is not tuple:
                held = (held,)
            for inner in held:
                if hasattr(type(inner), "__next__"):
                    yield from layers(inner)


def can_only_be_replayed(iterator: Any, namespace: dict[str, Any]) -> bool:
    """Whether it draws from generators, all of which the loop's header has just made."""
    generators = [layer for layer in layers(iterator) if type(layer) is GeneratorType]
    if not generators:
        return False
    if any(inspect.getgeneratorstate(generator) != inspect.GEN_CREATED for generator in generators):
        return False
    named = set(map(id, list(namespace.values())))
    return named.isdisjoint(map(id, layers(iterator)))


def can_be_stored(iterator: Any) -> bool:
    if isinstance(iterator, RecordedGenerator):
        return True
    return not any(isinstance(layer, GeneratorType | io.IOBase) for layer in layers(iterator))


def doubts(iterator: Any) -> list[str]:
    """Say what may keep the loop from going on exactly, as ends of a sentence about the loop."""
    found = []
    if not can_be_stored(iterator):
        found.append("draws from a file, or from a generator that was made before it, so a crash loses its place")
    if isinstance(iterator, RecordedGenerator):
        found.append("draws from a generator, so a resume runs that again, and stops if it gives other items")
    if any(map(rank_loaders.has_lasting_workers, layers(iterator))):
        found.append("has persistent workers, whose random augmentations differ after a resume")
    return found


def close_bars(iterator: Any) -> None:
    for layer in layers(iterator):
        if isinstance(layer, BarIterator):
            layer.close_bar()
