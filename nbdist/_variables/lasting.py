"""Fingerprints that are the same in every process and release, for a sweep's records."""

from types import FunctionType
from typing import Any, NamedTuple

import xxhash

from .._serialize import definitions, global_names, memory
from .fingerprint import Fingerprinter
from .notebook_objects import visible


class Lasting(NamedTuple):
    """Hashes by variable name. Those of the arrays' strides stand apart, since older records lack them."""

    prints: dict[str, str]
    layouts: dict[str, str]

    def differing(self, stored: dict[str, Any]) -> set[str]:
        """Return the names in which a sweep's record differs from this."""
        odd_prints = self.prints.items() ^ stored["prints"].items()
        odd_layouts = self.layouts.items() ^ stored.get("layouts", self.layouts).items()
        return {name for name, _ in odd_prints | odd_layouts}


def of(function: Any) -> Lasting:
    """Fingerprint a function, and each of the notebook's variables that it reads."""
    namespace = visible()
    lasting = Lasting(prints={}, layouts={})
    # An importable function is otherwise known by its name alone.
    pending = [("fn", (function, getattr(function, "__code__", None)))]
    for name, root in pending:
        lasting.prints[name], lasting.layouts[name], inside = _fingerprint(root)
        for value in inside:
            if type(value) is FunctionType and value.__globals__ is definitions.main_namespace():
                read = global_names.of_code(value.__code__).names & namespace.keys()
                new = read - {known for known, _ in pending}
                pending += [(other, namespace[other]) for other in sorted(new)]
    return lasting


def _fingerprint(root: object) -> tuple[str, str, list[Any]]:
    """Return a hash of the value, a hash of its arrays' strides, and the objects in it.

    Tokens differ between processes, so the objects are numbered in the order in which they are met.
    """
    found: list[Any] = []
    numbers: dict[int, int] = {}
    strides = []

    def number(value: object) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(found)
            found.append(value)
        return numbers[id(value)]

    def digest(array: Any) -> int:
        strides.append(memory.strides(array))
        return memory.digest(array)

    fingerprinter = Fingerprinter(number, digest)
    parts = [fingerprinter.node([root]).fingerprint]
    parts += [fingerprinter.node(value).fingerprint for value in found]  # which grows meanwhile
    stored = ", ".join(f"Print(frame={frame}, state={state})" for frame, state in parts)  # as sweep record 1 has it
    return xxhash.xxh3_64_hexdigest(f"[{stored}]".encode()), xxhash.xxh3_64_hexdigest(repr(strides).encode()), found
