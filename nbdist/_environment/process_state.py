"""The process-wide state of the notebook that the ranks follow."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import psutil
from IPython.core.getipython import get_ipython

from .._base.stacks import LIBRARIES

_OWN_LIBRARIES = "\0"  # in a path that travels, stands for those of the machine where it arrives
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"}
_RANK_VARIABLES |= {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"}
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"  # to a folder of this machine's
GPU_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_READ_AT_IMPORT: tuple[str, ...] = (
    "TORCH",
    "PYTORCH",
    "ATEN_",
    "CUDA_",
    "HIP_",
    "ROCR_",
    "OMP_",
    "KMP_",
    "GOMP_",
    "MKL_",
    "OPENBLAS_",
    "ONEDNN_",
    "DNNL_",
    "LD_",
    "DYLD_",
    "PYTHON",
    "MALLOC_",
    "NPY_",
    "GLOG_",
)


def is_ranks_own(variable: str) -> bool:
    return variable in _RANK_VARIABLES or variable in GPU_VISIBILITY or variable.startswith("TORCHELASTIC_")


def read_at_import(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that Python, torch and their libraries may read once, as they load."""
    chosen = {name: value for name, value in environ.items() if name.startswith(_READ_AT_IMPORT)}
    chosen.pop(_SET_BY_TORCH, None)
    return chosen


class _Environment:
    """`os.environ` without the ranks' own variables. Decoding it for every cell would be a third of a cell's cost."""

    def __init__(self) -> None:
        self._known: tuple[object, dict[str, str]] = (None, {})

    def __call__(self) -> dict[str, str]:
        """Not to be changed."""
        raw = getattr(os.environ, "_data", os.environ)
        if raw != self._known[0]:
            self._known = (dict(raw), {name: value for name, value in os.environ.items() if not is_ranks_own(name)})
        return self._known[1]


environment = _Environment()


@cache
def _inherited() -> dict[str, str]:
    return psutil.Process().environ()


def changed_environment() -> dict[str, str]:
    """What was set since this process began. The rest describes this machine, and would mislead another."""
    return {name: value for name, value in environment().items() - _inherited().items() if name != _SET_BY_TORCH}


@dataclass(frozen=True)
class ProcessState:
    environ: dict[str, str]
    path: tuple[str, ...]
    directory: str | None
    autoreload: tuple[bool, tuple[str, ...], tuple[str, ...]] | None  # all modules?, those chosen, those skipped
    torch: dict[str, Any]
    threads: int
    timeout: float

    @classmethod
    def capture(cls, overrides: Mapping[str, str], threads: int, timeout: float, remote: bool) -> ProcessState:
        """For `remote` ranks, without what belongs to this machine."""
        environ, path = changed_environment() if remote else environment(), tuple(map(str, sys.path))
        if remote:
            path = tuple(dict.fromkeys(_OWN_LIBRARIES if entry.startswith(LIBRARIES) else entry for entry in path))
        try:
            directory = os.getcwd()
        except OSError:
            directory = None
        autoreload = None
        if (state := reloader()) is not None and state.enabled:
            autoreload = (state.check_all, tuple(state.modules), tuple(state.skip_modules))
        settings = {name: read() for name, (read, _) in torch_settings().items()}
        return cls(environ | dict(overrides), path, directory, autoreload, settings, threads, timeout)

    def over_this_process(self) -> ProcessState:
        """Fill in what a remote notebook left out."""
        path = (own for entry in self.path for own in (sys.path if entry == _OWN_LIBRARIES else [entry]))
        return replace(self, environ=environment() | self.environ, path=tuple(dict.fromkeys(path)))


def reloader() -> Any:
    """The state of `%autoreload`, if it is loaded."""
    shell = get_ipython()
    return getattr(shell and shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)


def torch_settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """How to read and write each setting. There are none until torch is imported."""
    return _settings_of(torch) if hasattr(torch := sys.modules.get("torch"), "compile") else {}


@cache
def _settings_of(torch: Any) -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    def flag(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
        return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)

    def matmul_precision() -> str | None:
        try:
            return str(torch.get_float32_matmul_precision())
        except RuntimeError:  # it was set backend by backend, which the flags below carry
            return None

    backends = torch.backends
    settings = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "matmul": (matmul_precision, lambda value: value and torch.set_float32_matmul_precision(value)),
        "deterministic": (
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        "cudnn.deterministic": flag(backends.cudnn, "deterministic"),
        "cudnn.benchmark": flag(backends.cudnn, "benchmark"),
    }
    owners = {"all": backends, "cuda": backends.cuda.matmul, "conv": getattr(backends.cudnn, "conv", None)}
    if hasattr(backends, "fp32_precision"):
        settings |= {f"{name}.fp32_precision": flag(owner, "fp32_precision") for name, owner in owners.items()}
    return settings
