"""What a rank shows, as events, and how they share its standard output.

Text goes down the rank's pipes as it is, so native code and subprocesses need no help, and nothing that was
written is lost in a crash. Other events are framed into the same stream, which keeps them in order with the
text. A frame starts with the world's secret marker, and is small enough to be written atomically.
"""

import codecs
import os
import pickle
import select
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .spill import Parcel, Spill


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
class End:
    """Follows a cell's last output, in each pipe."""

    serial: int


Event = Text | Display | Clear | Report | Comm | Callback | End

_HEADER = struct.Struct("<cIH")  # 7 bytes: kind, writer, length
_STDERR, _MORE, _LAST = b"e", b"m", b"l"


emit: Callable[[Event], None] | None = None  # set on a rank


def new_marker() -> bytes:
    return b"\xff" + os.urandom(7)  # no UTF-8 text holds 0xff


class Writer:
    def __init__(self, marker: bytes, spill: Spill, remote: bool) -> None:
        """The notebook cannot open a `remote` rank's files, so there even a large event goes down the pipe."""
        self._remote = remote
        # Private copies, in case the user's code redirects descriptors 1 and 2.
        self._out, self._err = os.dup(1), os.dup(2)
        self._marker, self.spill = marker, spill
        self._stderr_start = marker + _HEADER.pack(_STDERR, 0, 0)[:-2]
        self._room = select.PIPE_BUF - len(marker) - _HEADER.size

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
            self._frame(self._out, _MORE if start + self._room < len(data) else _LAST, piece, first=not start)

    def end(self, serial: int) -> None:
        for descriptor in (self._out, self._err):
            self._frame(descriptor, _LAST, pickle.dumps(End(serial)), first=True)

    def _frame(self, descriptor: int, kind: bytes, piece: bytes, first: bool = False) -> None:
        # A capital letter starts an event, and so drops what an interrupt left of the one before.
        header = _HEADER.pack(kind.upper() if first else kind, threading.get_native_id() & 0xFFFFFFFF, len(piece))
        os.write(descriptor, self._marker + header + piece)


class Reader:
    """Turns the bytes of one pipe back into events."""

    def __init__(self, marker: bytes, stream: str) -> None:
        self._marker, self._stream = marker, stream
        self._held = b""
        self._partial: dict[int, list[bytes]] = {}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def feed(self, data: bytes) -> list[Event]:
        data, at, marker = self._held + data, 0, self._marker
        found: list[tuple[str, list[bytes]] | Event] = []

        flood: list[bytes] | None = None  # frames of standard error that follow each other
        flood_end = 0
        # A flood on standard error is nothing but such frames, and is taken apart all at once.
        frames = data.split(marker)[1:-1] if data.startswith(marker + _STDERR) else []
        bodies = [
            one[7:] for one in frames if len(one) > 7 and one[0] == _STDERR[0] and one[5] | one[6] << 8 == len(one) - 7
        ]
        if bodies and len(bodies) == len(frames):
            found.append(("stderr", bodies))
            at = data.rfind(marker)
        while (start := data.find(marker, at)) >= 0:
            if start > at:
                found.append((self._stream, [data[at:start]]))
            at, body = start, start + len(marker) + _HEADER.size
            if body > len(data):
                break
            kind, writer, length = _HEADER.unpack_from(data, body - _HEADER.size)
            if body + length > len(data):
                break
            at = body + length
            if kind == _STDERR:
                if flood is not None and start == flood_end:
                    flood.append(data[body:at])
                else:
                    found.append(("stderr", flood := [data[body:at]]))
                flood_end = at
                continue
            if kind.isupper():
                self._partial[writer] = []
            self._partial[writer].append(data[body:at])
            if kind.lower() == _LAST:
                found.append(_load(b"".join(self._partial.pop(writer))))
        else:
            tail = next((n for n in range(len(marker) - 1, 0, -1) if data.endswith(marker[:n], at)), 0)
            if at < len(data) - tail:
                found.append((self._stream, [data[at : len(data) - tail]]))
            at = len(data) - tail
        self._held = data[at:]
        return [
            Text(item[0], self._decoders[item[0]].decode(b"".join(item[1]))) if isinstance(item, tuple) else item
            for item in found
        ]


def _load(data: bytes) -> Event:
    try:
        event: Event | Parcel = pickle.loads(data)
        if isinstance(parcel := event, Parcel):
            event = pickle.loads(parcel.open()[0])
            parcel.discard()
    except Exception as error:
        return Text("stderr", f"[an output could not be read: {error}]\n")
    assert not isinstance(event, Parcel)
    return event
