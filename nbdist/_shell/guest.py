"""Takes charge of a named world from a process that has no variables to offer."""

import sys
from types import ModuleType

from .._launch.named import wire
from .._output import views
from .._session import attaching


def attach(name: str, who: str, role: wire.Role) -> attaching.Attached:
    """The ranks see the variables of `__main__`, which here would be nbdist's own."""
    sys.modules["__nbdist_main__"] = sys.modules["__main__"]  # It must stay alive.
    sys.modules["__main__"] = ModuleType("__main__")
    return attaching.attach(name, who, role=role, settings=views.Settings(views.HIDDEN))
