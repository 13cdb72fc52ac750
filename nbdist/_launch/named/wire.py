"""What a host and its clients say to each other, as pickles on a Unix socket.

the client in charge:  TakeCharge, Open or an Attachment, then LauncherMethod, Keep and Show ..., and EndWorld
any other:             Inquire, which is answered by a WorldReport
"""

from enum import Enum, auto
from typing import Any, NamedTuple

from ..._environment.hardware import Node
from ..._environment.options import Options
from ..._environment.placement import Placement
from ..launcher import Ending, News, Said


class Role(Enum):
    NOTEBOOK = auto()  # or a script. The ranks follow its process.
    COMMAND = auto()
    STAND_IN = auto()  # It is in charge only while nobody else is.


# From a client


class TakeCharge(NamedTuple):
    who: str
    role: Role


class Inquire(NamedTuple):
    asks_provider: bool  # It may take a moment to hear from Slurm.


class Open(NamedTuple):
    """Make a launcher. It is answered by an Opened."""

    placement: Placement
    options: Options


class Gather(NamedTuple):
    """It is answered once no rank is absent."""


class Cancel(NamedTuple):
    """Interrupt an Open or a Gather."""


class LauncherMethod(NamedTuple):
    name: str
    arguments: tuple[Any, ...] = ()


class Keep(NamedTuple):
    handover: bytes
    is_settled: bool


class OpenView(NamedTuple):
    """A cell begins. The host keeps what it shows, for a client that comes later."""

    label: str
    backlog: bytes  # what it has shown so far


class Show(NamedTuple):
    """An event of the cell's that is not the ranks' own output."""

    rank: int | None
    event: Any


class CloseView(NamedTuple):
    error: str | None


class EndWorld(NamedTuple):
    last_words: str  # for whoever looks for the world later, or empty


# From the host


class CallResult(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Opened(NamedTuple):
    folder: str
    shared_memory: str | None
    remote: bool


class NodeFacts(NamedTuple):
    """The launcher's answers to its questions. They are sent when they change, so that asking costs nothing."""

    absent: list[int]
    expects_return: bool
    ending: Ending | None
    nodes: list[Node]
    skews: dict[int, float]


class Batch(NamedTuple):
    news: list[News]


class GatherNote(NamedTuple):
    text: str


class Dismissal(NamedTuple):
    reason: str  # completes "The world NAME ..."


class SentRun(NamedTuple):
    serial: int
    number: int
    reply: Any  # None while the rank runs


class KeptView(NamedTuple):
    label: str
    backlog: bytes
    widgets: Any  # what `WidgetMirror.models` gives
    error: str | None
    has_ended: bool


class Attachment(NamedTuple):
    """All that a client needs to take charge. The news after it carries on from here."""

    handover: bytes
    is_settled: bool
    opened: Opened
    facts: NodeFacts
    marker: bytes
    processes: dict[int, Any]  # each a `RankProcess`
    last_number: int  # of the requests so far
    runs: dict[int, SentRun]  # each rank's latest
    unheard: list[Said]  # what the ranks have said that the handover may lack
    view: KeptView | None


class RankReport(NamedTuple):
    rank: int
    state: str
    pid: int
    host: str
    device: str


class WorldReport(NamedTuple):
    attached: str | None
    ranks: list[RankReport]
    folder: str | None  # where the logs are
    provider: str
    cell: str | None  # the label of the running cell, or of the last one
    is_running: bool
    seconds: float
    error: str | None
    notes: list[str]
    last_report: dict[str, Any]  # of the lowest rank that has made one
