"""One rank's output as a terminal would leave it, with its middle cut once it grows long."""

import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._base import text
from . import ansi

LINE_LIMIT = 2000  # characters
# A section is what a rank shows between two prompts.
ALL_SECTIONS = range(sys.maxsize)
_ROWS = 1000  # The cursor can move up this far.
_MOVE = r"[\r\x08]|\x1b\[[\d;]*[ABEFGHJK]"
_MOVES = re.compile(_MOVE)
_CONTROLS = re.compile(rf"(\r\n|\n|{_MOVE})")
_HALF_AN_ESCAPE = re.compile(r"\x1b(\[[\d;?]{0,30})?\Z")


@dataclass(eq=False, slots=True)
class Line:
    stream: str
    text: str = ""
    dropped: int = 0  # characters cut from its middle
    rewritten: bool = False  # It was overwritten from its start, as a progress bar is.
    visible: bool = False  # It is among the screen's entries.
    erased: bool = False  # Nothing has been written on it since.
    redrawn: bool = False  # It is one of several rows that are erased and drawn again, as by rich's `Live`.
    arrived: float = 0.0
    section: int = 0

    def __str__(self) -> str:
        if not self.dropped:
            return self.text
        half = LINE_LIMIT // 2
        return f"{self.text[:half]} [... {self.dropped:,} characters cut ...] {self.text[half:]}"

    def extend(self, more: str) -> None:
        self.text += more
        excess = len(self.text) - LINE_LIMIT
        if excess > 0:
            self.dropped += excess
            self.text = self.text[: LINE_LIMIT // 2] + self.text[-(LINE_LIMIT // 2) :]

    def erase(self) -> None:
        self.text = ""
        self.dropped = 0
        self.erased = True

    @property
    def is_gone(self) -> bool:
        """Whether it is the empty place of a bar or of an erased row."""
        return self.erased or (self.rewritten and not self.text.strip())


@dataclass(eq=False)
class Shown:
    """One display, such as an image or a cell's result."""

    data: dict[str, Any]
    metadata: dict[str, Any]
    result: bool = False
    size: int = 0
    revision: int = 0
    arrived: float = 0.0
    section: int = 0


@dataclass(frozen=True)
class Gap:
    """Stands for the lines that were cut from the middle."""

    lines: int

    def __str__(self) -> str:
        return f"... {self.lines:,} lines cut; `%distributed log` has them ..."


Entry = Line | Shown | Gap


class _Cursor:
    """Where one stream writes. Each stream has its own, so a print does not break a bar in two."""

    def __init__(self, stream: str) -> None:
        self.stream = stream
        self.rows = deque([Line(stream)], maxlen=_ROWS)
        self.up = 0  # how many rows it is above the last
        self.at_start = False  # The next characters overwrite the line.
        self.nested = False  # It moves up and down between bars, so a line feed ends no line.
        self.half_an_escape = ""
        self.untold: dict[Line, None] = {}  # These redrawn rows have ended, but the next frame may replace them.

    @property
    def line(self) -> Line:
        return self.rows[-1 - self.up]

    def rows_from_here(self) -> list[Line]:
        return [self.rows[-1 - up] for up in range(self.up, -1, -1)]

    def move_up(self, count: int) -> None:
        self.nested = True
        self.up = min(self.up + count, len(self.rows) - 1)

    def erase(self, lines: list[Line]) -> None:
        for line in lines:
            line.erase()
        if self.up:
            for line in self.rows_from_here():
                line.redrawn = True
                line.rewritten = False


class Screen:
    """A terminal of any width and height, for programs that draw whole lines. Columns are not tracked."""

    def __init__(self, limit: int) -> None:
        """Keep about `limit` lines."""
        self._head_limit = limit // 4
        self._tail_limit = limit - self._head_limit
        self.finished: Callable[[list[str], str], None] | None = None  # It is told of lines as they end.
        self.section = 0
        self.clear()

    def clear(self) -> None:
        self._head: list[Line | Shown] = []
        self._middle: list[Shown] = []  # Displays outlast the lines around them.
        self._tail: deque[Line | Shown] = deque()
        self._cut = 0
        self._cursors = {stream: _Cursor(stream) for stream in ("stdout", "stderr")}

    def entries(self, sections: range = ALL_SECTIONS) -> list[Entry]:
        entries = _remaining(self._head, sections)
        if self._cut and self._tail and self._tail[0].section in sections:
            entries.append(Gap(self._cut))
        return entries + _remaining([*self._middle, *self._tail], sections)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"finished": None}

    def unfinished(self) -> list[Line]:
        return [cursor.line for cursor in self._cursors.values() if cursor.line.text]

    def show(self, shown: Shown) -> None:
        self._end_lines()
        self._append(shown)

    def begin_section(self) -> None:
        self._end_lines()
        self.section += 1

    def _end_lines(self) -> None:
        for stream, cursor in self._cursors.items():
            line = cursor.line
            if line.text and not line.rewritten and not line.redrawn:
                self.write(stream, "\n")

    def write(self, stream: str, more: str) -> None:
        cursor = self._cursors[stream]
        more = cursor.half_an_escape + more
        half = _HALF_AN_ESCAPE.search(more[-40:])
        cursor.half_an_escape = half[0] if half else ""
        more = more.removesuffix(cursor.half_an_escape).replace("\r\n", "\n")
        if cursor.up or more.count("\n") < 3 or _MOVES.search(more):
            self._write_pieces(cursor, more)
        else:
            self._write_flood(cursor, more)

    def _write_flood(self, cursor: _Cursor, more: str) -> None:
        """Write plain lines. Only those that will be kept are made into objects."""
        first, *whole, last = more.split("\n")
        self._write_pieces(cursor, first + "\n")
        self._tell(cursor, whole)
        room = max(0, self._head_limit - len(self._head))
        excess = len(whole) - room - self._tail_limit
        if excess > 0:
            self._cut += excess
            del whole[room : room + excess]
        for content in whole:
            cursor.line.extend(content)
            self._append(cursor.line)
            cursor.rows.append(Line(cursor.stream))
        self._write_pieces(cursor, last)

    def _write_pieces(self, cursor: _Cursor, more: str) -> None:
        for piece in filter(None, _CONTROLS.split(more)):
            if piece in ("\n", "\r\n"):
                self._end_line(cursor)
            elif piece == "\r":
                cursor.at_start = True
            elif piece == "\x08":
                cursor.line.text = cursor.line.text[:-1]
            elif _MOVES.fullmatch(piece):
                self._obey(cursor, letter=piece[-1], number=int(piece[2:-1].split(";")[0][:6] or 0))
            else:
                self._put(cursor, piece)

    def _put(self, cursor: _Cursor, characters: str) -> None:
        line = cursor.line
        if not ansi.strip(characters):
            # A change of colour, or the like, overwrites nothing.
            line.extend(characters)
            return
        if cursor.at_start:
            line.erase()
            line.rewritten = not line.redrawn
            cursor.at_start = False
        cursor.nested &= line.rewritten
        line.erased = False
        line.extend(characters)
        self._reveal(line)

    def _end_line(self, cursor: _Cursor) -> None:
        line = cursor.line
        line.erased = False
        self._reveal(line)
        if line.redrawn and self.finished is not None:
            cursor.untold[line] = None
        elif not cursor.nested:
            self._tell(cursor, [str(line)])
        cursor.at_start = bool(cursor.up)
        if cursor.up:
            cursor.up -= 1
        else:
            cursor.rows.append(Line(cursor.stream))

    def _obey(self, cursor: _Cursor, letter: str, number: int) -> None:
        """Carry out an ANSI escape that moves the cursor or erases.

        A and F move up, B and E move down, H goes home, and G goes to a column. K erases the line, and J the screen.
        """
        if letter == "H" or (letter == "J" and number >= 2):
            # There is no top of the screen, so going home or clearing it starts from the first row.
            cursor.move_up(_ROWS)
        elif letter in "AF":
            cursor.move_up(number or 1)
        elif letter in "BE":
            cursor.up = max(0, cursor.up - (number or 1))

        if letter in "EFH" or (letter == "G" and number <= 1):
            cursor.at_start = True
        elif letter == "K":
            erases_whole_line = number == 2 or (number == 0 and cursor.at_start)
            if erases_whole_line:
                cursor.erase([cursor.line])
        elif letter == "J" and (cursor.at_start or cursor.up):
            cursor.erase(cursor.rows_from_here())

    def _tell(self, cursor: _Cursor, lines: list[str]) -> None:
        if self.finished is not None:
            frame = [str(line) for line in cursor.untold if not line.is_gone]
            cursor.untold.clear()
            self.finished(frame + lines, cursor.stream)

    def tell_last_frames(self) -> None:
        for cursor in self._cursors.values():
            if cursor.untold:
                self._tell(cursor, [])

    def _reveal(self, line: Line) -> None:
        if not line.visible:
            self._append(line)

    def _append(self, entry: Line | Shown) -> None:
        entry.arrived = time.monotonic()
        entry.section = self.section
        if isinstance(entry, Line):
            entry.visible = True
        if len(self._head) < self._head_limit:
            self._head.append(entry)
            return
        self._tail.append(entry)
        if len(self._tail) > self._tail_limit:
            oldest = self._tail.popleft()
            if isinstance(oldest, Shown):
                self._middle.append(oldest)
            else:
                oldest.visible = False
                self._cut += 1


def _remaining(entries: Iterable[Line | Shown], sections: range) -> list[Entry]:
    remaining: list[Entry] = []
    for entry in entries:
        if entry.section in sections and (isinstance(entry, Shown) or not entry.is_gone):
            remaining.append(entry)
    return remaining


def plain(shown: Shown) -> str:
    return text.shorten(str(shown.data.get("text/plain", f"<{', '.join(shown.data)}>")), 20_000)
