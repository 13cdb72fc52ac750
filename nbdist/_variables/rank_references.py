"""Follows references from a rank's variables, to learn what a cell can read without naming it.

A model made on the ranks holds the notebook's class, whose methods read the notebook's globals. A trainer
made there holds the notebook's `cfg`. Both must be up to date before the cell runs.
"""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from operator import not_
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from .._protocol import messages as m
from .._serialize import definitions, global_names, memory
from . import blocks
from .blocks import ATOMS
from .tokens import TokenTable

# These lead to the whole interpreter.
_DEAD_ENDS = (ModuleType, FrameType, CodeType, logging.Logger, InteractiveShell, TokenTable)
_NO_DATA = (*_DEAD_ENDS, type, FunctionType)


def trace(start: m.Trace, namespace: dict[str, Any], table: TokenTable) -> m.Traced:
    """Return the globals, attribute names and objects of the table that code can reach from the start.

    The walk goes one layer at a time, so that a single call of `gc.get_referents` expands all ordinary objects.
    """
    names = set(start.names)
    attributes: set[str] = set()
    tokens: set[int] = set()
    untracked_arrays: list[Any] = []
    seen = {id(namespace)}
    frontier = [namespace[name] for name in names if name in namespace] + list(map(table.get, start.tokens))
    while frontier:
        found: list[Any] = []
        ordinary = []
        for value in _worth_following(frontier, table):
            if id(value) in seen:
                continue
            seen.add(id(value))
            kind = type(value)
            own_tokens = table.tokens(value)
            tokens.update(own_tokens)
            if kind is blocks.Block:
                found += value.current_externals()
            elif kind is list and (block := table.block_of_run(value)) is not None:
                found.append(block)
            elif kind is FunctionType:
                found += (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
                if value.__globals__ is namespace:
                    scope = global_names.of_code(value.__code__)
                    attributes |= scope.attributes
                    found += [namespace[name] for name in scope.names - names if name in namespace]
                    names |= scope.names
            elif issubclass(kind, type):
                if value.__module__ == "__main__" or own_tokens or definitions.is_definition(value):
                    found += (*vars(value).values(), *value.__bases__)
            elif not issubclass(kind, _DEAD_ENDS):
                ordinary.append(value)
                if not own_tokens and memory.is_array(value):
                    untracked_arrays.append(value)
        frontier = found + gc.get_referents(*ordinary)
    tokens |= _viewed(untracked_arrays, table)
    return m.Traced(names=frozenset(names), attributes=frozenset(attributes), tokens=frozenset(tokens))


def _worth_following(objects: list[Any], table: TokenTable) -> list[Any]:
    """Leave out the atoms, and put each block in the place of its members. The loops run in C."""
    objects = blocks.of_kinds(objects, lambda kind: kind not in ATOMS)
    if not table.members:
        return objects
    codes = list(map(table.members.get, map(id, objects)))
    outside_blocks = compress(objects, map(not_, codes))
    return [*outside_blocks, *map(table.get, table.blocks_of(codes))]


def is_data(kind: type) -> bool:
    return not issubclass(kind, _NO_DATA)


def held_by(values: Iterable[Any], parts_of: Callable[..., list[Any]] = gc.get_referents) -> Iterator[Any]:
    """Yield these values and all the data that they hold, nearest first. Ranks with alike values agree on the order.

    `parts_of` is called with a whole layer of objects, and returns the next.
    """
    frontier = list(values)
    seen: dict[int, Any] = {}  # This keeps the objects alive, so that no id is used twice.
    while frontier:
        fresh = {id(value): value for value in frontier if id(value) not in seen}
        seen |= fresh
        yield from fresh.values()
        frontier = parts_of(*blocks.of_kinds(list(fresh.values()), is_data))


def _viewed(views: list[Any], table: TokenTable) -> set[int]:
    """Return the tokens of the notebook's arrays of which these are slices."""
    if not views:
        return set()
    arrays = {token: value for token, value in table if memory.is_array(value)}
    if not arrays:
        return set()
    tokens = list(arrays)
    layouts = list(map(memory.Layout.of, arrays.values()))
    return {tokens[index] for index in memory.clustered_with(layouts, list(map(memory.Layout.of, views)))}
