"""Fingerprints one object at a time, so that a change is found in the very object where it happened."""

import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import not_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash

from .._compat import moved
from .._serialize import definitions, memory
from . import object_state
from .blocks import ATOMS, Block
from .tokens import TokenTable

MANY = 100  # items, from which a container is worth a search for a block


class Fingerprint(NamedTuple):
    frame: int
    state: int


class ObjectNode(NamedTuple):
    fingerprint: Fingerprint
    in_frame: tuple[int, ...]  # the tokens of the objects that it holds
    in_state: tuple[int, ...]
    length: int = 0  # of its longest part
    extent: tuple[int, int] | None = None  # of an array's memory


@dataclass
class Fingerprinter:
    token_of: Callable[[Any], int]  # names each object that has an identity of its own
    digest: Callable[[Any], object]  # describes an array's elements
    table: TokenTable = field(default_factory=TokenTable)  # knows the members of blocks
    gather: Callable[[Sequence[Any]], bool] = lambda items: False  # may make a new block of what these hold
    gradients: bool = True
    _longest: int = 0

    def node(self, value: Any) -> ObjectNode:
        try:
            if type(value) is list or type(value) is dict:  # most objects of a large value, so they skip the rest
                items: Any = [*value, *value.values()] if type(value) is dict else value
                state, in_state = self._hash(few := tuple(items), few) if len(items) < MANY else self._hash_many(items)
                return ObjectNode(Fingerprint(1, state), (), in_state, len(items))
            if type(value) is Block:
                value.refresh()
                state, size = int.from_bytes(value.version, "big"), len(value.members) + len(value.externals)
                return ObjectNode(Fingerprint(2, state), (), self.roots(value.externals), size)
            parts, twin = self._take_apart(value, value)
            self._longest = 0
            extent = memory.extent(value) if parts.state and type(parts.state[0]) is object_state.Contents else None
            frame, in_frame = self._hash(parts.frame, twin.frame)
            state, in_state = self._hash(parts.state, twin.state)
        except Exception:  # it cannot be pickled either, and that will name the cause
            return ObjectNode(Fingerprint(0, 0), (), ())
        return ObjectNode(Fingerprint(frame, state), in_frame, in_state, self._longest, extent)

    def roots(self, value: Any) -> tuple[int, ...]:
        """The tokens of `value` itself or, if it is a tuple, of what it holds."""
        return self._hash(value, value)[1]

    def _hash(self, value: Any, twin: Any) -> tuple[int, tuple[int, ...]]:
        self._children: list[int] = []
        self._open: set[int] = set()
        # Version 2 writes equal values alike, however they are shared.
        return xxhash.xxh3_128_intdigest(marshal.dumps(self._describe(value, twin), 2)), tuple(self._children)

    def _hash_many(self, items: list[Any]) -> tuple[int, tuple[int, ...]]:
        if self.table.block_of_run(items) is not None:
            return self._hash(run := (None, items[0], len(items)), run)
        if ATOMS.issuperset(map(type, items)):
            return xxhash.xxh3_128_intdigest(marshal.dumps(items, 2)), ()
        codes = list(map(self.table.members.get, map(id, items)))
        if (rest := tuple(compress(items, map(not_, codes)))) and self.gather(rest):
            return self._hash_many(items)
        if len(rest) == len(items):
            return self._hash(rest, rest)
        blocks = tuple(map(self.table.get, self.table.blocks_of(codes)))
        return self._hash(parts := (marshal.dumps(codes, 2), blocks, rest), parts)

    def _take_apart(self, value: Any, twin: Any) -> tuple[object_state.Parts, object_state.Parts]:
        # What __getstate__ or __reduce__ makes anew on each call has no identity to track. A second call shows it.
        parts = object_state.take_apart(value, self.gradients)
        return parts, object_state.take_apart(twin, self.gradients) if parts.computed or twin is not value else parts

    def _describe(self, value: Any, twin: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if (code := self.table.members.get(id(value))) is not None:
            self._children += [self.token_of(self.table.get(token)) for token in self.table.blocks_of([code])]
            return [code]
        if kind is tuple or kind is frozenset:
            self._longest = max(self._longest, len(value))
            if ATOMS.issuperset(map(type, value)):
                return value
            twins = twin if type(twin) is kind and len(twin) == len(value) else value
            return tuple([a if type(a) in ATOMS else self._describe(a, b) for a, b in zip(value, twins, strict=True)])
        if kind is object_state.Contents:
            array = value.array
            return [str(array.dtype), tuple(array.shape), self.digest(array)]
        if (constant := _constant(value)) is not None:
            return [constant]
        if value is twin:
            self._children.append(token := self.token_of(value))
            return [token]
        if id(value) in self._open:
            return []
        self._open.add(id(value))
        parts, other = self._take_apart(value, twin if type(twin) is kind else value)
        description = self._describe(tuple(parts[:2]), tuple(other[:2]))
        self._open.discard(id(value))
        return description


def _code(code: CodeType) -> tuple[Any, ...]:
    """What it does, but not where it was written."""
    constants = tuple(
        _code(one) if type(one) is CodeType else repr(sorted(map(repr, one)) if type(one) is frozenset else one)
        for one in code.co_consts
    )
    return code.co_code, constants, code.co_names, code.co_varnames


def _constant(value: Any) -> object:
    """A description of what cannot change, or is not ours to follow. None for anything else."""
    kind = type(value)
    if kind is list or kind is dict:
        return None
    if kind is pickle.PickleBuffer or kind is memoryview:
        return xxhash.xxh3_128_digest(value.raw() if kind is pickle.PickleBuffer else value.tobytes())
    if kind is CodeType:
        return _code(value)
    if issubclass(kind, ModuleType) or (
        kind is BuiltinFunctionType and type(value.__self__) in (ModuleType, type(None))
    ):
        return str(value.__name__)
    if issubclass(kind, FunctionType | type):
        return (
            None if definitions.is_definition(value) else f"{moved.stored_name(value.__module__)}:{value.__qualname__}"
        )
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(kind, numpy.number | numpy.bool_ | numpy.character):
        return (kind.__name__, value.tobytes())
    return None
