"""The protocol between the notebook and a rank.

A rank has two sockets. On `MAIN`, its main thread answers each request with one reply. On `CONTROL`, a
second thread answers even while the main one is stuck. Output travels apart from both: see `output`.
What is addressed to its `KEEPER` is answered by the launcher on its machine.

    a cell:    [Follow]  [Survey -> Reached]*  [Compare -> Compared]  [Stage -> Staged]
               Run -> Finished  [Fetch -> Value]
    meanwhile: Probe -> Activity,  Pulse -> Vitals,  Interrupt -> Activity,  Cut,  Intent <- rank, answered by Verdict
               Prompt <- rank, answered by Answer;  Lookup
    a start:   Hello <- rank,  [HostStore,  Listen,  Reach],  Join -> Joined
    a repair:  Inspect -> Inventory,  [Cut,  Join -> Joined],  [Plan -> Buckets,  Reset]

Any request on `MAIN` may be answered by `Failed`.

The classes have no method but `__init__`, since making the others would be a fifth of `%load_ext`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .._environment.process_state import ProcessState
from .._variables.fingerprint import Fingerprint
from .spill import Parcel, Spill
from .traffic import Call, GroupSpec, Lane, Replica, Route, Stack, Traffic

MAIN, CONTROL, KEEPER = "main", "control", "keeper"


@dataclass(eq=False, repr=False)
class Boot:
    """All that a new process needs to become a rank."""

    rank: int
    world_size: int
    life: int  # tells a replacement from the process that it replaces
    marker: bytes
    device: str
    numa: int | str | None
    environ: dict[str, str]  # on top of the ambient one
    state: ProcessState
    spill: Spill  # the launcher puts its own folders in
    remote: bool
    address: str = ""  # the launcher's


@dataclass(eq=False, repr=False)
class Hello:
    pid: int
    host: str
    gpu: str | None = None  # its PCI address


@dataclass(eq=False, repr=False)
class Failure:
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


@dataclass(eq=False, repr=False)
class Failed:
    """Holds a Failure, which may be large."""

    parcel: Parcel


@dataclass(eq=False, repr=False)
class Done:
    pass


# Variables


@dataclass(eq=False, repr=False)
class Follow:
    state: ProcessState


@dataclass(eq=False, repr=False)
class Trace:
    """What can code reach from these names and objects of the rank's?"""

    names: frozenset[str]
    tokens: frozenset[int]


@dataclass(eq=False, repr=False)
class Traced:
    names: frozenset[str]
    attributes: frozenset[str]
    tokens: frozenset[int]


@dataclass(eq=False, repr=False)
class Compare:
    """Which of these objects did the rank change?"""

    tokens: frozenset[int]


@dataclass(eq=False, repr=False)
class Compared:
    changed: frozenset[int]
    reframed: frozenset[int]
    dropped: list[int]


@dataclass(eq=False, repr=False)
class Stage:
    """Unpickle a shipment and hold it. Nothing changes until a Run commits it."""

    parcel: Parcel
    needs: frozenset[int]
    fingerprints: dict[int, Fingerprint]  # of large arrays, so that the rank need not read them


@dataclass(eq=False, repr=False)
class Staged:
    dropped: list[int]  # if the shipment needed one of these, it was not staged
    ok: bool


@dataclass(eq=False, repr=False)
class Try:
    """Unpickle and discard."""

    parcel: Parcel


@dataclass(eq=False, repr=False)
class Fetch:
    names: tuple[str, ...]
    shards_only: bool = False


@dataclass(eq=False, repr=False)
class FetchPart:
    """Parts of the fetched variables, as `blame` counts them. Without a range, their labels."""

    names: tuple[str, ...]
    path: tuple[int, ...]
    span: tuple[int, int] | None


@dataclass(eq=False, repr=False)
class Value:
    parcel: Parcel | None = None
    pieces: Parcel | None = None
    error: str | None = None
    missing: tuple[str, ...] = ()

    def discard(self) -> None:
        for parcel in (self.parcel, self.pieces):
            if parcel is not None:
                parcel.discard()


# Cells


@dataclass(eq=False, repr=False)
class Source:
    python: str
    label: str
    display: bool  # the last expression


@dataclass(eq=False, repr=False)
class Invoke:
    parcel: Parcel  # (function, args, kwargs)


@dataclass(eq=False, repr=False)
class Assign:
    parcel: Parcel  # {name: value}


@dataclass(eq=False, repr=False)
class Preamble:
    """What a rank does about its variables before a cell."""

    commit: bool = False
    hide: tuple[str, ...] = ()
    release: tuple[int, ...] = ()
    imports: tuple[str, ...] = ()
    watch: tuple[str, ...] = ()  # afterwards, say which of these were changed in place
    holders: tuple[str, ...] = ()  # and which of the objects that the shipment replaced these still hold


