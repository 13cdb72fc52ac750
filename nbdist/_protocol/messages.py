"""The protocol between the notebook and a rank. A request's class fixes its reply's, and who answers it.

A rank has two sockets. On `MAIN`, its main thread answers each request with one reply. On `CONTROL`, a second
thread answers even while the main one is stuck. The `LAUNCHER` on its machine answers for a rank that holds the GIL.
Output travels apart from all these: see `output`.

    a cell:    [Follow]  [Trace]*  [Compare]  [Stage]  Run  [Fetch]
    meanwhile: Probe, Pulse, Hold, Interrupt, Brace, Cut, Complete, Describe
    from the rank: Intent, Prompt, Listeners, Edits

Any request may be answered by a `Failure` instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from typing_extensions import Self, dataclass_transform

from .._base.stacks import Stack
from .._compat.ipython import Autoreload
from .course import Course, PositionSummary
from .output import Comm
from .spill import Parcel, Spill
from .traffic import Activity, Call, Lane, Route, Traffic

MAIN = "main"
CONTROL = "control"
LAUNCHER = "launcher"
R = TypeVar("R", covariant=True)
Handler = tuple[type, Callable[[Any], object]]


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class Message:
    """Each subclass becomes a dataclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(eq=False, repr=False)(cls)  # Making those two methods would take a fifth of `%load_ext`'s time.


class Request(Message, Generic[R]):
    role: ClassVar[str] = MAIN
    keeps_survey: ClassVar[bool] = False  # It goes on from the rank's last Survey, which any other request closes.

    @classmethod
    def answered_by(cls, handler: Callable[[Self], R]) -> Handler:
        """Make an entry for a table of handlers. Going through this lets mypy check the handler's types."""
        return cls, handler


class Control(Request[R]):
    """A request for the control thread."""

    role: ClassVar[str] = CONTROL


class ProcessState(NamedTuple):
    """What the ranks follow of the notebook's process."""

    environ: dict[str, str]
    path: tuple[str, ...]
    directory: str | None
    autoreload: Autoreload | None
    threads: int
    timeout: float
    settings: dict[str, bytes]


class Boot(Message):
    """All that a new process needs to become a rank."""

    rank: int
    world_size: int
    life: int  # tells a replacement from the process that it replaces
    marker: bytes
    device: str
    backend: str
    numa: int | str | None
    environ: dict[str, str]  # on top of the process state's
    state: ProcessState
    spill: Spill  # the launcher puts its own folders in
    remote: bool
    address: str = ""  # the launcher's


class Hello(Message):
    """The first message on each of a rank's two sockets."""

    pid: int
    host: str
    gpu: str | None = None  # its PCI address


class Failure(Message):
    """An exception on a rank."""

    kind: str
    message: str
    traceback: str
    exception: Parcel | None
    time: float
    stack: Stack
    interrupted: bool = False
    from_group: bool = False  # the process group raised it, probably because of another rank
    unloadable: bool = False  # the task itself could not be unpickled
    missing_name: str | None = None
    out_of_memory: bool = False


class Failed(Message):
    """Holds a Failure, which may be large."""

    parcel: Parcel


class Done(Message):
    pass


# Variables


class Follow(Request[Done]):
    state: ProcessState


class Traced(Message):
    names: frozenset[str]
    attributes: frozenset[str]
    tokens: frozenset[int]


class Trace(Request[Traced]):
    """What can code reach from these names and objects of the rank's?"""

    names: frozenset[str]
    tokens: frozenset[int]


class Compared(Message):
    """All of these are tokens."""

    changed: frozenset[int]
    reframed: frozenset[int]
    agreed: frozenset[int]  # changed, but to just what the notebook has
    dropped: list[int]


class Compare(Request[Compared]):
    """Which of these objects did the rank change?"""

    tokens: frozenset[int]
    notebooks: dict[int, tuple[int, int]] = field(default_factory=dict)  # the fingerprints of those that it changed


class Staged(Message):
    dropped: list[int]  # if the shipment needed one of these, it was not staged
    ok: bool


class Stage(Request[Staged]):
    """Unpickle a shipment and hold it. Nothing changes until a Run commits it."""

    parcel: Parcel
    needs: frozenset[int]
    digests: dict[int, int]  # of large arrays, so that the rank need not read them


class Unstage(Request[Done]):
    """No Run will commit the shipment."""


class Disown(Request[Done]):
    """Take no object for a twin any more, since the notebook that sent them has gone."""


class Try(Request[Done]):
    """Unpickle and discard."""

    parcel: Parcel


class Value(Message):
    parcel: Parcel | None = None
    pieces: Parcel | None = None
    error: str | None = None
    missing: tuple[str, ...] = ()

    def discard(self) -> None:
        for parcel in (self.parcel, self.pieces):
            if parcel is not None:
                parcel.discard()


class Fetch(Request[Value]):
    names: tuple[str, ...]  # or parts, as in `model.head.weight`
    shards_only: bool = False


class Digest(Request[dict[str, int]]):
    """A hash of each of these values that the rank has, alike on ranks whose values are."""

    names: tuple[str, ...]
    loose_models: bool = False  # only of the weights of models that nothing keeps in step


class FindParallel(Request[list[str]]):
    """Under which of these names is there a parallel model, optimizer or scheduler with such an outline?"""

    outlines: dict[str, object]


class ListParts(Request[list[str]]):
    """The labels of the fetched variables' parts at this path, as `unpicklable` counts them."""

    names: tuple[str, ...]
    path: tuple[int, ...]


