import collections
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import NO_GPU, in_thread, is_gone, on, run_script, sums_rightly, unshared, until

import nbdist
from nbdist._environment import hardware


def add_up(value, *, scale=1):
    total = torch.tensor(value * scale * (dist.get_rank() + 1))
    dist.all_reduce(total)
    print("rank", dist.get_rank())
    return total.item()


def test_run_takes_importable_and_nested_functions(world):
    results = world.run(add_up, (1,), {"scale": 2})
    assert list(results) == [6, 6] and results.outputs[1].stdout == "rank 1\n"
    offset = 5
    assert list(world.run(lambda: dist.get_rank() + offset, ranks=[1])) == [6]


def test_arguments_are_copies_each_time(world):
    def grow(items):
        items.append(1)
        return len(items)

    items = []
    assert list(world.run(grow, (items,))) == list(world.run(grow, (items,))) == [1, 1]


def test_push_scatter_and_pull(world):
    world.push(a=1, values=[2])
    world.scatter("shard", torch.arange(4).chunk(2))
    on(world, "total = a + values[0] + shard.sum().item()")
    assert list(world.pull("total")) == [4, 8] and world.pull("total", ranks=1)[1] == 8
    with pytest.raises(IndexError, match="only from rank 1"):
        world.pull("total", ranks=1)[0]
    with pytest.raises(ValueError, match="each of the 2 ranks, not 3"):
        world.scatter("shard", [1, 2, 3])
    with pytest.raises(nbdist.TransferError, match="rank 0 has no variable `absent`"):
        world.pull("absent")


