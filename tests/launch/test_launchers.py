"""The contract that every launcher keeps. All but the local one run it on two hosts, whose clocks differ by an hour."""

import json
import shlex
import time
from contextlib import contextmanager

import daemons
import pytest
import training
from hosts import an_hour_behind, join, network, start_ray
from support import until

SUM = "t = torch.tensor(rank + 1.0); dist.all_reduce(t); t.item()"


@contextmanager
def hosts_for(launcher, folder):
    """With the notebook's environment."""
    if launcher == "slurm":
        with daemons.slurm(folder, "alpha", "beta", login=False) as slurm:
            yield slurm.hosts, slurm.environment
    else:
        with daemons.sshd(folder, "alpha", "beta") if launcher == "ssh" else network("alpha", "beta") as hosts:
            yield hosts, {}


@pytest.fixture(scope="module", params=["local", "torchrun", "ray", "slurm", "ssh"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with hosts_for(request.param, folder) as (hosts, environment), hosts[0].kernel(folder, **environment) as kernel:
        kernel.launcher, kernel.hosts = request.param, hosts
        own = {hosts[1]: an_hour_behind(kernel.folder) | {"OWN": "beta's"}}
        kernel.run("import nbdist, os, torch\nfrom torch import nn\nos.environ['EARLY'] = 'set'")
        if request.param == "torchrun":
            join(kernel, hosts, "-n 4", own)
        elif request.param == "ray":
            kernel.run(f"%env RAY_ADDRESS={start_ray(hosts, '--num-cpus=2', own)}")
            kernel.run("%distributed start -n 4 --launcher ray")
        elif request.param in ("slurm", "ssh"):
            kernel.run(f"python = {shlex.quote(daemons.python_that(folder, 'beta', **own[hosts[1]]))!r}")
            where = "--nodes 2" if request.param == "slurm" else "--hosts alpha,beta"
            kernel.run(f"%distributed start -n 4 --launcher {request.param} {where} --python {{python}}")
        else:
            kernel.run("%distributed start -n 4")
        kernel.names = kernel.value("[one.host for one in nbdist.current().status()]")
        yield kernel
        kernel.run("%distributed stop")
        until(lambda: not any(host.files() for host in hosts))


def test_ranks_are_numbered_node_by_node(site):
    per_node = 4 if site.launcher == "local" else 2
    source = "import os; [int(os.environ[name]) for name in 'RANK LOCAL_RANK GROUP_RANK LOCAL_WORLD_SIZE'.split()], local_rank"
    assert site.ranks(source) == [([r, r % per_node, r // per_node, per_node], r % per_node) for r in range(4)]
    assert site.names in (
        [["alpha"] * 4] if per_node == 4 else [[a, a, b, b] for a, b in (("alpha", "beta"), ("beta", "alpha"))]
    )
    assert site.ranks(SUM) == [10] * 4


def test_a_node_keeps_its_environment_and_follows_the_notebooks_changes(site):
    site.run("os.environ['LATE'] = 'too'")
    found = site.ranks("import os; [os.environ.get(name) for name in ('EARLY', 'LATE', 'OWN')]")
    assert found == [["set", "too", "beta's" if name == "beta" else None] for name in site.names]


def test_variables_follow_the_rules(site):
    site.run("class Net(nn.Linear): pass\nconfig = {'width': 2}")
    site.run("%%distributed\nnet, held = Net(config['width'], 1), [config]")
    site.run("config['width'] = 3")
    assert site.ranks("held[0]['width']", "--pull net") == [3] * 4
    assert site.value("type(net) is Net")


def test_large_values_travel_both_ways_and_leave_no_file(site):
    site.run("big = torch.arange(5_000_000)")
    # A mapping names its file, which must be one for each node.
    mapped = "[line.split()[5:6] for line in open('/proc/self/maps') if int(line.split('-')[0], 16) <= big.data_ptr()][-1][0]"
    assert len(set(site.ranks(f"big.sum(); {mapped}"))) == len(set(site.names))
    site.run("%%distributed -o back\nbig + rank;")
    assert site.value("[torch.equal(one, big + r) for r, one in enumerate(back)]") == [True] * 4
    assert site.value("list(nbdist.current().run(len, (bytes(3 << 20),)))") == [3 << 20] * 4
    assert "x" * 1000 in site.fail("%%distributed --ranks 3\nraise ValueError('x' * 3_000_000)").traceback
    until(
        lambda: (
            not [
                file
                for host in site.hosts
                for folder in host.files()
                for file in folder.glob("[sc]*-????????")
                if not file.name.startswith("store")
            ]
        )
    )


def test_the_view_gets_text_displays_and_reports(site):
    source = """
        import os; print('printed', rank); os.system('echo native')
        display({'text/html': '<b>' + 'x' * 2_000_000 + '</b>'}, raw=True); nbdist.report(loss=rank)
    """
    assert "printed 3" in site.run("%%distributed -o shown\n" + source.replace("        ", "")).text
    assert site.value("shown.outputs[3].stdout, len(shown.outputs[3].displays[0]['text/html']), shown.metrics[3]") == (
        "printed 3\nnative\n",
        2_000_007,
        [{"loss": 3}],
    )


def test_an_interrupt_frees_a_sleep_and_a_collective(site):
    cell = site.start(
        "%%distributed\nimport time; kept = rank; print('in', rank)\ntime.sleep(600) if rank == 3 else dist.barrier()"
    )
    site.wait(lambda: all(cell.has_sent(f"in {rank}") for rank in range(4)))
    site.manager.interrupt_kernel()
    assert site.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert site.ranks(f"{SUM} + kept") == [10, 11, 12, 13]


def test_a_typo_and_a_deadlock_cost_a_rerun(site):
    cell = site.fail("%%distributed\nkept = rank\nif rank == 2: typo\ndist.barrier()")
    assert "rank 2 raised NameError" in cell.traceback and "All variables are intact" in cell.traceback
    assert site.fail("%%distributed\nif rank == 3: dist.barrier()").error["ename"] == "Deadlock"
    assert site.fail("%%distributed --check\ndist.all_reduce(torch.ones(rank + 1))").error["ename"] == "Deadlock"
    assert site.fail("%%distributed --timeout 0.2\nimport time; time.sleep(600)").error["ename"] == "RankTimeout"
    assert site.ranks(f"{SUM} + kept") == [10, 11, 12, 13]


@pytest.mark.parametrize("first", [0, 3])
def test_the_first_cause_is_found_whatever_the_clocks_say(site, first):
    source = f"""%%distributed --ranks 0,3
        import os, time
        while rank != {first} and not os.path.exists('failed-{first}'): time.sleep(0.01)
        raise ValueError(rank)
    """
    cell = site.start(source.replace("        ", ""))
    site.wait(lambda: cell.has_sent("ValueError"))
    (site.folder / f"failed-{first}").touch()
    assert site.finish(cell).traceback.startswith(f"RankError: rank {first} raised")


def test_a_killed_rank_heals_and_state_is_undone_saved_and_loaded(site):
    site.run(
        "%%distributed\nkept = torch.full([1 << 19], rank); ddp = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))"
    )
    cell = site.fail(
        "%%distributed\nimport os; ddp.module.bias.data.fill_(7)\nif rank == 2: os.kill(os.getpid(), 9)\ndist.barrier()"
    )
    assert "rank 2 was killed by SIGKILL" in cell.traceback and "ranks 0-1, 3 are intact" in cell.traceback
    look = "kept[-1].item(), ddp.module.bias[0].item() == 7"
    assert site.ranks(look) == [(rank, True) for rank in range(4)] and site.ranks(SUM) == [10] * 4
    site.run("%distributed save state")
    site.run("%%distributed\nkept += 1")
    site.run("%distributed undo")
    assert site.ranks(look) == [(rank, True) for rank in range(4)]
    site.run("%distributed restart\n%distributed load state")
    assert site.ranks(look) == [(rank, True) for rank in range(4)]


def test_ddp_trains_through_a_typo_and_a_kill_and_comes_home(site):
    site.run(f"%%distributed\n{training.source()}\ntrain(2)")
    site.fail("%%distributed\ntrain(1, lambda: rank == 3 and typo)")
    assert "lost" not in site.fail("%%distributed\ntrain(1); train(1, lambda: die(2))").traceback
    [(steps, bias)] = set(site.ranks("train(2); scheduler.last_epoch, model.module.up.bias[0].item()", "--pull model"))
    assert (steps, bias) == (5, site.value("model.up.bias[0].item()"))


def test_the_debugger_opens_on_the_failed_rank(site):
    site.fail("%%distributed\n(lambda local: 1 / (3 - rank))(rank * 111)")
    cell = site.start("%distributed debug", stdin=True)
    site.answer("p local")
    site.answer("q")
    assert "333" in site.finish(cell).text


def test_a_profile_is_on_one_clock(site):
    behind = [time.time() - now > 1800 for now in site.ranks("import time; time.time()")]
    assert behind == [name == "beta" for name in site.names]
    site.run("%%distributed --profile\ndist.barrier();")
    trace = json.loads(next(site.folder.glob("profile-*.json")).read_text())
    starts = [event["ts"] for event in trace["traceEvents"] if event["name"] == "cell" and event["ph"] == "X"]
    assert len(starts) == 4 and max(starts) - min(starts) < 60e6
    assert abs(trace["baseTimeNanoseconds"] / 1e9 + starts[0] / 1e6 - time.time()) < 600


def test_a_restart_gives_new_ranks_on_the_same_nodes(site):
    site.run("%%distributed\nonly_before = 1")
    site.run("%distributed restart")
    assert site.ranks(f"{SUM}, 'only_before' in globals()") == [(10, False)] * 4
    assert site.value("[one.host for one in nbdist.current().status()]") == site.names


def test_an_export_names_the_device_that_the_nodes_had(site):
    site.run("%%distributed\nexported = 1")
    site.run("%distributed export train.py")
    assert 'torch.device("cpu")\ndist.init_process_group("gloo")' in (site.folder / "train.py").read_text()
