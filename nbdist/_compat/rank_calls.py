"""Sees into a model's forward pass for a moment. A hook would lack the keywords, or show in the model's state."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .capabilities import Capability

_Module: Any = torch.nn.Module
_CALLS = Capability(lambda: _Module._call_impl, "no note is given when ranks get the same batches")
Around = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


class OutermostCalls:
    """While it is open, `around` gets each call of a module that no other module makes, and must carry it out."""

    def __init__(self, around: Around) -> None:
        self._original: Any = None
        self.is_open = False

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            original = self._original
            if torch.compiler.is_compiling() or _Module._call_impl is not call:
                return original(module, *args, **kwargs)
            _Module._call_impl = original  # The inner modules run as ever.
            try:
                return around(module, args, kwargs, lambda: original(module, *args, **kwargs))
            finally:
                if self.is_open and _Module._call_impl is original:
                    _Module._call_impl = call

        self._call = call

    @_CALLS.otherwise()
    def open(self) -> None:
        """Compiled code is left alone, since it would be compiled again."""
        if not self.is_open and not _has_compiled():
            self.is_open = True
            self._original = _Module._call_impl
            _Module._call_impl = self._call

    def close(self) -> None:
        if self.is_open and _Module._call_impl is self._call:
            _Module._call_impl = self._original
        self.is_open = False


def _has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(counters.values())


@contextmanager
def noting_replicated(note: Callable[[tuple[int, ...], Any], None]) -> Iterator[None]:
    """Call `note` with each plain tensor that is declared to be equal on some ranks, and with those ranks."""
    dtensor: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None:
        yield
        return
    original = vars(dtensor)["from_local"]

    def from_local(local_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        made = original.__func__(local_tensor, *args, **kwargs)
        if not torch.compiler.is_compiling():
            for dimension, placement in enumerate(made.placements):
                if placement.is_replicate():
                    group = made.device_mesh.get_group(dimension)
                    note(tuple(dist.get_process_group_ranks(group)), local_tensor)
        return made

    dtensor.from_local = staticmethod(from_local)
    try:
        yield
    finally:
        dtensor.from_local = original
