import os
import subprocess
import sys

import pytest
from support import NO_GPU

from nbdist._session import doctor
from nbdist._tools import diagnosis


def test_the_doctor_passes_and_leaves_the_users_world_alone(kernel):
    kernel.run("%%distributed -n 2\nmark = 'mine'")
    cell = kernel.run("%distributed doctor")
    printed = [output["text"] for output in cell.outputs]
    assert not any("| start " in text and "| a killed rank " in text for text in printed)
    assert cell.text.splitlines()[-1].startswith("Verdict: nbdist works here")
    rows = [[part.strip() for part in line.split("|")[1:3]] for line in cell.text.split("\n")]
    for check in ("versions", "devices", "all-reduce", "a typo", "a deadlock", "an interrupt", "a killed rank"):
        assert [check, "ok"] in rows
    assert kernel.ranks("mark") == ["mine"] * 2


def test_a_failure_is_in_the_table_and_the_exit_code():
    command = [sys.executable, "-m", "nbdist", "doctor", "--env", "GLOO_SOCKET_IFNAME=absent"]
    done = subprocess.run(command, env=os.environ | NO_GPU, capture_output=True, text=True)
    assert done.returncode == 1 and "| FAILED " in done.stdout and "absent" in done.stdout and "skipped" in done.stdout
    assert done.stdout.endswith("What failed: start.\n")


def test_a_hang_is_a_failure(main, monkeypatch):
    monkeypatch.setattr(doctor, "_TRIAL_SECONDS", 3)
    monkeypatch.setattr(doctor, "_BANDWIDTH", "time.sleep(600)")
    report, healthy = doctor.examine({"device": "cpu"})
    assert not healthy and "| all-reduce    | FAILED  | no answer in 3 s |" in report


@pytest.mark.parametrize(
    ("check", "detail", "advice"),
    [
        ("shared memory", "64 MiB in /dev/shm", "--shm-size"),
        ("devices", "CUDA initialization: The NVIDIA driver on your system is too old", "nvidia-smi"),
        ("start", "Error 803: system has unsupported display driver / cuda driver combination", "reboot"),
        ("all-reduce", "no answer in 15 s", "NCCL_P2P_DISABLE=1"),
    ],
)
def test_a_common_cause_gets_its_fix(check, detail, advice):
    [line] = diagnosis.prescriptions([diagnosis.Finding(check, diagnosis.FAILED, detail)], "nccl")
    assert advice in line
