"""The decisions of `_faults`, as tables of what the ranks report and what must follow. No process is started."""

from dataclasses import replace

import pytest

from nbdist._faults import deadlocks, replicas, stalls, unmatched
from nbdist._faults.cell_record import CellRecord
from nbdist._faults.deadlocks import Position
from nbdist._faults.stopping import StopAction, StopStage, decide
from nbdist._protocol import messages as m
from nbdist._protocol.regrouping import Inventory
from nbdist._protocol.traffic import Activity, Call, Lane, Mismatch, Replica, Route, Traffic, Wait

RANKS = (0, 1, 2)
WORLD = Lane("0", RANKS, "gloo")
PAIR = Lane("1", (0, 1), "gloo")
BARRIER = Call("barrier")
BROADCAST = Call("broadcast")
FREE_THREAD = None


def table(names, cases):
    """Parametrize a test with cases that have names."""
    return pytest.mark.parametrize(names, list(cases.values()), ids=list(cases))


def route(source, target, tag=0):
    return Route("0", RANKS, source, target, tag)


def called(*calls, lane=WORLD):
    return Traffic(issued={lane: len(calls)}, recent={lane: dict(enumerate(calls, start=1))})


def in_collective(call, lane=WORLD):
    return Position("waiting", called(call, lane=lane), (Wait(call.name, lane, 1),))


def in_send(source, target, tag=0):
    on = route(source, target, tag)
    return Position("waiting", Traffic(sent={on: 1}), (Wait("send", on, 1),))


def in_recv(source, target, tag=0):
    on = route(source, target, tag)
    return Position("waiting", Traffic(received={on: 1}), (Wait("recv", on, 1),))


def with_thread(position, wait):
    return replace(position, traffic=replace(position.traffic, threads=(wait,)))


RUNNING = Position("running", Traffic())
OVER = Position("over", Traffic())
IN_BARRIER = in_collective(BARRIER)
THREAD_IN_RECV = with_thread(Position("over", Traffic(received={route(2, 1): 1})), Wait("recv", route(2, 1), 1))


@table(
    ("positions", "awaited_by_stuck"),
    {
        "nobody waits": ([RUNNING, OVER, OVER], {}),
        "all are in the same collective": ([IN_BARRIER] * 3, {}),
        "a slow rank may yet come": ([IN_BARRIER, IN_BARRIER, RUNNING], {}),
        "a rank finished without it": ([IN_BARRIER, IN_BARRIER, OVER], {0: {2}, 1: {2}}),
        "one absent rank is enough": ([IN_BARRIER, RUNNING, OVER], {0: {1, 2}}),
        "a rank died inside it": ([IN_BARRIER, IN_BARRIER, Position("broken", called(BARRIER))], {0: {2}, 1: {2}}),
        "the calls differ": ([IN_BARRIER, in_collective(BROADCAST), RUNNING], {0: {1}, 1: {0}}),
        "a subgroup needs no outsider": ([in_collective(BARRIER, PAIR), RUNNING, OVER], {}),
        "groups in opposite order": ([in_collective(BARRIER, PAIR), IN_BARRIER, RUNNING], {0: {1}, 1: {0, 2}}),
        "a send has its receive": ([in_send(0, 1), in_recv(0, 1), OVER], {}),
        "the tags differ": ([in_send(0, 1, tag=7), in_recv(0, 1), OVER], {0: {1}, 1: {0}}),
        "a running rank's receive from any needs only one sender": (
            [replace(in_recv(None, 0), state="running"), OVER, RUNNING],
            {},
        ),
        "both send first": ([in_send(0, 1), in_send(1, 0), RUNNING], {0: {1}, 1: {0}}),
        "a ring of receives": ([in_recv(1, 0), in_recv(2, 1), in_recv(0, 2)], {0: {1}, 1: {2}, 2: {0}}),
        "a chain ends at a running rank": ([in_recv(1, 0), in_recv(2, 1), RUNNING], {}),
        "a chain ends at a finished rank": ([in_recv(1, 0), in_recv(2, 1), OVER], {0: {1}, 1: {2}}),
        "any sender will do": ([in_recv(None, 0), OVER, RUNNING], {}),
        "no sender is left": ([in_recv(None, 0), OVER, OVER], {0: {1, 2}}),
        "a receive from any takes the send": ([in_recv(None, 0), in_send(1, 0), OVER], {}),
        "a free thread may yet send": ([in_recv(1, 0), with_thread(OVER, FREE_THREAD), OVER], {}),
        "a thread waits for a running rank": ([in_recv(1, 0), THREAD_IN_RECV, RUNNING], {}),
        "a thread waits in vain": ([in_recv(1, 0), THREAD_IN_RECV, OVER], {0: {1}}),
        "an idle rank needs that thread": ([OVER, replace(THREAD_IN_RECV, state="running", needs_threads=True), OVER], {1: {2}}),
        "a running rank's operation can finish": ([replace(IN_BARRIER, state="running"), RUNNING, RUNNING], {}),
        "a running rank's operation cannot": ([replace(in_recv(1, 0), state="running"), OVER, RUNNING], {0: {1}}),
    },
)  # fmt: skip
def test_who_is_stuck(positions, awaited_by_stuck):
    stuck = deadlocks.stuck(dict(enumerate(positions)))
    assert {rank: need.ranks for rank, need in stuck.items()} == awaited_by_stuck


