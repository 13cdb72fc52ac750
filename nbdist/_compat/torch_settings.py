"""The process-wide settings of torch, each as a way to read it and a way to write it."""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

Accessors = dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]
CONFIGS = ["torch._dynamo.config", "torch._inductor.config", "torch._functorch.config", "torch.compiler.config"]
CONFIGS += ["torch.fx.experimental._config"]
_MATMUL = ["allow_tf32", "allow_fp16_accumulation", "fp32_precision"]
_MATMUL += ["allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"]


def _flag(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


@cache
def accessors() -> Accessors:
    """In the order in which to write them: an old TF32 flag also sets the new ones, which may then differ from it."""
    torch: Any = importlib.import_module("torch")
    determinism = torch.are_deterministic_algorithms_enabled, torch.is_deterministic_algorithms_warn_only_enabled
    found: Accessors = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (
            lambda: torch.get_default_device().type,
            lambda kind: torch.set_default_device(None if kind == "cpu" else kind),
        ),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly": (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda value: torch.set_anomaly_enabled(*value),
        ),
        "deterministic": (
            lambda: tuple(read() for read in determinism),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        "fill": _flag(torch.utils.deterministic, "fill_uninitialized_memory"),
        "warn": (torch.is_warn_always_enabled, torch.set_warn_always),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    }
    printing = getattr(getattr(torch, "_tensor_str", None), "PRINT_OPTS", None)
    found |= {f"print.{name}": _flag(printing, name) for name in getattr(printing, "__annotations__", ())}
    flags = {f"{path}.{name}": _flag(owner, name) for path, owner, name in _backend_flags(torch.backends)}
    found |= dict(sorted(flags.items(), key=lambda item: (item[0].endswith("fp32_precision"), item[0].count("."))))
    cuda, mha = torch.backends.cuda, torch.backends.mha
    for name in (name.removesuffix("_enabled") for name in dir(cuda) if name.endswith("_sdp_enabled")):
        found[name] = (getattr(cuda, f"{name}_enabled"), getattr(cuda, f"enable_{name}"))
    found |= {name: (getattr(cuda, name),) * 2 for name in ("preferred_linalg_library", "preferred_blas_library")}
    found["sdp reduction"] = (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp)
    found["fastpath"] = (mha.get_fastpath_enabled, mha.set_fastpath_enabled)
    return found


def _backend_flags(backends: Any) -> Iterator[tuple[str, Any, str]]:
    """Most are properties of a module's class. Those that one object serves by `__getattr__` cannot be listed."""
    yield from (("torch.backends.cuda.matmul", backends.cuda.matmul, name) for name in _MATMUL)
    for path, module in list(sys.modules.items()):
        if path.startswith("torch.backends") and path.count(".") <= 3:
            for name, item in vars(type(module)).items():
                if hasattr(item, "__set__") and not name.startswith(("_", "supported")) and "quantized" not in path:
                    yield path, module, name
                elif type(item).__name__ == "_FP32Precision":
                    yield f"{path}.{name}", item, "fp32_precision"
    yield "torch.backends.quantized", backends.quantized, "engine"


def overrides(config: Any) -> dict[str, Any]:
    """What the user has set in a compiler's config. Some versions of torch keep that for each thread."""
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    found = {}
    for name, entry in config._config.items():
        value = entry.user_override
        if (
            value := value.get() if type(value).__name__ == "ContextVar" else value
        ) is not unset and value != entry.default:
            found[name] = value
    return found


def set_override(config: Any, name: str, *value: object) -> None:
    """With no value, the default is back."""
    setattr(config, name, *value or [config._config[name].default])
