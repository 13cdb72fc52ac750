"""A login node and two compute nodes, under a real Slurm."""

import re
import signal

import daemons
import pytest
from long_runs import Shell
from support import until

START = "%distributed start -n 2 --nodes 2 --launcher slurm --device cpu"
LOOP = "%%distributed\nimport time; steps = [rank]\nprint('looping', rank)\nwhile True: steps.append(1); dist.barrier(); time.sleep(0.1)"
TELL = """#!/bin/sh
step=$(scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID | grep -o 'mem=[^,]*\\|scratch:.')
echo gpus=$CUDA_VISIBLE_DEVICES cpus=$SLURM_CPUS_ON_NODE $step
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with daemons.slurm(tmp_path_factory.mktemp("slurm"), "login", "n1", "n2", gpus=True) as cluster:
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


def allocation(slurm, flags):
    slurm(f"salloc --no-shell {flags}")
    [job] = slurm.jobs()
    return job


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


def test_a_named_world_keeps_its_job_and_its_rescue_goes_to_the_autosave(slurm, tmp_path):
    login = slurm.hosts[0]
    with Shell(tmp_path) as shell:
        with login.kernel(tmp_path, **slurm.environment, **shell.environment) as first:
            first.run(f"{START} --name night --autosave auto")
            looping(first)
            first.manager.signal_kernel(signal.SIGKILL)
        until(lambda: shell.stand_in("night"))
        [job] = slurm.jobs()
        with login.kernel(tmp_path, **slurm.environment, **shell.environment) as second:
            attached = second.run("%distributed attach night")
            second.wait(lambda: attached.has_sent("looping 1"))
            waiting = second.start("%distributed wait")
            slurm(f"scancel --signal=USR1 {job}")
            error = second.finish(waiting).traceback
            assert f"%distributed load {tmp_path}/auto`" in error
            goes_on_from(second, error)
    until(lambda: not slurm.jobs() and not any(host.files() for host in slurm.hosts))


def test_an_allocation_gives_the_shape_and_its_gpus_and_is_left_running(slurm, kernel):
    job = allocation(slurm, "--nodes=2 --ntasks-per-node=3 --gpus-per-task=1")
    kernel.run(f"%env SLURM_JOB_ID={job}\n%env SLURM_GPUS_PER_TASK=1\n%env SLURM_NTASKS_PER_NODE=3")
    assert "6 ranks" in kernel.run("%distributed start --launcher slurm --device cpu").text
    seen = kernel.ranks("import os; local_rank, os.environ['CUDA_VISIBLE_DEVICES']")
    assert seen == [(rank % 3, "0,1,2") for rank in range(6)]
    kernel.run("%distributed stop\n%env SLURM_JOB_ID=")
    assert kernel.ranks("rank", f"-n 2 --launcher slurm --device cpu --slurm jobid={job}") == [0, 1]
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


@pytest.mark.long
def test_the_time_limit_is_announced_and_costs_no_training(slurm, kernel):
    kernel.run(f"{START} --slurm time=1")
    cell = looping(kernel)
    assert "reaches its time limit in" in kernel.finish(cell).text and "so the cell was stopped" in cell.traceback
    until(lambda: not slurm.jobs(), 90)
    error = kernel.fail("%%distributed\n1").traceback
    assert "reached its time limit" in error
    goes_on_from(kernel, error)


def granted(kernel, options):
    """Start with an interpreter that only tells what Slurm gave it. Return each node's GPUs, and the cell."""
    python = kernel.folder / "tell"
    python.write_text(TELL)
    python.chmod(0o755)
    cell = kernel.fail(f"%distributed start --launcher slurm --python {python} {options}")
    return [len(gpus.split(",")) for gpus in re.findall(r"^gpus=(\S+)", cell.traceback, re.MULTILINE)], cell


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "options", "gpus", "more"),
    [
        ("-N1 --ntasks-per-node=4 --gpus-per-task=1", "", [4], "cpus=4 mem=4000M"),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=a100:1 --cpus-per-task=3", "", [2, 2], "cpus=6 mem=12000M"),
        ("-N2 --gpus=8 --mem-per-gpu=1G --cpus-per-gpu=2", "--nodes 1", [4], "cpus=8 mem=4G"),
        ("-N2 --gpus-per-node=3", "", [3, 3], ""),
        ("-N1 --gres=gpu:a100:2,scratch:3 --mem=5G", "", [2], "mem=5G scratch:3"),
        ("-N1 --gres=gpu:1 --exclusive", "", [4], "cpus=16"),
        ("-N1 --ntasks=2 --ntasks-per-gpu=1", "", [2], ""),
        ("-N2 --gpus=7", "", [3, 3], ""),
    ],
)
def test_the_ranks_get_what_an_allocation_holds_however_it_asked(slurm, kernel, flags, options, gpus, more):
    job = allocation(slurm, flags)
    found, cell = granted(kernel, f"--slurm jobid={job} {options}")
    slurm(f"scancel {job}")
    assert found == gpus and more in cell.traceback, cell.traceback


