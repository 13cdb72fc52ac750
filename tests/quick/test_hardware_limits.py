"""The limits that a container or a batch job is under, as files and variables show them."""

import shutil
from types import SimpleNamespace

import psutil
import pytest

from nbdist._environment import hardware

GIB = 1 << 30
SLURM_V1 = {
    "own": "5:cpu,cpuacct:/slurm/job_7/step_0\n4:memory:/slurm/job_7/step_0\n1:name=systemd:/other\n0::/other",
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "memory/slurm/job_7/memory.limit_in_bytes": 8 * GIB,
    "memory/slurm/job_7/memory.stat": f"cache {4 * GIB}\nrss 0\ntotal_rss {3 * GIB}\ntotal_shmem {GIB}",
    "memory/slurm/job_7/step_0/memory.limit_in_bytes": 9223372036854771712,
    "memory/slurm/job_8/memory.limit_in_bytes": GIB,
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100000,
    "cpu/slurm/job_7/cpu.cfs_quota_us": 100000,
    "cpu/slurm/job_7/cpu.cfs_period_us": 100000,
}
DOCKER_V1 = {
    "own": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
    "memory/memory.limit_in_bytes": 8 * GIB,
    "memory/memory.stat": f"total_rss {4 * GIB}",
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
}
V2 = {
    "own": "0::/job/step",
    "job/memory.max": 8 * GIB,
    "job/memory.stat": f"anon {3 * GIB}\nfile {5 * GIB}\nshmem {GIB}",
    "job/cpu.max": "100000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2000 * GIB))
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.mark.parametrize("files", [SLURM_V1, DOCKER_V1, V2])
def test_a_cgroup_limits_the_cpus_the_memory_and_the_room_in_a_tmpfs(files, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "is_in_memory", lambda _: True)
    assert (hardware.allowed_cpus(), hardware.available_memory(), hardware.safe_room("")) == (1, 4 * GIB, GIB)


def test_the_room_stays_under_kaggles_quota_however_large_the_disk_looks(monkeypatch):
    monkeypatch.setattr(hardware, "is_in_memory", lambda _: False)
    assert hardware.safe_room("") == 64 * GIB
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert hardware.safe_room("") == 16 * GIB
