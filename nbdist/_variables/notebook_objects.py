"""The notebook's objects as every world sees them: their names, tokens and origins."""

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
runs = 0
deaths = 0  # grows whenever objects have died

assignments: Counter[str] = Counter()
_pulled: dict[str, dict[object, object]] = {}  # by name and identity: who gave the value
_digests: dict[int, tuple[object, int]] = {}  # of large arrays, by token
_quiet = False
_quiet_period = 1  # counts the stretches of time in which no code of the user's ran


def token_of(value: object) -> int:
    if not (tokens := known_objects.tokens(value)):
        known_objects.add(token := next(_tokens), value)
        return token
    return tokens[0]


@dataclass(frozen=True)
class _Atom:
    address: int
    value: object = field(compare=False)  # held, so that its address is not used again


def identity(value: object) -> object:
    """Equal for one object, and never for two. It keeps only a small value alive."""
    return _Atom(id(value), value) if _is_small_atom(value) else token_of(value)


def _is_small_atom(value: object) -> bool:
    return type(value) in ATOMS and sys.getsizeof(value) < 4096


def sweep() -> None:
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
        _pulled[name] = {key: source for key, source in _pulled.get(name, {}).items() if isinstance(key, int)}


def note_pulled(name: str, value: object, source: object, *, atoms: bool = True) -> None:
    """If the notebook binds `name` to `value`, it keeps a copy of the ranks' work, and assigns nothing new."""
    global _quiet_period
    _quiet_period += 1  # a function on the ranks may read the name
    if not atoms and _is_small_atom(value):  # `step = 0` may well be meant, though 0 was pulled
        return
    with lock:
        known = _pulled.get(name, {}).items()
        _pulled[name] = {key: old for key, old in known if isinstance(key, int) and known_objects.get(key) is not None}
        _pulled[name][identity(value)] = source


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
    """While no code of the user's runs in the notebook, a value is checked only once."""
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
        return cls(values, assignments.copy(), quiet_period, settings.capture(), patches.imports())


def visible() -> dict[str, Any]:
    """Without `In`, `Out`, `exit` and the like, unless the user has assigned those."""
    hidden = getattr(get_ipython(), "user_ns_hidden", {})
    values = definitions.main_namespace().copy()  # which has an entry for each cell that has run
    shown = compress(values.items(), map(is_not, values.values(), map(hidden.get, values, repeat(values))))
    return {name: value for name, value in shown if name not in _PYTHONS}


def cached_digest(array: Any) -> int:
    """For a quiet notebook, in which only a background thread can have written to the array."""
    if array.nbytes < memory.LARGE or not (tokens := known_objects.tokens(array)):
        return memory.digest(array)
    state = (memory.Layout.of(array), memory.is_tensor(array) and torch_values.version(array))
    if _digests.get(tokens[0], (None,))[0] != state:
        _digests[tokens[0]] = (state, memory.digest(array))
    return _digests[tokens[0]][1]
