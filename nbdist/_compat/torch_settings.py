"""The process-wide settings of torch that the ranks follow."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def accessors() -> dict[str, Accessors]:
    """How to read and write each setting. There are none until torch is imported."""
    return _settings_of(torch) if hasattr(torch := sys.modules.get("torch"), "compile") else {}


@cache
def _settings_of(torch: Any) -> dict[str, Accessors]:
    def flag(owner: Any, name: str) -> Accessors:
        return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)

    def matmul_precision() -> str | None:
        try:
            return str(torch.get_float32_matmul_precision())
        except RuntimeError:  # it was set backend by backend, which the flags below carry
            return None

    backends = torch.backends
    determinism = torch.are_deterministic_algorithms_enabled, torch.is_deterministic_algorithms_warn_only_enabled
    settings = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "matmul": (matmul_precision, lambda value: value and torch.set_float32_matmul_precision(value)),
        "deterministic": (
            lambda: tuple(read() for read in determinism),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        "cudnn.deterministic": flag(backends.cudnn, "deterministic"),
        "cudnn.benchmark": flag(backends.cudnn, "benchmark"),
    }
    owners = {"all": backends, "cuda": backends.cuda.matmul, "conv": getattr(backends.cudnn, "conv", None)}
    if hasattr(backends, "fp32_precision"):
        settings |= {f"{name}.fp32_precision": flag(owner, "fp32_precision") for name, owner in owners.items()}
    return settings
