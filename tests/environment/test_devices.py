import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import is_gone, on, sums_rightly

import nbdist
from nbdist._environment import gpu_isolation, hardware, numa, placement
from nbdist._environment.hardware import Accelerators, Node
from nbdist._environment.options import Options

NONE, MAC, ONE, FOUR = Accelerators(), Accelerators(mps=True), Accelerators(1, True), Accelerators(4, True)


@pytest.mark.parametrize(
    ("found", "visible", "options", "backend", "devices", "gpus"),
    [
        (NONE, None, {}, "gloo", "cpu cpu", ""),
        (MAC, None, {}, "gloo", "cpu cpu", ""),
        (MAC, None, {"device": "mps", "n": 3}, "gloo", "mps mps mps", ""),
        (ONE, None, {}, "nccl", "cuda:0", "0"),
        (ONE, None, {"n": 2}, "gloo", "cuda:0 cuda:0", "0"),
        (ONE, None, {"n": 2, "backend": "nccl"}, "nccl", "cuda:0 cuda:0", "0"),
        (FOUR, None, {}, "nccl", "cuda:0 cuda:1 cuda:2 cuda:3", "0,1,2,3"),
        (FOUR, None, {"device": "cpu"}, "gloo", "cpu cpu", ""),
        (FOUR, None, {"n": 2, "backend": "gloo"}, "gloo", "cuda:0 cuda:1", "0,1,2,3"),
        (FOUR, None, {"gpus": "3,1", "n": 3}, "gloo", "cuda:0 cuda:1 cuda:0", "3,1"),
        (FOUR, "4, 5,6,7", {"gpus": [0, 2]}, "nccl", "cuda:0 cuda:1", "4,6"),
        (FOUR, "GPU-a,GPU-b,GPU-c,GPU-d", {"gpus": "1,GPU-d"}, "nccl", "cuda:0 cuda:1", "GPU-b,GPU-d"),
        (FOUR, None, {"gpus": "GPU-c"}, "nccl", "cuda:0", "GPU-c"),
        (Accelerators(2, False), None, {}, "gloo", "cuda:0 cuda:1", "0,1"),
    ],
)
def test_placement(found, visible, options, backend, devices, gpus):
    where = placement.place(Options().updated(options), found, visible)
    assert (where.backend, [where.device_of(rank) for rank in range(where.size)]) == (backend, devices.split())
    _, seats = placement.seat(where, Options(), [machine("here", range(where.size), found)])
    assert placement.environment(where, seats[0], "id", 1).get("CUDA_VISIBLE_DEVICES", "") == gpus and where.reason


def machine(host, ranks, found, **environ):
    return Node(host, tuple(ranks), found, 8, 1 << 40, True, "10.0.0.1", "eth0", environ)


@pytest.mark.parametrize(
    ("second", "backend", "devices"),
    [(FOUR, "nccl", "cuda:0 cuda:1 cuda:0 cuda:1"), (ONE, "gloo", "cuda:0 cuda:1 cuda:0 cuda:0")],
)
def test_a_cluster_is_placed_node_by_node_and_agrees_on_a_backend(second, backend, devices):
    options = Options().updated({"launcher": "torchrun"})
    nodes = [machine("a", (0, 1), FOUR, CUDA_VISIBLE_DEVICES="4,5,6,7"), machine("b", (2, 3), second)]
    where, seats = placement.seat(placement.ask_of_cluster(options, 4, 2), options, nodes)
    assert (where.backend, [seat.device for seat in seats.values()]) == (backend, devices.split())
    environ = placement.environment(where, seats[1], "id", 1)
    assert (environ["CUDA_VISIBLE_DEVICES"], environ["GLOO_SOCKET_IFNAME"]) == ("4,5,6,7", "eth0")
    with pytest.raises(ValueError, match="none on b"):
        placement.seat(placement.ask_of_cluster(options, 4, 2), options, [nodes[0], machine("b", (2, 3), NONE)])


