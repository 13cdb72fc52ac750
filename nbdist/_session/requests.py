"""What a caller can ask of a world, checked before anything starts, and what comes of it."""

import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from time import monotonic
from typing import Any

from .._base.errors import BadOption
from .._protocol.course import Course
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
    mapped: bool = False  # for a map, whose `args` are only there to bring the definitions that the items need


@dataclass(frozen=True)
class Values:
    by_rank: Mapping[int, Mapping[str, Any]]


@dataclass(frozen=True)
class RunFlags:
    """How a task is run and watched."""

    keep: bool = False  # bring back each rank's result
    check: bool = False  # compare the ranks' collectives before each is issued
    profile: bool = False
    timeout: float | None = None


@dataclass(frozen=True)
class Transfers:
    """The variables that move between the notebook and the ranks, besides those that the task reads."""

    push: tuple[str, ...] = ()  # these are sent, even if the ranks have newer values
    leave: tuple[str, ...] = ()  # these are not sent, even if the notebook has newer values
    pull: tuple[str, ...] = ()  # the variables, or parts of them, that are fetched afterwards
    pull_from: tuple[int, ...] = ()  # the ranks from which they are fetched
    gives: tuple[str, ...] = ()  # the names that the caller then assigns in the notebook


@dataclass(frozen=True)
class CellRequest:
    """One task for some ranks: a cell's code, a call of a function, or values to assign."""

    task: Code | Function | Values
    ranks: tuple[int, ...]
    namespace: Namespace = field(default_factory=Namespace.capture)
    flags: RunFlags = RunFlags()
    transfers: Transfers = Transfers()
    setup: int | None = None  # its number, if it is an `--everywhere` cell
    is_internal: bool = False  # nbdist runs it to prepare the ranks for a load or for healing
    remember: bool = True  # it goes into the history, for export and replay
    packed: Any = None  # the pickled task, if that had to be made before its turn
    time: float = field(default_factory=monotonic)
    course: Course = field(default_factory=Course)
    # For a cell that is resumed:
    earlier_runs: tuple[float, ...] = ()  # the times of those whose place it takes in the history
    is_remainder: bool = False  # the history does not have its start, or has other cells since that

    @classmethod
    def from_keywords(cls, task: Code | Function | Values, ranks: tuple[int, ...], **keywords: Any) -> "CellRequest":
        """Take the fields of `RunFlags` and `Transfers` as keywords too."""
        flags = RunFlags(**_pop_fields(RunFlags, keywords))
        transfers = Transfers(**_pop_fields(Transfers, keywords))
        return cls(task, ranks, flags=flags, transfers=transfers, **keywords)

    @property
    def push(self) -> tuple[str, ...]:
        return self.transfers.push

    @property
    def gives(self) -> tuple[str, ...]:
        return self.transfers.gives

    @property
    def is_tool(self) -> bool:
        return isinstance(self.task, Code) and self.task.is_tool

    @property
    def only_looks(self) -> bool:
        """Whether it is one of nbdist's tools, or a pull with no code."""
        if not isinstance(self.task, Code) or self.push:
            return False
        return self.task.is_tool or self.task.python.strip() in ("", "pass")

    @property
    def is_users_run(self) -> bool:
        """Whether the ranks run the user's code together, which they do not in a map."""
        is_mapped = isinstance(self.task, Function) and self.task.mapped
        return not (self.is_internal or self.is_tool or is_mapped)

    @property
    def is_undoable(self) -> bool:
        """Whether `undo` counts it as a cell."""
        return self.setup is None and not self.is_internal

    @property
    def label(self) -> str:
        if isinstance(self.task, Code):
            return self.task.label
        if isinstance(self.task, Values):
            return "a push"
        return f"the call of `{getattr(self.task.function, '__name__', 'fn')}`"

    def for_history(self) -> "CellRequest":
        """Return a copy that holds none of the notebook's values, and that fetches nothing when it is run again."""
        flags = RunFlags(check=self.flags.check)
        transfers = replace(self.transfers, pull=(), leave=() if self.earlier_runs else self.transfers.leave)
        course = Course(retries=self.course.retries)
        return replace(self, namespace=Namespace(), flags=flags, transfers=transfers, course=course)

    def for_replay(self) -> "CellRequest":
        """Return a copy of a request from the history that runs now, with the notebook's present values."""
        transfers = replace(self.transfers, gives=())
        return replace(self, namespace=Namespace.capture(), transfers=transfers, time=monotonic(), earlier_runs=())


def _pop_fields(group: type[RunFlags | Transfers], keywords: dict[str, Any]) -> dict[str, Any]:
    return {member.name: keywords.pop(member.name) for member in fields(group) if member.name in keywords}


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
    """Parse a cell, or raise SyntaxError. The cell has `skipped` lines before `source`, such as the magic's own."""
    padded = "\n" * skipped + source.replace("\r\n", "\n")
    try:
        python = global_names.to_python(padded)
        return Code(python, label, global_names.of_cell(python), display)
    except SyntaxError as error:
        error.filename = label
        if not error.text:
            lines = padded.split("\n")
            error.text = lines[min(error.lineno or 1, len(lines)) - 1]
        raise error.with_traceback(None) from None


def tool(source: str, verb: str) -> Code:
    return replace(code(source, f"<{verb}>", display=False), is_tool=True)


def check_names(names: Iterable[str], *, sending: bool) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise BadOption(f"{name!r} is not a variable name")
        if sending and name in RANK_NAMES:
            raise BadOption(f"`{name}` is each rank's own, and cannot be sent")
