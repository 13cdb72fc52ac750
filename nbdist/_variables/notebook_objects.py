"""The notebook's objects as every world sees them: their tokens, fingerprints and origins."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from types import FunctionType
from typing import Any

import xxhash

from .._compat import torch_values
from .._serialize import definitions, global_names, memory
from . import namespace
from .fingerprint import ATOMS, Fingerprinter, Node
from .tokens import TokenTable

# One registry serves all worlds: two would each keep the other's lists and dicts alive.
registry = TokenTable()
lock = threading.RLock()
_tokens = count(1)
runs = 0
deaths = 0  # grows whenever objects have died

_assignments: Counter[str] = Counter()
_snapshots: dict[str, dict[object, object]] = {}  # by name and identity: who gave the value
_digests: dict[int, tuple[object, int]] = {}  # of large arrays, by token
_quiet = False


def token_of(value: object) -> int:
    if not (tokens := registry.tokens(value)):
        registry.add(token := next(_tokens), value)
        return token
    return tokens[0]


@dataclass(frozen=True)
class _Atom:
    address: int
    value: object = field(compare=False)  # held, so that its address is not used again


def identity(value: object) -> object:
    """Equal for one object, and never for two."""
    return _Atom(id(value), value) if type(value) in ATOMS else token_of(value)


def sweep() -> None:
    global deaths
    registry.sweep()
    if dropped := registry.take_dropped():
        deaths += 1
        for token in dropped:
            _digests.pop(token, None)


def note_assignments(names: Iterable[str]) -> None:
    """The notebook assigned these names, though perhaps the objects that they had before, as in `step = 0`."""
    for name in names:
        _assignments[name] += 1
        _snapshots[name] = {key: source for key, source in _snapshots.get(name, {}).items() if isinstance(key, int)}


def note_snapshot(name: str, value: object, source: object, *, atoms: bool = True) -> None:
    """If the notebook binds `name` to `value`, it keeps a copy of the ranks' work, and assigns nothing new."""
    if not atoms and type(value) in ATOMS:  # `step = 0` may well be meant, though 0 was pulled
        return
    with lock:
        known = _snapshots.get(name, {}).items()
        _snapshots[name] = {key: old for key, old in known if isinstance(key, int) and registry.get(key) is not None}
        _snapshots[name][identity(value)] = source


def snapshot_source(name: str, key: object) -> object | None:
    return _snapshots.get(name, {}).get(key)


def count_run() -> None:
    global runs
    runs += 1


def suspend_quiet() -> None:
    """Trust no earlier hash for now, but keep them in case a distributed cell comes next."""
    global _quiet
    _quiet = False


def set_quiet(quiet: bool) -> None:
    """While no code of the user's runs in the notebook, a large array is hashed only once."""
    global _quiet
    _quiet = quiet
    if not quiet:
        _digests.clear()


@dataclass(frozen=True)
class Namespace:
    """The notebook's bindings at the moment a cell was asked for."""

    values: dict[str, Any]
    assignments: Counter[str]
    quiet: bool

    @classmethod
    def empty(cls) -> Namespace:
        return cls({}, Counter(), False)

    @classmethod
    def capture(cls) -> Namespace:
        return cls(namespace.visible(), _assignments.copy(), _quiet)


class TooLarge(BaseException):
    """Not an Exception, so that it passes through code that forgives unpicklable objects."""


class Scan:
    """The notebook's objects that one cell can reach, each fingerprinted once."""

    def __init__(self, quiet: bool, budget: float = float("inf")) -> None:
        self.nodes: dict[int, Node] = {}
        self.objects: dict[int, Any] = {}
        self._graphs: dict[tuple[int, ...], tuple[set[int], set[int]]] = {}
        self._quiet, self._budget = quiet, budget

    def _fingerprinter(self) -> Fingerprinter:
        """Not kept: the cycle would hold the notebook's objects until the next garbage collection."""
        return Fingerprinter(self._token, self._digest)

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise TooLarge

    def _token(self, value: object) -> int:
        self._spend(1000 + 10 * len(value) if type(value) is list or type(value) is dict else 1000)
        self.objects[token := token_of(value)] = value
        return token

    def _digest(self, array: Any) -> int:
        self._spend(array.nbytes)
        if not (self._quiet and array.nbytes >= memory.LARGE and (tokens := registry.tokens(array))):
            return memory.digest(array)
        state = (memory.Layout.of(array), memory.is_tensor(array) and torch_values.version(array))
        if _digests.get(tokens[0], (None,))[0] != state:
            _digests[tokens[0]] = (state, memory.digest(array))
        return _digests[tokens[0]][1]

    def roots(self, value: object) -> tuple[int, ...]:
        return self._fingerprinter().roots(value)

    def graph(self, roots: Iterable[int]) -> tuple[set[int], set[int]]:
        """All that the roots hold, short of other classes; and those classes, which are values of their own."""
        if (key := tuple(roots)) not in self._graphs:
            self._graphs[key] = self._walk(key)
        return self._graphs[key]

    def _walk(self, roots: tuple[int, ...]) -> tuple[set[int], set[int]]:
        inside, classes = set(roots), set()
        pending, fingerprinter = list(inside), self._fingerprinter()
        while pending:
            if (token := pending.pop()) not in self.nodes:
                self.nodes[token] = fingerprinter.node(self.objects[token])
            node = self.nodes[token]
            for child in (*node.in_frame, *node.in_state):
                if child in inside:
                    continue
                if issubclass(type(self.objects[child]), type):
                    classes.add(child)
                else:
                    inside.add(child)
                    pending.append(child)
        return inside, classes

    def digest(self, tokens: Iterable[int]) -> int:
        return hash(frozenset((token, self.nodes[token].fingerprint) for token in tokens))

    def scopes(self, tokens: Iterable[int]) -> Iterator[global_names.Scope]:
        """What the notebook's functions among these objects read."""
        for token in tokens:
            value = self.objects[token]
            if type(value) is FunctionType and value.__globals__ is definitions.main_namespace():
                yield global_names.of_code(value.__code__)


def lasting_fingerprints(function: Any) -> dict[str, str]:
    """Fingerprints of a function and of each notebook value that it reads, the same in every process."""
    namespace, fingerprints = Namespace.capture().values, {}
    # An importable function is otherwise known by its name alone.
    pending = [("fn", (function, getattr(function, "__code__", None)))]
    for name, root in pending:
        found: list[Any] = []
        numbers: dict[int, int] = {}

        def number(value: object, found: list[Any] = found, numbers: dict[int, int] = numbers) -> int:
            if id(value) not in numbers:
                numbers[id(value)] = len(found)
                found.append(value)
            return numbers[id(value)]

        fingerprinter = Fingerprinter(number)
        parts = [fingerprinter.node([root]).fingerprint]
        for value in found:  # grows meanwhile
            parts.append(fingerprinter.node(value).fingerprint)
            if type(value) is FunctionType and value.__globals__ is definitions.main_namespace():
                names = global_names.of_code(value.__code__).names & namespace.keys() - {known for known, _ in pending}
                pending += [(other, namespace[other]) for other in sorted(names)]
        fingerprints[name] = xxhash.xxh3_64_hexdigest(repr(parts).encode())
    return fingerprints
