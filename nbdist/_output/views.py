"""Chooses how a transcript is shown while it grows."""

from dataclasses import dataclass
from typing import Protocol

from IPython.core.getipython import get_ipython

from .notebook_view import NotebookView
from .text_view import TextView
from .transcript import Transcript

MODES = ("auto", "widget", "text")
HIDDEN = "hidden"  # a mode for nbdist's own cells


@dataclass
class Settings:
    view: str = "auto"
    show: tuple[int, ...] | None = None


defaults = Settings()  # `%config Distributed` sets these.


class TranscriptView(Protocol):
    is_live: bool  # It redraws itself in place, so it can be painted while a prompt is open.

    def paint(self, urgent: bool = False) -> None:
        """Show what is new, if it is time to. With `urgent`, it is shown however young the cell is."""

    def finish(self) -> None: ...


class NoView:
    is_live = False

    def paint(self, urgent: bool = False) -> None: ...

    def finish(self) -> None: ...


def in_notebook() -> bool:
    return getattr(get_ipython(), "kernel", None) is not None


def create(transcript: Transcript, mode: str, *, at_once: bool = False) -> TranscriptView:
    """`at_once` claims a place in the cell now, for a view that is painted after the cell has ended."""
    if mode == HIDDEN:
        return NoView()
    if not in_notebook() or (mode == "text" and not at_once):
        return TextView(transcript, in_notebook())
    if mode == "widget":
        from .widget_view import WidgetView  # ipywidgets is slow to import

        return WidgetView(transcript, at_once)
    return NotebookView(transcript, mode == "text", at_once)
