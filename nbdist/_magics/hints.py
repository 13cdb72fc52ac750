"""A word for whoever looks in the notebook for a variable that is on the ranks."""

from __future__ import annotations

import sys
from typing import Any

from .._api import worlds


def after_cell(result: Any) -> None:
    if not isinstance(error := getattr(result, "error_in_exec", None), NameError) or (world := worlds.peek()) is None:
        return
    if (runner := world._driver.runner) and runner.ledger.is_held(name := str(error.name)):
        advice = f"Use it in a %%distributed cell, or add --pull {name} to one."
        print(f"`{name}` is on the ranks. {advice}", file=sys.stderr)
