"""A login node and two compute nodes, under a real Slurm."""

import re
import signal

import daemons
import pytest
from support import until

from nbdist._environment.options import Options
from nbdist._environment.placement import ask_of_cluster
from nbdist._launch import slurm as launcher
from nbdist._launch import slurm_queue

START = "%distributed start -n 2 --nodes 2 --launcher slurm"
LOOP = "%%distributed\nimport time; steps = [rank]\nprint('looping', rank)\nwhile True: steps.append(1); dist.barrier(); time.sleep(0.1)"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with daemons.slurm(tmp_path_factory.mktemp("slurm"), "login", "n1", "n2") as cluster:
        yield cluster


@pytest.fixture
def kernel(slurm, tmp_path):
    with slurm.hosts[0].kernel(tmp_path, **slurm.environment) as kernel:
        yield kernel
    until(lambda: not slurm.jobs() and not list(slurm.folder.glob(".cache/nbdist/*")))


def looping(kernel):
    cell = kernel.start(LOOP)
    kernel.wait(lambda: cell.has_sent("looping 1") or cell.done)
    return cell


def goes_on_from(kernel, error):
    kernel.run("%distributed stop")
    kernel.run(re.search("`(%distributed load .*?)`", error)[1])
    assert [(own[0], len(own) > 1) for own in kernel.ranks("steps")] == [(0, True), (1, True)]
    kernel.run("%distributed stop")


def test_refusals_queueing_and_cancelling(slurm, kernel):
    assert "Invalid partition name" in kernel.fail(f"{START} --slurm partition=absent").text
    died = kernel.fail(f"{START} --python /no/python").traceback
    assert "/no/python: not found" in died and "--python" in died

    kernel.run("""import shlex; awkward = "a 'b'\\n$(touch gotcha)"; comment = shlex.quote(awkward)""")
    cell = kernel.start(f"{START} --slurm begin=now+1hour --slurm comment={{comment}} --slurm time=2:00:00")
    kernel.wait(lambda: cell.has_sent("(BeginTime). It is expected to start at") or cell.done)
    kernel.manager.interrupt_kernel()
    assert "stays in the queue" in kernel.finish(cell).traceback
    [job] = slurm.jobs()
    assert f"job {job} waits in the queue" in kernel.run("%distributed status").text
    assert slurm(f"squeue --noheader --jobs={job} --format=%k") == kernel.value("awkward")
    slurm(f"scontrol update jobid={job} starttime=now")
    assert kernel.ranks("import socket; socket.gethostname()") == ["n1", "n2"] and slurm.jobs() == [job]
    assert re.search(f"job {job} has (2 h 0|1 h 59) min left", kernel.run("%distributed status").text)

    cell = looping(kernel)
    slurm(f"scancel {job}")
    assert f"job {job} was cancelled" in kernel.finish(cell).traceback
    kernel.run("%distributed stop")

    cell = kernel.start(f"{START} --slurm hold")
    kernel.wait(lambda: cell.has_sent("JobHeldUser"))
    kernel.manager.interrupt_kernel()
    kernel.finish(cell)
    kernel.run("%distributed stop")
    until(lambda: not slurm.jobs())


def test_a_killed_kernel_takes_its_jobs_along(slurm, kernel):
    kernel.run(START)
    cell = kernel.start("%distributed start -n 4 --slurm hold")
    kernel.wait(lambda: cell.has_sent("JobHeldUser"))
    assert len(slurm.jobs()) == 2
    kernel.manager.signal_kernel(signal.SIGKILL)
    until(lambda: not slurm.jobs() and not any(host.files() for host in slurm.hosts))


def test_an_allocation_gives_the_shape_and_is_left_running(slurm, kernel):
    job = slurm("sbatch --parsable --nodes=2 --ntasks-per-node=3 --output=/dev/null --wrap='sleep 600'")
    kernel.run(f"%env SLURM_JOB_ID={job}")
    assert "6 ranks" in kernel.run("%distributed start --launcher slurm").text
    kernel.run("%distributed stop\n%env SLURM_JOB_ID=")
    assert kernel.ranks("rank", f"-n 2 --launcher slurm --slurm jobid={job}") == [0, 1]
    kernel.run("%distributed stop")
    assert slurm.jobs() == [job]
    slurm(f"scancel {job}")
    until(lambda: not slurm.jobs())
    assert "jobid=new" in kernel.fail(f"{START} --slurm jobid={job}").text


def test_a_preemption_costs_no_training(slurm, kernel):
    kernel.run(START)
    cell = looping(kernel)
    slurm("sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true")
    assert "preempt" in kernel.finish(cell).traceback
    goes_on_from(kernel, cell.traceback)


def test_the_time_limit_is_announced_and_costs_no_training(slurm, kernel):
    kernel.run(f"{START} --slurm time=1")
    cell = looping(kernel)
    assert "reaches its time limit in" in kernel.finish(cell).text and "so the cell was stopped" in cell.traceback
    until(lambda: not slurm.jobs(), 90)
    error = kernel.fail("%%distributed\n1").traceback
    assert "reached its time limit" in error
    goes_on_from(kernel, error)


@pytest.mark.parametrize(
    ("given", "gres"),
    [
        ({}, None),
        ({"slurm": {"partition": "big"}}, "gpu:8"),
        ({"device": "cuda"}, "gpu:8"),
        ({"device": "cpu", "slurm": {"partition": "big"}}, None),
        ({"slurm": {"partition": "big", "gres": "gpu:a100:4"}}, "gpu:a100:4"),
    ],
)
def test_gpus_are_requested_to_fit(monkeypatch, given, gres):
    """The GPUs are only what a stand-in for sinfo says."""
    asked = []
    monkeypatch.setattr(
        slurm_queue, "ask", lambda *words, **_: asked.append(words) or "small*|(null)\nbig|gpu:a100:8\n7"
    )
    options = Options().updated({"launcher": "slurm"} | given)
    launcher._submit(ask_of_cluster(options, 16, 2), options, "", "log")
    assert [word for word in asked[-1] if "gres" in word] == [f"--gres={gres}"] * bool(gres)
