"""The notebook's mirror of the widgets that live on a world's ranks.

Bars and labels are drawn from the mirror as plain HTML, which costs no messages and survives a reload. Only a
widget that the user can operate is opened in the front end, and then kept in step both ways.
"""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from html import escape, unescape
from operator import getitem
from typing import Any

from .._protocol.output import Callback, Comm, Event
from .._protocol.progress import Note, Sink

WIDGET = "application/vnd.jupyter.widget-view+json"
_REFERENCE = "IPY_MODEL_"
_BOXES = ("BoxModel", "HBoxModel", "VBoxModel")
_BARS = ("FloatProgressModel", "IntProgressModel")
_BAR_COLOURS = {"success": "#2ea35a", "danger": "#e5484d", "warning": "#e09112"}
_MOST = 20_000  # models
_MOST_FOLLOWERS = 20
_ORPHANED = "The widgets here are switched off, since the rank that made them has ended. Run the cell again."


@dataclass
class _Model:
    rank: int
    state: dict[str, Any]
    buffers: dict[tuple[Any, ...], bytes]
    front: Any = None  # This is its FrontWidget once it is open in the front end, and False while it is being opened.
    sink: Sink | None = None  # This belongs to the cell that shows it.
    is_orphan: bool = False  # The process that made it has ended.

    def update(self, message: Comm) -> None:
        self.state.update(message.data.get("state", {}))
        paths = map(tuple, message.data.get("buffer_paths", ()))
        self.buffers.update(zip(paths, message.buffers, strict=False))

    def whole_state(self) -> dict[str, Any]:
        """Binary values travel beside the state, each with its path in it. Return it with them put back."""
        state = copy.deepcopy(self.state)
        for (*outer, last), buffer in self.buffers.items():
            # A later update may have taken the place away.
            with suppress(LookupError, TypeError):
                reduce(getitem, outer, state)[last] = buffer
        return state


