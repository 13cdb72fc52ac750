"""Joining, leaving and failing, on hosts that are network namespaces."""

import contextlib
import json
import os
import pickle
import shlex
import signal
import sys
from dataclasses import replace

import psutil
import pytest
import zmq
from hosts import invite, join, network, start_ray
from support import in_thread, until

import nbdist
from nbdist._compat.torchrun import FIELDS
from nbdist._environment.options import Options
from nbdist._launch import on_ray, torchrun
from nbdist._launch.cluster import join_file, relay
from nbdist._launch.cluster.connection import Disconnected, Uplink
from nbdist._launch.cluster.launcher import Cluster
from nbdist._launch.cluster.roster import Roster
from nbdist._protocol.spill import Spill
from nbdist._protocol.streaming import CHUNK, WINDOW, MessageStream

SUM = "t = torch.tensor(rank + 1.0); dist.all_reduce(t); t.item()"
TRAINING = """
    import copy, torch
    from torch import nn
    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
    net, data = nn.Linear(3, 2).double(), torch.randn(8, 3).double()
"""


def hosts_of(kernel):
    return kernel.ranks("import socket; socket.gethostname()")


def workers(agent):
    return psutil.Process(agent.pid).children()


def test_two_hosts_train_pull_and_report_a_cut_link(tmp_path):
    with network("alpha", "beta") as hosts, hosts[0].kernel(tmp_path) as kernel:
        kernel.run("from nbdist._launch.cluster import connection; connection.SILENCE = 8")
        start, agents = join(kernel, hosts, "-n 2")
        assert hosts_of(kernel) == ["alpha", "beta"] and "Rank 1 joined from beta" in start.text
        kernel.run(TRAINING)
        kernel.run(
            "%%distributed --pull ddp\nddp = nn.parallel.DistributedDataParallel(net); train(ddp, data[rank::2])"
        )
        assert kernel.value(
            "train(alone := copy.deepcopy(net), data) or torch.allclose(alone.weight, ddp.weight, rtol=0, atol=1e-12)"
        )
        kernel.run("%%distributed --ranks 1 --pull big\nbig = torch.arange(1 << 25)")
        assert kernel.value("big.nbytes == 256 << 20 and torch.equal(big, torch.arange(1 << 25))")

        keys = [value for name, value in json.loads((tmp_path / "join file").read_text()).items() if "key" in name]
        seen = [
            str(psutil.Process(pid).cmdline()) + str(psutil.Process(pid).environ())
            for host in hosts
            for pid in host.processes()
        ]
        seen += [agent.log.read_text() for agent in agents] + [str(cell.messages) for cell in kernel.cells.values()]
        assert len(keys) == 3 and not any(key in text for key in keys for text in seen)
        assert (tmp_path / "join file").stat().st_mode & 0o777 == 0o600

        cell = kernel.start("%%distributed\nprint('summing', rank)\nwhile True: dist.all_reduce(torch.ones(1))")
        kernel.wait(lambda: cell.has_sent("summing 1"))
        hosts[0].sh("ip link set to-beta nomaster")
        assert kernel.finish(cell).error["ename"] == "RankCrashed"
        assert (
            "host beta (10.9.0.2) was lost with rank 1" in cell.traceback
            and "Rank 1 lost `big`, `ddp`" in cell.traceback
        )
        assert "There is no node for rank 1" in kernel.fail("%%distributed\n1").traceback
        kernel.run("%%distributed --ranks 0 --pull rescued\nrescued = ddp")
        assert kernel.value("torch.equal(rescued.weight, ddp.weight)")
        hosts[0].sh("ip link set to-beta master eth0")
        until(lambda: not hosts[1].files())
        kernel.run("%distributed stop")
        assert agents[0].wait() == 0 and not (tmp_path / "join file").exists()


@pytest.mark.long
def test_neither_a_held_gil_nor_a_slow_link_is_a_fault_and_a_broken_one_costs_nothing(tmp_path):
    with network("alpha", "beta", "gamma", "omega") as hosts, hosts[0].kernel(tmp_path) as kernel:
        _, beta, gamma, omega = hosts
        kernel.run("from nbdist._launch.cluster import connection; connection.SILENCE = 8")
        _, agents = join(kernel, hosts[1:], "-n 3")
        # Both last longer than any silence that is tolerated. The notebook holds its own GIL meanwhile.
        beta.sh("tc qdisc add dev eth0 root tbf rate 800kbit burst 16kb latency 100ms")
        kernel.run("%%distributed --background\nkept = rank; dist.broadcast(torch.ones(150_000), 0)")
        kernel.run("%distributed wait")
        kernel.run("%%distributed --background\nimport ctypes; ctypes.PyDLL(None).sleep(11);")
        kernel.run(
            "import nbdist, ctypes; assert nbdist.current().status()[1].memory; ctypes.PyDLL(None).sleep(10)\n%distributed wait"
        )

        beta.sh("tc qdisc delete dev eth0 root")
        gamma.sh(f"ip neighbour replace {omega.address} lladdr 02:00:00:00:00:01 dev eth0")
        assert "The link from omega (rank 2) to gamma" in kernel.fail("%%distributed\ndist.barrier()").traceback
        gamma.sh(f"ip neighbour delete {omega.address} dev eth0")
        omega.sh(f"ip route add unreachable {beta.address}")
        assert "The link from omega (rank 2) to beta" in kernel.fail("%%distributed\n1").traceback
        omega.sh(f"ip route delete unreachable {beta.address}")
        assert kernel.ranks(f"{SUM} + kept") == [6, 7, 8]

        kernel.manager.signal_kernel(signal.SIGKILL)
        assert [agent.wait() for agent in agents] == [1, 1, 1]
        until(lambda: not any(host.files() or host.processes() for host in hosts))
        assert not (tmp_path / "join file").exists()


