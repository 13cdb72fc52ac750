import pytest
from support import fails, in_thread, on, sums_rightly, until
from training import run

import nbdist
from nbdist._api.results import results_of
from nbdist._session.requests import code

pytestmark = pytest.mark.usefixtures("backend")

# There a cell ends by waiting for the GPU, and a first send or receive waits for its peer.
ON_NCCL = {
    "rank 0 called all_reduce": "rank 0 waits in all_reduce",
    "rank 0 called send(dst=1)": "rank 0 waits in send for rank 1",
    "rank 0 called recv(src=1)": "rank 0 waits in recv for rank 1",
}


def checked(world, source):
    session = world._session
    request = session.request(code(source, "<check>", display=False), None, None, keep=True, check=True)
    return results_of(session.perform(request))


@pytest.mark.parametrize("failure", ["raise KeyError('typo')", "sys.exit(3)"])
@pytest.mark.parametrize(
    "wait",
    [
        "dist.all_reduce(t); t.tolist()",
        "dist.recv(t, 1); t.tolist()",
        "dist.irecv(c).wait()",
        "dist.new_group()",
        "dist.monitored_barrier(on_gloo)",
    ],
)
def test_one_rank_fails_while_the_others_wait(make_world, failure, wait):
    on(world := make_world(3), "on_gloo = dist.new_group(backend='gloo')")
    error = fails(world, nbdist.RankError, f"if rank == 1: {failure}\n{wait}")
    assert error.rank == 1 and isinstance(error.__cause__, KeyError | SystemExit) and set(error.errors) == {0, 1, 2}
    assert str(error).count("Traceback") == 1 and "That stopped ranks 0, 2" in str(error)


def test_an_error_on_every_rank_shows_once_and_costs_no_rebuild(world):
    error = fails(world, nbdist.RankError, "group = id(dist.group.WORLD); dist.barrier(); undefined")
    assert str(error).count("Traceback") == 1 and "ranks 0-1 raised NameError" in str(error) and error.rank == 0
    assert "rebuilt" not in str(error) and on(world, "group == id(dist.group.WORLD)") == [True, True]


def test_an_exception_that_cannot_travel_still_reports(world):
    error = fails(
        world,
        nbdist.RankError,
        "class Odd(Exception):\n  def __init__(self, a, b): super().__init__(a)\nraise Odd('why', 2)",
    )
    assert error.__cause__ is None and str(error.errors[1]) == "Odd: why"


@pytest.mark.parametrize(
    ("source", "ranks", "expected"),
    [
        (
            "if rank == 0:\n  dist.barrier()",
            None,
            ["rank 0 waits in barrier, but ranks 1-2 finished", "line 2:  dist.barrier()"],
        ),
        ("dist.all_reduce(t); t.tolist()", [0, 1], ["ranks 0-1 wait in all_reduce", "rank 2 did not run this cell"]),
        (
            "if rank:\n  dist.barrier()\nelse:\n  dist.all_reduce(t)",
            None,
            ["barrier", "all_reduce", "line 2", "line 4"],
        ),
        ("dist.recv(t, (rank + 1) % 3)", None, ["rank 0 waits in recv for rank 1", "rank 2 waits in recv for rank 0"]),
        ("dist.send(t, (rank + 1) % 3)", None, ["rank 1 waits in send for rank 2"]),
        ("dist.send(c, 1, tag=1) if rank == 0 else dist.recv(c, 0, tag=2)", [0, 1], ["in send", "in recv"]),
        ("dist.broadcast(c, src=rank)", None, ["root=0", "root=1"]),
        (
            "pairs = [dist.new_group([r, (r + 1) % 3]) for r in range(3)]\ndist.all_reduce(t, group=pairs[rank])",
            None,
            ["rank 0 waits in all_reduce for rank 1", "none can go on"],
        ),
        ("if rank: dist.new_group()", None, ["wait in new_group", "rank 0 finished"]),
        ("if rank == 0: dist.new_group([0])", None, ["rank 0 called new_group"]),
        ("if rank == 0: dist.all_reduce(t, async_op=True)", None, ["rank 0 called all_reduce", "line 1"]),
        ("if rank == 0: work = dist.isend(t, 1)", None, ["rank 0 called send(dst=1)"]),
        ("if rank == 0: work = dist.irecv(t, 1)", None, ["rank 0 called recv(src=1)"]),
        ("if rank == 0: dist.all_reduce(t, async_op=True).get_future().wait()", None, ["rank 0 waits in all_reduce"]),
        ("dist.all_reduce(t.int().cpu() if rank else c)", None, ["dtype=float32", "dtype=int32", "result is wrong"]),
        ("dist.broadcast(torch.ones(8).cpu() if rank else c, 0)", None, ["size=4", "size=8"]),
    ],
)
def test_deadlocks_and_mismatches(make_world, backend, source, ranks, expected):
    if backend["backend"] == "nccl":
        expected = [ON_NCCL.get(part, part) for part in expected]
    world = make_world(3)
    error = fails(world, nbdist.Deadlock, source, ranks=ranks)
    assert all(part in str(error) for part in expected), error
    assert (
        on(
            world, "dist.barrier(dist.new_group()); dist.send(t * 0, 1) if rank == 0 else rank == 1 and dist.recv(t, 0)"
        )[1]
        == 0
    )


