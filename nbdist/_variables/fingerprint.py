"""Fingerprints one object at a time, so that a change is found in the very object where it happened.

A hash of a variable's whole pickle would only say that something in it changed, and all of it would be sent again. Here
each mutable object has a fingerprint of its own, in which the objects that it holds appear as their tokens. Appending
to `cfg.layers` changes the fingerprint of that list, and not that of `cfg`.

To take a fingerprint, `object_state` takes the object apart, `_describe` turns the parts into nested atoms, and
`marshal` writes those for the hash. Sweep records store fingerprints (see `lasting.py`), so a description must stay the
same from release to release. This runs for every object that a cell can reach, so mind its speed.
"""

import logging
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

_log = logging.getLogger(__name__)

MANY = 100  # A container with this many items is worth a search for a block.
_MARSHAL_VERSION = 2  # It writes equal values alike, however they are shared. Later versions do not.
# These frames have nothing in them to hash.
_CONTAINER_FRAME = 1
_BLOCK_FRAME = 2


class Fingerprint(NamedTuple):
    frame: int  # a hash of what is fixed when the object is made
    state: int  # a hash of what can be replaced in place


class ObjectNode(NamedTuple):
    """One object in the graph of a value."""

    fingerprint: Fingerprint
    in_frame: tuple[int, ...]  # the tokens of the objects that its frame holds
    in_state: tuple[int, ...]  # the tokens of the objects that its state holds
    length: int = 0  # of its longest part, which tells how long fingerprinting it takes
    extent: tuple[int, int] | None = None  # of an array's memory

    @property
    def children(self) -> tuple[int, ...]:
        return self.in_frame + self.in_state


