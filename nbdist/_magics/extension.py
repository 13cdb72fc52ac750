"""`%load_ext nbdist`, and its undoing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import UsageError

from .._base.errors import BadOption
from .._launch import warm_supervisors
from .._protocol import output


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        if output.emit is not None:
            raise BadOption("this code is already running on a rank")
        yield
    except BadOption as error:
        raise UsageError(str(error)) from None


def load(shell: Any) -> None:
    with usage_errors():
        warm_supervisors.get()
    from .magics import Distributed  # while the supervisor imports torch

    shell.register_magics(Distributed(shell))


def unload(shell: Any) -> None:
    """The worlds stay, so that `%reload_ext` costs no variables."""
    magics = shell.magics_manager.registry.pop("Distributed")
    for part in (magics.tracker, magics.router, magics.editor):
        part.close()
    for table in shell.magics_manager.magics.values():
        table.pop("distributed", None)
        table.pop("local", None)
