"""Terminal text as HTML. Markup in it stays text."""

import re
from collections.abc import Iterable, Iterator
from html import escape

_ESCAPES = re.compile(
    r"\x1b\[([0-9;]*)m|\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f]"
)
# Legible on light and dark alike, so the bright colours are the same ones.
_COLOURS = ["#6f7480", "#e75c58", "#00a250", "#c79a00", "#208ffb", "#d160c4", "#2aa5a8", "#9a978c"]
_ON = {
    1: ("font-weight", "bold"),
    2: ("opacity", "0.7"),
    3: ("font-style", "italic"),
    4: ("text-decoration", "underline"),
}
_OFF = {
    22: ("font-weight", "opacity"),
    23: ("font-style",),
    24: ("text-decoration",),
    39: ("color",),
    49: ("background-color",),
}


def strip(text: str) -> str:
    return _ESCAPES.sub("", text)


def to_html(text: str) -> str:
    style: dict[str, str] = {}
    parts = _ESCAPES.split(text.encode(errors="replace").decode())
    html = []
    for index, part in enumerate(parts):
        if index % 2 == 0 and part:
            css = ";".join(f"{name}:{value}" for name, value in style.items())
            html.append(f'<span style="{css}">{escape(part, False)}</span>' if css else escape(part, False))
        elif index % 2 and part is not None:
            _restyle(style, (int(code[:4] or 0) for code in part.split(";")))
    return "".join(html)


def _restyle(style: dict[str, str], numbers: Iterable[int]) -> None:
    codes = iter(numbers)
    for code in codes:
        target = "color" if code // 10 in (3, 9) else "background-color"
        if code == 0:
            style.clear()
        elif code in _ON:
            style.update([_ON[code]])
        elif code in _OFF:
            for name in _OFF[code]:
                style.pop(name, None)
        elif code in (38, 48):
            style[target] = _extended(codes)
        elif code // 10 in (3, 4, 9, 10) and code % 10 < 8:
            style[target] = _COLOURS[code % 10]


def _extended(codes: Iterator[int]) -> str:
    if next(codes, 5) == 2:
        channels = [next(codes, 0) % 256 for _ in range(3)]
    elif (index := next(codes, 0) % 256) < 16:
        return _COLOURS[index % 8]
    elif index < 232:
        channels = [
            level and 55 + 40 * level for level in ((index - 16) // 36, (index - 16) // 6 % 6, (index - 16) % 6)
        ]
    else:
        channels = [8 + 10 * (index - 232)] * 3
    return "#{:02x}{:02x}{:02x}".format(*channels)