@dataclass(eq=False, repr=False)
class Run:
    serial: int  # the same on every rank
    task: Source | Invoke | Assign
    preamble: Preamble
    spill_threshold: int
    keep: bool
    check: bool
    profile: tuple[int, ...]  # the ranks that profile this cell together


@dataclass(eq=False, repr=False)
class Writes:
    bound: dict[str, str | None]  # with the import path of the new value, if it has one
    atoms: frozenset[str]  # those bound to a number, a string or the like
    deleted: tuple[str, ...]
    edited: tuple[str, ...]  # in place
    stranded: frozenset[int] = frozenset()  # see Preamble.holders


@dataclass(eq=False, repr=False)
class Finished:
    failure: Failed | None
    value: Value | None
    committed: bool  # the preamble took effect
    writes: Writes
    traffic: Traffic | None  # None is the same as in this rank's last Finished
    memory: int
    notes: tuple[str, ...]
    profile: Parcel | None
    unread: tuple[str, ...]  # the streams whose output has not all arrived until an End does


@dataclass(eq=False, repr=False)
class Exit:
    pass


# While a cell runs


@dataclass(eq=False, repr=False)
class Probe:
    traces: bool = False  # also say where each recent collective was called
    brief: bool = False  # a rank that has issued collectives since the last probe need not list any


@dataclass(eq=False, repr=False)
class Pulse:
    pass


@dataclass(eq=False, repr=False)
class Gauge:
    """For the keeper: a process's percent of a core, and its resident bytes."""

    pid: int


@dataclass(eq=False, repr=False)
class Vitals:
    busy: bool
    threads: int
    cpu: float
    memory: int
    gpu_memory: int | None


@dataclass(eq=False, repr=False)
class Interrupt:
    request: int


@dataclass(eq=False, repr=False)
class Cut:
    """Make the rank's collectives fail. `listeners` are the addresses of all ranks' groups."""

    listeners: frozenset[tuple[str, int]]


@dataclass(eq=False, repr=False)
class Listeners:
    """Sent unasked, whenever a rank has made a group."""

    addresses: frozenset[tuple[str, int]]


@dataclass(eq=False, repr=False)
class Intent:
    on: Lane | Route
    ordinal: int
    call: Call
    blocking: bool  # hold the verdict until every member has come
    sizes: dict[int, tuple[int, int]] = field(default_factory=dict)  # elements sent to and expected from each peer


@dataclass(eq=False, repr=False)
class Prompt:
    """With no text, it only shows `before` and gives the prompt up."""

    text: str | None
    before: str = ""
    secret: bool = False
    holds: bool = False  # keep the other ranks' prompts waiting after this one


@dataclass(eq=False, repr=False)
class Answer:
    line: str | None
    reason: str = ""


@dataclass(eq=False, repr=False)
class Lookup:
    """The attributes of a dotted name, or the rank's variables for an empty one, or its help."""

    name: str
    describe: bool = False
    detail: int = 0


@dataclass(eq=False, repr=False)
class Verdict:
    go: bool


# Process groups


@dataclass(eq=False, repr=False)
class HostStore:
    """Serve a TCP store on a free port, and answer with the port."""

    host: str


@dataclass(eq=False, repr=False)
class Listen:
    """Until the next Join, hold a free port open for other nodes to Reach, and answer with the port."""

    host: str


@dataclass(eq=False, repr=False)
class TryConnect:
    """Can the rank connect to this address?"""

    host: str
    port: int


@dataclass(eq=False, repr=False)
class Join:
    """Leave all groups, and make these. The first is the default group."""

    init_method: str
    rendezvous: str  # the path of a file, or host:port
    groups: tuple[GroupSpec, ...]
    names_used: int


@dataclass(eq=False, repr=False)
class Joined:
    traffic: Traffic


@dataclass(eq=False, repr=False)
class Inspect:
    pass


@dataclass(eq=False, repr=False)
class Inventory:
    groups: tuple[GroupSpec, ...]
    names_used: int
    replicas: tuple[Replica, ...]
    fsdp_busy: bool
    fsdp_mid_backward: bool
    broken: str | None  # why this process cannot go on


@dataclass(eq=False, repr=False)
class Plan:
    """Which gradient buckets would these DDP models use next?"""

    keys: frozenset[Any]


@dataclass(eq=False, repr=False)
class Buckets:
    layouts: dict[Any, tuple[list[list[int]], list[list[int]]]]  # now, and next


@dataclass(eq=False, repr=False)
class Reset:
    """Bring the models back to the start of an iteration."""

    layouts: dict[Any, list[list[int]]]
    clear_gradients: frozenset[Any]
    fsdp: bool
    clear_fsdp_gradients: bool
