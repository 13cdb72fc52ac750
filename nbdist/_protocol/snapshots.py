"""What ranks and the notebook say about stored state.

    a snapshot:  Weigh,  [FinishSurvey],  [Prune],  [Write]
    a save:      Survey,  ListTensors,  and the requests of `saved_files`
    undo, redo, healing, catching up and a load:  Survey,  [Export from another rank],  Restore

Bytes are stored in chunks, each known by its hash, so that equal ones are kept once. The notebook knows where each
lies, and a rank that dies takes nothing of that with it. The hash is the xxh3 of the bytes, except that outside a save
or a load, a chunk on a device is known by the checksum that the device makes of it.

An object is known by its *path* from the oldest variable that holds it, such as `model._modules[head]`. A *part* is
one attribute or entry of an object, or the bytes of one tensor.
"""

from collections.abc import Callable, Iterator
from dataclasses import field
from enum import Enum, auto
from typing import Any, NamedTuple

from .._compat import recipes
from .messages import Control, Done, Message, Request, Verdict
from .spill import Parcel
from .stored_bytes import Cutout, Sources
from .traffic import GroupSpec

CHUNK = 8 << 20
PROCESS = "<process>"  # the record that holds the random generators, and the names of the imported modules
SETTINGS = "<settings>"  # the record that holds what the rank's own cells have changed of its process
INCIDENTAL = "~"  # marks the entries of SETTINGS that a library may have made, which `undo` ignores

mark: Callable[[], None] | None = None  # on a rank, what `nbdist.snapshot` does

# What a record may be marked with.
DEFINITION = "definition"  # its value is a function or a class
IMPORT = "import"  # its value can be imported
ATOM = "atom"  # its value is a number, a string or the like
CODE = "code"  # it holds compiled Python, which only the same version can read
FSDP = recipes.FSDP
LAID_OUT = recipes.LAID_OUT
UNPICKLABLE = recipes.UNPICKLABLE

Part = tuple[str, str]  # an object's path, and the step from there
BYTES = "<bytes>"  # the only part of a tensor's memory
EVERY_STEP = "*"


class Region(NamedTuple):
    """A stretch of memory, such as a tensor's storage."""

    size: int
    chunks: tuple[int, ...]
    on_device: bool = False

    def sized_chunks(self) -> Iterator[tuple[int, int]]:
        return ((chunk, min(CHUNK, self.size - index * CHUNK)) for index, chunk in enumerate(self.chunks))


class Tie(Enum):
    """What is known about a part from the way in which DDP works, before any snapshot has given evidence."""

    EQUAL = auto()  # a DDP parameter
    SHARED = auto()  # a gradient or a buffer, which may differ until DDP next makes it equal
    FOLLOWS = auto()  # the state of one of torch's optimizers, schedulers or scalers over such parameters
    MAY_FOLLOW = auto()  # the same, for a class of someone else's


class Use(Enum):
    """What an object is for."""

    WEIGHT = auto()  # the memory of a parameter, or of an optimizer's state
    GRADIENT = auto()
    SHARD = auto()  # a rank's part of a DTensor or of a flat parameter
    PLACED = auto()  # it has noted the rank and the number of ranks, as a sampler does


class VariableRecord(NamedTuple):
    """One variable, with the objects that no older variable holds."""

    graph: Region  # the objects, without their tensors' memory
    regions: dict[str, Region]  # that memory, by path
    needs: frozenset[str]  # the records whose objects it holds too
    traits: frozenset[str]
    twins: dict[int, str]  # by token, the paths of the notebook's objects in it
    unstored: dict[str, str]  # by path, the objects that cannot be stored and that a user would miss, with the reason
    progress: int  # changes when one of those moves on, as a generator does
    digests: dict[Part, int]  # of its parts, other than memory
    ties: dict[Part, tuple[Tie, tuple[int, ...]]]  # each with the ranks that it holds for
    uses: dict[Use, frozenset[str]]  # with the paths
    reads: frozenset[str] = frozenset()  # the global names that the user's code may read while it is restored

    @property
    def content(self) -> object:
        return self.graph, self.regions

    def sized_chunks(self) -> Iterator[tuple[int, int]]:
        for region in (self.graph, *self.regions.values()):
            yield from region.sized_chunks()

    def paths(self, use: Use) -> frozenset[str]:
        return self.uses.get(use, frozenset())


class Manifest(Message):
    records: dict[str, VariableRecord]  # oldest first
    groups: tuple[GroupSpec, ...]
    names_used: int
    edited: frozenset[int]  # the twins that the rank has changed, and has not reported yet
    written: frozenset[str]  # the names that it has assigned, and has not reported yet
    store: str  # the same for ranks that share their files


class Survey(Request[Manifest]):
    """Take these variables apart and hash them, and keep the result at hand for the next request."""

    names: frozenset[str]
    copies: frozenset[str] = frozenset()  # the notebook's values, which count only if they are held or edited
    whole: bool = True  # or else just the names, which are atoms
    in_cell: bool = False  # the rank waits in `nbdist.snapshot`
    rehearse: bool = False  # also try out whether the objects can be made again
    for_folder: bool = False  # the hashes go into a saved folder, or are compared with those of one
    number: int = 0  # under which the rank remembers which living object each path led to
    remembered: frozenset[int] = frozenset()  # the earlier numbers that are still of use