class WidgetMirror:
    def __init__(self, to_rank: Callable[[int, Comm], None]) -> None:
        self._to_rank = to_rank
        self._lock = threading.RLock()
        self._models: dict[str, _Model] = {}
        self._followers: deque[Callable[[], object]] = deque(maxlen=_MOST_FOLLOWERS)
        self._calling: dict[int, Sink | None] = {}  # for each rank in a widget's callback, where its output goes
        self._refresh_is_scheduled = False
        self._telling = threading.Lock()
        self.revision = 0

    def models(self) -> dict[str, _Model]:
        """Return the widgets for `adopt` in another process. None of them may be open in a front end."""
        return self._models

    def adopt(self, models: dict[str, _Model]) -> None:
        with self._lock:
            self._models |= models

    def follow(self, refresh: Callable[[], object]) -> None:
        """Have `refresh` called soon after any change, on another thread."""
        self._followers.append(refresh)
        self._schedule_refresh()

    def _schedule_refresh(self) -> None:
        if self._followers and not self._refresh_is_scheduled:
            self._refresh_is_scheduled = True
            timer = threading.Timer(0.2, self._tell_followers)
            timer.daemon = True
            timer.start()

    def _tell_followers(self) -> None:
        with self._telling:
            self._refresh_is_scheduled = False
            for refresh in list(self._followers):
                refresh()

    def take(self, rank: int, event: Event) -> bool:
        """Handle an event that is a widget's own, or comes from one's callback. Return False for any other."""
        if isinstance(event, Comm):
            self._hear(rank, event)
        elif isinstance(event, Callback):
            model = self._models.get(event.comm_id or "")
            self._calling[rank] = model.sink if model else None
        elif sink := self._calling.get(rank):
            sink(rank, event)
        else:
            return False
        self._schedule_refresh()
        return True

    def _hear(self, rank: int, message: Comm) -> None:
        if not isinstance(message.data.get("state", {}), dict):
            raise TypeError(f"a widget's state must be a dict, not {message.data['state']!r:.80}")
        with self._lock:
            self.revision += 1
            if message.kind == "comm_open":
                self._models[message.comm_id] = _Model(rank, {}, {})
                if len(self._models) > _MOST:  # tqdm never closes a finished bar, so the oldest are dropped.
                    del self._models[next(key for key, model in self._models.items() if model.front is None)]
            model = self._models.get(message.comm_id)
            if model is None:
                return
            if message.kind == "comm_close":
                del self._models[message.comm_id]
                if model.front is not None:
                    model.front.close()
                return
            model.update(message)
            if model.front is not None:
                for other in _references(message.data.get("state")):
                    self.open(other, model.sink)
                model.front.pass_on(message.data, message.buffers)

    def open(self, model_id: str, sink: Sink | None) -> None:
        """Open a widget in the front end, after those that it refers to."""
        from .front_widget import FrontWidget  # ipywidgets is slow to import.

        with self._lock:
            model = self._models.get(model_id)
            if model is None or model.front is not None:
                return
            model.front = False  # This ends the recursion, if widgets refer to each other.
            model.sink = sink
            for other in _references(model.state):
                self.open(other, sink)
            model.front = FrontWidget(model_id, partial(self._state_of, model), partial(self._pass_to_rank, model))

    def _state_of(self, model: _Model) -> dict[str, Any]:
        with self._lock:
            return model.whole_state()

    def _pass_to_rank(self, model: _Model, message: dict[str, Any]) -> None:
        if model.is_orphan:
            # Put back what the user moved, or it would stand beside a result that does not belong to it.
            model.front.send_state()
            return
        inbound = _inbound(message)
        if inbound.data.get("method") == "update":
            with self._lock:
                model.update(inbound)
        self._to_rank(model.rank, inbound)

    def switch_off(self, rank: int) -> None:
        """Disable the widgets of a rank whose process has ended, since nothing would answer them."""
        sinks = []
        with self._lock:
            self._calling.pop(rank, None)
            for model in self._models.values():
                if model.rank != rank or model.is_orphan:
                    continue
                model.is_orphan = True
                if "disabled" in model.state:
                    model.state["disabled"] = True
                if model.front:
                    model.front.send_state()
                    sinks.append(model.sink)
        for sink in filter(None, sinks):
            sink(None, Note(_ORPHANED))
        if sinks:
            self._schedule_refresh()

    def to_html(self, model_id: str) -> str | None:
        """Draw a box, a bar or a label as plain HTML. Return None if the widget is interactive."""
        with self._lock:
            model = self._models.get(model_id)
            if model is None or self._is_hidden(model):
                return ""
            state = model.state
            kind = state.get("_model_name")
            if kind in _BOXES:
                parts = [self.to_html(child) for child in _references(state.get("children"))]
                if None in parts:
                    return None
                style = "" if kind == "VBoxModel" else ' style="display:flex;align-items:center"'
                return f'<div class="nbd-box"{style}>{"".join(map(str, parts))}</div>' if any(parts) else ""
            label = f"<span>{escape(state['description'])}</span>" if state.get("description") else ""
            if kind in _BARS:
                colour = _BAR_COLOURS.get(state["bar_style"], "#3b82f6")
                fill = f"width:{_fraction(state):.1%};height:8px;background-color:{colour}"
                return f'{label}<div class="nbd-bar" style="width:200px;margin:0 8px"><div style="{fill}"></div></div>'
            if kind == "LabelModel" or (kind == "HTMLModel" and "<" not in state["value"]):
                value = state["value"] if kind == "LabelModel" else unescape(state["value"])
                return label + (f"<pre>{escape(value)}</pre>" if value else "")
            return None

    def _is_hidden(self, model: _Model) -> bool:
        layout = self._models.get(str(model.state.get("layout")).removeprefix(_REFERENCE))
        if layout is None:
            return False
        return bool(layout.state.get("display") == "none" or layout.state.get("visibility") == "hidden")

    def _leaves(self, model_id: str) -> list[dict[str, Any]]:
        """Return the states of the widgets inside a box, at any depth, or else the widget's own."""
        with self._lock:
            state = self._models[model_id].state if model_id in self._models else {"value": ""}
            if "children" not in state:
                return [state]
            return [leaf for child in _references(state["children"]) for leaf in self._leaves(child)]

    def is_bar(self, model_id: str) -> bool:
        return any(state.get("_model_name") in _BARS for state in self._leaves(model_id))

    def contents(self, model_id: str) -> list[dict[str, Any]]:
        """Return what a widget shows now, as display bundles."""
        found = []
        for state in self._leaves(model_id):
            for output in state.get("outputs", ()):
                found.append(output.get("data") or {"text/plain": output.get("text", "").rstrip()})
            if state.get("_model_name") in _BARS:
                found.append({"text/plain": f"|{'█' * round(10 * _fraction(state)):<10}|"})
            elif words := f"{state.get('description', '')} {state.get('value', '')}".replace("\u2007", " ").strip():
                found.append({"text/plain": unescape(words)})
        return found

    def to_text(self, model_id: str) -> str:
        return " ".join(str(data.get("text/plain", "")) for data in self.contents(model_id))


def _fraction(state: dict[str, Any]) -> float:
    span = state["max"] - state["min"]
    return min(1.0, max(0.0, float((state["value"] - state["min"]) / span))) if span else 0.0


def _references(value: object) -> Iterator[str]:
    """Yield the ids of the widgets that a piece of state refers to."""
    if isinstance(value, str) and value.startswith(_REFERENCE):
        yield value.removeprefix(_REFERENCE)
    elif isinstance(value, dict):
        yield from _references(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _references(item)


def _inbound(message: dict[str, Any]) -> Comm:
    content = message["content"]
    return Comm("comm_msg", content["comm_id"], content["data"], {}, list(map(bytes, message.get("buffers") or ())))
