"""The verdicts of `--check`, as tables of what the ranks announce. No process is started."""

import pytest

from nbdist._collectives.check import CallChecker
from nbdist._protocol.messages import Intent
from nbdist._protocol.traffic import Call, Lane, Route, Wait

RANKS = (0, 1, 2)
WORLD = Lane("0", RANKS, "check")
PAIR = Lane("1", (0, 1), "check")
GO = True
REFUSED = False


def call(name, details):
    return Call(name, tuple((key, str(value)) for key, value in details.items()))


def collective(name, on=PAIR, ordinal=1, blocking=True, sizes=None, **details):
    return Intent(on, ordinal, call(name, details), blocking, sizes or {})


def transfer(name, source=0, **details):
    return Intent(Route("0", RANKS, source, target=1, tag=0), 1, call(name, details), blocking=False)


# Each step is a rank, what it announces, and the verdicts that are then due, by rank.
CASES = {
    "a blocking call is held until all have come": [
        (0, collective("barrier", WORLD), {}),
        (2, collective("barrier", WORLD), {}),
        (1, collective("barrier", WORLD), {0: GO, 1: GO, 2: GO}),
    ],
    "an asynchronous call goes at once": [
        (0, collective("all_reduce", blocking=False), {0: GO}),
        (1, collective("all_reduce"), {1: GO}),
    ],
    "a rank that has gone on stays held at its next call": [
        (0, collective("all_reduce", blocking=False), {0: GO}),
        (0, collective("barrier", ordinal=2), {}),
        (1, collective("all_reduce"), {1: GO}),
        (1, collective("barrier", ordinal=2), {0: GO, 1: GO}),
    ],
    "other collectives are refused": [
        (0, collective("barrier"), {}),
        (1, collective("broadcast"), {0: REFUSED, 1: REFUSED}),
    ],
    "other details are refused": [
        (0, collective("broadcast", root=0), {}),
        (1, collective("broadcast", root=1), {0: REFUSED, 1: REFUSED}),
    ],
    "a detail that only one side knows is no mismatch": [
        (0, collective("gather", size=4), {}),
        (1, collective("gather"), {0: GO, 1: GO}),
    ],
    "after a mismatch every rank is refused": [
        (2, collective("barrier", WORLD), {}),
        (0, collective("barrier"), {}),
        (1, collective("broadcast"), {0: REFUSED, 1: REFUSED, 2: REFUSED}),
        (0, collective("barrier", WORLD), {0: REFUSED}),
    ],
    "uneven sizes that fit": [
        (0, collective("all_to_all", sizes={0: (1, 1), 1: (2, 3)}), {}),
        (1, collective("all_to_all", sizes={0: (3, 2), 1: (5, 5)}), {0: GO, 1: GO}),
    ],
    "uneven sizes that do not": [
        (0, collective("all_to_all", sizes={1: (2, 3)}), {}),
        (1, collective("all_to_all", sizes={0: (2, 3)}), {0: REFUSED, 1: REFUSED}),
    ],
    "a send fits its receive": [
        (0, transfer("send", size=4), {0: GO}),
        (1, transfer("recv", size=4), {1: GO}),
    ],
    "a receive of another size is refused": [
        (0, transfer("send", size=4), {0: GO}),
        (1, transfer("recv", size=8), {1: REFUSED}),
    ],
    "a receive from any rank cannot be checked": [
        (0, transfer("send", size=4), {0: GO}),
        (1, transfer("recv", source=None, size=8), {1: GO}),
    ],
}


@pytest.mark.parametrize("steps", CASES.values(), ids=CASES)
def test_the_verdicts(steps):
    checker = CallChecker()
    latest_number = {}
    for number, (rank, intent, expected) in enumerate(steps):
        latest_number[rank] = number
        verdicts = checker.hear(rank, number, intent)
        assert {verdict.rank: verdict.go for verdict in verdicts} == expected
        assert all(verdict.number == latest_number[verdict.rank] for verdict in verdicts)
        assert (checker.mismatch is not None) == (REFUSED in expected.values())


def test_a_held_rank_waits_until_it_is_refused():
    checker = CallChecker()
    checker.hear(0, 7, collective("barrier"))
    assert (checker.waiting(0), checker.waiting(1)) == (Wait("barrier", PAIR, 1), None)
    assert checker.issued == {0: {PAIR: 1}}
    assert checker.refuse([0, 1]) == [(0, 7, REFUSED)]
    assert checker.waiting(0) is None


def test_a_mismatch_of_uneven_sizes_shows_both_sides():
    checker = CallChecker()
    checker.hear(0, 1, collective("all_to_all", sizes={1: (2, 3)}))
    checker.hear(1, 1, collective("all_to_all", sizes={0: (3, 4)}))
    assert not checker.mismatch.ran
    assert {rank: str(made) for rank, made in checker.mismatch.calls.items()} == {
        0: "all_to_all(size to rank 1=2, size from rank 1=3)",
        1: "all_to_all(size to rank 0=3, size from rank 0=4)",
    }
