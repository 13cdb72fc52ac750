"""Finds the part of a value that keeps it from travelling."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .._base import text
from .._compat import torch_values
from . import definitions, memory
from .pickling import Dumper

# Given a path of indices into `parts`, the labels of the parts there.
Labels = Callable[[tuple[int, ...]], Sequence[str]]
# Given a path and a range of the parts there, the error that those parts cause, if any.
Trial = Callable[[tuple[int, ...], int, int], str | None]

_log = logging.getLogger(__name__)
_DEEPEST = 30


class UnpicklablePart(NamedTuple):
    variable: str
    expression: str  # that gives the part, such as `model.lock`
    error: str


def parts(value: Any) -> list[tuple[str, Any]]:
    """What `value` holds, each part with the expression suffix that gives it."""
    try:
        return _parts(value)
    except Exception:  # A proxy with nothing behind it raises at any question, even `isinstance`.
        _log.debug("The parts of a value could not be listed.", exc_info=True)
        return []


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionType | type) and not definitions.is_definition(value):
        return []
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = [(name, item) for name, cell in cells for item in definitions.cell_contents(cell)]
        held += definitions.function_state(value, value.__globals__ is definitions.main_namespace()).get("globals", ())
        return [(f" -> {name}", item) for name, item in held] + [(".__defaults__", value.__defaults__)]
    if isinstance(value, type):
        return [(f".{name}", item) for name, item in definitions.class_attributes(value).items()]
    if isinstance(value, MethodType):
        return [(".__self__", value.__self__)]
    found: list[tuple[str, Any]] = []
    if isinstance(value, dict):
        found += [(f"[{_key(key, index)}]", item) for index, (key, item) in enumerate(value.items())]
        found += [(f" (key {index})", key) for index, key in enumerate(value) if not isinstance(key, str | int)]
    elif isinstance(value, list | tuple | deque):
        found += [(f"[{index}]", item) for index, item in enumerate(value)]
    elif isinstance(value, set | frozenset):
        found += [(" (a member)", item) for item in value]
    elif isinstance(value, partial):
        found += [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if not isinstance(value, ModuleType):
        slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
        attributes = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        found += [(f".{name}", item) for name, item in (attributes | getattr(value, "__dict__", {})).items()]
    if definitions.is_definition(type(value)):
        found.append((".__class__", type(value)))
    return found


def paths(values: Mapping[str, Any]) -> dict[int, str]:
    """By id, the shortest expression for each object in these values, with wrappers taken off."""
    found: dict[int, str] = {}
    pending = deque(values.items())
    alive = []  # Holding each object keeps a later one from taking its id.
    while pending:
        path, value = pending.popleft()
        if id(value) in found or isinstance(value, str | bytes | int | float | type):
            continue
        found[id(value)] = path
        alive.append(value)
        if (inner := torch_values.unwrap(value)) is not value:
            pending.append((path, inner))
        elif (plain := torch_values.unsharded_module(value)) is not None:
            pending += [(f"{path}.{name}", item) for name, item in plain[1].items()]
        elif memory.is_tensor(value):
            pending += [(f"{path}.{name}", item) for name, item in torch_values.extras(value)]
        else:
            pending += [(path + label, item) for label, item in parts(value)]
    return found


def _key(key: object, index: int) -> str:
    if isinstance(key, str | int | float | tuple) and not memory.is_tensor(key):
        return repr(key)
    return f"<key {index}>"


class Explorer:
    """Pickles chosen parts of some named values."""

    def __init__(self, values: Iterable[tuple[str, Any]], *, homeward: bool) -> None:
        self._roots = list(values)
        self._homeward = homeward

    def labels(self, path: tuple[int, ...]) -> list[str]:
        return [label for label, _ in self._descend(path)[0]]

    def dump(self, path: tuple[int, ...], start: int, stop: int) -> Dumper:
        here, ancestors = self._descend(path)
        dumper = _Masked({id(ancestor) for ancestor in ancestors}, self._homeward)
        dumper.dump([item for _, item in here[start:stop]])
        return dumper

    def try_dump(self, path: tuple[int, ...], start: int, stop: int) -> str | None:
        try:
            self.dump(path, start, stop)
        except Exception as error:
            return text.summary(error)
        return None

    def _descend(self, path: tuple[int, ...]) -> tuple[list[tuple[str, Any]], list[Any]]:
        """Return the parts at the end of a path, and the objects on the way there."""
        here = self._roots
        ancestors = []
        for index in path:
            ancestors.append(here[index][1])
            here = parts(ancestors[-1])
        return here, ancestors


class _Masked(Dumper):
    """Leaves out the objects above the part on trial, or a pointer back up would take the blame."""

    def __init__(self, hidden: set[int], homeward: bool) -> None:
        self._hidden = hidden
        super().__init__(homeward=homeward)

    def persistent_id(self, value: object) -> int | None:
        return 0 if id(value) in self._hidden else None


def locate(labels: Labels, trial: Trial) -> UnpicklablePart | None:
    """Find the innermost part that fails, since pickle's own error does not say where in a value it was.

    The two callbacks may do their work in another process.
    """
    path: tuple[int, ...] = ()
    steps: list[str] = []
    reason = ""
    while len(path) < _DEEPEST:
        here = labels(path)
        if not here:
            break
        index = _bisect(trial, path, len(here))
        error = trial(path, index, index + 1)
        if error is None:
            break
        path = (*path, index)
        steps.append(here[index])
        reason = error
    if not steps:
        return None
    return UnpicklablePart(variable=steps[0], expression="".join(steps), error=reason)


def _bisect(trial: Trial, path: tuple[int, ...], count: int) -> int:
    """Return the index of the first part that fails, or of the last part if no earlier one does."""
    start = 0
    stop = count
    while stop - start > 1:
        middle = (start + stop) // 2
        if trial(path, start, middle):
            stop = middle
        else:
            start = middle
    return start


def explain(found: UnpicklablePart | None, error: str, *, verb: str, to: str) -> str:
    """Return the message for a TransferError. `verb` is "pickled" or "unpickled"."""
    if found is None:
        return f"a value cannot travel to {to}, because it cannot be {verb} ({text.shorten(error, 1000)})."
    variable, part, reason = found
    culprit = "it" if part == variable else f"`{part}`"
    return f"`{variable}` cannot travel to {to}: {culprit} cannot be {verb} ({text.shorten(reason, 1000)})."