@pytest.mark.parametrize(
    ("source", "sides"),
    [
        ("dist.all_reduce(t if rank else t[:2])", ["size=4", "size=2"]),
        ("dist.all_reduce(t if rank else t.double())", ["float32", "float64"]),
        ("dist.all_reduce(t, dist.ReduceOp.SUM if rank else dist.ReduceOp.MAX)", ["op=SUM", "op=MAX"]),
        ("dist.broadcast(t, min(rank, 1))", ["root=0", "root=1"]),
        (
            "dist.all_reduce(t) if rank else dist.reduce_scatter(t[:1], list(torch.ones(3, 1)))",
            ["all_reduce", "reduce_scatter"],
        ),
        ("dist.send(t, 1) if rank == 0 else rank == 1 and dist.recv(t[:2], 0)", ["send(size=4", "recv(size=2"]),
        (
            "dist.all_to_all_single(t[:3], torch.ones(3), [1, 1, 1], [1, 1, 1] if rank else [2, 0, 1])",
            ["to rank", "from rank"],
        ),
        (
            "net = DDP(nn.Linear(2, 2 + (rank == 0)), init_sync=False); net(t[:2]).sum().backward()",
            ["size=6", "size=9"],
        ),
    ],
)
def test_check_stops_a_mismatch_before_it_runs(make_world, source, sides):
    world = make_world(3)
    on(world, "t = torch.ones(4)")
    with pytest.raises(nbdist.Deadlock, match="before it ran") as caught:
        checked(world, source)
    assert all(side in str(caught.value) for side in sides) and "line 1" in str(caught.value), caught.value
    assert on(world, "t.tolist()") == [[1] * 4] * 3 and sums_rightly(world)


def test_check_passes_a_right_program_and_finds_a_missing_call(world):
    source = """
a, b = dist.new_group(), dist.new_group()
t, u = torch.ones(2), torch.ones(2)
order = [(t, a), (u, b)][::1 if rank else -1]
[work.wait() for work in [dist.all_reduce(x, group=g, async_op=True) for x, g in order]]
DDP(nn.Linear(2, 2))(t).sum().backward()
dist.all_gather_object(names := [0, 0], "x" * rank); dist.gather(t, [u, u] if rank == 0 else None); dist.barrier()
dist.scatter(u, [t, t] if rank == 0 else None); dist.recv(u) if rank else dist.send(t, 1)
dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
u.tolist(), names"""
    assert list(checked(world, source)) == [([2, 2], ["", "x"])] * 2
    with pytest.raises(nbdist.Deadlock, match="rank 0 waits in barrier, but rank 1 finished"):
        checked(world, "if rank == 0: dist.barrier()")
    assert sums_rightly(world)


def test_watching_a_rank_frees_none_of_its_objects_on_another_thread(world, monkeypatch):
    monkeypatch.setattr("nbdist._faults.watch.PROBE_PERIOD", 0.001)
    source = """
        import threading, time
        freed_on = set()
        class Local:
            def __del__(self): freed_on.add(threading.current_thread().name)
        def call():
            local = Local(); time.sleep(0)
        for _ in range(300):
            call(); dist.barrier()
        freed_on
    """
    assert on(world, source) == [{"MainThread"}] * 2


