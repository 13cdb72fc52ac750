"""Walks the notebook's values, and fingerprints every object in them."""

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import xxhash

from .._serialize import definitions, global_names, memory
from .fingerprint import Fingerprinter, Node
from .notebook_objects import cached_digest, token_of, visible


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
        return cached_digest(array) if self._quiet else memory.digest(array)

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
    namespace, fingerprints = visible(), {}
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
        stored = ", ".join(f"Print(frame={frame}, state={state})" for frame, state in parts)  # as in sweep record 1
        fingerprints[name] = xxhash.xxh3_64_hexdigest(f"[{stored}]".encode())
    return fingerprints
