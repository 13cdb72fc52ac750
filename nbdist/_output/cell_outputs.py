"""Outputs of the running cell that can be rewritten, also after it has ended."""

import copy
import threading
import uuid
from typing import Any

from IPython.display import publish_display_data

from .._base import text
from .._compat import ipython


class CellOutputs:
    def __init__(self) -> None:
        self._send = ipython.cell_publisher()
        self._thread = threading.current_thread()
        self._prefix = uuid.uuid4().hex
        self._shown: dict[str, object] = {}
        self.are_captured = self._send is None

    def sibling(self) -> "CellOutputs":
        """Return more outputs of the same cell, with keys of their own. Any thread may ask for them."""
        other = copy.copy(self)
        other._prefix = uuid.uuid4().hex
        other._shown = {}
        return other

    def __contains__(self, key: str) -> bool:
        return key in self._shown

    def put(self, key: str, bundle: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        """Show a bundle. The first under a key comes after the cell's other outputs, and later ones replace it.

        An empty bundle blanks the output, if there is one.
        """
        if self._shown.get(key, {}) == bundle:
            return
        update = key in self._shown
        self._shown[key] = bundle
        data = {kind: text.encodable(value) if isinstance(value, str) else value for kind, value in bundle.items()}
        content = {
            "data": data or {"text/plain": ""},
            "metadata": metadata or {},
            "transient": {"display_id": f"{self._prefix}-{key}"},
        }
        if self._send is None or threading.current_thread() is self._thread:
            publish_display_data(**content, update=update)
        else:
            self._send("update_display_data" if update else "display_data", content)