SIZE_4 = Call("all_reduce", (("size", "4"),))
SIZE_8 = Call("all_reduce", (("size", "8"),))
NOTHING = Traffic()


@table(
    ("traffic", "calls"),
    {
        "the same calls": ([called(BARRIER, SIZE_4)] * 3, None),
        "a detail that one side lacks": ([called(SIZE_4), called(Call("all_reduce")), called(SIZE_4)], None),
        "other sizes": ([called(SIZE_4), called(SIZE_8), called(SIZE_4)], {0: "all_reduce(size=4)", 1: "all_reduce(size=8)", 2: "all_reduce(size=4)"}),
        "one call too many": ([called(BARRIER, BROADCAST), called(BARRIER), called(BARRIER)], {0: "broadcast", 1: None, 2: None}),
        "one that was not recorded": ([Traffic({PAIR: 1}), NOTHING, NOTHING], {0: "a collective", 1: None}),
        "a thread still issues calls": ([called(BARRIER), Traffic(background=True), NOTHING], None),
        "a send and its receive": ([in_send(0, 1).traffic, in_recv(0, 1).traffic, NOTHING], None),
        "a send and a receive from any": ([in_send(0, 1).traffic, in_recv(None, 1).traffic, NOTHING], None),
        "a send alone": ([in_send(0, 1, tag=7).traffic, NOTHING, NOTHING], {0: "send(dst=1, tag=7)", 1: None}),
        "a receive alone": ([NOTHING, in_recv(0, 1).traffic, NOTHING], {0: None, 1: "recv(src=0)"}),
        "a receive from any alone": ([NOTHING, in_recv(None, 1).traffic, NOTHING], {1: "recv"}),
        "a group that not all made": ([Traffic(names_used=1), NOTHING, NOTHING], {0: "new_group", 1: None, 2: None}),
    },
)  # fmt: skip
def test_what_a_cell_has_left_unmatched(traffic, calls):
    mismatch = deadlocks.out_of_step(dict(enumerate(traffic)))
    if calls is None:
        assert mismatch is None
    else:
        assert {rank: call and str(call) for rank, call in mismatch.calls.items()} == calls


@table(
    ("calls", "with_threads", "may_match"),
    {
        "the late rank has a thread": ({0: BARRIER, 1: None}, [1], {1}),
        "only the caller has one": ({0: BARRIER, 1: None}, [0], set()),
        "only an outsider has one": ({0: BARRIER, 1: None}, [2], set()),
        "the calls differ": ({0: BARRIER, 1: BROADCAST, 2: None}, [2], set()),
        "any rank can serve a receive from any": ({0: Call("recv")}, [0, 2], {2}),
    },
)
def test_whose_threads_may_yet_match_a_call(calls, with_threads, may_match):
    assert unmatched.may_yet_match(Mismatch(calls), with_threads) == may_match


BEFORE = Activity(
    request=1,
    stack=(),
    traffic=NOTHING,
    pending=IN_BARRIER.pending,
    blocked=False,
    in_torch=True,
    parked=False,
    thread_failed=False,
    cpu=0,
    clock=0,
)


@table(
    ("before", "a_second_later", "waiting"),
    {
        "idle inside torch": (BEFORE, {"cpu": 0.1}, True),
        "computing inside torch": (BEFORE, {"cpu": 0.9}, False),
        "asleep in the user's code": (BEFORE, {"in_torch": False}, False),
        "seen to be blocked, whatever the load": (BEFORE, {"cpu": 0.9, "blocked": True}, True),
        "with nothing pending": (BEFORE, {"pending": (), "blocked": True}, False),
        "one answer shows no load": (None, {}, False),
    },
)
def test_whether_a_rank_waits(before, a_second_later, waiting):
    assert stalls.is_waiting(before, replace(BEFORE, clock=1, **a_second_later)) == waiting


