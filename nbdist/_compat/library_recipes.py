"""Recipes for the objects of other libraries that belong to a process, or that wrap a definition."""

import enum
import functools
import importlib
import pkgutil
import sys
import threading
from types import FunctionType, ModuleType
from typing import Any

from .recipes import MadeForOneProcess, Recipe, for_instances_of, in_place, set_attributes

_ENUM_MACHINERY = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}
_FOUND_AT_SETUP = {"distributed_state", "_n_gpu", "_setup_devices", "__cached__setup_devices"}
_LOCK = type(threading.RLock())


@for_instances_of("builtins.module")
def _module_like(module: Any, homeward: bool) -> Recipe | None:
    """An instance of a subclass of module, such as a lazy one, travels by name as a plain module does."""
    if type(module) is ModuleType:
        return None
    return pkgutil.resolve_name, (module.__name__,)


@for_instances_of("_io._IOBase")
def _standard_stream(stream: Any, homeward: bool) -> Recipe | None:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    return None


@for_instances_of("builtins.function")
def _dispatching(function: Any, homeward: bool) -> Recipe | None:
    if is_dispatcher(function) and function.__module__ == "__main__":
        return _dispatcher, (tuple(function.registry.items()),)
    return None


def is_dispatcher(value: Any) -> bool:
    """Whether `functools.singledispatch` made it."""
    return (
        type(value) is FunctionType and value.__code__.co_filename == functools.__file__ and "registry" in vars(value)
    )


def _dispatcher(overloads: tuple[tuple[type, Any], ...]) -> Any:
    function = functools.singledispatch(dict(overloads)[object])
    for kind, overload in overloads:
        function.register(kind, overload)
    return function


def member_state(member: Any) -> dict[str, Any]:
    return {name: item for name, item in vars(member).items() if name not in _ENUM_MACHINERY}


def members_states(cls: type) -> tuple[tuple[str, tuple[tuple[str, Any], ...]], ...]:
    """Return what an enum's `__init__` or `__new__` gave its members, which its pickle leaves out."""
    if not issubclass(cls, enum.Enum):
        return ()
    states = {name: member_state(member) for name, member in cls.__members__.items()}
    return tuple((name, tuple(state.items())) for name, state in states.items() if state)


def set_members_states(cls: Any, states: tuple[tuple[str, tuple[tuple[str, Any], ...]], ...]) -> None:
    for name, state in states:
        vars(cls[name]).update(state)


# Loggers and consoles


@for_instances_of("logging.Handler", "rich.console.Console")
def _with_locks(owner: Any, homeward: bool) -> Recipe:
    """The copy gets new locks. A handler's file is opened again at the first record, to append."""
    state = {name: _Fresh.of(item) for name, item in vars(owner).items()}
    if "baseFilename" in state:
        state |= {"stream": None, "mode": "a"}
    return in_place(object.__new__, (type(owner),), state, set_attributes)


class _Fresh(tuple[Any, ...]):
    """Unpickles as a new lock, or as new thread-local state."""

    @classmethod
    def of(cls, item: Any) -> Any:
        if type(item) is _LOCK:
            return cls((threading.RLock, ()))
        if isinstance(item, threading.local) and hasattr(item, "theme_stack"):
            return cls((type(item), (item.theme_stack,)))
        return item

    def __reduce__(self) -> Recipe:
        return tuple(self)


@for_instances_of("loguru._logger.Core")
def _loguru(core: Any, homeward: bool) -> Recipe | None:
    """loguru has one global logger, so the notebook's state is written into the rank's own."""
    if homeward or core is not sys.modules["loguru"].logger._core:
        return None
    return in_place(pkgutil.resolve_name, ("loguru:logger._core",), core.__getstate__(), type(core).__setstate__)


@for_instances_of("loguru._file_sink.FileSink")
def _loguru_file(sink: Any, homeward: bool) -> Recipe:
    closed = {"_file": None, "_file_path": None, "_kwargs": sink._kwargs | {"mode": "a"}}
    return in_place(object.__new__, (type(sink),), vars(sink) | closed, set_attributes)


@for_instances_of("transformers.tokenization_utils_base.PreTrainedTokenizerBase")
def _tokenizer(tokenizer: Any, homeward: bool) -> Recipe | None:
    """Which warnings it has given in this process, and which words it has cached, is no change of the user's."""
    if any("__getstate__" in vars(kind) for kind in type(tokenizer).__mro__[:-1]):
        return None
    state = vars(tokenizer) | {"deprecation_warnings": {}}
    if type(state.get("cache")) is dict:
        state["cache"] = {}
    return in_place(object.__new__, (type(tokenizer),), state, set_attributes)


# Objects that noted, when the notebook made them, that theirs is the only process


@for_instances_of("transformers.training_args.TrainingArguments")
def _training_arguments(arguments: Any, homeward: bool) -> Recipe:
    state = {name: item for name, item in vars(arguments).items() if name not in _FOUND_AT_SETUP}
    return in_place(object.__new__, (type(arguments),), state, _set_arguments)


def _set_arguments(arguments: Any, state: dict[str, Any]) -> None:
    found = {name: item for name, item in vars(arguments).items() if name in _FOUND_AT_SETUP}
    set_attributes(arguments, {"distributed_state": None} | found | state)
    if importlib.import_module("torch.distributed").is_initialized():
        _ = arguments.device  # Reading this makes the arguments find the process group.


@for_instances_of(
    *(f"accelerate.state.{name}" for name in ("PartialState", "AcceleratorState", "GradientState")),
    *(f"{name}.trainer.trainer.Trainer" for name in ("lightning.pytorch", "pytorch_lightning")),
    *(f"{name}.strategies.strategy.Strategy" for name in ("lightning.fabric", "lightning_fabric")),
    "accelerate.accelerator.Accelerator",
    "accelerate.optimizer.AcceleratedOptimizer",
    "transformers.trainer.Trainer",
)
def _made_for_one_process(value: Any, homeward: bool) -> Recipe | None:
    if not homeward:
        raise MadeForOneProcess(f"this {type(value).__name__} takes itself for the only process")
    return None
