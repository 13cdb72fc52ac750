"""What Accelerate and Lightning need in order to join the ranks' group."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from .capabilities import Capability

_LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_RESETTING = Capability(
    lambda: sys.modules["accelerate.state"].AcceleratorState._reset_state,
    "an `Accelerator` with another precision needs `%distributed restart`",
    module="accelerate.state",
)


def hooks(device: str, cell: Callable[[], int]) -> dict[str, Callable[[Any], None]]:
    """Return what to call with each module once it is imported. `cell` gives the serial of the running cell."""
    if device == "cpu":
        # Without the first, Accelerate runs undistributed and says nothing. Its own "cpu:0" breaks torch.load.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")
    found: dict[str, Callable[[Any], None]] = {f"{name}.accelerators.cpu": _count_ranks for name in _LIGHTNING}
    return found | {"accelerate.state": lambda module: _mend_accelerate(module, device, cell)}


def _count_ranks(module: Any) -> None:
    """On the CPU, Lightning's devices="auto" means one, and each rank would train alone."""
    module.CPUAccelerator.auto_device_count = staticmethod(lambda: int(os.environ["LOCAL_WORLD_SIZE"]))


def _mend_accelerate(module: Any, device: str, cell: Callable[[], int]) -> None:
    partial_init = module.PartialState.__init__
    state_init = module.AcceleratorState.__init__
    configured_in = 0  # the serial of the last cell that made an Accelerator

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

    module.PartialState.__init__ = partial_state
    module.AcceleratorState.__init__ = accelerator_state
