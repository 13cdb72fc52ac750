"""A display as HTML, where HTML can hold it."""

import base64
import json
import re
from functools import lru_cache
from html import escape
from html.parser import HTMLParser
from typing import Any

from . import html_log, palette, screen
from .screen import Shown
from .widget_mirror import WIDGET, WidgetMirror

_IMAGES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp")
_KNOWN = {*_IMAGES, "text/html", "text/markdown", "text/latex", "text/plain", "application/json", "application/pdf"}
_MATH = re.compile(r"(`+)[^`]*\1|\$\$.+?\$\$|\$[^$\n]+\$", re.DOTALL)
_LONGEST = 4 << 20


def pre(text: str) -> str:
    return html_log.pre(text)


def drawing(shapes: str, width: int, height: int, description: str, kind: str = "nbd-drawing", more: str = "") -> str:
    """Return an SVG wrapped in an image, since an untrusted notebook keeps images but not inline SVG."""
    lettering = f'font-family="system-ui,sans-serif" font-size="11" fill="{palette.SHARED}"'
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {lettering} {more}>{shapes}</svg>'
    encoded = base64.b64encode(svg.encode(errors="replace")).decode()
    return f'<img class="{kind}" src="data:image/svg+xml;base64,{encoded}" alt="{escape(description)}">'


def widget_bundle(model_id: str) -> dict[str, Any]:
    return {"text/plain": "", WIDGET: {"version_major": 2, "version_minor": 0, "model_id": model_id}}


def still(shown: Shown, widgets: WidgetMirror) -> str:
    """Return what an interactive widget shows now, to stand in for it when its kernel is gone."""
    parts = widgets.contents(shown.data[WIDGET]["model_id"]) if WIDGET in shown.data else []
    return "".join(to_html(Shown(data, {}), widgets) or "" for data in parts)


def to_html(shown: Shown, widgets: WidgetMirror) -> str | None:
    """Return None for what only the front end can draw: an interactive widget, a script or a type of its own."""
    data = shown.data
    if WIDGET in data:
        return widgets.to_html(data[WIDGET]["model_id"])
    if any(kind not in _KNOWN and not kind.startswith("application/vnd.dataresource") for kind in data):
        return None
    if "text/html" in data:
        return _contained(str(data["text/html"]))
    if "text/markdown" in data:
        return _contained(_markdown(str(data["text/markdown"])))
    if "text/latex" in data:
        return f"<div>{escape(str(data['text/latex']))}</div>"
    for kind in _IMAGES:
        if kind in data:
            return _image(shown, kind)
    if "application/json" in data:
        return pre(json.dumps(data["application/json"], indent=2, default=str)[:20_000])
    return None if "application/pdf" in data else pre(screen.plain(shown))


def _image(shown: Shown, kind: str) -> str:
    encoded = shown.data[kind]
    if kind == "image/svg+xml":  # The other kinds come in base64 already.
        encoded = base64.b64encode(encoded.encode()).decode()
    sizes = shown.metadata.get(kind) or shown.metadata
    size = "".join(f' {side}="{escape(str(sizes[side]))}"' for side in ("width", "height") if side in sizes)
    alt = escape(screen.plain(shown)[:200])
    return f'<img class="nbd-image" src="data:{kind};base64,{escape(encoded.strip())}" alt="{alt}"{size}>'


class _Inspector(HTMLParser):
    """Checks that HTML has no script or frame, and closes no `<div>` that it did not open."""

    depth = 0
    safe = True

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "div":
            self.depth += 1
        elif tag in ("script", "iframe", "html"):
            self.safe = False

    def handle_endtag(self, tag: str) -> None:
        if tag == "div":
            self.depth -= 1
        if self.depth < 0:
            self.safe = False


@lru_cache(maxsize=64)
def _contained(html: str) -> str | None:
    """Return `html` if it needs no script and cannot break out of its row, and otherwise None."""
    if len(html) > _LONGEST:
        return None
    inspector = _Inspector()
    inspector.feed(html)
    is_complete = inspector.depth == 0 and not inspector.rawdata
    return html if inspector.safe and is_complete else None


def _markdown(source: str) -> str:
    """Render Markdown. That would eat a formula's underscores and backslashes, so formulas are set aside meanwhile."""
    from markdown_it import MarkdownIt

    formulas: list[str] = []

    def protect(match: re.Match[str]) -> str:
        if match[0].startswith("`"):
            return match[0]
        formulas.append(escape(match[0]))
        return f"\ue000{len(formulas) - 1}\ue001"

    html = MarkdownIt().enable(["table", "strikethrough"]).render(_MATH.sub(protect, source.replace("\ue000", "")))
    return re.sub("\ue000(\\d+)\ue001", lambda match: formulas[int(match[1])], html)
