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
    """Return them by name, in the order in which they must be written."""
    torch: Any = importlib.import_module("torch")

    def get_device() -> Any:
        return torch.get_default_device().type

    def set_device(kind: str) -> None:
        torch.set_default_device(None if kind == "cpu" else kind)

    def get_anomaly() -> Any:
        return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    def set_anomaly(value: tuple[bool, bool]) -> None:
        torch.set_anomaly_enabled(*value)

    determinism = torch.are_deterministic_algorithms_enabled, torch.is_deterministic_algorithms_warn_only_enabled

    def get_determinism() -> Any:
        return tuple(read() for read in determinism)

    def set_determinism(value: tuple[bool, bool]) -> None:
        torch.use_deterministic_algorithms(value[0], warn_only=value[1])

    found: Accessors = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (get_device, set_device),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly": (get_anomaly, set_anomaly),
        "deterministic": (get_determinism, set_determinism),
        "fill": _flag(torch.utils.deterministic, "fill_uninitialized_memory"),
        "warn": (torch.is_warn_always_enabled, torch.set_warn_always),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    }
    printing = getattr(getattr(torch, "_tensor_str", None), "PRINT_OPTS", None)
    found |= {f"print.{name}": _flag(printing, name) for name in getattr(printing, "__annotations__", ())}
    flags = {f"{path}.{name}": _flag(owner, name) for path, owner, name in _backend_flags(torch.backends)}
    found |= {name: flags[name] for name in sorted(flags, key=_writing_order)}
    cuda = torch.backends.cuda
    mha = torch.backends.mha
    for getter in dir(cuda):
        if getter.endswith("_sdp_enabled"):
            name = getter.removesuffix("_enabled")
            found[name] = (getattr(cuda, getter), getattr(cuda, f"enable_{name}"))
    for name in ("preferred_linalg_library", "preferred_blas_library"):
        get_or_set = getattr(cuda, name)
        found[name] = (get_or_set, get_or_set)
    found["sdp reduction"] = (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp)
    found["fastpath"] = (mha.get_fastpath_enabled, mha.set_fastpath_enabled)
    return found


def _writing_order(flag: str) -> tuple[bool, int]:
    """An old TF32 flag also sets the new `fp32_precision` ones, and a general flag those below it. So those go last."""
    return flag.endswith("fp32_precision"), flag.count(".")


def _backend_flags(backends: Any) -> Iterator[tuple[str, Any, str]]:
    """Yield the path of each flag's owner, the owner, and the flag's name.

    Most flags are properties of a module's class. Those of `matmul` are served by `__getattr__`, and cannot be listed.
    """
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
    """Return what the user has set in a compiler's config."""
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    found = {}
    for name, entry in config._config.items():
        value = entry.user_override
        if type(value).__name__ == "ContextVar":  # Some versions of torch keep it for each thread.
            value = value.get()
        if value is not unset and value != entry.default:
            found[name] = value
    return found


def set_override(config: Any, name: str, *value: object) -> None:
    """Set an entry of a compiler's config. With no value, put its default back."""
    if value:
        setattr(config, name, *value)
    else:
        setattr(config, name, config._config[name].default)
