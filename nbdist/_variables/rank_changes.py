"""Notices which of the notebook's objects a rank has changed in place.

Python gives no notice of `weights += 1`. So each twin is fingerprinted as it arrives, and again after a cell that could
reach it. The notebook needs the answer to tell a conflict, to warn that its own copy is stale, and to know what is lost
if the rank dies.

Hashing a large dataset after every cell would make every cell slow. So a cell waits for the check only if that is
quick. Otherwise the objects stay `unchecked`, and are checked while the rank idles, or when somebody asks about them.

Unpickling can make objects that have no twin in the notebook, such as a list that `__setstate__` copied. These are
called *parts* here. They get negative tokens, and a change to one counts as a change to the twin that holds it.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

from .._protocol import messages as m
from .._serialize import memory
from .fingerprint import Fingerprinter, ObjectNode
from .tokens import TokenTable

# Costs are estimates of time, and 1 is the time that it takes to fingerprint a small list.
_QUICK = 12_000  # A cell waits for a check that costs no more than this in all.
_SAMPLE_SIZE = 50  # If it costs more, the cell waits for this many objects,
_SAMPLE_COST = 400  # of which none costs more than this.


def _cost(node: ObjectNode) -> int:
    cost = 1 + node.length // 8
    if node.extent:
        start, end = node.extent
        cost += 3 + (end - start) // 50_000
    return cost


class Changes:
    def __init__(self, twins: TokenTable) -> None:
        self._twins = twins
        self._parts = TokenTable()
        self._part_tokens = count(-1, -1)
        self._arrived: dict[int, ObjectNode] = {}  # each twin and part, as it was when it arrived
        self._mapped: dict[int, tuple[memory.Layout, int]] = {}  # large arrays, with their digests as they arrived
        self._costs: dict[int, int] = {}
        self.unchecked: dict[int, int] = {}  # the twins that a cell may have changed, with their costs
        self._quiet = 0  # the quiet period of the last cell
        self._watched: dict[int, int] = {}  # the twins that the cells of that period could reach, with their costs
        # Gradients are left out, since a backward pass is no change to the notebook's weights.
        self._fingerprinter = Fingerprinter(self._token, self._digest, twins, gradients=False)

    def _token(self, value: object) -> int:
        """Return 0 for an object that the rank has made since."""
        tokens = self._twins.tokens(value) or self._parts.tokens(value)
        return tokens[0] if tokens else 0

    def _digest(self, array: Any) -> object:
        """A large array is mapped from its shipment's file. It need not be read while none of its pages is written."""
        layout, digest = self._mapped.get(self._token(array), (None, 0))
        if layout is None or layout != memory.Layout.of(array) or not memory.is_unwritten(layout):
            digest = memory.checksum(array)
        return digest, memory.strides(array)

    def start_from(self, objects: Iterable[tuple[int, Any]], digests: Mapping[int, int]) -> None:
        """Take these objects, as they are now, for unchanged. `digests` are the notebook's, of large arrays."""
        pending = list(objects)
        seen_parts: set[int] = set()

        def token_of(value: object) -> int:
            token = self._token(value)
            if not token:
                token = next(self._part_tokens)
                self._parts.add(token, value)
            if token < 0 and token not in seen_parts:
                seen_parts.add(token)
                pending.append((token, value))
            return token

        for token, digest in digests.items():
            self._mapped[token] = (memory.Layout.of(self._twins.get(token)), digest)
        fingerprinter = Fingerprinter(token_of, self._digest, self._twins, gradients=False)
        for token, value in pending:  # The list grows as parts turn up.
            node = fingerprinter.node(value)
            self._arrived[token] = node
            self._costs[token] = _cost(node)

    def after_cell(self, preamble: m.Preamble) -> m.Edits:
        """Check all that is unchecked if that is quick, and otherwise a sample.

        A sample is enough to notice a model that was trained, since nearly all its tensors have changed.
        """
        if not preamble.quiet or preamble.quiet != self._quiet:
            self._quiet = preamble.quiet
            self._watched = {}
        watched = {token: self._costs.get(token, 0) for token in preamble.watch}
        self._watched |= watched
        # With `watch_again`, the notebook has not scanned some name, which may lead to anything watched in this period.
        self.unchecked |= self._watched if preamble.watch_again else watched
        if sum(self.unchecked.values()) <= _QUICK:
            return self.check(list(self.unchecked))
        cheap = (token for token, cost in watched.items() if cost <= _SAMPLE_COST)
        return self.check(list(islice(cheap, _SAMPLE_SIZE)))

    def unreported(self, running: m.Preamble | None) -> frozenset[int]:
        """Return the changed twins that the notebook has not heard of. `running` is given in the middle of a cell."""
        candidates = set(self.unchecked)
        if running is not None:
            candidates.update(running.watch, self.watched_again(running))
        changed, _ = self.among(candidates)
        return changed

    def watched_again(self, running: m.Preamble) -> list[int]:
        """Return the twins that this cell may reach although its preamble does not list them."""
        return list(self._watched) if running.watch_again else []

    def take_as_changed(self, tokens: Iterable[int]) -> None:
        """Give these twins a fingerprint that nothing matches, because they were restored in an edited state."""
        for token in tokens:
            node = self._arrived[token]
            self._arrived[token] = node._replace(fingerprint=node.fingerprint._replace(state=-1))

    def check(self, tokens: Iterable[int]) -> m.Edits:
        """Check these of the `unchecked` twins. `tokens` is read lazily, so the caller can end it early."""
        found: set[int] = set()
        for token in tokens:
            del self.unchecked[token]
            changed, _ = self.among([token])
            if changed:
                found.add(token)
                self._watched.pop(token, None)
        return m.Edits(frozenset(found), complete=not self.unchecked)

    def among(self, tokens: Iterable[int]) -> tuple[frozenset[int], frozenset[int]]:
        """Return those of the twins that have changed, and those of them whose frame has."""
        changed = set()
        reframed = set()
        for token in tokens:
            value = self._twins.get(token)
            if value is None:
                continue
            now = self._fingerprinter.node(value)
            then = self._arrived[token]
            if now.fingerprint != then.fingerprint or self._has_changed_part(then.in_state):
                changed.add(token)
            if now.fingerprint.frame != then.fingerprint.frame or self._has_changed_part(then.in_frame):
                changed.add(token)
                reframed.add(token)
        return frozenset(changed), frozenset(reframed)

    def agreeing(self, fingerprints: Mapping[int, tuple[int, int]]) -> frozenset[int]:
        """Return the twins that have these fingerprints of the notebook's, because both sides made the same change."""
        agreed = set()
        for token, notebooks in fingerprints.items():
            if self._fingerprinter.node(self._twins.get(token)).fingerprint == notebooks:
                agreed.add(token)
        return frozenset(agreed)

    def _has_changed_part(self, children: tuple[int, ...]) -> bool:
        """Whether any part among these tokens has changed, or any part that it holds. Twins are not followed."""
        pending = [child for child in children if child < 0]
        seen = set()
        for token in pending:
            part = self._parts.get(token)
            if token in seen or part is None:
                continue
            seen.add(token)
            then = self._arrived[token]
            if self._fingerprinter.node(part).fingerprint != then.fingerprint:
                return True
            pending += [child for child in then.children if child < 0]
        return False

    @contextmanager
    def retiring(self, tokens: set[int]) -> Iterator[None]:
        """Use this around code that takes these tokens from their objects.

        A fingerprint has the tokens of the object's children in it, so each holder would seem to have changed. Those
        that were unchanged before are therefore fingerprinted anew afterwards.
        """
        if not tokens:
            yield
            return
        holders = {token for token, node in self._arrived.items() if not tokens.isdisjoint(node.children)} - tokens
        changed_twins, _ = self.among(holders)
        changed_parts = {token for token in holders if self._has_changed_part((token,))}
        yield
        alive = []
        for token in holders - changed_twins - changed_parts:
            table = self._twins if token > 0 else self._parts
            value = table.get(token)
            if value is not None:
                alive.append((token, value))
        self.start_from(alive, {})

    def forget(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._arrived.pop(token, None)
            self._mapped.pop(token, None)
            self._costs.pop(token, None)

    def sweep(self) -> None:
        """Let go of the parts that nothing else holds."""
        self._parts.sweep()
        self.forget(self._parts.take_dropped())