def test_a_gpu_job_asks_for_cpus_and_memory_and_says_so(slurm, kernel):
    gpus, cell = granted(kernel, "-n 4 --nodes 2")
    assert gpus == [2, 2] and "cpus=8 mem=174G" in cell.traceback
    assert "2 nodes with `--gres=gpu:2 --cpus-per-task=8 --mem=87G`" in cell.text

    gpus, cell = granted(kernel, "-n 2 --slurm partition=strict")
    assert gpus == [2] and "cpus=8" in cell.traceback
    assert "Slurm refused a job with `--gres=gpu:2 --cpus-per-task=8 --mem=87G`" in cell.text
    assert "Do not ask for memory here" in cell.text

    kernel.run("%env SBATCH_GPUS_PER_NODE=3\n%env SBATCH_MEM_PER_NODE=5000\n%env SBATCH_WAIT=1")
    gpus, cell = granted(kernel, "--slurm cpus-per-task=5")
    assert gpus == [3] and "cpus=5 mem=5000M" in cell.traceback


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "gpus", "asked"),
    [
        ("--nodes 2 --slurm gpus=a100:4", [2, 2], "--gpus=a100:4 --gpus-per-node=a100:2 --cpus-per-task=8 --mem=87G"),
        ("--slurm gpus-per-task=2 --slurm mem-per-gpu=1G", [2], "--gpus-per-task=2 --cpus-per-task=8 --mem-per-gpu=1G"),
        ("-n 2 --slurm cpus-per-gpu=1", [2], "--gres=gpu:2 --cpus-per-gpu=1 --mem=87G"),
        ("-n 2 --slurm partition=generous", [2], "--gres=gpu:2 --cpus-per-task=8"),
        ("-n 2 --slurm partition=small", [2], "--gres=gpu:2 --cpus-per-task=6 --mem=20G"),
        ("-n 2 --device cpu", [], "--cpus-per-task=2"),
    ],
)
def test_the_users_flags_and_the_sites_defaults_are_kept(kernel, options, gpus, asked):
    found, cell = granted(kernel, options)
    assert found == gpus and f"with `{asked}`." in cell.text, cell.text + cell.traceback


@pytest.mark.long
def test_an_allocations_gpus_give_the_number_of_ranks(slurm, kernel):
    job = allocation(slurm, "--nodes=1 --gpus=3")
    assert "3 ranks" in kernel.run(f"%distributed start --launcher slurm --slurm jobid={job}").text
    kernel.run("%distributed stop")
    slurm(f"scancel {job}")


@pytest.mark.long
def test_a_job_that_a_limit_holds_back_can_be_replaced_as_the_cell_says(kernel):
    cell = kernel.start("%distributed start --launcher slurm --slurm partition=small --slurm mem=30G")
    kernel.wait(lambda: cell.has_sent("To ask for less") or cell.done)
    kernel.manager.interrupt_kernel()
    advice = re.search("start again with `(.*?)`", kernel.finish(cell).text)[1]
    gpus, cell = granted(kernel, advice)
    assert gpus == [2] and "cpus=4 mem=16G" in cell.traceback