class FetchParts(Request[Parcel]):
    names: tuple[str, ...]
    path: tuple[int, ...]
    span: tuple[int, int]


# Cells


class Source(Message):
    python: str
    label: str
    display: bool  # the last expression
    is_tool: bool = False  # nbdist wrote it, so its failure is not one for the debugger


class Invoke(Message):
    parcel: Parcel  # (function, args, kwargs)
    mapped: bool = False  # over the notebook's `pieces`


class Assign(Message):
    parcel: Parcel  # {name: value}


class Preamble(Message):
    """What a rank does about its variables before a cell."""

    commit: bool = False
    hide: tuple[str, ...] = ()
    release: tuple[int, ...] = ()
    imports: tuple[str, ...] = ()
    extensions: tuple[tuple[str, str], ...] = ()  # once it has the first package, it imports the second
    contested: tuple[str, ...] = ()  # the notebook's value is newer, unless the cell assigns these
    aside: tuple[str, ...] = ()  # the cell may assign these, and does not read them
    watch: tuple[int, ...] = ()  # afterwards, say which of these objects were changed in place
    quiet: int = 0  # numbers the period in which no code of the user's has run in the notebook
    watch_again: bool = False  # also watch all objects that were watched earlier in that period
    holders: tuple[str, ...] = ()  # afterwards, say which objects that the shipment replaced these variables still hold


class Edits(Message):
    """Which of the watched objects were changed in place. An idle rank sends the rest unasked."""

    changed: frozenset[int]
    complete: bool


class Writes(Message):
    """What a cell did to the rank's variables."""

    bound: dict[str, str | None]  # with the import path of the new value, if it has one
    atoms: frozenset[str]  # those bound to a number, a string or the like
    deleted: tuple[str, ...]
    edits: Edits
    stranded: frozenset[int] = frozenset()  # see Preamble.holders


class Finished(Message):
    failure: Failed | None
    value: Value | None
    committed: bool  # the preamble took effect
    writes: Writes
    traffic: Traffic
    memory: int
    notes: list[str]
    profile: Parcel | None
    plain: bool  # it dealt only in numbers and strings, so nothing else can have changed
    position: PositionSummary | None  # where it was stopped, if it can go on from there


class Broken(Message):
    """The rank's device cannot be used any more, as after a device-side assert."""

    failure: Failed


class Moment(NamedTuple):
    """An optimizer step or a report, counted from the start of a cell, also across its resumes."""

    kind: str
    number: int

    def __str__(self) -> str:
        return f"{self.kind} {self.number:,}"


class Run(Request[Finished | Broken]):
    serial: int  # the same on every rank
    tally: int  # see Traffic
    task: Source | Invoke | Assign
    preamble: Preamble
    spill_threshold: int
    keep: bool  # Send the result back.
    check: bool  # Announce each collective with an Intent.
    profile: tuple[int, ...]  # the ranks that profile this cell together
    names: tuple[str, ...] | None  # all that a cell's source reads or assigns
    course: Course
    planned_pauses: frozenset[Moment] = frozenset()  # where an earlier run of the cell was changed from outside
    is_observed: bool = False  # Send observations for the notebook's advice.
    is_in_pause: bool = False  # It runs in a pause of another cell.


class Exit(Request[Done]):
    pass


# While a cell runs


class Probe(Control[Activity]):
    traces: bool = False  # also say where each recent collective was called
    brief: bool = False  # a rank that has issued collectives since the last probe need not list any


class Vitals(Message):
    busy: bool
    threads: int
    cpu: float
    memory: int
    gpu_memory: int | None


class Pulse(Control[Vitals]):
    pass


class Gauge(Request[tuple[float, int]]):
    """A process's percent of a core, and its resident bytes."""

    role: ClassVar[str] = LAUNCHER
    pid: int


class Pace(Message):
    steps: int  # of all optimizers in this cell, or 0 if the rank is not in a training loop
    seconds: float  # for each


class Hold(Control[Pace]):
    """After its next optimizer step, the rank waits for an Interrupt."""


class Interrupt(Control[Activity]):
    request: int
    after_step: int = 0  # at the end of the iteration that takes this step, and not at once
    urgent: bool = False  # even inside an optimizer's step


class Brace(Control[Done]):
    """Trust no NCCL operation that has not finished by now, since some rank is about to abort."""


class Cut(Control[Done]):
    """Make the rank's collectives fail. `listeners` are the addresses of all ranks' groups."""

    listeners: frozenset[tuple[str, int]]


class Listeners(Message):
    """Sent unasked, whenever a rank has made a group."""

    addresses: frozenset[tuple[str, int]]


class Verdict(Message):
    go: bool


class Intent(Request[Verdict]):
    """Under `--check`, a rank asks this before each operation."""

    on: Lane | Route
    ordinal: int
    call: Call
    blocking: bool  # hold the verdict until every member has come
    sizes: dict[int, tuple[int, int]] = field(default_factory=dict)  # elements sent to and expected from each peer


class Answer(Message):
    line: str | None
    reason: str = ""


class Prompt(Request[Answer]):
    """With no text, it only shows `before` and gives the prompt up."""

    text: str | None
    before: str = ""
    secret: bool = False
    holds: bool = False  # keep the other ranks' prompts waiting after this one


class Complete(Control[list[str]]):
    """The attributes or string keys of a dotted name, or the rank's variables for an empty one."""

    name: str
    keys: bool = False


class Describe(Control[str]):
    """The help for a dotted name. It is empty if the rank has no such thing."""

    name: str
    detail: int


class ToWidget(Request[Done]):
    keeps_survey = True
    comm: Comm