@pytest.mark.parametrize(
    ("found", "visible", "options", "complaint"),
    [
        (NONE, None, {"device": "cuda"}, "CUDA needs a GPU"),
        (NONE, None, {"backend": "nccl"}, "NCCL needs a GPU"),
        (NONE, None, {"device": "mps"}, "Apple silicon"),
        (ONE, None, {"device": "cpu", "backend": "nccl"}, "cuda device"),
        (Accelerators(1, False), None, {"backend": "nccl"}, "built without NCCL"),
        (FOUR, None, {"gpus": "4"}, "no GPU 4"),
        (FOUR, None, {"gpus": "1,1"}, "distinct"),
        (ONE, "GPU-a", {"gpus": "GPU-b"}, "not listed"),
    ],
)
def test_placements_that_are_refused(found, visible, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        placement.place(Options().updated(options), found, visible)


def test_a_cgroups_quota_limits_the_cpus(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    assert hardware.allowed_cpus() == 1 and hardware.available_memory() > 0


def test_status_describes_each_rank(make_world):
    world = make_world(2, threads=3)
    for status, (pid, host) in zip(
        world.status(), on(world, "import os; os.getpid(), os.uname().nodename"), strict=True
    ):
        assert (status.state, status.pid, status.host, status.device, status.threads) == ("idle", pid, host, "cpu", 3)
        assert status.memory > 1 << 20 and status.cpu >= 0 and status.gpu_memory is None


def test_old_outputs_and_tracebacks_pin_no_tensors(kernel):
    kernel.run(
        "%%distributed\nimport gc, weakref\nwatched = []\ndef new():\n  watched.append(weakref.ref(t := torch.ones(1))); return t"
    )
    kernel.run("%%distributed -o kept\nnew()")
    for _ in range(2):
        kernel.fail("%%distributed\n(lambda local: 1 / 0)(new())")
    assert kernel.ranks("gc.collect(); [ref() is None for ref in watched]") == [[True, True, False]] * 2


@pytest.mark.parametrize("node", ["auto", 0])
def test_numa_binding_is_read_back_from_the_rank(make_world, node):
    try:
        numa.library()
    except ValueError as error:
        assert not os.environ.get("CI"), error
        pytest.skip(str(error))
    source = "import os; os.sched_getaffinity(0), {line.split()[1] for line in open('/proc/self/numa_maps')}"
    cpus, policies = on(make_world(1, numa=node), source)[0]
    assert cpus == numa.nodes()[0] and "bind:0" in policies
    with pytest.raises(ValueError, match="NUMA node 999"):
        make_world(1, numa=999)


def test_a_missing_libnuma_says_what_to_install(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, real=ctypes.CDLL, **__: real("no-such-library"))
    with pytest.raises(ValueError, match="install libnuma1"):
        nbdist.World(1, numa="auto")


def test_a_rank_takes_its_gpus_node(tmp_path, monkeypatch):
    (gpu := tmp_path / "bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    (gpu / "numa_node").write_text("1\n")
    monkeypatch.setattr(numa, "SYSTEM", tmp_path)
    assert numa.choose([0, 1], 0, 4, gpu.name) == 1
    assert [numa.choose([0, 1], rank, 4, None) for rank in range(4)] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("seen", "intrusion", "hidden"),
    [
        ({1, 2}, None, False),
        ({1, 9}, "process 9", False),
        ({70, 71}, None, True),
        ({70, 71, 72}, "1 other program", True),
    ],
)
def test_who_counts_as_an_intruder(seen, intrusion, hidden):
    verdict = gpu_isolation.judge({"a": seen}, {1, 2}, {"a": 2})
    assert verdict == (intrusion and f"GPU a is also used by {intrusion}", hidden)


@pytest.mark.parametrize("mode", ["warn", "error", "kill"])
def test_isolation_with_a_pretended_gpu(world, monkeypatch, capsys, mode):
    pids = on(world, "import os; kept = rank; os.getpid()")
    # Its parent ends at once, so it is no descendant of ours.
    stranger = int(subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True))
    nvml = SimpleNamespace(nvmlInit=lambda: None, nvmlDeviceGetHandleByPciBusId=str)
    nvml.nvmlDeviceGetComputeRunningProcesses = lambda gpu: [SimpleNamespace(pid=pid) for pid in (*pids, stranger)]
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(gpu_isolation, "lister", gpu_isolation.lister.__wrapped__)
    for member in world._session._thread.runner.pool.processes.values():
        member.gpu = "0000:01:00.0"
    plain = world._session.options
    world._session.adjust(Options(isolation=mode))
    try:
        if mode == "warn":
            on(world, "1")
            assert f"also used by process {stranger}" in capsys.readouterr().err
        else:
            with pytest.raises(nbdist.RankError, match=f"also used by process {stranger}"):
                on(world, "import time; time.sleep(600)")
        assert not is_gone(stranger) and all(is_gone(pid) == (mode == "kill") for pid in pids)
    finally:
        os.kill(stranger, 9)
    world._session.adjust(plain)
    assert on(world, "'kept' in globals()") == [mode != "kill"] * 2 and sums_rightly(world)


def test_isolation_needs_a_gpu():
    with pytest.raises(ValueError, match="these ranks use none"):
        nbdist.World(1, device="cpu", isolation="warn")


def test_staging_with_the_cpu_standing_in_for_mps(main, world):
    """Every tensor is taken for a foreign one, so each goes the way that an MPS tensor would."""
    setup = """
        from nbdist._collectives import rank_staging as staging
        staged, copy_back = [], staging._copy_back
        staging._copy_back = lambda copies: (staged.extend(copies), copy_back(copies))
        staging.install("cpu")
        def ones(*shape): return torch.full(shape, rank + 1.0)
    """
    on(world, setup)
    source = """
        a, b, c, d, e, f = ones(2, 2).t(), ones(1), [ones(1), ones(1)], ones(2), ones(2), ones(1)
        dist.all_reduce(a); dist.broadcast(b, 1); dist.all_gather(c, ones(1)); dist.barrier()
        dist.all_gather_into_tensor(d, d[rank : rank + 1]); dist.all_to_all_single(e, ones(2))
        [work.wait() for work in (dist.irecv(f, 1 - rank), dist.isend(ones(1), 1 - rank))]
        net = DDP(nn.Linear(1, 1))
        for _ in range(3):
            net.zero_grad(); net(ones(1)).sum().backward()
        [x.sum().item() for x in (a, b, sum(c), d, e, f + rank, net.module.weight.grad)], len(staged) > 10
    """
    assert on(world, source) == [([12, 2, 3, 3, 3, 2, 1.5], True)] * 2
    with pytest.raises(nbdist.RankError, match="cannot go through gloo"):
        on(world, "dist.all_reduce(torch.eye(2).to_sparse())")
