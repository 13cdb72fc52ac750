"""A word for whoever looks in the notebook for a variable that is on the ranks."""

from __future__ import annotations

import sys
from typing import Any

from .._session import shared


def after_cell(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if isinstance(error, NameError) and (session := shared.current()) and session.holds(name := str(error.name)):
        advice = f"Use it in a %%distributed cell, or add --pull {name} to one."
        print(f"`{name}` is on the ranks. {advice}", file=sys.stderr)
