"""What Accelerate and Lightning need in order to join the ranks' group."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .capabilities import Capability

_LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_RESETTING = Capability(
    lambda: sys.modules["accelerate.state"].AcceleratorState._reset_state,
    "an `Accelerator` with another precision needs `%distributed restart`",
    module="accelerate.state",
)


class _AfterImport:
    """Calls a function with a module, once the user's code has imported it."""

    def __init__(self, hooks: dict[str, Callable[[Any], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (hook := self._hooks.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._hooks[name] = hook
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                hook(module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install(device: str, cell: Callable[[], int]) -> None:
    """`cell` gives the serial of the running cell."""
    if device == "cpu":
        # Without the first, Accelerate runs undistributed and says nothing. Its own "cpu:0" breaks torch.load.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")
    hooks: dict[str, Callable[[Any], None]] = {f"{name}.accelerators.cpu": _count_ranks for name in _LIGHTNING}
    hooks["accelerate.state"] = lambda module: _mend_accelerate(module, device, cell)
    sys.meta_path.insert(0, _AfterImport(hooks))


def _count_ranks(module: Any) -> None:
    """On the CPU, Lightning's devices="auto" means one, and each rank would train alone."""
    module.CPUAccelerator.auto_device_count = staticmethod(lambda: int(os.environ["LOCAL_WORLD_SIZE"]))


def _mend_accelerate(module: Any, device: str, cell: Callable[[], int]) -> None:
    partial_init, state_init = module.PartialState.__init__, module.AcceleratorState.__init__
    configured_in = 0

    @wraps(partial_init)
    def partial_state(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        # The Trainer makes this state itself, and it does not look at ACCELERATE_USE_CPU.
        partial_init(self, cpu or device == "cpu", **kwargs)

    @wraps(state_init)
    def accelerator_state(self: Any, *args: Any, **kwargs: Any) -> None:
        # The state is process-wide, and would refuse a cell that is run again with another precision.
        nonlocal configured_in
        if _RESETTING and kwargs.get("_from_accelerator") and configured_in != cell():
            configured_in = cell()
            module.AcceleratorState._reset_state()
        state_init(self, *args, **kwargs)

    module.PartialState.__init__, module.AcceleratorState.__init__ = partial_state, accelerator_state
