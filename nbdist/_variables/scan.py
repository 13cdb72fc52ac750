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
        """In a `quiet` period, the digests that earlier cells took of large arrays are trusted."""
        mapped_files.refresh()
        self.nodes: dict[int, ObjectNode] = {}
        self.objects: dict[int, Any] = {}
        self.digests: dict[int, int] = {}  # of the arrays among them that are on the CPU, by id
        self.blocks: list[int] = []
        self._graphs: dict[tuple[int, ...], tuple[set[int], set[int]]] = {}
        self._quiet = quiet

    def _fingerprinter(self) -> Fingerprinter:
        """Make a new one for each use. A stored one would form a cycle, which delays freeing the notebook's objects."""
        return Fingerprinter(self._token, self._digest, known_objects, _gather)

    def _token(self, value: object) -> int:
        token = token_of(value)
        self.objects[token] = value
        return token

    def _digest(self, array: Any) -> object:
        digest = cached_digest(array) if self._quiet else memory.checksum(array)
        if not memory.is_on_device(array):  # A rank may have the array on its CPU, and would hash it in another way.
            self.digests[id(array)] = digest
        return digest, memory.strides(array)

    def roots(self, value: Any) -> tuple[int, ...]:
        """Return the token of a value or, for a tuple, the tokens of its items. An atom or an import has none."""
        # A long container is searched for a block as it is fingerprinted. A short one may hold a large tree too.
        is_long = type(value) in (list, dict) and len(value) >= MANY
        if not is_long and blocks.is_plain(type(value)) and id(value) not in known_objects.members:
            _gather(blocks.contents([value]), spared={id(value)})
        return self._fingerprinter().roots(value)

    def tokens_in(self, value: Any) -> set[int]:
        """Return the tokens of a value and of all that it holds, short of classes."""
        tokens, _ = self.graph(self.roots(value))
        return tokens

    def graph(self, roots: Iterable[int]) -> tuple[set[int], set[int]]:
        """Return the roots with all that they hold, and apart from those, the classes at which the walk stopped.

        A class is a value of its own, or else two variables would overlap merely because they are of one class.
        """
        key = tuple(roots)
        if key not in self._graphs:
            self._graphs[key] = self._walk(key)
        return self._graphs[key]

    def _walk(self, roots: tuple[int, ...]) -> tuple[set[int], set[int]]:
        fingerprinter = self._fingerprinter()
        inside = set(roots)
        classes = set()
        pending = list(inside)
        while pending:
            token = pending.pop()
            if token not in self.nodes:
                self.nodes[token] = fingerprinter.node(self.objects[token])
                if type(self.objects[token]) is blocks.Block:
                    self.blocks.append(token)
            node = self.nodes[token]
            for child in node.in_frame + node.in_state:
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
    """Try to make a block of the untracked objects in and under `items`, and return whether there were enough."""
    block = blocks.gather(items, taken=(known_objects.members, known_objects.addresses(), spared))
    if block is None:
        return False
    token_of(block)
    return True
