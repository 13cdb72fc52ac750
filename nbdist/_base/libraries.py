"""Tells installed code from the user's own."""

import os
import site
import sys
import sysconfig
from types import ModuleType

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), OURS)


def is_installed(filename: str) -> bool:
    return filename.startswith(LIBRARIES) or "site-packages" in filename


def own_modules() -> dict[str, ModuleType]:
    """Return the user's Python files that are imported, by name. The script itself is not among them."""
    found = {}
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or name.startswith("__") or vars(module).get("__name__") != name:
            continue
        filename = vars(module).get("__file__")
        if isinstance(filename, str) and filename.endswith(".py") and not is_installed(filename):
            found[name] = module
    return found
