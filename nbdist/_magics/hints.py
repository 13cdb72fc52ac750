"""A word for an ordinary cell that needed a variable of the ranks, or used an older one of the same name."""

import sys
from contextlib import suppress
from types import FunctionType
from typing import Any

from .._base import text
from .._serialize import definitions, global_names
from .._session import shared
from .._variables import notebook_code


def after_cell(result: Any) -> None:
    if result is None or (session := shared.current()) is None:
        return
    if isinstance(error := result.error_in_exec, NameError) and session.holds(name := str(error.name)):
        print(
            f"`{name}` is on the ranks. Use it in a %%distributed cell, or add --pull {name} to one.", file=sys.stderr
        )
    elif result.info.store_history and (stale := session.take_stale(_names_used(notebook_code.sources(-1)[0]))):
        fetch = f"%%distributed --pull {','.join(sorted(stale))}"
        print(
            f"This cell used the notebook's {text.names(stale)}, not the ranks'. To get theirs, run: {fetch}",
            file=sys.stderr,
        )


def _names_used(python: str) -> list[str]:
    """Through the notebook's functions too."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):
        names += global_names.of_cell(python).reads
    namespace = definitions.main_namespace()
    for name in names:
        if type(value := namespace.get(name)) is FunctionType and value.__globals__ is namespace:
            names += global_names.of_code(value.__code__).names.difference(names)
    return [name for name in names if name in namespace]
