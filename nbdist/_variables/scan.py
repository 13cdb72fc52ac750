"""Walks the notebook's values, and fingerprints every object in them."""

from collections.abc import Container, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

from .._serialize import definitions, global_names, mapped_files, memory
from . import blocks
from .fingerprint import MANY, Fingerprinter, ObjectNode
from .notebook_objects import cached_digest, known_objects, token_of


class Scan:
    """The notebook's objects that one cell can reach, each fingerprinted once."""

    def __init__(self, quiet: bool) -> None:
        mapped_files.refresh()
        self.nodes: dict[int, ObjectNode] = {}
        self.objects: dict[int, Any] = {}
        self.digests: dict[int, int] = {}  # of the arrays among them, by id
        self.blocks: list[int] = []
        self._graphs: dict[tuple[int, ...], tuple[set[int], set[int]]] = {}
        self._quiet = quiet

    def _fingerprinter(self) -> Fingerprinter:
        """Not kept: the cycle would hold the notebook's objects until the next garbage collection."""
        return Fingerprinter(self._token, self._digest, known_objects, _gather)

    def _token(self, value: object) -> int:
        self.objects[token := token_of(value)] = value
        return token

    def _digest(self, array: Any) -> object:
        digest = self.digests[id(array)] = cached_digest(array) if self._quiet else memory.digest(array)
        return digest, memory.strides(array)

    def roots(self, value: Any) -> tuple[int, ...]:
        few = type(value) not in (list, dict) or len(value) < MANY  # or else its fingerprint does the search
        if few and blocks.is_plain(type(value)) and id(value) not in known_objects.members:
            _gather(blocks.contents([value]), {id(value)})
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
                self.blocks += [token] * (type(self.objects[token]) is blocks.Block)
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


def _gather(items: Sequence[Any], spared: Container[int] = ()) -> bool:
    if (block := blocks.gather(items, (known_objects.members, known_objects.addresses(), spared))) is not None:
        token_of(block)
    return block is not None