@pytest.mark.long
def test_workers_that_torchrun_restarts_rejoin(tmp_path):
    with network("alpha") as (alpha,), alpha.kernel(tmp_path) as kernel:
        kernel.run("%%distributed --launcher torchrun --elastic max_restarts=1\nmine = rank")
        listening = alpha.start("ss -Htln")
        assert listening.wait() == 0 and {
            line.split()[3].rpartition(":")[0] for line in listening.log.read_text().splitlines()
        } == {"127.0.0.1"}
        worker = psutil.Process(kernel.ranks("import os; os.getppid()")[0]).parent()
        assert worker.parent().ppid() == kernel.value("__import__('os').getpid()")
        cell = kernel.start("%%distributed\nimport time; print('asleep'); time.sleep(600)")
        kernel.wait(lambda: cell.has_sent("asleep"))
        worker.kill()
        assert "was lost with ranks 0-1" in kernel.finish(cell).traceback and "lost `mine`" in cell.traceback
        assert "Ranks 0-1 were replaced, and lost `mine`" in kernel.run("%%distributed\n1").text
        assert kernel.ranks(f"import os; {SUM}, os.environ['TORCHELASTIC_RESTART_COUNT']") == [(3, "1")] * 2
        assert "`mine` was lost" in kernel.fail("%%distributed\nmine").traceback
        kernel.run("%distributed stop")
        until(lambda: not alpha.files() and len(alpha.processes()) == 2)  # the kernel, and its warm supervisor


def test_missing_ranks_are_listed_and_other_versions_are_refused(tmp_path):
    identity = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "3"}
    command = f"{sys.executable} -m nbdist '{tmp_path}/join file'"
    with network("alpha") as (alpha,), alpha.kernel(tmp_path) as kernel:
        cell, shown = invite(kernel, "-n 3 --nodes 3 --elastic rdzv_backend=static --elastic rdzv_endpoint=head:1")
        assert "--rdzv-endpoint=head:1 --node-rank=0 -m nbdist" in shown and cell.has_sent("--node-rank=2")
        kernel.manager.interrupt_kernel()
        assert "ranks 0-2 did not join yet" in kernel.finish(cell).traceback
        assert "has the join file" in kernel.fail("%distributed start -n 6").text

        assert kernel.run("%distributed status").text == "3 ranks through torchrun on 3 nodes."

        cell, _ = invite(kernel, "-n 3 --elastic rdzv_timeout=5")
        worker = alpha.start(command, **identity)
        assert "rank 0 joined from alpha, but ranks 1-2 did not join" in kernel.finish(cell).traceback
        assert worker.wait() == 0

        (other := tmp_path / "other/torch-1.0.dist-info").mkdir(parents=True)
        (other / "METADATA").write_text("Name: torch\nVersion: 1.0+cu90\n")
        cell, _ = invite(kernel, "-n 3")
        worker = alpha.start(command, PYTHONPATH=str(other.parent), **identity)
        assert "host alpha has torch 1.0, but the notebook has torch 2." in kernel.finish(cell).traceback
        assert worker.wait() == 1 and "has torch 1.0" in worker.log.read_text()


