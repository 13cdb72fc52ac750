"""The messages that make the process groups, and that bring the groups and the models back after a fault.

a start:   Hello from the rank,  [HostStore,  Listen,  TryConnect],  Join
a repair:  Inspect,  [Cut,  Join],  [Plan,  Reset]
"""

from typing import Any

from .messages import Message, Request
from .traffic import GroupSpec, Replica, Traffic


class HostStore(Request[int]):
    """Serve a TCP store on a free port, and answer with the port."""

    host: str


class Listen(Request[int]):
    """Until the next Join, hold a free port open for other nodes' TryConnect, and answer with the port."""

    host: str


class TryConnect(Request[bool]):
    """Can the rank connect to this address?"""

    host: str
    port: int


class Joined(Message):
    traffic: Traffic
    notes: list[str]


class Join(Request[Joined]):
    """Leave all groups, and make these. The first is the default group."""

    init_method: str
    rendezvous: str  # the path of a file, or host:port
    groups: tuple[GroupSpec, ...]
    names_used: int


class Inventory(Message):
    """A rank's groups and models, and how far its training got in the cell that failed."""

    groups: tuple[GroupSpec, ...]
    names_used: int
    replicas: tuple[Replica, ...] = ()
    fsdp_busy: bool = False  # An FSDP model is in the middle of an iteration.
    steps: int = 0  # the steps that all its optimizers took in the cell
    split_steps: tuple[int, ...] = ()  # the steps of each optimizer whose state is split over the ranks
    backward: bool = False  # The cell began a backward pass.
    torn: bool = False  # The cell ended inside an optimizer's step, or the GPU may have run one on garbage.
    stopped: bool = False  # The cell was stopped at the end of an iteration.
    cut_on_gpu: bool = False  # What the cell had queued behind a cut collective ran on garbage.
    gated: bool = True  # Optimizers wait for the GPU, so no step of theirs was among that.
    uses_optimizer: bool = False  # The cell has come to a step that was not compiled.
    broken: bool = False  # The device cannot be used any more.


class Inspect(Request[Inventory]):
    serial: int = -1  # of the cell that failed
    cut: bool = False  # The groups have been cut.
    free_activations: bool = False  # The cell ran out of memory.


class Buckets(Message):
    layouts: dict[Any, tuple[list[list[int]], list[list[int]]]]  # each model's current layout, and its next one


class Plan(Request[Buckets]):
    """Which gradient buckets would these DDP models use next?"""

    keys: frozenset[Any]


class Reset(Request[bool]):
    """Bring the models back to the start of an iteration. The reply is whether that changed gradients."""

    layouts: dict[Any, list[list[int]]]
    fsdp: bool
    rewind: int  # the serial of the cell whose unfinished step is taken back