def test_a_collective_that_one_probe_misses_is_still_found(world):
    """torch counts a collective a moment before it records it, and a probe can fall in between."""
    source = """
        from nbdist._compat import rank_recorder as groups
        real, missed = groups.recorded, []
        groups.recorded = lambda *args: real(*args) if missed else missed.append(1) or []
        if rank == 1: raise ValueError
        dist.all_reduce(torch.ones(1))
    """
    with pytest.raises(nbdist.RankError, match="That stopped rank 0") as caught:
        on(world, source, timeout=30)
    assert type(caught.value) is nbdist.RankError and sums_rightly(world)


def test_the_same_fault_is_found_each_time(world):
    """After a repair the counts start over, so a rank's report may equal its last one."""
    for _ in range(3):
        fails(world, nbdist.Deadlock, "if rank == 0: work = dist.all_reduce(torch.ones(1), async_op=True)")
    assert sums_rightly(world)


def test_an_abort_over_sizes_is_explained(world):
    assert "--check" in str(fails(world, nbdist.RankCrashed, "dist.all_reduce(torch.ones(4 + 1000 * rank))"))


def test_slow_is_not_stuck(make_world):
    source = """
        import time, threading
        t, pair = torch.ones(1), dist.new_group([1, 2])
        if rank == 0:
            work = dist.all_reduce(t, async_op=True)
            time.sleep(3)
            dist.send(torch.ones(1), 1); work.wait()
        else:
            rank == 1 and dist.recv(torch.ones(1), 0)
            dist.barrier(pair); dist.all_reduce(t)
        later = dist.all_reduce(t, async_op=True)
    """
    world = make_world(3)
    on(world, source)
    assert on(world, "later.wait(); t.item()") == [9, 9, 9]


def test_a_collective_on_a_background_thread_may_span_cells(world):
    on(world, "import threading; t = torch.ones(1); side = dist.new_group()")
    on(
        world,
        "import sys, time\nif rank == 0:\n  thread = threading.Thread(target=dist.all_reduce, args=(t,), kwargs={'group': side})\n  thread.start()\n  while side._get_sequence_number_for_group() == 0: time.sleep(0.01)",
    )
    assert on(world, "dist.all_reduce(t, group=side) if rank else thread.join(); t.item()") == [2, 2]


def test_a_failure_shows_at_once_and_the_others_work_on(make_world, gate, capsys):
    source = f"""
        pair, t = dist.new_group([0, 1]), torch.ones(1)
        assert rank != 2, "early"
        rank == 0 and open("{gate}").read()
        dist.all_reduce(t, group=pair)
    """
    world, seen = make_world(3), []
    running = in_thread(on, world, source)
    until(lambda: seen.append(capsys.readouterr().err) or "[rank 2] AssertionError: early" in "".join(seen))
    gate.write_text("")
    with pytest.raises(nbdist.RankError, match="early"):
        running.result()
    assert on(world, "t.item()") == [2, 2, 1]


def test_a_cut_spares_the_users_sockets(world):
    on(world, "import socket; server = socket.create_server(('127.0.0.1', 0))")
    on(world, "client = socket.create_connection(server.getsockname()); served, _ = server.accept()")
    fails(world, nbdist.RankError, "assert rank; dist.barrier()")
    assert on(world, "client.send(b'x'); served.recv(1)") == [b"x", b"x"]


def test_a_timeout_shows_each_stack(world):
    error = fails(
        world, nbdist.RankTimeout, "def slow():\n  time.sleep(600)\nslow() if rank else dist.barrier()", timeout=1
    )
    assert "in slow\n    time.sleep(600)" in str(error) and "in barrier" in str(error)


def test_a_repair_that_cannot_work_goes_back_to_the_snapshot(world):
    on(
        world,
        "precious = [1]; from torch.distributed import distributed_c10d as c10d; c10d._abort_process_group = None",
    )
    run(world, "if rank: c10d._new_process_group_helper = None")
    with pytest.raises(nbdist.Deadlock, match=r"could not be repaired.*\nAll ranks were replaced, and are back"):
        on(world, "precious.append(2); rank or dist.barrier()")
    assert sums_rightly(world) and on(world, "precious") == [[1], [1]]


