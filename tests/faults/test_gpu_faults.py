"""A GPU's faults without one: what NCCL ranks would report, and ranks whose device is made to fail."""

from dataclasses import replace

import pytest
from support import on, sums_rightly
from training import run, source

import nbdist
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


def test_a_device_side_assert_fails_its_own_cell_and_costs_one_rank(make_world):
    run(world := make_world(3), source(), "train(2)")
    pids = [one.pid for one in world.status()]
    fault = """
        def synchronize(_): raise RuntimeError("CUDA error: device-side assert triggered")
        if rank == 1: sys.modules["nbdist._environment.rank_device"].Device.synchronize = synchronize
    """
    with pytest.raises(nbdist.RankError, match=r"(?s)rank 1 raised.*device-side assert.*Rank 1 was replaced, and got"):
        on(world, fault)
    assert [one.pid == pid for one, pid in zip(world.status(), pids, strict=True)] == [True, False, True]
    assert len(set(on(world, "train(); weights()"))) == 1


def test_running_out_of_memory_costs_a_rerun(make_world):
    setup = """
        def kib(field): return int(next(line for line in open("/proc/self/status") if field in line).split()[1])
        model = DDP(nn.Linear(4096, 4096)); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2): model(torch.ones(4096)).sum().backward(); optimizer.step()
    """
    on(world := make_world(2, snapshots="off"), setup)
    before = on(world, "open('/proc/self/clear_refs', 'w').write('5'); kib('VmRSS')")
    with pytest.raises(nbdist.RankError, match="rebuilt"):
        on(world, "rank or torch.empty(1 << 50); dist.barrier()")
    assert max(peak - then for peak, then in zip(on(world, "kib('VmHWM')"), before, strict=True)) < 32 << 10
    step = """
        def forward():
            hidden = (model.module.bias * torch.ones(8192, 1)).exp()
            globals()["loss"] = hidden.sum()
            torch.empty(1 << 50)
        forward()
    """
    with pytest.raises(nbdist.RankError, match="allocate"):
        on(world, step)
    assert max(now - then for now, then in zip(on(world, "kib('VmRSS')"), before, strict=True)) < 32 << 10
    assert sums_rightly(world)
