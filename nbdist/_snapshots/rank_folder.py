"""A rank's own use of a saved folder: showing that it sees the notebook's files, and writing its pieces of them."""

import os
from contextlib import suppress

from .._protocol import messages as m
from .._protocol.saved_files import FileIdentity, IdentifyFiles, SignFile, WritePieces
from .._protocol.snapshots import CHUNK, Region
from . import file_pieces
from .rank_memory import Memory
from .rank_survey import ObjectSurvey


def identify(request: IdentifyFiles) -> dict[str, FileIdentity]:
    found = {}
    for path in request.paths:
        with suppress(OSError):
            found[path] = FileIdentity.of(path)
    return found


def sign(request: SignFile) -> m.Done:
    """A failure needs no report, since the notebook will miss the signature."""
    with suppress(OSError), open(os.open(request.path, os.O_WRONLY), "wb") as file:
        file.seek(request.offset)
        file.write(request.signature)
    return m.Done()


def write(request: WritePieces, survey: ObjectSurvey) -> list[int] | OSError:
    read = _SurveyedBytes(survey.memory).read
    try:
        return file_pieces.write((piece, file_pieces.in_logical_order(piece.shard, read)) for piece in request.pieces)
    except OSError as error:
        return OSError(error.errno, error.strerror)


class _SurveyedBytes:
    """Reads the regions of a survey a chunk at a time, so that a save needs little memory whatever the tensors' size.

    The last chunk stays at hand, since many small tensors may be views of it.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._chunk: int | None = None
        self._copy = memoryview(bytearray(CHUNK))
        self._filled = 0

    def read(self, region: Region, start: int, stop: int) -> file_pieces.Blocks:
        while start < stop:
            index, offset = divmod(start, CHUNK)
            if self._chunk != region.chunks[index]:
                self._chunk = region.chunks[index]
                self._filled = 0
                self._memory.write(self._chunk, self)
            length = min(stop - start, CHUNK - offset)
            yield self._copy[offset : offset + length]
            start += length

    def write(self, data: memoryview) -> None:
        """Take the next bytes of a chunk, as a file would."""
        self._copy[self._filled : self._filled + len(data)] = data
        self._filled += len(data)
