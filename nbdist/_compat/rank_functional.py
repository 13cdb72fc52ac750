"""Makes the result of a functional collective that was cut fail at every use, and not only at the first."""

import gc
import sys
from contextlib import suppress
from functools import wraps
from typing import Any

MODULE = "torch.distributed._functional_collectives"
_MARK = "_nbdist_cut"  # on the storage, which views share


def guard(module: Any) -> None:
    for name in ("trigger_wait", "wait"):
        setattr(module.AsyncCollectiveTensor, name, _guarded(getattr(module.AsyncCollectiveTensor, name)))


def _guarded(original: Any) -> Any:
    @wraps(original)
    def wait(self: Any) -> Any:
        if self.completed or sys.modules["torch"].compiler.is_compiling():
            return original(self)
        if hasattr(self.elem.untyped_storage(), _MARK):
            raise RuntimeError("this tensor is the result of a collective that a fault cut short. Compute it again.")
        try:
            return original(self)
        except RuntimeError:
            setattr(self.elem.untyped_storage(), _MARK, True)
            raise

    return wait


def settle() -> None:
    """Wait for every result, once the groups have been cut. That marks those whose collective did not finish."""
    kind = getattr(sys.modules.get(MODULE), "AsyncCollectiveTensor", None)
    if kind is None:
        return
    for result in gc.get_referrers(kind):  # Every instance refers to its class.
        if type(result) is kind:
            with suppress(RuntimeError):
                result.trigger_wait()