def test_torchrun_reads_every_elastic_field_from_the_command_that_is_shown(tmp_path, monkeypatch):
    from torch.distributed import run

    given = {
        "run_id": "mine",
        "max_restarts": 3,
        "monitor_interval": 0.5,
        "rdzv_backend": "c10d",
        "rdzv_endpoint": "localhost:1",
        "role": "a role",
        "local_addr": "127.0.0.1",
        "start_method": "fork",
        "log_line_prefix_template": "[${rank}] ",
        "event_log_handler": "console",
        "signals_to_handle": "SIGTERM,SIGINT",
        "shutdown_timeout": 7,
        "rdzv_configs": {"close_timeout": "9"},
        "rdzv_timeout": 60,
    }
    assert set(given) == set(FIELDS)
    if not hasattr(run.LaunchConfig, "shutdown_timeout"):
        with pytest.raises(ValueError, match=r"shutdown_timeout needs torch 2\.12"):
            nbdist.World(2, launcher="torchrun", elastic=given)
        del given["shutdown_timeout"]
    elastic = Options().updated({"elastic": given}).elastic
    with contextlib.closing(torchrun.invite(1, 1, str(tmp_path / "join"), "127.0.0.1", elastic)) as cluster:
        program, assignment, launcher, *arguments = shlex.split(cluster.instructions[1].split("`")[1])
    assert (program, launcher) == ("env", "torchrun")
    monkeypatch.setenv(*assignment.split("=", 1))
    config = vars(run.config_from_args(run.parse_args(arguments))[0])
    assert config["rdzv_configs"]["join_timeout"] == str(given.pop("rdzv_timeout"))
    assert config["rdzv_configs"].items() >= given.pop("rdzv_configs").items()
    assert {name: config[name] for name in given} == given


@pytest.mark.long
def test_ray_starts_a_cluster_of_its_own_and_ends_it(tmp_path):
    with network("alpha") as (alpha,), alpha.kernel(tmp_path) as kernel:
        assert kernel.ranks(SUM, "-n 3 --launcher ray") == [6] * 3
        kernel.run("%distributed stop")
        until(lambda: not alpha.files() and len(alpha.processes()) == 2)


@pytest.mark.long
def test_ray_shares_a_nodes_gpus_says_what_is_missing_and_gives_all_back(tmp_path):
    """The GPUs are only numbers that Ray was told of, so the ranks use the CPU."""
    with network("alpha") as (alpha,), alpha.kernel(tmp_path) as kernel:
        address = start_ray([alpha], "--num-cpus=4 --num-gpus=2", {alpha: {"CUDA_VISIBLE_DEVICES": "6,7"}})
        kernel.run(f"import ray; ray.init('{address}');")
        seen = kernel.ranks("import os; sorted(os.environ['CUDA_VISIBLE_DEVICES'].split(','))", "--launcher ray")
        assert seen == [["6", "7"]] * 2 and "GPU" not in kernel.value("ray.available_resources()")
        assert (
            "need 1 CPU and 1 GPU, and it has 2 CPUs and 0 GPUs free"
            in kernel.fail("%distributed start -n 1 --launcher ray").text
        )
        assert (
            "need 2 nodes with 1 CPU and 1 GPU, and it has 1 node"
            in kernel.fail("%distributed start --nodes 2 --launcher ray").text
        )
        assert kernel.ranks("'os' in globals()") == [True] * 2  # the first world is still the current one
        kernel.run("%distributed stop")
        until(
            lambda: kernel.value("ray.available_resources().get('GPU'), ray.available_resources().get('CPU')") == (2, 4)
        )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"Python": "3.9"}, "host h has Python 3.9, but the notebook has Python 3.1"),
        ({"nbdist": "build 0"}, "host h has nbdist build 0, but the notebook has nbdist build "),
        ({}, "torchrun on host h started 8 ranks in all, but the notebook asked for 2"),
    ],
)
def test_a_worker_that_differs_is_told_how(change, complaint):
    assert (
        Roster(2)
        .objection({"host": "h", "versions": join_file.versions() | change, "world_size": 8})
        .startswith(complaint)
    )


def test_ray_numbers_ranks_node_by_node():
    places = [("a", {"V": "1"}), ("b", {"V": "0"}), ("a", {"V": "3"})]
    assert on_ray.number(places, 1) == [(0, [0, 1], {"V": "1,3"}), (1, [2], {"V": "0"})]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_peer_without_the_key_is_dropped_before_anything_is_read(tmp_path):
    cluster, trap = Cluster(1, "127.0.0.1", 60), pickle.dumps(Trap(tmp_path / "sprung"))
    arrival = json.dumps(vars(relay.Arrival("h", join_file.versions(), 1, [0], 0, {}, False))).encode()
    public, secret = (key.decode() for key in zmq.curve_keypair())

    def serve(future):
        until(lambda: cluster.poll(0.05, ()) or future.done())
        return future.result()

    def plain():
        with (
            zmq.Context() as context,
            context.socket(zmq.DEALER) as peer,
            peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor,
        ):
            peer.linger = peer.sndtimeo = 0
            peer.connect(f"tcp://127.0.0.1:{cluster.join_info.port}")
            with contextlib.suppress(zmq.Again):  # it may have been dropped already
                peer.send(arrival), peer.send(trap)
            monitor.recv_multipart()

    try:
        serve(in_thread(plain))
        for wrong in ({"public_key": public, "secret_key": secret}, {"notebook_key": public}):
            with pytest.raises(Disconnected, match="does not take this join file's key"):
                serve(in_thread(Uplink, replace(cluster.join_info, **wrong)))
        assert not (tmp_path / "sprung").exists() and not cluster._roster.workers
        uplink = serve(in_thread(Uplink, cluster.join_info))  # with the key, the very same frames do get through
        uplink.post(arrival), uplink.post(trap)
        until(lambda: cluster.poll(0.05, ()) or (tmp_path / "sprung").exists())
        uplink.close()
    finally:
        cluster.dismiss()


