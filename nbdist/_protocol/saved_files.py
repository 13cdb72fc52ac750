"""What ranks and the notebook say about the files of a saved folder.

    a save:  Survey,  ListTensors,  SignFile,  WritePieces or Export
    a load:  Survey,  IdentifyFiles,  Restore or LoadStateDicts

The same path may lead to another disk on another node. So a rank uses a path only once it has shown where that leads.
"""

import os
from typing import NamedTuple

from .messages import Done, Request
from .snapshots import Shard


class FilePiece(NamedTuple):
    """One shard of a tensor that lies whole in a file."""

    path: str
    offset: int  # of the whole tensor
    shard: Shard


class SignFile(Request[Done]):
    """Write a signature into a file that the notebook has just made, where the notebook will look for it."""

    keeps_survey = True
    path: str
    offset: int
    signature: bytes


class WritePieces(Request[list[int] | OSError]):
    """Write these pieces of the last Survey into files that exist. The reply has the hash of each."""

    keeps_survey = True
    pieces: list[FilePiece]


class FileIdentity(NamedTuple):
    """What all machines that mount a file agree on. Its device's number is not among that.

    A copy differs even if its times were copied too, since no program can set the time of the last change.
    """

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: str) -> "FileIdentity":
        # Opening the file shows that it can be read, and makes NFS ask its server instead of its cache.
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class IdentifyFiles(Request[dict[str, FileIdentity]]):
    """The reply leaves out the paths that the rank cannot read."""

    keeps_survey = True
    paths: list[str]
