"""Watches a world's GPUs for other people's processes. It never signals one of those."""

import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

import psutil

from .._base import text
from .._base.errors import BadOption

HIDDEN_NOTE = "A container hides the process ids on the GPUs, so isolation can only count processes, and may miss some."


class Verdict(NamedTuple):
    intrusion: str | None
    hidden: bool


def judge(seen: Mapping[str, set[int]], ours: set[int], expected: Mapping[str, int]) -> Verdict:
    """`seen` are the processes on each GPU, and `expected` how many of ours use it."""
    hidden = all(ours.isdisjoint(pids) for pids in seen.values())
    found = []
    for gpu, pids in seen.items():
        if not hidden and (others := sorted(pids - ours)):
            found.append(f"GPU {gpu} is also used by process {', '.join(map(str, others))}")
        elif hidden and len(pids) > expected[gpu]:
            found.append(f"GPU {gpu} is also used by {text.count(len(pids) - expected[gpu], 'other program')}")
    return Verdict("; ".join(found) or None, hidden)


@cache
def lister() -> Callable[[str], set[int]]:
    """A function from a GPU's PCI address to the processes that compute on it."""
    trouble = None
    for library in (_nvidia, _amd):
        try:
            return library()
        except ImportError:
            pass
        except Exception as error:
            trouble = trouble or text.summary(error)
    if trouble:
        raise BadOption(f"isolation cannot ask the GPU driver ({trouble}). To go without, use --isolation off")
    raise BadOption(
        "isolation needs the GPU driver's library: install nvidia-ml-py (the nvml extra), or amdsmi for AMD"
    )


def _nvidia() -> Callable[[str], set[int]]:
    (nvml := importlib.import_module("pynvml")).nvmlInit()
    handle = nvml.nvmlDeviceGetHandleByPciBusId
    return lambda gpu: {process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle(gpu))}


def _amd() -> Callable[[str], set[int]]:
    (smi := importlib.import_module("amdsmi")).amdsmi_init()
    handle = smi.amdsmi_get_processor_handle_from_bdf
    return lambda gpu: {process["pid"] for process in smi.amdsmi_get_gpu_process_list(handle(gpu))}


def inspect(gpus: Iterable[str | None]) -> Verdict:
    """`gpus` are the PCI addresses of the ranks' GPUs."""
    expected = Counter(filter(None, gpus))
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        expected.update(list(expected))  # the notebook itself
    ours = {os.getpid(), *(process.pid for process in psutil.Process().children(recursive=True))}
    return judge({gpu: lister()(gpu) for gpu in expected}, ours, expected)
