"""Lets ipywidgets work on a rank: its comms go out with the rank's output, and come back as requests."""

import io
import sys
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import comm
from comm.base_comm import BaseComm

from .._base import after_import
from .._compat import comms
from .._protocol import messages as m
from .._protocol.output import Callback, Clear, Comm, Display, Event
from . import rank_capture


class _Comm(BaseComm):
    def publish_msg(self, msg_type: str, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any) -> None:
        copies = list(map(bytes, buffers or ()))
        rank_capture.emit(Comm(msg_type, self.comm_id, data or {}, metadata or {}, copies))


def install() -> None:
    comm.create_comm = _Comm
    after_import.call("ipykernel.comm", "widgets", partial(comms.stand_in, _Comm))
    after_import.call("ipywidgets", "widgets", _collect_outputs)


def _collect_outputs(ipywidgets: Any) -> None:
    ipywidgets.Output.__enter__ = _enter
    ipywidgets.Output.__exit__ = _exit


def deliver(request: m.ToWidget) -> m.Done:
    message = request.comm
    content = {"comm_id": message.comm_id, "data": message.data}
    packet = {"content": content, "buffers": [memoryview(buffer) for buffer in message.buffers], "header": {}}
    rank_capture.emit(Callback(message.comm_id))
    try:
        comm.get_comm_manager().comm_msg(None, "", packet)  # type: ignore[arg-type]
    finally:
        rank_capture.emit(Callback(None))
    return m.Done()


class _Collector(io.TextIOBase):
    """Fills an Output widget. Normally the front end does that, but a rank has none."""

    def __init__(self, widget: Any, stream: str) -> None:
        self._widget = widget
        self._stream = stream

    def write(self, text: str) -> int:
        outputs = self._widget.outputs
        if outputs and outputs[-1].get("name") == self._stream:
            self._widget.outputs = (*outputs[:-1], {**outputs[-1], "text": outputs[-1]["text"] + text})
        elif text:
            self._widget.outputs += ({"output_type": "stream", "name": self._stream, "text": text},)
        return len(text)

    def take(self, event: Event) -> None:
        if isinstance(event, Clear):
            self._widget.outputs = ()
        elif isinstance(event, Display):
            self._widget.outputs += ({"output_type": "display_data", "data": event.data, "metadata": event.metadata},)


_entered: list[ExitStack] = []


def _enter(widget: Any) -> None:
    stack = ExitStack()
    _entered.append(stack)
    collector = _Collector(widget, "stdout")
    stack.enter_context(redirect_stdout(collector))
    stack.enter_context(redirect_stderr(_Collector(widget, "stderr")))
    rank_capture.diversions.append(collector.take)
    stack.callback(rank_capture.diversions.pop)


def _exit(widget: Any, kind: object, error: BaseException | None, _: object) -> None:
    if error is not None:
        print("".join(traceback.format_exception_only(error)), file=sys.stderr)
    _entered.pop().close()
