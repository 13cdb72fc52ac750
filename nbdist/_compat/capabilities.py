"""What nbdist needs of torch's insides. Each need is checked once, and one that fails costs only its own feature."""

import sys
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_untold: list["Capability"] = []


class Capability:
    def __init__(self, probe: Callable[[], object], cost: str, module: str = "torch") -> None:
        """`probe` raises if something is missing. It is not called before the user has imported `module`."""
        self._probe, self._cost, self.module = probe, cost, module
        _untold.append(self)

    @cached_property
    def complaint(self) -> str | None:
        try:
            self._probe()
        except Exception as error:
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
    """What is missing, of all that has not been reported yet."""
    due = [one for one in _untold if one.module in sys.modules]
    _untold[:] = [one for one in _untold if one.module not in sys.modules]
    return [one.complaint for one in due if one.complaint]