@dataclass
class Fingerprinter:
    """Its callbacks let the notebook, a rank and a sweep each name objects and hash arrays in their own way.

    An object's `__getstate__` or `__reduce__` may build new lists and dicts on each call. Giving those tokens would
    make the object look changed every time. So such an object is taken apart twice, and the private methods take each
    `value` along with its counterpart `again` from the second time. What is the same object both times gets a token.
    Anything else is a temporary, and is described by its contents.
    """

    token_of: Callable[[Any], int]  # names each object that has an identity of its own
    digest: Callable[[Any], object]  # describes an array's elements
    table: TokenTable = field(default_factory=TokenTable)  # knows the members of blocks
    gather: Callable[[Sequence[Any]], bool] = lambda items: False  # may make a new block of what these hold
    gradients: bool = True  # whether a tensor's gradient is part of its state
    _longest: int = 0

    def node(self, value: Any) -> ObjectNode:
        try:
            kind = type(value)
            if kind is not list and kind is not dict:
                return self._block_node(value) if kind is Block else self._general_node(value)
            # Lists and dicts are most of the objects in a large value, so they take this short way.
            items = [*value, *value.values()] if kind is dict else value
            if len(items) < MANY:
                items = tuple(items)
                state, in_state = self._hash(items, items)
            else:
                state, in_state = self._hash_many(items)
            return ObjectNode(Fingerprint(_CONTAINER_FRAME, state), (), in_state, len(items))
        except Exception:  # It cannot be pickled either, and that error will name the cause.
            _log.debug("An instance of %s could not be fingerprinted.", type(value), exc_info=True)
            return ObjectNode(Fingerprint(0, 0), (), ())

    def roots(self, value: Any) -> tuple[int, ...]:
        """Return the token of `value` itself or, if it is a tuple, the tokens of what it holds."""
        _, tokens = self._hash(value, value)
        return tokens

    def _block_node(self, block: Block) -> ObjectNode:
        block.refresh()
        fingerprint = Fingerprint(_BLOCK_FRAME, int.from_bytes(block.version, "big"))
        length = len(block.members) + len(block.externals)
        return ObjectNode(fingerprint, in_frame=(), in_state=self.roots(block.externals), length=length)

    def _general_node(self, value: Any) -> ObjectNode:
        parts, again = self._take_apart_twice(value, value)
        extent = None
        if parts.state and type(parts.state[0]) is object_state.Contents:
            extent = memory.extent(value)
        self._longest = 0
        frame, in_frame = self._hash(parts.frame, again.frame)
        state, in_state = self._hash(parts.state, again.state)
        return ObjectNode(Fingerprint(frame, state), in_frame, in_state, self._longest, extent)

    def _hash(self, value: Any, again: Any) -> tuple[int, tuple[int, ...]]:
        """Return the hash of a value's description, and the tokens that occur in it."""
        self._children: list[int] = []
        self._open: set[int] = set()  # the ids of the temporaries that are being described, to stop at a cycle
        description = marshal.dumps(self._describe(value, again), _MARSHAL_VERSION)
        return xxhash.xxh3_128_intdigest(description), tuple(self._children)

    def _hash_many(self, items: list[Any]) -> tuple[int, tuple[int, ...]]:
        """Like `_hash`, for a long container. Where it can, it avoids a loop in Python over the items."""
        if self.table.block_of_run(items) is not None:
            run = (None, items[0], len(items))  # Consecutive members of a block are known by the first and the count.
            return self._hash(run, run)
        if ATOMS.issuperset(map(type, items)):
            return xxhash.xxh3_128_intdigest(marshal.dumps(items, _MARSHAL_VERSION)), ()
        codes = list(map(self.table.members.get, map(id, items)))  # It has None for an item that is in no block.
        loose = tuple(compress(items, map(not_, codes)))
        if loose and self.gather(loose):
            return self._hash_many(items)
        if len(loose) == len(items):
            return self._hash(loose, loose)
        blocks = tuple(map(self.table.get, self.table.blocks_of(codes)))
        mixture = (marshal.dumps(codes, _MARSHAL_VERSION), blocks, loose)
        return self._hash(mixture, mixture)

    def _take_apart_twice(self, value: Any, again: Any) -> tuple[object_state.Parts, object_state.Parts]:
        """The second time is skipped where it could not give other objects."""
        parts = object_state.take_apart(value, self.gradients)
        if parts.computed or again is not value:
            return parts, object_state.take_apart(again, self.gradients)
        return parts, parts

    def _describe(self, value: Any, again: Any) -> Any:
        """Return something that `marshal` can write, and collect the tokens in it in `_children`.

        Whatever stands for another thing is wrapped in a list, so that a token cannot be taken for a number.
        """
        kind = type(value)
        if kind in ATOMS:
            return value
        member_code = self.table.members.get(id(value))
        if member_code is not None:
            self._children += [self.token_of(self.table.get(token)) for token in self.table.blocks_of([member_code])]
            return [member_code]
        if kind is tuple or kind is frozenset:
            self._longest = max(self._longest, len(value))
            if ATOMS.issuperset(map(type, value)):
                return value
            if type(again) is not kind or len(again) != len(value):
                again = value
            pairs = zip(value, again, strict=True)
            # Testing for atoms here saves a call for each.
            return tuple([item if type(item) in ATOMS else self._describe(item, other) for item, other in pairs])
        if kind is object_state.Contents:
            array = value.array
            return [str(array.dtype), tuple(array.shape), self.digest(array)]
        constant = _describe_constant(value)
        if constant is not None:
            return [constant]
        if value is again:
            token = self.token_of(value)
            self._children.append(token)
            return [token]

        # What remains is a temporary.
        if id(value) in self._open:
            return []
        self._open.add(id(value))
        parts, other_parts = self._take_apart_twice(value, again if type(again) is kind else value)
        description = self._describe((parts.frame, parts.state), (other_parts.frame, other_parts.state))
        self._open.discard(id(value))
        return description


def _describe_code(code: CodeType) -> tuple[Any, ...]:
    """Describe what the code does, but not where it was written."""
    constants: list[object] = []
    for constant in code.co_consts:
        if type(constant) is CodeType:
            constants.append(_describe_code(constant))
        elif type(constant) is frozenset:  # Its order differs between processes.
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    return code.co_code, tuple(constants), code.co_names, code.co_varnames


def _describe_constant(value: Any) -> object:
    """Describe what cannot change, or what every process imports for itself. Return None for anything else."""
    kind = type(value)
    if kind is list or kind is dict:
        return None
    if kind is pickle.PickleBuffer:
        return xxhash.xxh3_128_digest(value.raw())
    if kind is memoryview:
        return xxhash.xxh3_128_digest(value.tobytes())
    if kind is CodeType:
        return _describe_code(value)
    if issubclass(kind, ModuleType):
        return str(value.__name__)
    if kind is BuiltinFunctionType and type(value.__self__) in (ModuleType, type(None)):
        return str(value.__name__)
    if issubclass(kind, FunctionType | type):
        if definitions.is_definition(value):
            return None
        return f"{moved.stored_name(value.__module__)}:{value.__qualname__}"
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(kind, numpy.number | numpy.bool_ | numpy.character):
        return (kind.__name__, value.tobytes())
    return None
