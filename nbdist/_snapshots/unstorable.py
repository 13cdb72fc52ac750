"""The objects that cannot be stored, and what stands in for them in a new process. Saved folders name these functions.

In a living process such an object stays as it is. In a new one, what belongs to the process is made again, and anything
else becomes a `Placeholder`. Either way, what lies beside it is stored.
"""

import gc
import importlib
import io
import operator
import threading
from contextlib import suppress
from types import GeneratorType, ModuleType
from typing import Any, NamedTuple, NoReturn

from .._variables.blocks import ATOMS

# The objects of these packages are tied to threads, descriptors or other processes. Their attributes can be read, but
# to set them back would break them.
_OF_THE_PROCESS = {"_thread", "threading", "multiprocessing", "_multiprocessing", "concurrent", "queue", "_queue"}
_OF_THE_PROCESS |= {"asyncio", "_asyncio", "socket", "_socket", "ssl", "selectors", "subprocess", "http", "urllib3"}
_OF_THE_PROCESS |= {"tempfile", "zipfile", "tarfile", "shelve", "sqlite3", "mmap", "zmq", "comm", "ipywidgets", "tqdm"}
_WITH_RESOURCES = {"logging.Handler", "rich.console.Console", "loguru._logger.Core"}
_MADE_AGAIN = {"lock": "Lock", "RLock": "RLock", "Condition": "Condition", "_local": "local"}


class Unstorable(NamedTuple):
    make: Any  # with the arguments, it gives the stand-in
    arguments: tuple[Any, ...]
    reason: str = ""  # none, if nobody would miss the object


class Placeholder:
    """Raises at any use, with the name of what is missing."""

    def __init__(self, name: str, reason: str) -> None:
        vars(self).update(_nbdist_name=name, _nbdist_reason=reason)

    def __repr__(self) -> str:
        return f"<placeholder for {self._nbdist_name}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        reason = self._nbdist_reason or "a closed file"
        raise RuntimeError(f"`{self._nbdist_name}` could not be stored ({reason}), so it is missing. Assign it again.")

    __call__ = __iter__ = __next__ = __len__ = __bool__ = __getitem__ = __setitem__ = __enter__ = __exit__ = _refuse


def placeholder(name: str, reason: str) -> Unstorable:
    return Unstorable(Placeholder, (name, reason), reason)


def recognise(value: Any, name: str) -> Unstorable:
    """For an instance of a class that `is_tied_to_process`."""
    kind = type(value)
    if kind is Placeholder:
        return placeholder(name, vars(value)["_nbdist_reason"])
    if isinstance(value, io.IOBase):
        return placeholder(name, "" if _is_closed(value) else "an open file")
    if kind is GeneratorType and value.gi_frame is None:  # It is exhausted.
        return Unstorable(iter, ((),))
    if kind.__module__ in ("_thread", "threading") and kind.__name__ in _MADE_AGAIN:
        return Unstorable(new_primitive, (_MADE_AGAIN[kind.__name__],))
    if kind is threading.Event:
        return Unstorable(new_event, (value.is_set(),))
    if any(cls.__name__ == "tqdm" for cls in kind.__mro__):
        return Unstorable(new_bar, ())
    return placeholder(name, f"a {kind.__name__}")


def is_tied_to_process(kind: type) -> bool:
    if issubclass(kind, io.BytesIO | io.StringIO | BaseException | tuple):
        return False
    if issubclass(kind, Placeholder | io.IOBase | GeneratorType):
        return True
    if any(cls.__name__ == "InteractiveShell" for cls in kind.__mro__):
        return True
    return any(str(cls.__module__).partition(".")[0] in _OF_THE_PROCESS for cls in kind.__mro__)


def has_own_resources(kind: type) -> bool:
    """Whether a recipe makes it again in a new process, but a living one must keep its locks and open files."""
    return not _WITH_RESOURCES.isdisjoint(f"{cls.__module__}.{cls.__name__}" for cls in kind.__mro__)


def _is_closed(file: Any) -> bool:
    with suppress(ValueError):  # its buffer has been detached
        return bool(file.closed)
    return True


def new_primitive(name: str) -> Any:
    return getattr(threading, name)()


def new_event(is_set: bool) -> threading.Event:
    event = threading.Event()
    if is_set:
        event.set()
    return event


def new_bar() -> Any:
    """A bar that takes every call and shows nothing, since the cell that it was drawn in is over."""
    return importlib.import_module("tqdm").tqdm(disable=True)


def progress(value: Any, depth: int = 4) -> object:
    """Something that changes when a generator moves on, so that a cell which only did that counts for `undo`."""
    if type(value) in ATOMS:
        return value
    if type(value) is not GeneratorType:
        return id(value), _remaining(value)
    if value.gi_frame is None or not depth:
        return None
    held = [item for item in gc.get_referents(value) if not isinstance(item, ModuleType | dict | type(value.gi_frame))]
    return value.gi_frame.f_lasti, tuple(progress(item, depth - 1) for item in held)


def _remaining(iterator: Any) -> object:
    if type(iterator).__module__ in ("builtins", "itertools") and hasattr(iterator, "__next__"):
        return operator.length_hint(iterator), repr(iterator)
    return getattr(iterator, "__dict__", {}).get("_num_yielded")
