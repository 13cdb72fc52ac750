"""Debian's own Slurm and sshd, on test hosts."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from hosts import ENVIRONMENT, TEMP, network
from support import until

SLURM = """
ClusterName=test
SlurmctldHost={head}
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
GresTypes=gpu,scratch
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=3
JobSubmitPlugins=lua
NodeName={nodes} CPUs=16 RealMemory=200000 {gres}
PartitionName=main Nodes=ALL Default=YES MaxTime=120 GraceTime=10
PartitionName=urgent Nodes=ALL PriorityTier=9
PartitionName=small Nodes=ALL MaxMemPerNode=20480 MaxCPUsPerNode=6
PartitionName=strict Nodes=ALL
PartitionName=generous Nodes=ALL DefMemPerGPU=49000
"""
SITE_RULES = """
function slurm_job_submit(job)
    if job.partition == "strict" and job.min_mem_per_node then
        slurm.log_user("Do not ask for memory here.")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


def require(*programs):
    if os.geteuid() or not all(map(shutil.which, programs)):
        assert not os.environ.get("CI"), f"CI must be root, and have {programs}"
        pytest.skip(f"needs root, and {', '.join(programs)}")


def _private_run(host):
    host.sh("mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd /run/state /run/spool")


class Slurm:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(folder)}

    def __call__(self, command):
        words, environment = [*self.hosts[0].prefix, *shlex.split(command)], os.environ | ENVIRONMENT | self.environment
        return subprocess.run(words, env=environment, capture_output=True, text=True).stdout.strip()

    def jobs(self):
        return self("squeue --noheader --format=%i").split()


@contextmanager
def slurm(folder, *names, login=True, gpus=False):
    """The first host has the controller. Unless it is a `login` node, it computes too.

    With `gpus`, each node has four that are links to the null device. Slurm hands them out like real ones.
    """
    require("slurmctld", "slurmd", "sbatch", "munged")
    with network(*names, as_root=True) as hosts:
        cluster, nodes = Slurm(hosts, folder), hosts[login:]
        settings = SLURM.format(
            head=names[0], nodes=",".join(names[login:]), gres="Gres=gpu:a100:4,scratch:9" if gpus else ""
        )
        (folder / "slurm.conf").write_text(settings)
        (folder / "job_submit.lua").write_text(SITE_RULES)
        if gpus:
            (folder / "gres.conf").write_text(
                "Name=gpu Type=a100 File=/run/gpu[0-3]\nName=scratch Count=9 Flags=CountOnly\n"
            )
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        for host in hosts:
            _private_run(host)
            host.sh("for number in 0 1 2 3; do ln -s /dev/null /run/gpu$number; done")
            files = f"--key-file={key} --socket=/run/munge.socket --pid-file=/run/munge.pid --seed-file=/run/seed"
            host.sh(f"munged --force {files} --log-file=/run/munge.log 2>/dev/null")
        hosts[0].start("slurmctld -D", **cluster.environment)
        until(lambda: "is UP" in cluster("scontrol ping"))
        for host in nodes:
            host.start("slurmd -D", **cluster.environment)
        until(lambda: cluster("sinfo --noheader --partition=main --states=idle --format=%D") == str(len(nodes)))
        yield cluster


@contextmanager
def sshd(folder, *names):
    """The first host's ssh knows each by its name, and the last also as `behind`, which it reaches by a jump."""
    require("sshd", "ssh", "ssh-keygen")
    with network(*names, as_root=True) as hosts:
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        (folder / "known").write_text(f"{','.join(names)} {(folder / 'key.pub').read_text()}")
        client = f"Host behind\nHostName {names[-1]}\nProxyJump {names[-2]}\nHost *\nIdentityFile {folder}/key\n"
        (folder / "ssh_config").write_text(f"{client}UserKnownHostsFile {folder}/known\n")
        server = f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nUsePAM yes\n"
        (folder / "sshd_config").write_text(f"{server}SetEnv TMPDIR={TEMP} CUDA_VISIBLE_DEVICES= HOME={TEMP}\n")
        hosts[0].sh(f"mount --bind {folder}/ssh_config /etc/ssh/ssh_config")
        for host in hosts:
            _private_run(host)
            daemon = host.start(f"{shutil.which('sshd')} -D -e -f {folder}/sshd_config")
            until(lambda: "listening" in daemon.log.read_text())  # noqa: B023
        yield hosts


def python_that(folder, host, **environment):
    """An interpreter with an awkward name, which has this environment on that host."""
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in environment.items())
    (path := folder / 'it\'s $a "python"').write_text(
        f'#!/bin/sh\n[ "$(hostname)" = {host} ] && export {exports}\nexec {sys.executable} "$@"\n'
    )
    path.chmod(0o755)
    return str(path)
