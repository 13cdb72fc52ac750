"""What a caller can ask of a world, checked before anything starts, and what comes of it."""

import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

from .._base.errors import BadOption
from .._serialize import global_names
from .._tools.profiles import Profile
from .._variables.ledger import RANK_NAMES
from .._variables.notebook_objects import Namespace


@dataclass(frozen=True)
class Code:
    python: str
    label: str
    cell: global_names.Cell
    display: bool
    is_tool: bool = False  # nbdist wrote it, to look at the ranks


NO_CODE = Code("", "<state>", global_names.Cell(), display=False)


@dataclass(frozen=True)
class Function:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    mapped: bool = False  # `args` then only bring the definitions that the items need


@dataclass(frozen=True)
class Values:
    by_rank: Mapping[int, Mapping[str, Any]]


@dataclass(frozen=True)
class CellRequest:
    task: Code | Function | Values
    ranks: tuple[int, ...]
    namespace: Namespace = field(default_factory=Namespace.capture)
    keep: bool = False
    push: tuple[str, ...] = ()
    pull: tuple[str, ...] = ()  # variables, or parts of them
    pull_from: tuple[int, ...] = ()
    timeout: float | None = None
    check: bool = False
    profile: bool = False
    leave: tuple[str, ...] = ()  # the ranks' values of these stand for the notebook's, however new those are
    setup: int | None = None  # its number, if it is an `--everywhere` cell
    remember: bool = True  # for export and replay
    packed: Any = None  # the task, where it had to be pickled before its turn
    gives: tuple[str, ...] = ()  # the names that it assigns in the notebook
    time: float = field(default_factory=monotonic)

    @property
    def is_tool(self) -> bool:
        return isinstance(self.task, Code) and self.task.is_tool

    @property
    def label(self) -> str:
        if isinstance(task := self.task, Code):
            return task.label
        return "a push" if isinstance(task, Values) else f"the call of `{getattr(task.function, '__name__', 'fn')}`"


@dataclass
class Outcome:
    source: object  # marks the copies that are pulled from these ranks
    values: dict[int, Any] = field(default_factory=dict)
    profiles: dict[int, Profile] = field(default_factory=dict)
    pulled: dict[int, dict[str, Any]] = field(default_factory=dict)


def function(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Function:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}; for one argument, write args=(x,)")
    return Function(fn, tuple(args), dict(kwargs or {}))


def code(source: str, label: str, *, display: bool, skipped: int = 0) -> Code:
    """Raises SyntaxError. `skipped` lines of the cell come before `source`."""
    source = source.replace("\r\n", "\n")
    try:
        python = global_names.to_python("\n" * skipped + source)
        return Code(python, label, global_names.of_cell(python), display)
    except SyntaxError as error:
        lines = ("\n" * skipped + source).split("\n")
        error.filename, error.text = label, error.text or lines[min(error.lineno or 1, len(lines)) - 1]
        raise error.with_traceback(None) from None


def tool(source: str, verb: str) -> Code:
    return replace(code(source, f"<{verb}>", display=False), is_tool=True)


def check_names(names: Iterable[str], *, sending: bool) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise BadOption(f"{name!r} is not a variable name")
        if sending and name in RANK_NAMES:
            raise BadOption(f"`{name}` is each rank's own, and cannot be sent")
