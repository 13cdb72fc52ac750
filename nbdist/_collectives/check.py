"""`--check`: compares what each rank is about to do with what the others did.

Before each operation, a rank sends an Intent and waits for a Verdict (see `rank_check`). The checker holds a blocking
collective back until all members have announced theirs, so that calls that differ are refused before they can run.
It only decides, and sends nothing itself.
"""

from collections import Counter
from typing import NamedTuple

from .._protocol import messages as m
from .._protocol.traffic import Call, Lane, Mismatch, Route, Wait


class DueVerdict(NamedTuple):
    rank: int
    number: int  # of the Intent that it answers
    go: bool


class _HeldIntent(NamedTuple):
    number: int
    intent: m.Intent


class CallChecker:
    def __init__(self) -> None:
        self.mismatch: Mismatch | None = None  # the first one
        self.issued: dict[int, Counter[Lane]] = {}
        # The operations that not all parties have announced yet, each with the intents so far, by rank.
        self._open: dict[tuple[Lane | Route, int], dict[int, m.Intent]] = {}
        self._held: dict[int, _HeldIntent] = {}  # the ranks that wait for a verdict

    def waiting(self, rank: int) -> Wait | None:
        """Return the operation before which a rank is held back, if it is."""
        if rank not in self._held:
            return None
        intent = self._held[rank].intent
        return Wait(intent.call.name, intent.on, intent.ordinal)

    def hear(self, rank: int, number: int, intent: m.Intent) -> list[DueVerdict]:
        """Take in a rank's next operation. Return the verdicts that are now due, to this rank or to others."""
        if isinstance(intent.on, Lane):
            self.issued.setdefault(rank, Counter())[intent.on] += 1
            parties = len(intent.on.members)
        elif intent.on.source is None:  # Nobody knows yet whose message this receive will get.
            return [DueVerdict(rank, number, go=True)]
        else:
            parties = 2
        operation = (intent.on, intent.ordinal)
        announced = self._open.setdefault(operation, {})
        announced[rank] = intent
        self._held[rank] = _HeldIntent(number, intent)

        self.mismatch = self.mismatch or _compare(rank, announced)
        if self.mismatch is not None:
            return self.refuse(list(self._held))
        if len(announced) == parties:
            del self._open[operation]
            return [self._release(party, go=True) for party in announced if self._is_held_at(party, announced[party])]
        if intent.blocking:
            return []
        # Holding up an asynchronous call could deadlock a program that is right.
        return [self._release(rank, go=True)]

    def refuse(self, ranks: list[int]) -> list[DueVerdict]:
        """Return a refusal for each of these ranks that waits for a verdict."""
        return [self._release(rank, go=False) for rank in ranks if rank in self._held]

    def _is_held_at(self, rank: int, intent: m.Intent) -> bool:
        """A rank whose call was asynchronous has gone on, and may by now be held at a later one."""
        return rank in self._held and self._held[rank].intent is intent

    def _release(self, rank: int, *, go: bool) -> DueVerdict:
        return DueVerdict(rank, self._held.pop(rank).number, go)


def _compare(rank: int, announced: dict[int, m.Intent]) -> Mismatch | None:
    """Compare the intent that has just come from `rank` with the others for the same operation."""
    mine = announced[rank]
    for other, theirs in announced.items():
        if _calls_differ(mine, theirs):
            return Mismatch({party: intent.call for party, intent in announced.items()}, ran=False)
        if other == rank or other not in mine.sizes or rank not in theirs.sizes:
            continue
        outgoing, incoming = mine.sizes[other]
        if theirs.sizes[rank] != (incoming, outgoing):
            return Mismatch({rank: _with_sizes(mine, other), other: _with_sizes(theirs, rank)}, ran=False)
    return None


def _calls_differ(mine: m.Intent, theirs: m.Intent) -> bool:
    if isinstance(mine.on, Route):  # One side is a send and the other a receive, so the names always differ.
        return mine.call.details != theirs.call.details
    return mine.call.differs_from(theirs.call)


def _with_sizes(intent: m.Intent, peer: int) -> Call:
    """Return the call, with what it exchanges with `peer` in the place of its details."""
    outgoing, incoming = intent.sizes[peer]
    details = ((f"size to rank {peer}", str(outgoing)), (f"size from rank {peer}", str(incoming)))
    return intent.call._replace(details=details)
