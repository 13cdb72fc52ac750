"""A GPU's faults without one, on ranks whose device is made to fail."""

import pytest
from support import on, sums_rightly
from training import run, source

import nbdist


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


def test_a_rank_that_has_used_its_gpu_collects_garbage_while_it_is_idle(make_world, gate):
    cell = f"""
        import gc, itertools, sys, traceback
        sys.modules["nbdist._environment.rank_device"].Device._count = itertools.count(1).__next__
        class Cycle:
            def __del__(self):
                open({str(gate)!r}, "w").write(" ".join(frame.name for frame in traceback.extract_stack()))
        gc.disable(); cycle = Cycle(); cycle.itself = cycle; del cycle
    """
    on(make_world(1, snapshots="off"), cell)  # Had the cell collected it, this would wait for the pipe's reader.
    assert "collect_garbage" in gate.read_text()
