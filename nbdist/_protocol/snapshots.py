"""What ranks and the notebook say about stored state.

    a snapshot:  Survey,  [Prune],  [Write]          undo, heal, load:  Survey,  [Export from another rank],  Restore

Bytes are stored in chunks, each known by its hash, so that equal ones are kept once. The notebook knows where each
lies, and a rank that dies takes nothing of that with it.
"""

from collections.abc import Callable, Iterator
from dataclasses import field
from typing import NamedTuple

from .messages import Control, Done, Message, Request, Verdict
from .spill import Parcel
from .traffic import GroupSpec

CHUNK = 8 << 20
PROCESS = "<process>"  # the record that holds the random generators, and the names of the imported modules
OTHERS = "<another process>"  # for a new rank: the generators that differ between the two are seeded anew

mark: Callable[[], None] | None = None  # on a rank, what `nbdist.snapshot` does

# What a record may be marked with.
DEFINITION, IMPORT, ATOM = "definition", "import", "atom"  # its value is one
CODE = "code"  # it holds compiled Python, which only the same version can read
GRAPH = "graph"  # it holds a tensor of an autograd graph, which cannot be stored
WEIGHTS = "weights"  # it holds parameters
SHARDED = "sharded"  # its value is a DTensor, or a model, optimizer or scheduler of DTensors
PLACED = "placed"  # it holds something that fits only this rank, in a world of this size


class Region(NamedTuple):
    """A stretch of memory, such as a tensor's storage."""

    size: int
    chunks: tuple[int, ...]
    on_device: bool = False

    def parts(self) -> Iterator[tuple[int, int]]:
        """Each chunk with its size."""
        return ((chunk, min(CHUNK, self.size - index * CHUNK)) for index, chunk in enumerate(self.chunks))


class View(NamedTuple):
    """Where a tensor lies. Offset and strides count its elements."""

    owner: str  # the record that has the region, or "" for the same
    region: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Record(NamedTuple):
    """One variable. What it shares with an older one is a reference into that one's pickle."""

    pickle: Region
    regions: tuple[Region, ...]
    shards: tuple[View, ...]  # its DTensors' local parts, kept out of the pickle so that all ranks have the same
    needs: dict[str, bool]  # the records that it refers to, and whether to more than their value itself
    traits: frozenset[str]
    replica: tuple[int, ...]  # the ranks on which DDP keeps it alike
    twins: dict[int, int]  # by token, where the notebook's objects are in its pickle

    @property
    def content(self) -> object:
        return self.pickle, self.regions, self.shards

    def parts(self) -> Iterator[tuple[int, int]]:
        return (part for region in (self.pickle, *self.regions) for part in region.parts())


class Label(NamedTuple):
    """How a region reads as a tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Manifest(Message):
    records: dict[str, Record]  # oldest first
    refused: dict[str, str]  # the variables that cannot be stored, each with the reason, or "" if it is of no interest
    groups: tuple[GroupSpec, ...]
    names_used: int
    edited: frozenset[int] = frozenset()  # twins that it had not reported yet
    written: frozenset[str] = frozenset()  # and names
    store: str = ""  # the same for ranks that share their files
    room: int = 0  # the bytes that snapshots can safely take there
    labels: dict[tuple[str, int], Label] = field(default_factory=dict)  # by record and region


class Survey(Request[Manifest]):
    """Pickle and hash these variables, and keep the result at hand for the next request."""

    names: frozenset[str]
    copies: frozenset[str] = frozenset()  # the notebook's values, which count only if they are held or edited
    whole: bool = True  # or else just the names, which are atoms
    in_cell: bool = False  # the rank waits in `nbdist.snapshot`
    labelled: bool = False


class Write(Request[Done]):
    files: dict[str, list[int]]  # in the rank's store, each with its chunks


class Export(Request[Parcel]):
    head: bytes
    chunks: list[int]


class Prune(Control[Done]):
    files: list[str]


class Abandon(Control[Done]):
    """Interrupt this Survey or Write."""

    request: int


class Mark(Request[Verdict]):
    """From a rank in `nbdist.snapshot`, which answers requests until it has the verdict."""


class Place(NamedTuple):
    file: str
    offset: int


class Restore(Request[dict[str, str]]):
    """The reply names the records that could not be loaded, each with the reason."""

    records: dict[str, Record]  # to load. Any other that they need stands for the value that was last surveyed
    bind: tuple[str, ...]
    places: dict[int, Place]
    parcels: dict[str, Parcel] = field(default_factory=dict)  # the files that are not in the rank's store
    order: tuple[str, ...] = ()  # of the variables, oldest first
    unbind: tuple[str, ...] = ()
    edited: frozenset[int] = frozenset()  # the twins in the records that differ from what the notebook sent
    release: frozenset[int] = frozenset()
    saved: int = 0  # a new number, if the records come from a folder
    pieces: list[dict[str, Record]] = field(default_factory=list)  # each old rank's, if their number was another


def loaded_name(group: str, saved: int) -> str:
    """What a saved process group is called in the world that loads it. The default group is "0" in all."""
    return group if group == "0" else f"{group}-{saved}"


class Variable(NamedTuple):
    kind: str
    size: int
    devices: frozenset[str]


class ListVariables(Request[dict[str, Variable]]):
    names: frozenset[str]
