"""What NCCL ranks would report, and what the notebook makes of it."""

from dataclasses import replace

import pytest

from nbdist._collectives import numbering
from nbdist._compat import recorder_entries
from nbdist._faults import stalls
from nbdist._protocol.traffic import Activity, Lane, Route, Traffic, Wait

LANE = Lane("0", (4, 5), "nccl")
INBOUND, OUTBOUND = Route("0", (4, 5), 5, 4, 0), Route("0", (4, 5), 4, 5, 0)


def entry(number, name, state):
    """As ProcessGroupNCCL.cpp records it. A send or receive has the number of the collective before it."""
    return {
        "process_group": ("0", "default_pg"),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "is_p2p": name.startswith(("send", "recv")),
        "state": state.rpartition(", ")[2],
        "retired": state in ("completed", "timed out, scheduled"),
        "time_created_ns": 0,
        "input_sizes": [[4]],
        "input_dtypes": ["Float"],
    }


DONE = entry(1, "all_reduce", "completed")


@pytest.mark.parametrize(
    ("raw", "waits"),
    [
        ([DONE], []),
        ([DONE, entry(2, "all_reduce", "scheduled"), entry(3, "broadcast", "scheduled")], [("all_reduce", LANE, 2)]),
        ([DONE, entry(2, "all_reduce", "timed out, scheduled")], [("all_reduce", LANE, 2)]),
        ([DONE, entry(2, "all_reduce_barrier", "scheduled")], [("barrier", LANE, 2)]),
        ([DONE, entry(1, "recv 0<-1", "connecting, completed")], [("recv", INBOUND, 3)]),
        (
            [entry(1, "all_reduce", "not retired yet, completed"), entry(2, "reduce", "scheduled")],
            [("reduce", LANE, 2)],
        ),
        ([DONE, entry(1, "recv 0<-1", "scheduled")], [("recv", INBOUND, 3)]),
        ([DONE, entry(1, "send 0->1", "scheduled"), entry(1, "send 0->1", "scheduled")], [("send", OUTBOUND, 1)]),
        ([DONE, *[entry(2, "_broadcast_oop", "scheduled")] * 2, entry(2, "coalesced", "completed")], []),
        ([DONE, entry(1, "send 0->1", "scheduled"), entry(1, "coalesced", "completed")], []),
    ],
)
def test_what_an_nccl_rank_waits_for(raw, waits):
    entries, count = recorder_entries.read(raw, "nccl"), raw[-1]["collective_seq_id"]
    numbered = numbering.collectives(entries, LANE, count)
    assert set(numbered) == set(range(1, count + 1))
    found = numbering.oldest_unfinished(entries, LANE, numbered, 4, {INBOUND: 3, OUTBOUND: 2})
    assert found == [Wait(*wait, on_gpu=True) for wait in waits]


ON_GPU = Wait("all_reduce", LANE, 2, on_gpu=True)
SPINNING = Activity(1, ("line 3",), Traffic({LANE: 2}), (ON_GPU,), False, False, False, False, cpu=0, clock=0)


@pytest.mark.parametrize(
    ("change", "waiting"),
    [
        ({}, True),
        ({"stack": ("line 4",)}, False),
        ({"traffic": Traffic({LANE: 3})}, False),
        ({"pending": ()}, False),
        ({"pending": (ON_GPU._replace(on_gpu=False),)}, False),
    ],
)
def test_a_rank_that_spins_in_one_place_waits_for_its_gpu(change, waiting):
    assert stalls.is_waiting(SPINNING, replace(SPINNING, cpu=1, clock=1, **change)) == waiting


def test_the_collective_timeout_counts_from_each_operation():
    waits = stalls.GpuWaits(timeout=10)
    waits.note(0, [ON_GPU], now=0)
    waits.note(0, [ON_GPU], now=9)
    assert waits.is_overdue(0, 11) and not waits.is_overdue(0, 9)
    assert waits.outlasts_stop(0, 9, 1, matched=False) and not waits.outlasts_stop(0, 9, 1, matched=True)
    waits.note(0, [ON_GPU._replace(ordinal=3)], now=10)
    assert not waits.is_overdue(0, 11)
    waits.note(0, [], now=12)
    assert waits.waits([0]) == {}
