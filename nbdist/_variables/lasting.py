"""Fingerprints that are the same in every process and release, for a sweep's records."""

from types import FunctionType
from typing import Any, NamedTuple

import xxhash

from .._serialize import definitions, global_names, memory
from .fingerprint import Fingerprinter
from .notebook_objects import visible


class Lasting(NamedTuple):
    """By name. The layouts stand apart, since a record need not have them."""

    prints: dict[str, str]
    layouts: dict[str, str]

    def differing(self, stored: dict[str, Any]) -> set[str]:
        odd = (self.prints.items() ^ stored["prints"].items()) | (
            self.layouts.items() ^ stored.get("layouts", self.layouts).items()
        )
        return {name for name, _ in odd}


def of(function: Any) -> Lasting:
    """Of a function and of each notebook value that it reads."""
    namespace, lasting = visible(), Lasting({}, {})
    # An importable function is otherwise known by its name alone.
    pending = [("fn", (function, getattr(function, "__code__", None)))]
    for name, root in pending:
        lasting.prints[name], lasting.layouts[name], inside = _fingerprint(root)
        for value in inside:
            if type(value) is FunctionType and value.__globals__ is definitions.main_namespace():
                names = global_names.of_code(value.__code__).names & namespace.keys() - {known for known, _ in pending}
                pending += [(other, namespace[other]) for other in sorted(names)]
    return lasting


def _fingerprint(root: object) -> tuple[str, str, list[Any]]:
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
