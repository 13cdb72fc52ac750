"""Follows references from a rank's variables, to learn what a cell can read without naming it.

A model made on the ranks holds the notebook's class, whose methods read the notebook's globals. A trainer
made there holds the notebook's `cfg`. Both must be up to date before the cell runs.
"""

import gc
import logging
from collections.abc import Iterable, Iterator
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
    names = set(start.names)
    attributes: set[str] = set()
    tokens: set[int] = set()
    views: list[Any] = []
    seen = {id(namespace)}
    frontier = [namespace[name] for name in names if name in namespace] + list(map(table.get, start.tokens))
    while frontier:
        found: list[Any] = []
        ordinary = []
        frontier = blocks.of_kinds(frontier, lambda kind: kind not in ATOMS)
        if table.members:  # a member stands for its whole block
            codes = list(map(table.members.get, map(id, frontier)))
            frontier = [*compress(frontier, map(not_, codes)), *map(table.get, table.blocks_of(codes))]
        for value in frontier:
            kind = type(value)
            if id(value) in seen:
                continue
            seen.add(id(value))
            tokens.update(own := table.tokens(value))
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
                if value.__module__ == "__main__" or own or definitions.is_definition(value):
                    found += (*vars(value).values(), *value.__bases__)
            elif not issubclass(kind, _DEAD_ENDS):
                ordinary.append(value)
                if not own and memory.is_array(value):
                    views.append(value)
        frontier = found + gc.get_referents(*ordinary)
    return m.Traced(frozenset(names), frozenset(attributes), frozenset(tokens | _viewed(views, table)))


def held_by(values: Iterable[Any]) -> Iterator[Any]:
    """These and all the data that they hold, nearest first, in an order that ranks with alike values share."""
    frontier, seen = list(values), set[int]()
    while frontier:
        fresh = {id(value): value for value in frontier if id(value) not in seen}
        seen |= fresh.keys()
        yield from fresh.values()
        frontier = gc.get_referents(*blocks.of_kinds(list(fresh.values()), lambda kind: not issubclass(kind, _NO_DATA)))


def _viewed(views: list[Any], table: TokenTable) -> set[int]:
    """The notebook's arrays of which these are slices."""
    known = [(token, value) for token, value in table if memory.is_array(value)] if views else []
    if not known:
        return set()
    layouts = [memory.Layout.of(array) for array in (*(value for _, value in known), *views)]
    shared = [cluster for cluster in memory.clusters(layouts) if max(cluster) >= len(known)]
    return {known[index][0] for cluster in shared for index in cluster if index < len(known)}
