"""What a rank shows, as events, and how they share its standard output.

Text goes down the rank's pipes as it is, so native code and subprocesses need no help, and nothing that was
written is lost in a crash. Other events are framed into the same stream, which keeps them in order with the
text. A frame starts with the world's secret marker, and is small enough to be written atomically.
"""

import codecs
import logging
import os
import pickle
import select
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .spill import Parcel, Spill

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Text:
    stream: str
    text: str


@dataclass(frozen=True)
class Display:
    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None = None
    update: bool = False
    result: bool = False  # the cell's last expression


@dataclass(frozen=True)
class Clear:
    wait: bool


@dataclass(frozen=True)
class Report:
    values: dict[str, Any]
    automatic: bool = False  # a framework logged it


@dataclass(frozen=True)
class Rewind:
    """The cell goes on from an earlier point, at which it had made this many reports."""

    reports: int


@dataclass(frozen=True)
class Comm:
    """A widget's message, in either direction."""

    kind: str
    comm_id: str
    data: dict[str, Any]
    metadata: dict[str, Any]
    buffers: list[bytes]


@dataclass(frozen=True)
class Callback:
    """What follows comes from this widget's callback, or, after None, from the cell again."""

    comm_id: str | None


@dataclass(frozen=True)
class InterludeEdge:
    """What follows comes from a cell that runs in a pause of another or, once that is over, from the other again."""

    is_over: bool


@dataclass(frozen=True)
class End:
    """Follows a cell's last output, in each pipe."""

    serial: int


Event = Text | Display | Clear | Report | Rewind | Comm | Callback | InterludeEdge | End

# A frame is the marker, this header, and a body. The header has 7 bytes: the kind, the thread, and the body's length.
_HEADER = struct.Struct("<cIH")
# The kinds. An event's first frame has the capital letter, and so drops what an interrupt left of the one before.
_STDERR = b"e"  # text on standard error
_MORE = b"m"  # a piece of a pickled event
_LAST = b"l"  # its last piece


emit: Callable[[Event], None] | None = None  # set on a rank


def new_marker() -> bytes:
    return b"\xff" + os.urandom(7)  # no UTF-8 text holds 0xff


class Writer:
    def __init__(self, marker: bytes, spill: Spill, remote: bool) -> None:
        """The notebook cannot open a `remote` rank's files, so there even a large event goes down the pipe."""
        self._remote = remote
        # Private copies, in case the user's code redirects descriptors 1 and 2.
        self._out = os.dup(1)
        self._err = os.dup(2)
        self._marker = marker
        self.spill = spill
        self._stderr_start = marker + _HEADER.pack(_STDERR, 0, 0)[:-2]  # all but the length, made once for speed
        self._room = select.PIPE_BUF - len(marker) - _HEADER.size  # for a frame's body

    def stderr(self, data: bytes) -> None:
        if len(data) <= self._room:
            os.write(self._out, self._stderr_start + len(data).to_bytes(2, "little") + data)
            return
        for start in range(0, len(data), self._room):
            self._frame(self._out, _STDERR, data[start : start + self._room])

    def event(self, event: Event) -> None:
        data = pickle.dumps(event, 5)
        if len(data) > self.spill.threshold and not self._remote:
            data = pickle.dumps(self.spill.pack([memoryview(data)]))
        for start in range(0, len(data), self._room):
            piece = data[start : start + self._room]
            kind = _MORE if start + self._room < len(data) else _LAST
            self._frame(self._out, kind, piece, first=start == 0)

    def end(self, serial: int) -> None:
        for descriptor in (self._out, self._err):
            self._frame(descriptor, _LAST, pickle.dumps(End(serial)), first=True)

    def _frame(self, descriptor: int, kind: bytes, piece: bytes, first: bool = False) -> None:
        header = _HEADER.pack(kind.upper() if first else kind, threading.get_native_id() & 0xFFFFFFFF, len(piece))
        os.write(descriptor, self._marker + header + piece)


