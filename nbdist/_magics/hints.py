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
        pull = f", or add --pull {name} to one" if session.can_pull(name) else ""
        print(f"`{name}` is on the ranks. Use it in a %%distributed cell{pull}.", file=sys.stderr)
    elif result.info.store_history and (stale := session.take_stale(_names_used(notebook_code.sources(-1)[0]))):
        note = f"This cell used the notebook's {text.names(stale)}, not the ranks'."
        if pulled := sorted(filter(session.can_pull, stale)):
            note += f" To get theirs, run: %%distributed --pull {','.join(pulled)}"
        print(note, file=sys.stderr)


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
