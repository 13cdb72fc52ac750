"""What the editor asks about the rank's variables. It runs on the control thread, and evaluates only dotted names."""

from contextlib import suppress
from functools import reduce
from typing import Any

from IPython.core.getipython import get_ipython

from .._protocol import messages as m


def complete(request: m.Complete) -> list[str]:
    shell: Any = get_ipython()
    first, *rest = request.name.split(".")
    with suppress(Exception):
        return dir(reduce(getattr, rest, shell.user_ns[first])) if first else list(shell.user_ns)
    return []


def describe(request: m.Describe) -> str:
    shell: Any = get_ipython()
    with suppress(Exception):
        if request.name.partition(".")[0] in shell.user_ns:
            return str(shell.object_inspect_mime(request.name, request.detail)["text/plain"])
    return ""
