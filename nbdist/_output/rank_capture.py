"""The rank's `sys.stdout` and `sys.stderr`, and the way out for its other output."""

import ctypes
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._protocol import output
from .._protocol.output import Clear, Display, Event, Report, Rewind, Writer

_libc = ctypes.CDLL(None)
_writer: Writer | None = None
_streams: list[io.TextIOWrapper] = []
_flushing = threading.Lock()
diversions: list[Callable[[Event], None]] = []  # the innermost takes displays, for an Output widget
reports = 0  # how many the cell has made
running = threading.Event()  # while set, unfinished lines are flushed now and then


class _Stderr(io.RawIOBase):
    """Frames what it gets into the standard output pipe, which keeps the two streams in order."""

    name = "<stderr>"

    def __init__(self, writer: Writer) -> None:
        self._send = writer.stderr

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        try:  # noqa: SIM105 (suppress() would double the cost of a line)
            _streams[0].flush()
        except ValueError:  # The user has closed stdout.
            pass
        self._send(data)
        return len(data)


def install(writer: Writer) -> None:
    global _writer
    _writer = writer
    output.emit = emit
    for raw in (io.FileIO(1, "w", closefd=False), _Stderr(writer)):
        _streams.append(io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True))
    sys.stdout, sys.stderr = _streams
    line_buffered = 1
    c_stdout = ctypes.c_void_p.in_dll(_libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    _libc.setvbuf(c_stdout, None, line_buffered, ctypes.c_size_t(0))
    # A fork in mid-flush would leave the child with a stream that is locked for good.
    os.register_at_fork(before=_flushing.acquire, after_in_parent=_flushing.release, after_in_child=_flushing.release)
    threading.Thread(target=_flush_often, name="nbdist-flush", daemon=True).start()


def flush() -> None:
    for stream in _streams:
        with suppress(ValueError, OSError):  # The user may have closed it.
            stream.flush()


def emit(event: Event) -> None:
    global reports
    if isinstance(event, Report) and not event.automatic:
        reports += 1
    if diversions and isinstance(event, Display | Clear):
        diversions[-1](event)
    elif _writer is not None:
        _flush_all()
        _writer.event(event)


def begin(earlier_reports: int = 0) -> None:
    global reports
    reports = earlier_reports
    running.set()


def rewind(earlier_reports: int) -> None:
    """Have the notebook drop the reports that a resumed cell is about to make again."""
    global reports
    reports = earlier_reports
    emit(Rewind(earlier_reports))


def end(serial: int) -> None:
    assert _writer is not None
    running.clear()
    _flush_all()
    _writer.end(serial)


def _flush_all() -> None:
    flush()
    _libc.fflush(None)


def _flush_often() -> None:
    while running.wait():
        time.sleep(0.2)
        with _flushing:
            flush()