def test_launch_and_the_decorator_reuse_a_warm_world(make_world):
    @nbdist.distributed(n=2, device="cpu")
    def pid(offset=0):
        return os.getpid() + offset

    assert list(pid(offset=0)) == list(nbdist.launch(os.getpid, n=2, device="cpu"))
    with pytest.raises(TypeError, match="nope"):
        pid(nope=1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"n": 0}, "from 1"), ({"n": "two"}, "whole number"), ({"n": True}, "whole number"), ({"thread": 1}, "'threads'")],
)
def test_bad_options_are_value_errors(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        nbdist.World(**options)


def test_more_ranks_than_memory_allows_are_refused(monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 100 << 20)
    with pytest.raises(ValueError, match="64 ranks need about"):
        nbdist.World(64, device="cpu")


def test_a_closed_world_says_so(world):
    pids = [status.pid for status in world.status()]
    world.close()
    world.close()
    assert all(map(is_gone, pids))
    with pytest.raises(RuntimeError, match="closed"):
        world.execute("1")


def test_closing_flushes_the_users_files(world, tmp_path):
    on(world, f"log = open(f'{tmp_path}/{{rank}}', 'w'); log.write('kept')")
    world.close()
    assert (tmp_path / "1").read_text() == "kept"


def test_restart_and_close_end_a_running_cell(world, gate):
    for end in (world.restart, world.close):
        running = in_thread(world.execute, f"open('{gate}')")
        until(lambda: world.status()[0].state == "busy")
        end()
        with pytest.raises(RuntimeError, match="stopped while this was running"):
            running.result()


def test_spawned_ranks_work_as_on_macos(make_world, main, monkeypatch):
    monkeypatch.setenv("NBDIST_START_METHOD", "spawn")
    world = make_world(2)
    main("class A: pass\na = A()")
    assert sums_rightly(world) and type(on(world, "a")[0]) is main["A"]
    assert all("spawned" in line for line in on(world, "import psutil; psutil.Process().cmdline()[-1]"))
    with pytest.raises(nbdist.RankCrashed):
        on(world, "import os; rank and os.abort(); dist.barrier()")
    assert sums_rightly(world)


def test_variables_that_torch_reads_at_import_reach_new_ranks(make_world, monkeypatch):
    make_world(1)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    world = make_world(1, env={"TORCH_DISTRIBUTED_DEBUG": "INFO"})
    assert on(world, "torch.backends.cpu.get_cpu_capability(), dist.get_debug_level().name") == [("DEFAULT", "INFO")]


def test_a_script_needs_no_guard_no_dns_and_no_more_threads_than_cpus(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('a stray file must not be imported')")
    script = """
        import os, sys
        del sys.path[0]
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        import nbdist
        scale = 2
        def threads():
            import numpy, threadpoolctl, torch
            torch.ones(64, 64) @ torch.ones(64, 64), numpy.ones((64, 64)) @ numpy.ones((64, 64))
            torch.distributed.barrier()
            return max(torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
        print(list(nbdist.launch(threads, n=4)), list(nbdist.launch(threads, n=4, threads=3)))
        os.environ["OMP_NUM_THREADS"] = "2"
        print(list(nbdist.launch(threads, n=3)), nbdist.launch(lambda: scale, n=4).aggregate("sum"))
    """
    isolated = unshared("--uts --net", "hostname no-such-host.invalid && ip link set lo up")
    done = run_script(tmp_path, script, prefix=isolated)
    assert done.stdout.splitlines() == ["[1, 1, 1, 1] [3, 3, 3, 3]", "[2, 2, 2] 8"]


def test_terminal_ipython(tmp_path):
    (tmp_path / "cells.ipy").write_text(
        "%load_ext nbdist\nx = 20\nget_ipython().run_cell('%%distributed\\nprint(rank)\\nx + rank')"
    )
    command = [sys.executable, "-m", "IPython", "--no-banner", f"--ipython-dir={tmp_path}", "cells.ipy"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | NO_GPU, capture_output=True, text=True)
    assert sorted(done.stdout.splitlines()) == ["[rank 0] 0", "[rank 0] 20", "[rank 1] 1", "[rank 1] 21"], done.stderr


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("how", "values", "expected"),
    [
        ("mean", [{"a": [1, 2], "n": "x"}, {"n": "x", "a": [3, 6]}], {"a": [2.0, 4.0], "n": "x"}),
        ("sum", [Point(1, 2), Point(3, 4)], Point(4, 6)),
        ("min", [2, 1.5], 1.5),
        ("max", [torch.tensor([1, 5]), torch.tensor([3, 2])], torch.tensor([3, 5])),
        ("mean", [torch.tensor(1), torch.tensor(2)], torch.tensor(1.5).double()),
        ("sum", [np.array([200], "u1")] * 2, np.array([400], "u8")),
        ("concat", [{"a": [1], "b": 1}, {"a": [2, 3], "b": 2}], {"a": [1, 2, 3], "b": [1, 2]}),
        ("concat", [torch.ones(1, 2), torch.ones(2, 2)], torch.ones(3, 2)),
        ("concat", [torch.tensor(1), torch.tensor(2)], torch.tensor([1, 2])),
        ("max", [1, float("nan")], float("nan")),
    ],
)
def test_aggregate(how, values, expected):
    assert repr(nbdist.Results(dict(enumerate(values))).aggregate(how)) == repr(expected)


@pytest.mark.parametrize(
    ("how", "values", "complaint"),
    [
        ("median", [1, 2], "one of mean"),
        ("sum", [{"a": 1}, {"b": 1}], "only some ranks"),
        ("sum", [[1], [1, 2]], "different lengths"),
        ("mean", [{"a": 1}, {"a": None}], r"the result\['a'\]"),
        ("sum", [torch.ones(1), torch.ones(2)], "equal size"),
    ],
)
def test_aggregate_refuses_what_does_not_line_up(how, values, complaint):
    with pytest.raises(ValueError, match=complaint):
        nbdist.Results(dict(enumerate(values))).aggregate(how)


def test_results_and_errors_can_be_pickled(world):
    results = pickle.loads(pickle.dumps(world.execute("print('hi'); nbdist.report(x=rank); rank")))
    assert (list(results), results.outputs[0].stdout, results.metrics[1]) == ([0, 1], "hi\n", [{"x": 1}])
    with pytest.raises(nbdist.RankError) as caught:
        world.execute("assert not rank")
    assert pickle.loads(pickle.dumps(caught.value)).rank == 1


def test_four_ranks_train_to_the_weights_of_one_process(main, make_world):
    main(
        """
from sklearn.datasets import load_digits
X, y = (torch.tensor(part[:400]) for part in load_digits(return_X_y=True))
model = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10)).double()
def train(model, X, y):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X / 16), y).backward()
        optimizer.step()
"""
    )
    trained = on(make_world(4), "model = DDP(model); train(model, X[rank::4], y[rank::4]); model")
    main("train(model, X, y)")
    for model in trained:
        torch.testing.assert_close(model.state_dict(), main["model.state_dict()"], rtol=0, atol=1e-12)
