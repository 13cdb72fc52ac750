"""What the editor asks about the rank's variables. It runs on the control thread, and evaluates only dotted names."""

from __future__ import annotations

from functools import reduce
from typing import Any

from .._protocol import messages as m
from .._rank.shell import RankShell


def answer(request: m.Lookup) -> Any:
    shell: Any = RankShell.create()
    first, *rest = request.name.split(".")
    try:
        if request.describe:
            return shell.object_inspect_mime(request.name, request.detail) if first in shell.user_ns else None
        return dir(reduce(getattr, rest, shell.user_ns[first])) if first else list(shell.user_ns)
    except Exception:
        return None