@pytest.mark.parametrize(
    ("stage", "events", "action"),
    [
        (StopStage.RUNNING, {"waited": 100}, None),
        (StopStage.RUNNING, {"interrupted": True}, StopAction.BEGIN),
        (StopStage.RUNNING, {"overdue": True}, StopAction.BEGIN),
        (StopStage.FINISHING_STEP, {}, None),
        (StopStage.FINISHING_STEP, {"waited": 2}, StopAction.EXPLAIN_STEP),
        (StopStage.FINISHING_STEP, {"waited": 2, "interrupted": True}, StopAction.INTERRUPT),
        (StopStage.FINISHING_STEP, {"overdue": True}, StopAction.INTERRUPT),
        (StopStage.INTERRUPTED, {"overdue": True}, None),
        (StopStage.INTERRUPTED, {"interrupted": True}, StopAction.INTERRUPT_AGAIN),
        (StopStage.INTERRUPTED, {"waited": 2}, StopAction.WARN),
        (StopStage.INTERRUPTED, {"waited": 2, "interrupted": True}, StopAction.WARN),
        (StopStage.WARNED, {"waited": 100}, None),
        (StopStage.WARNED, {"interrupted": True}, StopAction.FORCE),
        (StopStage.WARNED, {"waited": 9, "timed_out": True}, None),
        (StopStage.WARNED, {"waited": 11, "timed_out": True}, StopAction.FORCE),
        (StopStage.FORCED, {"waited": 100}, None),
        (StopStage.FORCED, {"interrupted": True}, StopAction.FORCE),
        (StopStage.FORCED, {"waited": 11, "timed_out": True}, StopAction.FORCE),
    ],
)
def test_the_stages_of_stopping(stage, events, action):
    no_events = {"interrupted": False, "overdue": False, "waited": 0, "timed_out": False}
    assert decide(stage, **no_events | events) is action


@table(
    ("failure", "record", "is_cause"),
    {
        "an error of its own": ({}, {}, True),
        "the group raised it": ({"from_group": True}, {}, False),
        "before the cut": ({}, {"cut": {0: 11}}, True),
        "after the cut": ({}, {"cut": {0: 9}}, False),
        "before the stop": ({}, {"stopped": 11}, True),
        "after the stop": ({}, {"stopped": 9}, False),
        "our interrupt, on a clock that is behind": ({"interrupted": True}, {"stopped": 11}, False),
        "the code's own KeyboardInterrupt": ({"interrupted": True}, {}, True),
    },
)
def test_whether_an_error_is_the_ranks_own(failure, record, is_cause):
    raised = m.Failure("ValueError", "", "", None, time=10, stack=(), **failure)
    assert CellRecord(RANKS, failures={0: raised}, **record).is_cause(0) == is_cause


FIRST_BUCKETS = [[0, 1]]
REBUILT_BUCKETS = [[1], [0]]


@table(
    ("upcoming", "chosen"),
    {
        "all have finished the iteration": ([REBUILT_BUCKETS, REBUILT_BUCKETS], REBUILT_BUCKETS),
        "one has not": ([REBUILT_BUCKETS, FIRST_BUCKETS], FIRST_BUCKETS),
        "no replica is left": ([], []),
    },
)
def test_which_buckets_a_new_reducer_gets(upcoming, chosen):
    assert replicas.choose_buckets([(FIRST_BUCKETS, layout) for layout in upcoming]) == chosen


DDP = {"replicas": (Replica("model", mid_backward=False, syncs_buffers=True),)}
TORN = {"torn": True}


@table(
    ("ranks", "unsound", "beyond_copying", "ahead_on_shards"),
    {
        "no harm": ([DDP, DDP], set(), set(), ()),
        "a sound replica is left": ([DDP | TORN, DDP], {0}, set(), ()),
        "none is left": ([DDP | TORN, DDP | TORN], {0, 1}, {0, 1}, ()),
        "there never was one": ([TORN, {}], {0}, {0}, ()),
        "a shard has no replica": ([DDP | TORN | {"split_steps": (1,)}, DDP | {"split_steps": (1,)}], {0}, {0}, ()),
        "one shard has stepped": ([{"split_steps": (1,)}, {"split_steps": (2,)}], set(), set(), (1,)),
    },
)
def test_the_damage_to_training(ranks, unsound, beyond_copying, ahead_on_shards):
    damage = replicas.assess({rank: Inventory((), 1, **facts) for rank, facts in enumerate(ranks)})
    assert (damage.unsound, damage.beyond_copying, damage.ahead_on_shards) == (unsound, beyond_copying, ahead_on_shards)
