"""Watches a world's GPUs for other people's processes. It never signals one of those."""

import importlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

import psutil

from .._base import text
from .._base.errors import BadOption

_log = logging.getLogger(__name__)

HIDDEN_NOTE = "A container hides the process ids on the GPUs, so isolation can only count processes, and may miss some."


class IsolationReport(NamedTuple):
    intrusion: str | None  # a description of the other processes, if there are any
    hidden: bool  # The driver's process ids are not ours, as in a container.


def judge(seen: Mapping[str, set[int]], ours: set[int], expected: Mapping[str, int]) -> IsolationReport:
    """Find other people's processes. `seen` has the pids on each GPU, and `expected` how many of ours use it.

    In a container the driver reports the host's pids, so none matches ours. Then only their number can be compared.
    """
    hidden = all(ours.isdisjoint(pids) for pids in seen.values())
    found = []
    for gpu, pids in seen.items():
        if hidden:
            if len(pids) > expected[gpu]:
                found.append(f"GPU {gpu} is also used by {text.count(len(pids) - expected[gpu], 'other program')}")
        elif others := sorted(pids - ours):
            found.append(f"GPU {gpu} is also used by process {', '.join(map(str, others))}")
    return IsolationReport("; ".join(found) or None, hidden)


@cache
def lister() -> Callable[[str], set[int]]:
    """Return a function from a GPU's PCI address to the processes that compute on it."""
    trouble = None
    for library in (_nvidia, _amd):
        try:
            return library()
        except ImportError:
            pass
        except Exception as error:
            _log.debug("A GPU driver's library did not start.", exc_info=True)
            trouble = trouble or text.summary(error)
    if trouble:
        raise BadOption(f"isolation cannot ask the GPU driver ({trouble}). To go without, use --isolation off")
    raise BadOption(
        "isolation needs the GPU driver's library: install nvidia-ml-py (the nvml extra), or amdsmi for AMD"
    )


def _nvidia() -> Callable[[str], set[int]]:
    nvml = importlib.import_module("pynvml")
    nvml.nvmlInit()
    handle = nvml.nvmlDeviceGetHandleByPciBusId
    return lambda gpu: {process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle(gpu))}


def _amd() -> Callable[[str], set[int]]:
    smi = importlib.import_module("amdsmi")
    smi.amdsmi_init()
    handle = smi.amdsmi_get_processor_handle_from_bdf
    return lambda gpu: {process["pid"] for process in smi.amdsmi_get_gpu_process_list(handle(gpu))}


def inspect(gpus: Iterable[str | None]) -> IsolationReport:
    """Ask the driver who uses the ranks' GPUs, which are given by their PCI addresses."""
    expected = Counter(filter(None, gpus))
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        expected.update(list(expected))  # The notebook itself may use each of them too.
    ours = {os.getpid(), *(process.pid for process in psutil.Process().children(recursive=True))}
    return judge({gpu: lister()(gpu) for gpu in expected}, ours, expected)
