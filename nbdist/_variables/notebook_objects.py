"""The notebook's objects as every world sees them: their names, their tokens, and which of them were pulled.

A *quiet period* is a stretch of time in which no code of the user's runs in the notebook, as in a series of distributed
cells. Nothing can change in the notebook then, so each value is checked only once. The periods are numbered from 1.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress, count, repeat
from operator import is_not
from typing import Any

from IPython.core.getipython import get_ipython

from .._compat import torch_values
from .._environment import settings
from .._serialize import definitions, memory
from . import patches, reassignments
from .blocks import ATOMS
from .tokens import TokenTable

_PYTHONS = {"__name__", "__doc__", "__package__", "__loader__", "__spec__", "__builtins__", "__annotations__"}
# One table serves all worlds: two would each keep the other's lists and dicts alive.
known_objects = TokenTable()
lock = threading.RLock()
_tokens = count(1)
runs = 0  # counts what was run on ranks, in all worlds
deaths = 0  # grows whenever objects have died

assignments: Counter[str] = Counter()  # how often the notebook has assigned each name
_pulled: dict[str, dict[object, object]] = {}  # by name and `identity`, the `Ledger.source` that the value came from
_digests: dict[int, tuple[object, int]] = {}  # of large arrays, by token
_quiet = False
_quiet_period = 1


def token_of(value: object) -> int:
    """Return the object's token, which it gets now if it has none."""
    tokens = known_objects.tokens(value)
    if tokens:
        return tokens[0]
    token = next(_tokens)
    known_objects.add(token, value)
    return token


@dataclass(frozen=True)
class _Atom:
    address: int
    value: object = field(compare=False)  # held, so that its address is not used again


def identity(value: object) -> object:
    """Return a key for this very object. Unlike an id, it is never used again. It keeps nothing large alive."""
    return _Atom(id(value), value) if _is_small_atom(value) else token_of(value)


def _is_small_atom(value: object) -> bool:
    return type(value) in ATOMS and sys.getsizeof(value) < 4096


def sweep() -> None:
    """Let go of the objects that the notebook no longer holds."""
    global deaths
    known_objects.sweep()
    if dropped := known_objects.take_dropped():
        deaths += 1
        for token in dropped:
            _digests.pop(token, None)


def note_assignments(names: Iterable[str]) -> None:
    """The notebook assigned these names, though perhaps the objects that they had before, as in `step = 0`."""
    for name in names:
        assignments[name] += 1
        # Pulled atoms are forgotten, since the user may have assigned an equal one. Only a token is an int.
        _pulled[name] = {key: source for key, source in _pulled.get(name, {}).items() if isinstance(key, int)}


def note_pulled(name: str, value: object, source: object, *, atoms: bool = True) -> None:
    """Note that binding `name` to `value` only keeps a copy of the ranks' work, and is no new assignment."""
    global _quiet_period
    _quiet_period += 1  # A function on the ranks may read the name, so earlier checks no longer hold.
    if not atoms and _is_small_atom(value):  # The user may well mean `step = 0`, though 0 was pulled.
        return
    with lock:
        sources: dict[object, object] = {}
        for key, earlier_source in _pulled.get(name, {}).items():
            if isinstance(key, int) and known_objects.get(key) is not None:
                sources[key] = earlier_source
        sources[identity(value)] = source
        _pulled[name] = sources


def pulled_from(name: str, key: object) -> object | None:
    return _pulled.get(name, {}).get(key)


def count_run() -> None:
    global runs
    runs += 1


def suspend_quiet() -> None:
    """Trust no earlier hash for now, but keep them in case a distributed cell comes next."""
    global _quiet
    _quiet = False


def set_quiet(quiet: bool) -> None:
    """Go on with the quiet period, or end it because code of the user's is about to run."""
    global _quiet, _quiet_period
    _quiet = quiet
    if not quiet:
        _quiet_period += 1
        _digests.clear()


@dataclass(frozen=True)
class Namespace:
    """The notebook's variables at the moment a cell was asked for."""

    values: dict[str, Any] = field(default_factory=dict)
    assignments: Counter[str] = field(default_factory=Counter)
    quiet: int = 0  # the number of the quiet period, or 0 if code of the user's may have run
    settings: dict[str, bytes] = field(default_factory=dict)
    imports: tuple[tuple[str, str], ...] = ()  # see `patches.imports`

    @classmethod
    def capture(cls) -> Namespace:
        quiet_period = _quiet_period if _quiet else 0
        values = visible() | patches.variables(quiet_period)
        if not _quiet:
            note_assignments(name for name in reassignments.since_last_call() if type(values.get(name, ())) in ATOMS)
        return cls(
            values=values,
            assignments=assignments.copy(),
            quiet=quiet_period,
            settings=settings.capture(),
            imports=patches.imports(),
        )


def visible() -> dict[str, Any]:
    """Return the notebook's variables, without `In`, `Out`, `exit` and the like, unless the user has assigned those."""
    hidden = getattr(get_ipython(), "user_ns_hidden", {})
    values = definitions.main_namespace().copy()
    # The namespace has a hidden entry for each cell that has run, so these loops run in C.
    hidden_values = map(hidden.get, values, repeat(values))  # The default is merely something that no variable is.
    shown = compress(values.items(), map(is_not, values.values(), hidden_values))
    return {name: value for name, value in shown if name not in _PYTHONS}


def cached_digest(array: Any) -> int:
    """Hash a large array only once in a quiet period, unless its layout or torch's version counter shows a change."""
    if array.nbytes < memory.LARGE:
        return memory.checksum(array)
    tokens = known_objects.tokens(array)
    if not tokens:
        return memory.checksum(array)
    token = tokens[0]
    state = (memory.Layout.of(array), memory.is_tensor(array) and torch_values.version(array))
    if token not in _digests or _digests[token][0] != state:
        _digests[token] = (state, memory.checksum(array))
    return _digests[token][1]
