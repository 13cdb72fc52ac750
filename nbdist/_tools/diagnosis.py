"""What the doctor says about this machine, and what it prescribes."""

import platform
import re
import shutil
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

from .._base import text

OK = "ok"
WARNING = "warning"
FAILED = "FAILED"
SKIPPED = "skipped"
HUNG = "no answer"
_PACKAGES = ("nbdist", "torch", "ipython", "ipykernel", "ipywidgets", "numpy")
_ENOUGH_SHARED = 1 << 30
_MORE_SHARED = "Give the container more shared memory, as with `docker run --shm-size=8g`."
_PRESCRIPTIONS = {
    r"/dev/shm|shared memory segment": _MORE_SHARED,
    r"driver.*(too old|insufficient)": "Install a torch that was built for the CUDA version which `nvidia-smi` shows.",
    r"(?i)driver.*mismatch|unsupported display driver|forward compatibility": "The driver was updated: reboot.",
    r"built without CUDA": "Install a CUDA build of torch.",
}


class Finding(NamedTuple):
    check: str
    verdict: str
    detail: str = ""


def versions() -> Finding:
    found = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return Finding("versions", OK, f"{', '.join(found)}; {platform.system()} {platform.machine()}")


def shared_memory() -> list[Finding]:
    with suppress(OSError):
        free = shutil.disk_usage("/dev/shm").free
        return [Finding("shared memory", OK if free >= _ENOUGH_SHARED else WARNING, f"{text.size(free)} in /dev/shm")]
    return []


def prescriptions(findings: list[Finding], backend: str) -> list[str]:
    found = []
    for finding in findings:
        if finding.verdict not in (WARNING, FAILED):
            continue
        found += [advice for sign, advice in _PRESCRIPTIONS.items() if re.search(sign, finding.detail)]
        uses_nccl = backend == "nccl" and finding.check in ("start", "all-reduce")
        if uses_nccl and re.search(f"{HUNG}|timeout|P2P", finding.detail):
            found.append("Peer-to-peer copies may hang between these GPUs: add `--env NCCL_P2P_DISABLE=1`.")
    return list(dict.fromkeys(found))


def _row(check: str, verdict: str, detail: str) -> str:
    """Return a row of a Markdown table, padded so that it also reads well as plain text."""
    return f"| {check:13} | {verdict:7} | {detail} |"


def header() -> list[str]:
    return [_row("check", "result", "detail"), _row("-" * 13, "-" * 7, "---")]


def row(finding: Finding) -> str:
    on_one_line = " ".join(finding.detail.split())
    return _row(finding.check, finding.verdict, text.shorten(on_one_line, 400).replace("|", "/"))


def verdict(findings: list[Finding]) -> str:
    failed = [finding.check for finding in findings if finding.verdict == FAILED]
    warned = [finding.check for finding in findings if finding.verdict == WARNING]
    if failed:
        return f"Verdict: do not trust this set-up with your training. What failed: {', '.join(failed)}."
    if warned:
        return f"Verdict: nbdist works here, and every trial passed. Mind the warning on {', '.join(warned)}."
    return "Verdict: nbdist works here, and every trial passed."
