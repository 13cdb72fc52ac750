"""A launcher's private folders on this machine."""

import os
import shutil
import tempfile

from .._base.errors import RankCrashed
from .._protocol import spill

SHARED_MEMORY = "/dev/shm"


class Folders:
    """Makes the folders. `sockets` has a path of at most `longest` bytes, as a Unix socket's holds only about 100."""

    def __init__(self, longest: int) -> None:
        self.paths: list[str] = []
        try:
            self.main = self._make(None)
            self.sockets = self._make(None if len(os.fsencode(self.main)) <= longest else "/tmp")
            self.shared_memory = self._make(SHARED_MEMORY) if os.access(SHARED_MEMORY, os.W_OK) else None
        except BaseException:
            self.remove()
            raise

    def _make(self, parent: str | None) -> str:
        try:
            path = tempfile.mkdtemp(prefix="nbdist-", dir=parent)
        except OSError as error:
            obstacle = spill.no_room("a folder", error.filename or "", error)
            raise RankCrashed(f"the ranks did not start: nbdist {obstacle}") from None
        self.paths.append(path)
        return path

    def remove(self) -> None:
        for path in self.paths:
            shutil.rmtree(path, ignore_errors=True)
