"""One rank's output as a terminal would leave it, with its middle cut once it grows long."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._base import text

LINE_LIMIT = 2000  # characters
_CONTROLS = re.compile(r"(\r\n|[\n\r\x08]|\x1b\[\d*[AK])")
_MOVES = re.compile(r"[\r\x08]|\x1b\[\d*[AK]")


@dataclass(eq=False, slots=True)
class Line:
    stream: str
    text: str = ""
    dropped: int = 0  # characters cut from its middle
    rewritten: bool = False  # a progress bar
    visible: bool = False

    def __str__(self) -> str:
        if not self.dropped:
            return self.text
        half = LINE_LIMIT // 2
        return f"{self.text[:half]} [... {self.dropped:,} characters cut ...] {self.text[half:]}"

    def extend(self, more: str) -> None:
        self.text += more
        if (excess := len(self.text) - LINE_LIMIT) > 0:
            self.dropped += excess
            self.text = self.text[: LINE_LIMIT // 2] + self.text[-(LINE_LIMIT // 2) :]


@dataclass(eq=False)
class Shown:
    data: dict[str, Any]
    metadata: dict[str, Any]
    result: bool = False
    size: int = 0
    revision: int = 0


@dataclass(frozen=True)
class Gap:
    lines: int

    def __str__(self) -> str:
        return f"... {self.lines:,} lines cut; `%distributed log` has them ..."


Entry = Line | Shown | Gap


class _Cursor:
    """Where one stream writes. Each stream has its own, so a print does not break a bar in two."""

    def __init__(self, stream: str) -> None:
        self.rows = deque([Line(stream)], maxlen=32)
        self.up = 0
        self.at_start = False
        self.nested = False  # it moves up and down between bars, so a line feed ends no line

    @property
    def line(self) -> Line:
        return self.rows[-1 - self.up]


class Screen:
    def __init__(self, limit: int) -> None:
        """Keep about `limit` lines."""
        self._head_limit, self._tail_limit = limit // 4, limit - limit // 4
        self.finished: Callable[[list[str], str], None] | None = None  # is told of lines as they end
        self.clear()

    def clear(self) -> None:
        self._head: list[Entry] = []
        self._middle: list[Entry] = []  # displays outlast the lines around them
        self._tail: deque[Line | Shown] = deque()
        self._cut = 0
        self._cursors = {stream: _Cursor(stream) for stream in ("stdout", "stderr")}

    def entries(self) -> list[Entry]:
        entries = [*self._head, *[Gap(self._cut)] * bool(self._cut), *self._middle, *self._tail]
        return [one for one in entries if not (isinstance(one, Line) and one.rewritten and not one.text.strip())]

    def unfinished(self) -> list[Line]:
        return [cursor.line for cursor in self._cursors.values() if cursor.line.text]

    def show(self, shown: Shown) -> None:
        for stream, cursor in self._cursors.items():
            if cursor.line.text and not cursor.line.rewritten:
                self.write(stream, "\n")
        self._append(shown)

    def write(self, stream: str, more: str) -> None:
        cursor = self._cursors[stream]
        if cursor.up or more.count("\n") < 3 or _MOVES.search(more := more.replace("\r\n", "\n")):
            for piece in filter(None, _CONTROLS.split(more)):
                self._apply(cursor, stream, piece)
            return
        # A flood of plain lines: only those that will be kept are made into objects.
        first, *whole, last = more.split("\n")
        self.write(stream, first + "\n")
        if self.finished is not None:
            self.finished(whole, stream)
        room = max(0, self._head_limit - len(self._head))
        if (excess := len(whole) - room - self._tail_limit) > 0:
            self._cut += excess
            del whole[room : room + excess]
        for content in whole:
            (line := Line(stream)).extend(content)
            self._append(line)
        self.write(stream, last)

    def _apply(self, cursor: _Cursor, stream: str, piece: str) -> None:
        line = cursor.line
        if piece in ("\n", "\r\n"):
            self._reveal(line)
            if self.finished is not None and not cursor.nested:
                self.finished([str(line)], stream)
            cursor.at_start = bool(cursor.up)
            if cursor.up:
                cursor.up -= 1
            else:
                cursor.rows.append(Line(stream))
        elif piece == "\r":
            cursor.at_start = True
        elif piece == "\x08":
            line.text = line.text[:-1]
        elif not _MOVES.fullmatch(piece):
            if cursor.at_start:
                line.text, line.dropped, line.rewritten, cursor.at_start = "", 0, True, False
            cursor.nested &= line.rewritten
            line.extend(piece)
            self._reveal(line)
        elif piece.endswith("A"):
            cursor.nested = True
            cursor.up = min(cursor.up + int(piece[2:-1] or 1), len(cursor.rows) - 1)
        elif cursor.at_start or piece == "\x1b[2K":
            line.text, line.dropped = "", 0

    def _reveal(self, line: Line) -> None:
        if not line.visible:
            self._append(line)

    def _append(self, entry: Line | Shown) -> None:
        if isinstance(entry, Line):
            entry.visible = True
        if len(self._head) < self._head_limit:
            self._head.append(entry)
            return
        self._tail.append(entry)
        if len(self._tail) > self._tail_limit:
            if isinstance(oldest := self._tail.popleft(), Shown):
                self._middle.append(oldest)
            else:
                oldest.visible = False
                self._cut += 1


def plain(shown: Shown) -> str:
    return text.shorten(str(shown.data.get("text/plain", f"<{', '.join(shown.data)}>")), 20_000)