class Reader:
    """Turns the bytes of one pipe back into events."""

    def __init__(self, marker: bytes, stream: str, keeps_files: bool = False) -> None:
        """With `keeps_files`, a large event's file is left for another reader of the same bytes."""
        self.keeps_files = keeps_files
        self._marker = marker
        self._stream = stream
        self._held = b""  # the start of a frame whose rest has not come yet
        self._partial: dict[int, list[bytes]] = {}  # the pieces so far of each thread's event
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def feed(self, data: bytes) -> list[Event]:
        """Return the events that these bytes complete. A read from the pipe may end anywhere, even inside a marker."""
        data = self._held + data
        marker = self._marker
        found: list[tuple[str, list[bytes]] | Event] = []  # Text is its stream and its pieces, until it is decoded.
        done = 0  # how many of the bytes have been dealt with

        flood = self._stderr_flood(data)
        if flood:
            found.append(("stderr", flood))
            done = data.rfind(marker)

        stderr_run: list[bytes] = []  # Frames of standard error that follow each other make one event.
        stderr_run_end = -1
        while (start := data.find(marker, done)) >= 0:
            if start > done:
                found.append((self._stream, [data[done:start]]))
            done = start
            body = start + len(marker) + _HEADER.size
            if body > len(data):
                break
            kind, thread, length = _HEADER.unpack_from(data, body - _HEADER.size)
            if body + length > len(data):
                break
            done = body + length
            if kind == _STDERR:
                if start != stderr_run_end:
                    stderr_run = []
                    found.append(("stderr", stderr_run))
                stderr_run.append(data[body:done])
                stderr_run_end = done
                continue
            if kind.isupper():
                self._partial[thread] = []
            self._partial[thread].append(data[body:done])
            if kind.lower() == _LAST:
                found.append(_load(b"".join(self._partial.pop(thread)), self.keeps_files))
        else:  # No frame is left unfinished, so the rest is text.
            text_end = len(data) - self._length_of_unfinished_marker(data, done)
            if done < text_end:
                found.append((self._stream, [data[done:text_end]]))
            done = text_end
        self._held = data[done:]
        return [self._decode(*item) if isinstance(item, tuple) else item for item in found]

    def _stderr_flood(self, data: bytes) -> list[bytes]:
        """If the data is nothing but frames of standard error, return the bodies of all but the last.

        That is how a flood of lines arrives, and one `split` takes it apart far more quickly than the loop in `feed`.
        The last frame is left to that loop, since it may be unfinished.
        """
        if not data.startswith(self._marker + _STDERR):
            return []
        frames = data.split(self._marker)[1:-1]
        bodies = []
        for frame in frames:
            # For speed, the header is read by hand: byte 0 is the kind, bytes 5 and 6 the length, and the body follows.
            if len(frame) <= 7 or frame[0] != _STDERR[0]:
                return []
            if frame[5] | frame[6] << 8 != len(frame) - 7:
                return []
            bodies.append(frame[7:])
        return bodies

    def _length_of_unfinished_marker(self, data: bytes, start: int) -> int:
        """Count the bytes at the end of `data[start:]` that may be the beginning of a marker."""
        for length in range(len(self._marker) - 1, 0, -1):
            if data.endswith(self._marker[:length], start):
                return length
        return 0

    def _decode(self, stream: str, pieces: list[bytes]) -> Text:
        return Text(stream, self._decoders[stream].decode(b"".join(pieces)))


def _load(data: bytes, keeps_file: bool) -> Event:
    try:
        event: Event | Parcel = pickle.loads(data)
        if isinstance(event, Parcel):  # The event was large, and is in a file.
            parcel = event
            event = pickle.loads(parcel.open()[0])
            if not keeps_file:
                parcel.discard()
    except Exception as error:
        _log.debug("An output could not be read.", exc_info=True)
        return Text("stderr", f"[an output could not be read: {error}]\n")
    assert not isinstance(event, Parcel)
    return event
