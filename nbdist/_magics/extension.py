"""`%load_ext nbdist`, and its undoing."""

from typing import Any

from .._launch import warm_supervisors
from .usage import usage_errors


def load(shell: Any) -> None:
    with usage_errors():
        warm_supervisors.get()
    from .magics import Distributed  # This is imported late, so that the supervisor imports torch meanwhile.

    shell.register_magics(Distributed(shell))


def unload(shell: Any) -> None:
    """Remove the magics. The worlds stay, so that `%reload_ext` costs no variables."""
    magics = shell.magics_manager.registry.pop("Distributed")
    for part in (magics.tracker, magics.router, magics.editor):
        part.close()
    for table in shell.magics_manager.magics.values():
        table.pop("distributed", None)
        table.pop("local", None)