def test_a_join_file_of_version_1_is_read_and_others_are_explained(tmp_path):
    keys = dict.fromkeys(("notebook_key", "public_key", "secret_key"), "k" * 40)
    good = {"format": "nbdist join file", "version": 1, "host": "10.0.0.1", "port": 5000, **keys}
    (path := tmp_path / "join").write_text(json.dumps(good))
    assert (key := join_file.read(path)).port == 5000 and "kkk" not in repr(key)
    for change, complaint in [
        ({"version": 2}, "version 2"),
        ({"port": "x"}, "port"),
        ({"secret_key": "k"}, "key"),
        ({"format": 1}, "not a join file"),
    ]:
        path.write_text(json.dumps(good | change))
        with pytest.raises(ValueError, match=complaint):
            join_file.read(path)
    with pytest.raises(ValueError, match="is no join file, so it is left alone"):
        nbdist.World(1, launcher="torchrun", join_file=path, host="127.0.0.1")
    assert json.loads(path.read_text())["format"] == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"nodes": 2}, "needs another launcher"),
        ({"launcher": "pbs"}, "must be one of local, slurm, ssh, torchrun, ray"),
        ({"launcher": "ssh"}, "go together"),
        ({"launcher": "ssh", "hosts": "-oProxyCommand=x"}, "hosts must list"),
        ({"launcher": "ssh", "hosts": "a,b", "nodes": 1}, "there are 2 hosts"),
        ({"launcher": "ssh", "hosts": "a,b,c"}, "cannot be spread evenly"),
        ({"slurm": {"time": 1}}, "need --launcher slurm"),
        ({"launcher": "slurm", "slurm": {"nodes": 2}}, "follows from"),
        ({"launcher": "slurm", "slurm": {"wrap": "x"}}, "cannot be given"),
        ({"python": "python3"}, "is for the slurm and ssh launchers"),
        ({"launcher": "torchrun", "nodes": 2}, "needs a join file"),
        ({"launcher": "torchrun", "nodes": 3, "join_file": "x"}, "cannot be spread evenly"),
        ({"launcher": "torchrun", "join_file": "/no/such/x", "host": "127.0.0.1"}, "cannot write the join file"),
        ({"launcher": "torchrun", "join_file": "x", "host": "192.0.2.1"}, "cannot listen on 192.0.2.1"),
        ({"launcher": "torchrun", "host": "a b"}, "host must be"),
        ({"launcher": "torchrun", "elastic": {"max_restart": 1}}, "must be one of .*max_restarts"),
        ({"launcher": "torchrun", "elastic": {"max_restarts": -1}}, "max_restarts must be a whole number"),
        ({"launcher": "torchrun", "elastic": {"nproc_per_node": 1}}, "follows from"),
        ({"launcher": "torchrun", "init_method": "file"}, "needs the local launcher"),
        ({"launcher": "ray", "join_file": "x"}, "for the torchrun launcher"),
        ({"launcher": "ray", "gpus": "0"}, "Ray chooses"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        nbdist.World(2, **options)


@pytest.mark.parametrize("disk", ["with room", "missing"])
def test_a_file_streams_once_within_the_window(tmp_path, disk):
    (tmp_path / "with room").mkdir()
    outward, homeward, data = [], [], os.urandom(3 * WINDOW + 5)
    sender = MessageStream(outward.append, None, lends=True)
    receiver = MessageStream(homeward.append, lambda: Spill(str(tmp_path / disk), None, 0), lends=False)
    parcel = Spill(str(tmp_path), None, 0).pack([memoryview(b"head"), memoryview(data)])

    def deliver():
        arrived, total = [], 0
        while outward:
            assert (waiting := sum(map(len, outward))) < WINDOW + 2 * CHUNK
            total += waiting
            while outward:
                arrived.append(receiver.receive(outward.pop(0)))
            while homeward:
                sender.receive(homeward.pop(0))
        return list(filter(None, arrived)), total

    sender.send([parcel]), sender.send([parcel])
    arrived, total = deliver()
    assert [[bytes(part) for part in copy.open()] == [b"head", data] for (copy,) in arrived] == [True, True]
    assert total < 1.01 * len(data)
    parcel.discard(), sender.recall(), deliver()
    assert not list((tmp_path / "with room").iterdir())
