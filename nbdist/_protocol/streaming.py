"""Messages between two machines, with the spill files that they name.

A file goes ahead of the first message that names it, in chunks, and the message arrives naming the copy. Only so
many bytes may be unacknowledged, so neither side's memory grows with the file.
"""

import io
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from .spill import Intake, Parcel, Spill

CHUNK = 256 << 10
WINDOW = 8 << 20  # the bytes that may be on their way without a receipt


class _Chunk(NamedTuple):
    path: str
    total: int
    data: bytes


class _Forget(NamedTuple):
    """No later message names this file. Unless its copy is to be discarded, that now belongs to the receiver."""

    path: str
    discard: bool


class _Receipt(NamedTuple):
    size: int


class _Abandoned(NamedTuple):
    """The rest of any unfinished file will not come."""


class MessageStream:
    def __init__(self, post: Callable[[bytes], object], spill: Callable[[], Spill], *, lends: bool) -> None:
        """If it `lends`, a copy serves many messages and lasts as long as its original. Otherwise files move."""
        self._post = post
        self._spill = spill
        self._lends = lends
        self._queue: deque[Iterator[bytes]] = deque()  # what waits for room in the window, each as its frames
        self._lent: set[str] = set()  # our files of which the other side has a copy
        self._intakes: dict[str, Intake] = {}  # our copies, by the path of the original
        self._in_flight = 0  # bytes sent, for which no receipt has come
        self._unreceipted = 0  # bytes received, for which no receipt has gone

    @property
    def congested(self) -> bool:
        return self._in_flight >= WINDOW

    def send_now(self, message: object) -> None:
        """Send ahead of whatever waits. The message must name no file."""
        self._send(pickle.dumps(message, 5))

    def send(self, message: object) -> None:
        self.recall()
        frame = io.BytesIO()
        pickler = _FileListingPickler(frame)
        pickler.dump(message)
        fresh = [path for path in dict.fromkeys(pickler.files) if path not in self._lent]
        # The files are opened now, since they may be unlinked before their turn comes.
        self._queue += [_chunks(path, open(path, "rb")) for path in fresh]  # noqa: SIM115
        self._queue.append(iter([frame.getvalue()]))
        for path in fresh:
            if self._lends:
                self._lent.add(path)
            else:
                os.unlink(path)
                self._enqueue(_Forget(path, discard=False))
        self._pump()

    def recall(self) -> None:
        """Have the copies removed whose originals are gone."""
        for path in [path for path in self._lent if not os.path.exists(path)]:
            self._lent.remove(path)
            self._enqueue(_Forget(path, discard=True))
        self._pump()

    def abandon(self) -> None:
        """Drop all that has not left yet."""
        self._queue.clear()
        self._lent.clear()
        self.send_now(_Abandoned())

    def receive(self, frame: bytes) -> Any:
        """Return the message in a frame, or None if that was the stream's own business."""
        message = _CopyNamingUnpickler(frame, self._intakes).load()
        if isinstance(message, _Receipt):
            self._in_flight -= message.size
            self._pump()
            return None
        self._acknowledge(len(frame))
        if isinstance(message, _Chunk):
            if message.path not in self._intakes:
                self._intakes[message.path] = Intake(self._spill(), message.total)
            self._intakes[message.path].add(message.data)
        elif isinstance(message, _Forget):
            intake = self._intakes.pop(message.path)
            if message.discard:
                intake.discard()
        elif isinstance(message, _Abandoned):
            while self._intakes:
                _, intake = self._intakes.popitem()
                intake.discard()
        else:
            return message
        return None

    def _acknowledge(self, size: int) -> None:
        self._unreceipted += size
        if self._unreceipted >= WINDOW // 8:
            self._post(pickle.dumps(_Receipt(self._unreceipted)))
            self._unreceipted = 0

    def _enqueue(self, message: object) -> None:
        self._queue.append(iter([pickle.dumps(message)]))

    def _pump(self) -> None:
        """Send as much of the queue as the window has room for."""
        while self._queue and not self.congested:
            frame = next(self._queue[0], None)
            if frame is None:
                self._queue.popleft()
            else:
                self._send(frame)

    def _send(self, frame: bytes) -> None:
        self._in_flight += len(frame)
        self._post(frame)


def _chunks(path: str, file: BinaryIO) -> Iterator[bytes]:
    with file:
        total = os.fstat(file.fileno()).st_size
        while data := file.read(CHUNK):
            yield pickle.dumps(_Chunk(path, total, data), 5)


class _FileListingPickler(pickle.Pickler):
    """Lists the spill files that a message names."""

    def __init__(self, frame: BinaryIO) -> None:
        super().__init__(frame, 5)
        self.files: list[str] = []

    def persistent_id(self, value: object) -> object:
        if type(value) is not Parcel or value.path is None:
            return None
        self.files.append(value.path)
        return value.path, value.sizes


class _CopyNamingUnpickler(pickle.Unpickler):
    """Has a message name the copies of its spill files on this machine."""

    def __init__(self, frame: bytes, intakes: dict[str, Intake]) -> None:
        super().__init__(io.BytesIO(frame))
        self._intakes = intakes

    def persistent_load(self, name: tuple[str, tuple[int, ...]]) -> Parcel:
        path, sizes = name
        return self._intakes[path].parcel(sizes)
