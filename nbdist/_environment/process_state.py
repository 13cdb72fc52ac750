"""The process-wide state of the notebook that the ranks follow."""

import os
import sys
from collections.abc import Mapping
from functools import cache

import psutil

from .._base.libraries import LIBRARIES
from .._compat import ipython
from .._protocol.messages import ProcessState

_OWN_LIBRARIES = "\0"  # In a `sys.path` that is sent to a node, this stands for that node's own entries.
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"}
_RANK_VARIABLES |= {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"}
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"  # torch sets it to a folder on this machine.
GPU_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_READ_AT_IMPORT: tuple[str, ...] = ("TORCH", "PYTORCH", "ATEN_", "CUDA_", "HIP_", "ROCR_", "OMP_", "KMP_", "GOMP_")
_READ_AT_IMPORT += ("MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "LD_", "DYLD_", "PYTHON", "MALLOC_", "NPY_", "GLOG_")


@cache
def is_ranks_own(variable: str) -> bool:
    """Whether each rank has its own value of this environment variable, and so does not follow the notebook's."""
    return variable in _RANK_VARIABLES or variable in GPU_VISIBILITY or variable.startswith("TORCHELASTIC_")


def read_at_import(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that Python, torch and their libraries may read once, as they load."""
    chosen = {name: value for name, value in environ.items() if name.startswith(_READ_AT_IMPORT)}
    chosen.pop(_SET_BY_TORCH, None)
    return chosen


def is_set_by_libraries(variable: str) -> bool:
    """Whether torch or another library may set it unasked."""
    return variable.startswith((*_READ_AT_IMPORT, "_", "ACCELERATE_", "TOKENIZERS_", "TRITON_", "PL_", "TF_", "NCCL_"))


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not is_ranks_own(name)}


@cache
def _inherited() -> dict[str, str]:
    return psutil.Process().environ()


def changed_environment() -> dict[str, str]:
    """Return what was set since this process began. The rest describes this machine, and would mislead another."""
    return {name: value for name, value in environment().items() - _inherited().items() if name != _SET_BY_TORCH}


def capture(overrides: Mapping[str, str], threads: int, timeout: float, remote: bool) -> ProcessState:
    """Capture this process's state. For `remote` ranks, what belongs to this machine is left out."""
    environ = changed_environment() if remote else environment()
    path = tuple(map(str, sys.path))
    if remote:
        path = tuple(dict.fromkeys(_OWN_LIBRARIES if entry.startswith(LIBRARIES) else entry for entry in path))
    try:
        directory = os.getcwd()
    except OSError:
        directory = None
    return ProcessState(
        environ=environ | dict(overrides),
        path=path,
        directory=directory,
        autoreload=ipython.autoreload(),
        threads=threads,
        timeout=timeout,
        settings={},
    )


def over_this_process(state: ProcessState) -> ProcessState:
    """Fill in what a remote notebook left out."""
    path = []
    for entry in state.path:
        if entry == _OWN_LIBRARIES:
            path += sys.path
        else:
            path.append(entry)
    return state._replace(environ=environment() | state.environ, path=tuple(dict.fromkeys(path)))
