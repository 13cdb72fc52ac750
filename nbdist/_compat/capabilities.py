"""What nbdist needs of torch's insides. Each need is checked once, and one that fails costs only its own feature."""

import logging
import sys
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeVar

_log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
_untold: list["Capability"] = []


class Capability:
    """It is true if its module is imported, and has the private parts that a feature needs."""

    def __init__(self, probe: Callable[[], object], cost: str, module: str = "torch") -> None:
        """`probe` raises if something is missing. It is not called before the user has imported `module`.

        `cost` completes "With torch 2.x, ...".
        """
        self._probe = probe
        self._cost = cost
        self.module = module
        _untold.append(self)

    @cached_property
    def complaint(self) -> str | None:
        try:
            self._probe()
        except Exception as error:
            _log.debug("A part of %s is missing.", self.module, exc_info=True)
            package = sys.modules[self.module.partition(".")[0]]
            return f"With {package.__name__} {package.__version__}, {self._cost} ({error})."
        return None

    def __bool__(self) -> bool:
        return self.module in sys.modules and self.complaint is None

    def require(self) -> None:
        if self.complaint is not None:
            raise RuntimeError(self.complaint)

    def otherwise(self, fallback: Callable[[], Any] = lambda: None) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Decorates a function that needs this. Without it, calls give `fallback()`."""

        def decorate(function: Callable[P, T]) -> Callable[P, T]:
            @wraps(function)
            def guarded(*args: P.args, **kwargs: P.kwargs) -> Any:
                return function(*args, **kwargs) if self else fallback()

            return guarded

        return decorate


def new_notes() -> list[str]:
    """Return the complaints that have not been reported yet, of the capabilities whose modules are imported."""
    due = [capability for capability in _untold if capability.module in sys.modules]
    _untold[:] = [capability for capability in _untold if capability.module not in sys.modules]
    return [capability.complaint for capability in due if capability.complaint]
