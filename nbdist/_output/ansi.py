"""Terminal text as HTML, with the classes that Jupyter gives the same codes. Markup in it stays text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from html import escape

_ESCAPES = re.compile(
    r"\x1b\[([0-9;]*)m|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b\(B|[\x00-\x08\x0b-\x1f\x7f]"
)
_HUES = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_NAMES = (*_HUES, *(f"{hue}-intense" for hue in _HUES))
# These are JupyterLab's values, for a front end that does not define the classes.
_USUAL = ("#3e424d", "#e75c58", "#00a250", "#ddb62b", "#208ffb", "#d160c4", "#60c6c8", "#c5c1b4")
_INTENSE = ("#282c36", "#b22b31", "#007427", "#b27d12", "#0065ca", "#a03196", "#258f8f", "#a1a6b2")

_BOLD = 1
_INVERSE = 7
_EFFECTS = {_BOLD: "font-weight:bold", 2: "opacity:0.7", 3: "font-style:italic", 4: "text-decoration:underline"}
_ENDS = {22: {_BOLD, 2}, 23: {3}, 24: {4}, 27: {_INVERSE}}

_Colour = int | str | None  # An index into _NAMES, a colour as CSS writes it, or the default.


@dataclass(frozen=True)
class _Pen:
    foreground: _Colour = None
    background: _Colour = None
    effects: frozenset[int] = field(default_factory=frozenset)  # These are the codes that turned them on.


def stylesheet() -> str:
    """The rules are as weak as CSS allows, so that a front end's own win."""
    colours = dict(zip(_NAMES, _USUAL + _INTENSE, strict=True))
    rules = [":where(.ansi-default-inverse-fg){color:#fff}:where(.ansi-default-inverse-bg){background:#000}"]
    for name, colour in colours.items():
        rules.append(f":where(.ansi-{name}-fg){{color:{colour}}}:where(.ansi-{name}-bg){{background:{colour}}}")
    return "".join(rules)


def strip(text: str) -> str:
    return _ESCAPES.sub("", text)


def to_html(text: str) -> str:
    pen = _Pen()
    html = []
    # Splitting gives text and colour codes by turns. Any other escape gives None.
    for index, part in enumerate(_ESCAPES.split(text.encode(errors="replace").decode())):
        is_text = index % 2 == 0
        if is_text and part:
            html.append(_span(pen, escape(part, False)))
        elif not is_text and part is not None:
            pen = _after(pen, (int(code[:4] or 0) for code in part.split(";")))
    return "".join(html)


def _span(pen: _Pen, html: str) -> str:
    foreground = pen.foreground
    background = pen.background
    if _BOLD in pen.effects and isinstance(foreground, int) and foreground < len(_HUES):
        foreground += len(_HUES)
    if _INVERSE in pen.effects:
        foreground, background = background, foreground

    classes = []
    styles = [css for code, css in _EFFECTS.items() if code in pen.effects]
    for colour, side, attribute in ((foreground, "fg", "color"), (background, "bg", "background-color")):
        if isinstance(colour, int):
            classes.append(f"ansi-{_NAMES[colour]}-{side}")
        elif colour is not None:
            styles.append(f"{attribute}:{colour}")
        elif _INVERSE in pen.effects:
            classes.append(f"ansi-default-inverse-{side}")

    attributes = ""
    if classes:
        attributes += f' class="{" ".join(classes)}"'
    if styles:
        attributes += f' style="{";".join(styles)}"'
    if not attributes:
        return html
    return f"<span{attributes}>{html}</span>"


def _after(pen: _Pen, codes: Iterator[int]) -> _Pen:
    for code in codes:
        if code == 0:
            pen = _Pen()
        elif code in _EFFECTS or code == _INVERSE:
            pen = replace(pen, effects=pen.effects | {code})
        elif code in _ENDS:
            pen = replace(pen, effects=pen.effects - _ENDS[code])
        elif 30 <= code <= 39 or 90 <= code <= 97:
            pen = replace(pen, foreground=_colour(code, codes))
        elif 40 <= code <= 49 or 100 <= code <= 107:
            pen = replace(pen, background=_colour(code, codes))
    return pen


def _colour(code: int, following: Iterator[int]) -> _Colour:
    hue = code % 10
    if hue == 9:
        return None
    if hue == 8:
        return _extended_colour(following)
    if code >= 90:
        return hue + len(_HUES)
    return hue


def _extended_colour(codes: Iterator[int]) -> _Colour:
    """Read `2;red;green;blue`, or `5;index` into a table of 16 named colours, a 6x6x6 cube and 24 greys."""
    if next(codes, 5) == 2:
        return _hex([next(codes, 0) % 256 for _ in range(3)])
    index = next(codes, 0) % 256
    if index < 16:
        return index
    if index >= 232:
        return _hex([8 + 10 * (index - 232)] * 3)
    corner = index - 16
    levels = (corner // 36, corner // 6 % 6, corner % 6)
    return _hex([level and 55 + 40 * level for level in levels])


def _hex(channels: list[int]) -> str:
    return "#{:02x}{:02x}{:02x}".format(*channels)
