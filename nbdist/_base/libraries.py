"""Tells installed code from the user's own."""

import os
import site
import sys
import sysconfig
from importlib.machinery import SourceFileLoader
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
        # What another loader made, as pytest's does of tests, is not what a rank's import would give.
        loader = vars(module).get("__loader__")
        if isinstance(loader, SourceFileLoader) and not is_installed(str(loader.path)):
            found[name] = module
    return found
