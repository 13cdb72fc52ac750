"""The user's variables in `__main__`, at a cost that does not grow with the number of cells that have run."""

from __future__ import annotations

import re
import threading
from typing import Any

from IPython.core.getipython import get_ipython

from .._serialize import definitions

_INPUT = re.compile(r"_i\d+")  # IPython adds one for every cell
_PYTHONS = {"__name__", "__doc__", "__package__", "__loader__", "__spec__", "__builtins__", "__annotations__"}


class _Names:
    """A dict keeps its order, so only the names after the last input that was seen can be new."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self._names: dict[str, None] = {}
        self._inputs = 0
        self._last: tuple[object, object] = (None, None)  # that input's name and value

    def of(self, namespace: dict[str, Any], hidden: dict[str, Any]) -> list[str]:
        """All but IPython's inputs."""
        with self._lock:
            if (name := self._last[0]) is not None and namespace.get(str(name)) is self._last[1]:
                try:
                    self._scan(reversed(namespace), namespace, hidden)
                    if len(self._names) + self._inputs == len(namespace):
                        return list(self._names)
                except RuntimeError:  # another thread has bound a name meanwhile
                    pass
            self._forget()
            self._scan(reversed(copy := dict(namespace)), copy, hidden)
            return list(self._names)

    def _scan(self, newest_first: Any, namespace: dict[str, Any], hidden: dict[str, Any]) -> None:
        stop, inputs = self._last[0], []
        self._names = {name: None for name in self._names if name in namespace}
        for name in newest_first:
            if name == stop and stop is not None:
                break
            if name in hidden and hidden[name] is namespace.get(name) and _INPUT.fullmatch(name):
                inputs.append(name)
            else:
                self._names[name] = None
        self._inputs += len(inputs)
        self._last = (inputs[0], hidden[inputs[0]]) if inputs else self._last


_names = _Names()
_ABSENT = object()


def visible() -> dict[str, Any]:
    """Without `In`, `Out`, `exit` and the like, unless the user has assigned those."""
    namespace, hidden = definitions.main_namespace(), getattr(get_ipython(), "user_ns_hidden", {})
    return {
        name: value
        for name in _names.of(namespace, hidden)
        if (value := namespace.get(name, _ABSENT)) is not _ABSENT
        and value is not hidden.get(name, _ABSENT)
        and name not in _PYTHONS
    }
