"""Folders that outlast a process, and that only their user can enter."""

import os
import stat

from .errors import BadOption


def path_of(parent: str, purpose: str) -> str:
    return os.path.join(parent, f"nbdist-{purpose}-{os.getuid()}")


def is_private(path: str) -> bool:
    """What lies in such a folder is unpickled, so one that another user could have filled must not be used."""
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077


def make(path: str) -> None:
    os.makedirs(path, 0o700, exist_ok=True)
    if not is_private(path):
        raise BadOption(f"{path} belongs to another user or is open to others, so nbdist cannot use it")