class Weight(Message):
    """What a rank can tell of its snapshot without a pass over the bytes of its tensors.

    A *sample* is a hash of a large chunk's size and first bytes. Chunks whose samples differ are different.
    """

    samples: dict[int, int]  # each with the size of its chunk
    size: int  # of all tensors
    effort: int  # a measure of the other objects
    is_large: bool
    store: str
    room: int  # the bytes that snapshots can safely take there
    files: list[str]  # those that the rank's last Write completed, even if it was abandoned
    manifest: Manifest | None  # if there is so little to hash that a FinishSurvey would take longer


class Weigh(Request[Weight]):
    """Begin a Survey, and stop before the tensors are hashed, since they may not fit the room."""

    survey: Survey


class FinishSurvey(Request[Manifest]):
    """Go on with the Survey that a Weigh began."""

    keeps_survey = True


class Large(Request[Done]):
    """Sent unasked by a rank whose snapshot has turned out to be too large for a cell to wait for."""


class Write(Request[Done]):
    keeps_survey = True
    files: dict[str, list[int]]  # in the rank's store, each with its chunks


class Export(Request[Parcel]):
    keeps_survey = True
    chunks: list[int]


class Prune(Control[Done]):
    files: list[str]


class Abandon(Control[Done]):
    """Interrupt this request of a snapshot."""

    request: int


class Mark(Request[Verdict]):
    """From a rank in `nbdist.snapshot`, which answers requests until it has the verdict."""


# Tensors under their real names


class Shard(NamedTuple):
    """What one rank holds of a named tensor, which may be all of it."""

    dtype: str
    width: int  # the bytes of one element
    shape: tuple[int, ...]  # of the whole
    holders: tuple[int, ...]  # the ranks among which it is split, or none
    region: Region
    cutout: Cutout


class Tensors(Message):
    shards: dict[str, Shard]  # by name
    dtensors: dict[str, str]  # by path, the name of each DTensor
    state_dicts: dict[str, Region]  # by expression, each pickled with names in the place of its tensors
    failures: dict[str, str]  # the expressions whose `state_dict` could not be had, each with the reason


class ListTensors(Request[Tensors]):
    """Name the tensors of the last Survey."""

    keeps_survey = True


class Restored(Message):
    failed: dict[str, str] = field(default_factory=dict)  # the names that could not be restored, with the reasons
    missing: dict[str, str] = field(default_factory=dict)  # by path, what has only a placeholder now, and why
    differing: frozenset[str] = frozenset()  # the standing values that are not what was stored
    stranded: frozenset[str] = frozenset()  # other variables that hold weights which were replaced
    notes: list[str] = field(default_factory=list)
    twins: frozenset[int] = frozenset()  # the tokens of the notebook's objects among those that were restored


class Restore(Request[Restored]):
    """Write these records into the objects of the last Survey, and make the objects that it lacks."""

    keeps_survey = True
    records: dict[str, VariableRecord]
    bind: tuple[str, ...]
    sources: Sources
    unbind: tuple[str, ...] = ()
    order: tuple[str, ...] = ()  # of the variables, oldest first
    # If the records are this rank's own past, the number of the Survey that they are from. The very objects of that
    # Survey are then refilled. Without it, the objects that now stand in the same places are.
    survey: int | None = None
    standing: frozenset[str] = frozenset()  # the rank's values of these names stay, and stand for their records
    borrowed: dict[str, VariableRecord] = field(default_factory=dict)  # another rank's
    borrowed_parts: frozenset[Part] = frozenset()
    borrowed_whole: frozenset[str] = frozenset()
    edited: frozenset[int] = frozenset()  # the twins in the records that differ from what the notebook sent
    release: frozenset[int] = frozenset()
    groups: dict[str, str] = field(default_factory=dict)  # the process groups that have another name here
    from_folder: bool = False
    # For a world of another size:
    recut: dict[str, str] | None = None  # by path, the whole tensor from which each DTensor is cut anew
    spared: frozenset[Part] = frozenset()  # the parts that stay as they are in an object that the rank has
    reseed: frozenset[str] = frozenset()  # the random generators that get a new seed


class RestoreVersion1(Request[Restored]):
    """Unpickle records of a folder of version 1."""

    records: dict[str, Any]
    bind: tuple[str, ...]
    sources: Sources
    groups: dict[str, str]
    pieces: list[dict[str, Any]]  # each old rank's records, if their number was another


class LoadStateDicts(Request[Restored]):
    """Give each of these values its saved `state_dict`. Those of several old ranks complete each other."""

    keeps_survey = True
    state_dicts: dict[str, list[Region]]
    sources: Sources
    check_only: bool


class Variable(NamedTuple):
    kind: str
    size: int
    devices: frozenset[str]
    is_code: bool  # an import, a function or a class


class ListVariables(Request[dict[str, Variable]]):
    names: frozenset[str]
