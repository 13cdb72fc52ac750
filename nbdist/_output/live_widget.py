"""The view as ipywidgets. Each paint sends only the pieces that changed."""

from typing import Any

import ipywidgets
import traitlets

from .._base import text
from . import html_page
from .html_page import Block, Page
from .transcript import Transcript
from .widget_mirror import WIDGET


class _Row(ipywidgets.HBox):  # type: ignore[misc]
    """Holds widgets by their model ids, since a rank's have no Python object in the notebook."""

    children = traitlets.List(traitlets.Unicode()).tag(sync=True)


class Live:
    def __init__(self, transcript: Transcript, sheet: Page) -> None:
        self._transcript, self._page = transcript, sheet
        self._shared = {"layout": ipywidgets.Layout()}
        self._styles: dict[type, Any] = {}
        self._made: list[Any] = []
        self._tabs, self._status = self._html(ipywidgets.HTML), self._html(ipywidgets.HTML)
        self._chunks: list[Any] = []
        self._rows: dict[str, Any] = {}
        self.widget = ipywidgets.VBox([self._tabs, self._status], _dom_classes=["nbd", sheet.name], **self._shared)

    def _html(self, kind: type, value: str = "") -> Any:
        style = {"style": self._styles[kind]} if kind in self._styles else {}
        self._made.append(widget := kind(value, **self._shared, **style))
        self._styles[kind] = widget.style
        return widget

    def paint(self, body: list[Block] | None) -> None:
        """None leaves the body as it is."""
        with self._transcript.lock:
            tabs = self._tabs.value or (self._page.tabs() if self._transcript.panes else "")
            status = self._page.status() + "".join(map(html_page.note, self._page.notes()))
        self._tabs.value, self._status.value = tabs, status
        if body is None:
            return
        children, used = [self._tabs, self._status], 0
        for chunk in _chunks(body):
            if isinstance(chunk, Block):
                children.append(self._row(chunk))
                continue
            if used == len(self._chunks):
                self._chunks.append(self._html(ipywidgets.HTMLMath, chunk).add_class("jp-RenderedHTMLCommon"))
            self._chunks[used].value = chunk
            children.append(self._chunks[used])
            used += 1
        self.widget.children = children

    def _row(self, block: Block) -> Any:
        assert block.foreign is not None
        model_id = block.foreign.data[WIDGET]["model_id"]
        if model_id not in self._rows:
            self._transcript.widgets.open(model_id)
            parts = [f"IPY_MODEL_{one}" for one in (self._html(ipywidgets.HTML, block.html).model_id, model_id)]
            self._rows[model_id] = _Row(parts, _dom_classes=html_page.row_classes(block.ranks), **self._shared)
        return self._rows[model_id]

    def close(self) -> None:
        for widget in (self.widget, *self._rows.values(), *self._made, *self._styles.values(), *self._shared.values()):
            widget.close()


def _chunks(body: list[Block]) -> list[str | Block]:
    """A picture gets a widget of its own, so that it is not sent again with every new line near it."""
    chunks: list[str | Block] = []
    joinable = False
    for block in body:
        if block.foreign is not None:
            if WIDGET in block.foreign.data:
                chunks.append(block)
                joinable = False
        elif joinable and not block.heavy:
            chunks[-1] = f"{chunks[-1]}{text.encodable(block.html)}"
        else:
            chunks.append(text.encodable(block.html))
            joinable = not block.heavy
    return chunks
