"""Notices which of the notebook's objects a rank has changed in place.

A cell waits for that only if it is quick. The rest is checked while the rank idles.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

from .._protocol import messages as m
from .._serialize import memory
from .fingerprint import Fingerprinter, ObjectNode
from .tokens import TokenTable

# In the time that a small list takes.
_QUICK, _GLANCE = 12_000, 400


class Changes:
    def __init__(self, twins: TokenTable) -> None:
        self._twins = twins
        # What unpickling made that has no twin, such as a list that `__setstate__` copied. It counts with its holder.
        self._parts, self._part_tokens = TokenTable(), count(-1, -1)
        self._arrived: dict[int, ObjectNode] = {}
        self._mapped: dict[int, tuple[memory.Layout, int]] = {}  # large arrays, with their digests as they arrived
        self._costs: dict[int, int] = {}
        self.unchecked: dict[int, int] = {}  # with their costs
        self._quiet, self._watched = 0, dict[int, int]()
        # A backward pass is no change to the notebook's weights.
        self._fingerprinter = Fingerprinter(self._token, self._digest, twins, gradients=False)

    def _token(self, value: object) -> int:
        tokens = self._twins.tokens(value) or self._parts.tokens(value)
        return tokens[0] if tokens else 0

    def _digest(self, array: Any) -> object:
        layout, digest = self._mapped.get(self._token(array), (None, 0))
        if layout is None or layout != memory.Layout.of(array) or not memory.is_unwritten(layout):
            digest = memory.checksum(array)
        return digest, memory.strides(array)

    def start_from(self, objects: Iterable[tuple[int, Any]], digests: Mapping[int, int]) -> None:
        """Take these objects as they are now for unchanged."""
        pending, seen = list(objects), set[int]()

        def token_of(value: object) -> int:
            if not (token := self._token(value)):
                self._parts.add(token := next(self._part_tokens), value)
            if token < 0 and token not in seen:
                seen.add(token)
                pending.append((token, value))
            return token

        self._mapped |= {token: (memory.Layout.of(self._twins.get(token)), digest) for token, digest in digests.items()}
        fingerprinter = Fingerprinter(token_of, self._digest, self._twins, gradients=False)
        for token, value in pending:
            node = self._arrived[token] = fingerprinter.node(value)
            self._costs[token] = (
                1 + node.length // 8 + (3 + (node.extent[1] - node.extent[0]) // 50_000 if node.extent else 0)
            )

    def after_cell(self, preamble: m.Preamble) -> m.Edits:
        """Where all would take long, a glance still finds the likes of a model that was trained."""
        if not preamble.quiet or preamble.quiet != self._quiet:
            self._quiet, self._watched = preamble.quiet, {}
        self._watched |= (watched := {token: self._costs.get(token, 0) for token in preamble.watch})
        self.unchecked |= self._watched if preamble.watch_again else watched
        if sum(self.unchecked.values()) <= _QUICK:
            return self.check(list(self.unchecked))
        return self.check(list(islice((token for token, cost in watched.items() if cost <= _GLANCE), 50)))

    def unreported(self, running: m.Preamble | None) -> frozenset[int]:
        watched = (*running.watch, *(self._watched if running.watch_again else ())) if running else ()
        return self.among({*self.unchecked, *watched})[0]

    def take_as_changed(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            node = self._arrived[token]
            self._arrived[token] = node._replace(fingerprint=node.fingerprint._replace(state=-1))

    def check(self, tokens: Iterable[int]) -> m.Edits:
        changed: set[int] = set()
        for token in tokens:
            del self.unchecked[token]
            if self.among([token])[0]:
                changed.add(token)
                self._watched.pop(token, None)
        return m.Edits(frozenset(changed), complete=not self.unchecked)

    def among(self, tokens: Iterable[int]) -> tuple[frozenset[int], frozenset[int]]:
        """Those that have changed, and of them, those whose frame has."""
        changed, reframed = set(), set()
        for token in tokens:
            if (value := self._twins.get(token)) is not None:
                now, then = self._fingerprinter.node(value), self._arrived[token]
                if now.fingerprint != then.fingerprint or self._has_changed_part(then.in_state):
                    changed.add(token)
                if now.fingerprint.frame != then.fingerprint.frame or self._has_changed_part(then.in_frame):
                    changed.add(token)
                    reframed.add(token)
        return frozenset(changed), frozenset(reframed)

    def agreeing(self, fingerprints: Mapping[int, tuple[int, int]]) -> frozenset[int]:
        return frozenset(
            t
            for t, theirs in fingerprints.items()
            if self._fingerprinter.node(self._twins.get(t)).fingerprint == theirs
        )

    def _has_changed_part(self, children: tuple[int, ...]) -> bool:
        pending, seen = [child for child in children if child < 0], set()
        for token in pending:
            if token not in seen and (part := self._parts.get(token)) is not None:
                seen.add(token)
                if self._fingerprinter.node(part).fingerprint != (then := self._arrived[token]).fingerprint:
                    return True
                pending += [child for child in (*then.in_frame, *then.in_state) if child < 0]
        return False

    @contextmanager
    def retiring(self, tokens: set[int]) -> Iterator[None]:
        """Around the loss of these tokens, which is no change to what holds their objects."""
        nodes = self._arrived.items() if tokens else ()
        holders = {token for token, node in nodes if not tokens.isdisjoint(node.in_frame + node.in_state)} - tokens
        intact = holders - self.among(holders)[0] - {token for token in holders if self._has_changed_part((token,))}
        yield
        alive = [(token, (self._twins if token > 0 else self._parts).get(token)) for token in intact]
        self.start_from([(token, value) for token, value in alive if value is not None], {})

    def forget(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._arrived.pop(token, None)
            self._mapped.pop(token, None)
            self._costs.pop(token, None)

    def sweep(self) -> None:
        self._parts.sweep()
        self.forget(self._parts.take_dropped())