@pytest.mark.parametrize("work", ["model = nn.Linear(2, 2)", "time.sleep(0.2)"], ids=["a model", "a long time"])
def test_a_repair_that_cannot_work_gives_up_no_training_unasked(world, tmp_path, monkeypatch, work):
    monkeypatch.setattr("nbdist._session.recovery.MOST_WORK_LOST", 0.1 if "sleep" in work else 30)
    run(world, "import time; from torch.distributed import distributed_c10d as c10d; precious = [1]")
    run(world, "if rank: c10d._new_process_group_helper = None")
    pids = [status.pid for status in world.status()]
    with pytest.raises(nbdist.Deadlock, match=r"(?s)could not be repaired.*stay as they are.*%distributed undo`.$"):
        on(world, f"{work}; precious.append(2); rank or dist.barrier()")
    assert on(world, "precious") == [[1, 2]] * 2 and [status.pid for status in world.status()] == pids
    world.save(tmp_path / "kept")
    world.undo()
    assert sums_rightly(world) and on(world, "precious") == [[1]] * 2
    world.load(tmp_path / "kept")
    assert on(world, "precious") == [[1, 2]] * 2


def test_a_cell_that_forks_leaves_one_rank(world):
    assert on(world, "import os\npid = os.fork()\npid and os.waitpid(pid, 0)[1]") == [0, 0] and sums_rightly(world)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_transfer_in_flight_during_a_typo_gives_its_data_or_an_error(world, culprit):
    start = "big = torch.full([20_000_000], rank + 1.0); work = dist.irecv(big, 0) if rank else dist.isend(big, 1)"
    finish = "try:\n  got = work.wait() and big.sum().item()\nexcept RuntimeError:\n  got = None\ngot"
    for _ in range(3):
        fails(world, nbdist.RankError, f"{start}\nrank == {culprit} and typo\ndist.barrier()")
        assert set(on(world, finish)) <= {20_000_000, None} and sums_rightly(world)


def test_a_matched_transfer_may_be_awaited_in_a_later_cell(world):
    on(world, "big = torch.full([50_000_000], rank + 1.0); work = dist.irecv(big, 0) if rank else dist.isend(big, 1)")
    assert on(world, "work.wait(); big[-1].item()") == [1, 1]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("while True: files.append(open(os.devnull))", nbdist.RankError),
        ("while rank: files.append(open(os.devnull))\ndist.barrier()", nbdist.RankError),
        (
            "with contextlib.suppress(OSError):\n  while True: files.append(open(os.devnull))\nrank or dist.barrier()",
            nbdist.Deadlock,
        ),
    ],
)
def test_running_out_of_descriptors_costs_a_rerun(world, source, kind):
    on(world, "import contextlib, resource; resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400)); files = []")
    for _ in range(3):
        error = fails(world, kind, source, timeout=60)
        assert kind is nbdist.Deadlock or "Too many open files" in str(error)
    assert on(world, "len(files) > 200")[1] and on(world, "files.clear(); open(os.devnull).read()") == ["", ""]


def test_a_worker_that_is_forked_after_faults_collects_no_old_group(world):
    on(world, "import gc; gc.disable(); collect = lambda _: gc.collect()")
    on(world, "ring = [dist.new_group()]; ring.append(ring); dist.destroy_process_group(ring[0]); del ring")
    on(
        world,
        "loader = torch.utils.data.DataLoader(range(8), 4, num_workers=1, persistent_workers=True, worker_init_fn=collect)",
    )
    for _ in range(3):
        fails(world, nbdist.RankError, "rank and typo; dist.barrier()")
        fails(world, nbdist.RankCrashed, "rank and os.abort(); dist.barrier()")
    assert on(world, "[batch.tolist() for batch in loader], gc.isenabled()", ranks=0, timeout=60) == [
        ([[0, 1, 2, 3], [4, 5, 6, 7]], False)
    ]


def test_a_repair_keeps_nothing_alive(world):
    on(world, "import gc, weakref; gc.disable(); box = set(); watch = weakref.ref(box)")
    fails(world, nbdist.RankError, "rank and typo; dist.barrier()")
    assert on(world, "del box; watch()") == [None, None]
