"""The view as an ipywidget, for `--view widget` and `Results.widget`. It runs no script."""

import time
from collections.abc import Mapping
from typing import Any

import ipywidgets
import traitlets

from .._base import text
from .._protocol import output, progress
from . import html_displays, html_page
from .cell_outputs import CellOutputs
from .html_page import Page
from .transcript import Transcript
from .widget_mirror import WIDGET, WidgetMirror


class _Row(ipywidgets.HBox):  # type: ignore[misc]
    """Holds widgets by their model ids, since a rank's have no Python object in the notebook."""

    children = traitlets.List(traitlets.Unicode()).tag(sync=True)


class WidgetView:
    is_live = True

    def __init__(self, transcript: Transcript, at_once: bool = False) -> None:
        self._transcript = transcript
        self._page = Page(transcript)
        self._outputs = CellOutputs()
        self._tabs = ipywidgets.HTML()
        self._body = ipywidgets.HTMLMath().add_class("jp-RenderedHTMLCommon")
        self._rows: dict[str, Any] = {}
        self._due = 0.0
        self.widget = ipywidgets.VBox([self._tabs, self._body], _dom_classes=["nbd"])
        self._bundle = html_displays.widget_bundle(self.widget.model_id)
        if at_once:
            self.paint()

    def paint(self, urgent: bool = False) -> None:
        if urgent or time.monotonic() > self._due:
            self._due = time.monotonic() + 0.5
            self.draw()
            if self._transcript.panes or self._transcript.notes or not self._transcript.ended:
                self._outputs.put("view", self._bundle)

    def finish(self) -> None:
        body = self.draw()
        with self._transcript.lock:
            self._outputs.put(
                "view", self._bundle | {"text/plain": self._page.text(), "text/html": self._page.html(body)}
            )
        for index, block in enumerate(body):
            if block.foreign and WIDGET not in block.foreign.data:
                self._outputs.put(f"label{index}", {"text/plain": f"[{text.who(block.ranks)}]"})
                self._outputs.put(f"display{index}", block.foreign.data, block.foreign.metadata)
        self._transcript.widgets.follow(self.draw)

    def draw(self) -> list[html_page.PageBlock]:
        with self._transcript.lock:
            body = self._page.body()
            # Without the states the tabs never change, so the chosen one stays chosen.
            self._tabs.value = self._page.tabs(states=False)
            self._body.value = text.encodable(self._page.below_tabs(body))
        rows = []
        for block in body:
            if block.foreign and WIDGET in block.foreign.data:
                rows.append(self._row(block))
        self.widget.children = [self._tabs, self._body, *rows]
        return body

    def _row(self, block: html_page.PageBlock) -> Any:
        assert block.foreign is not None
        model_id = block.foreign.data[WIDGET]["model_id"]
        if model_id not in self._rows:
            self._transcript.widgets.open(model_id, self._transcript)
            label = ipywidgets.HTML(html_page.gutter(block.ranks, 62))
            parts = [f"IPY_MODEL_{label.model_id}", f"IPY_MODEL_{model_id}"]
            self._rows[model_id] = _Row(parts, _dom_classes=html_page.row_classes(block.ranks))
        return self._rows[model_id]


def of_run(run: Transcript | None, values: Mapping[int, str]) -> Any:
    """Return a widget with the run's output or, if it has none, with one of the `values` for each rank."""
    if run is None or not Page(run).body():
        devices = dict.fromkeys(values, "cpu")
        if run is not None:
            devices |= {rank: pane.device for rank, pane in run.panes.items() if rank in values}
        run = Transcript(WidgetMirror(lambda rank, message: None))
        run(None, progress.Began(devices))
        for rank, value in values.items():
            run(rank, output.Display({"text/plain": value}, {}))
            run(rank, progress.State("done"))
        run.end()
    view = WidgetView(run)
    view.draw()
    return view.widget
