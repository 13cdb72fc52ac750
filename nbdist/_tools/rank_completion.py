"""What the editor asks about the rank's variables.

Only dotted names are evaluated, but a property may take any time, and the control thread must stay free.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import Any, TypeVar

from IPython.core.getipython import get_ipython

from .._base import debug_log, helper_thread
from .._protocol import messages as m

T = TypeVar("T")
_PATIENCE = 0.4  # seconds; the notebook waits a little longer


def complete(request: m.Complete) -> list[str]:
    shell: Any = get_ipython()
    first, *rest = request.name.split(".")

    def candidates() -> list[str]:
        if not first:
            return list(shell.user_ns)
        value = reduce(getattr, rest, shell.user_ns[first])
        return _keys(value) if request.keys else dir(value)

    return _in_time(candidates, [])


def _keys(value: Any) -> list[str]:
    return [key for key in islice(value.keys(), 10_000) if isinstance(key, str)]


def describe(request: m.Describe) -> str:
    shell: Any = get_ipython()
    if request.name.partition(".")[0] not in shell.user_ns:
        return ""
    return _in_time(lambda: str(shell.object_inspect_mime(request.name, request.detail)["text/plain"]), "")


def _in_time(look: Callable[[], T], otherwise: T) -> T:
    """Call `look` on another thread. Return `otherwise` if it fails or takes too long."""
    with suppress(SystemExit), debug_log.ignoring_errors("looking at a variable for the editor"):
        return helper_thread.start(look).result(_PATIENCE)
    return otherwise
