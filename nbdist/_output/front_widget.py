"""Stands for a rank's widget in the notebook's kernel."""

from collections.abc import Callable
from typing import Any

import ipywidgets


class FrontWidget(ipywidgets.Widget):  # type: ignore[misc]
    """A page that is reloaded asks ipywidgets for all its widgets, so a bare comm would be forgotten."""

    def __init__(self, model_id: str, state: Callable[[], dict[str, Any]], hear: Callable[[Any], None]) -> None:
        self._current_state = state
        self._hear = hear
        for name in ("_model_name", "_model_module", "_model_module_version"):
            self.set_trait(name, state()[name])
        super().__init__(model_id=model_id)

    def get_state(self, key: object = None, drop_defaults: bool = False) -> dict[str, Any]:
        return self._current_state()

    def _handle_msg(self, message: dict[str, Any]) -> None:
        if message["content"]["data"].get("method") == "request_state":
            self.send_state()
        else:
            self._hear(message)

    def pass_on(self, data: dict[str, Any], buffers: list[bytes]) -> None:
        self._send(data, buffers=buffers)
