"""`--check`: compares what each rank is about to do with what the others did."""

from collections import Counter

from .._protocol import messages as m
from .._protocol.traffic import Lane, Mismatch, Route, Wait


class CallChecker:
    """Each method returns the verdicts that are due, as (rank, number, go)."""

    def __init__(self) -> None:
        self.mismatch: Mismatch | None = None
        self.issued: dict[int, Counter[Lane]] = {}
        self._open: dict[tuple[Lane | Route, int], dict[int, m.Intent]] = {}
        self._held: dict[int, tuple[int, m.Intent]] = {}

    def waiting(self, rank: int) -> Wait | None:
        intent = self._held[rank][1] if rank in self._held else None
        return Wait(intent.call.name, intent.on, intent.ordinal) if intent else None

    def hear(self, rank: int, number: int, intent: m.Intent) -> list[tuple[int, int, bool]]:
        key = (intent.on, intent.ordinal)
        if isinstance(intent.on, Lane):
            self.issued.setdefault(rank, Counter())[intent.on] += 1
        elif intent.on.source is None:  # nobody knows yet whose message this will get
            return [(rank, number, True)]
        present = self._open.setdefault(key, {})
        present[rank] = intent
        self._held[rank] = (number, intent)
        self.mismatch = self.mismatch or _compare(rank, present)
        if self.mismatch is not None:
            return self.refuse(list(self._held))
        if len(present) == (len(intent.on.members) if isinstance(intent.on, Lane) else 2):
            del self._open[key]
            due = [other for other in present if other in self._held and self._held[other][1] is present[other]]
        else:  # holding up an asynchronous call could deadlock a program that is right
            due = [] if intent.blocking else [rank]
        return [(other, self._held.pop(other)[0], True) for other in due]

    def refuse(self, ranks: list[int]) -> list[tuple[int, int, bool]]:
        return [(rank, self._held.pop(rank)[0], False) for rank in ranks if rank in self._held]


def _compare(rank: int, present: dict[int, m.Intent]) -> Mismatch | None:
    mine = present[rank]
    for other, theirs in present.items():
        if isinstance(mine.on, Route):
            differs = mine.call.details != theirs.call.details
        else:
            differs = mine.call.differs_from(theirs.call)
        if differs:
            return Mismatch({who: intent.call for who, intent in present.items()}, ran=False)
        exchange = other != rank and other in mine.sizes and rank in theirs.sizes
        if exchange and mine.sizes[other] != theirs.sizes[rank][::-1]:
            calls = {}
            for who, peer in ((rank, other), (other, rank)):
                outgoing, incoming = present[who].sizes[peer]
                sizes = ((f"size to rank {peer}", str(outgoing)), (f"size from rank {peer}", str(incoming)))
                calls[who] = present[who].call._replace(details=sizes)
            return Mismatch(calls, ran=False)
    return None
