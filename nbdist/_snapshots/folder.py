"""The folder that `save` writes. docs/snapshots.md describes it.

Files are named after their contents, and the index is replaced last. So the folder is whole at every moment.
"""

import fcntl
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import xxhash

from .._base.errors import BadOption
from .._compat.torchrun import torch_version
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Cutout, Place, SavedTensor
from .._protocol.traffic import GroupSpec
from . import version_1
from .made_from_rank import SourceLine
from .resizing import Spread

VERSION = 2
INDEX = "nbdist.json"
PYTHON = "{}.{}".format(*sys.version_info)
_FILE_NAME = re.compile(r"(rank\d+|tensors|chunks)-([0-9a-f]{8}){1,2}\.(safetensors|pickles|objects)")
# An autosave's files, and those of any save while they are written.
_UNFINISHED = re.compile(r"\.nbdist-[0-9a-f]{32}|(rank\d+|tensors|chunks)-[0-9a-f]{16}\.(safetensors|objects)")
KnownFiles = dict[str, str]  # the names of the files that earlier saves wrote, by `PlannedFile.content`

Derivation = list[tuple[str, Cutout]]  # the whole tensors that a region holds parts of


@dataclass
class SavedState:
    """What a folder's index says: each rank's records, and where in the folder their bytes lie."""

    ranks: list[dict[str, s.VariableRecord]]
    copies: frozenset[str]  # the names whose values were the notebook's
    groups: tuple[GroupSpec, ...]
    # For a world of another size:
    spreads: dict[str, Spread]
    own_parts: dict[str, set[s.Part]]
    lines: dict[str, SourceLine]
    # Where the bytes are:
    files: dict[str, str] = field(default_factory=dict)  # with their hashes
    places: dict[int, Place] = field(default_factory=dict)
    derived: dict[tuple[int, ...], Derivation] = field(default_factory=dict)
    tensors: dict[str, SavedTensor] = field(default_factory=dict)
    # For each rank:
    renamed: list[dict[str, str]] = field(default_factory=list)  # its tensors that differ from a lower rank's
    dtensors: list[dict[str, str]] = field(default_factory=list)
    state_dicts: list[dict[str, s.Region]] = field(default_factory=list)
    is_from_snapshot: bool = False  # It was made without the ranks, and so has no tensors by name.
    python: str = PYTHON
    torch: str = field(default_factory=torch_version)

    def note_stretch(self, region: s.Region, start: Place) -> None:
        """Enter a region that lies in a file just as it does in memory."""
        for index, chunk in enumerate(region.chunks):
            self.places[chunk] = Place(start.file, start.offset + index * s.CHUNK)


def check_target(folder: str, force: bool) -> None:
    try:
        names = os.listdir(folder) if os.path.lexists(folder) else []
    except OSError as error:
        raise BadOption(f"cannot save to {folder}: {error.strerror}") from None
    if names and not force:
        what = "holds saved state" if INDEX in names else "is not empty"
        raise BadOption(f"{folder} {what}; choose another folder, or add --force")


def free_name(folder: str) -> str:
    """Return this name or a numbered one that no file has, so that a suggested command overwrites nothing."""
    numbered = (f"{folder}-{number}" for number in count(2))
    return next(name for name in chain([folder], numbered) if not os.path.lexists(name))


class FolderWriter:
    """One save into a folder. It removes no file but those that it made, and those that the earlier index listed."""

    def __init__(self, folder: str, known: KnownFiles | None = None) -> None:
        """`known` is given for a folder that is kept up to date."""
        self.folder = folder
        self.known = known
        self.files: dict[str, str] = {}
        self._earlier: dict[str, str] = {}
        self._made: list[str] = []
        self._held = ExitStack()

    def begin(self) -> None:
        """Make the folder, and keep other readers and writers out of it until `abandon`. Raises OSError."""
        os.makedirs(self.folder, exist_ok=True)
        self._held.enter_context(_locked(self.folder, fcntl.LOCK_EX))
        self._earlier = _listed_files(self.folder)
        if self.known is not None and self._earlier:  # An autosave that was killed has left these.
            self._remove(set(filter(_UNFINISHED.fullmatch, os.listdir(self.folder))) - self._earlier.keys())

    def reuse(self, content: str) -> str:
        """If the folder has a file with this content, keep it and return its name."""
        name = (self.known or {}).get(content, "")
        if name not in self._earlier or not os.path.exists(os.path.join(self.folder, name)):
            return ""
        self.files[name] = self._earlier[name]
        return name

    def new_file(self, head: bytes, size: int) -> str:
        """Make a file of this size under a temporary name, of which only the head is written. Return its path."""
        name = f".nbdist-{uuid.uuid4().hex}"
        self._made.append(name)
        with open(os.path.join(self.folder, name), "xb") as file:
            file.truncate(size)
            if head:
                file.write(head)
                file.flush()
                os.fsync(file.fileno())
        return file.name

    def adopt_file(self, source: str) -> str:
        """Like `new_file`, with the bytes of another file. On the same disk, they are not copied."""
        path = self.new_file(b"", 0)
        os.unlink(path)
        try:
            os.link(source, path)
        except OSError:
            shutil.copyfile(source, path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        return path

    def keep(self, path: str, stem: str, suffix: str, digest: str) -> str:
        """Give a file that is complete its lasting name, and return that."""
        digits = 8 if self.known is None else 16  # Among thousands of files, two could share a shorter name.
        name = f"{stem}-{digest[:digits]}.{suffix}"
        if not os.path.lexists(os.path.join(self.folder, name)):
            self._made.append(name)
        os.replace(path, os.path.join(self.folder, name))
        self.files[name] = digest
        return name

    def commit(self, saved: SavedState) -> None:
        state = _encode(saved)
        index = json.dumps({"version": VERSION, "hash": _hash(state), "state": state}).encode()
        os.replace(self.new_file(index, len(index)), os.path.join(self.folder, INDEX))
        self._made = []
        self._remove(self._earlier.keys() - saved.files.keys())
        if self.known is not None:
            for content in [content for content, name in self.known.items() if name not in saved.files]:
                del self.known[content]

    def abandon(self) -> None:
        """Remove what was written, unless it has been committed."""
        self._remove(self._made)
        self._held.close()

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(os.path.join(self.folder, name))


@contextmanager
def _locked(folder: str, kind: int) -> Iterator[None]:
    """Some shared file systems have no such locks. A save is whole without one, so it goes ahead there."""
    with ExitStack() as opened:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            opened.callback(os.close, descriptor)
            fcntl.flock(descriptor, kind)
        yield


def holds_state(folder: str) -> bool:
    with _locked(folder, fcntl.LOCK_SH):
        return os.path.lexists(os.path.join(folder, INDEX))


def _listed_files(folder: str) -> dict[str, str]:
    with suppress(BadOption):
        files = _read_index(folder)[1]["files"]
        return {name: files[name] for name in filter(_FILE_NAME.fullmatch, files)}
    return {}


def _hash(state: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state).encode())


@contextmanager
def _reading(folder: str, name: str) -> Iterator[None]:
    try:
        yield
    except BadOption:
        raise
    except OSError as error:
        raise BadOption(f"cannot load {folder}: {name}: {error.strerror}. Nothing was changed.") from None
    except (ValueError, LookupError, TypeError):
        raise BadOption(f"cannot load {folder}: {name} is damaged. Nothing was changed.") from None


def _read_index(folder: str) -> tuple[int, Any]:
    with _reading(folder, INDEX), open(os.path.join(folder, INDEX), "rb") as file:
        index = json.load(file)
        if index["version"] > VERSION:
            raise BadOption(
                f"{folder} is in format {index['version']}, from a newer nbdist; run %pip install -U nbdist"
            )
        if _hash(index["state"]) != index["hash"]:
            raise ValueError
        return index["version"], index["state"]


def describe(folder: str) -> SavedState | version_1.Saved:
    """What the index says. Raises BadOption."""
    version, state = _read_index(folder)
    groups = tuple(GroupSpec(name, tuple(members), *rest) for name, members, *rest in state["groups"])
    places = {int(chunk, 16): Place(*place) for chunk, place in state["places"].items()}
    if version == 1:
        return version_1.decode(state, groups, places)
    return _decode(state, groups, places)


def read(folder: str) -> SavedState | version_1.Saved:
    """Raises BadOption unless every file is as it was written. It waits for a save that is under way."""
    with _locked(folder, fcntl.LOCK_SH):
        saved = describe(folder)
        for name, digest in saved.files.items():
            with _reading(folder, name):
                if not _FILE_NAME.fullmatch(name) or hash_of_file(os.path.join(folder, name)) != digest:
                    raise ValueError
    return saved


def hash_of_file(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while data := file.read(s.CHUNK):
            hasher.update(data)
    return hasher.hexdigest()


def _encode(saved: SavedState) -> dict[str, Any]:
    ranks = []
    for rank, records in enumerate(saved.ranks):
        ranks.append(
            {
                "variables": {name: _encode_record(name, record) for name, record in records.items()},
                "state_dicts": {name: _encode_region(region) for name, region in saved.state_dicts[rank].items()},
                "renamed": saved.renamed[rank],
                "dtensors": saved.dtensors[rank],
            }
        )
    derived = [(_encode_chunks(chunks), pieces) for chunks, pieces in saved.derived.items()]
    own_parts = {name: sorted(parts) for name, parts in saved.own_parts.items() if parts}
    return {
        "python": saved.python,
        "torch": saved.torch,
        "from_snapshot": saved.is_from_snapshot,
        "files": saved.files,
        "groups": saved.groups,
        "copies": sorted(saved.copies),
        "tensors": saved.tensors,
        "places": {f"{chunk:x}": place for chunk, place in saved.places.items()},
        "derived": derived,
        "spreads": {name: spread._asdict() for name, spread in saved.spreads.items()},
        "own_parts": own_parts,
        "lines": saved.lines,
        "ranks": ranks,
    }


def _decode(state: Mapping[str, Any], groups: tuple[GroupSpec, ...], places: dict[int, Place]) -> SavedState:
    saved = SavedState(
        ranks=[],
        copies=frozenset(state["copies"]),
        groups=groups,
        spreads={name: Spread(**fields) for name, fields in state["spreads"].items()},
        own_parts={},
        lines={name: SourceLine(*line) for name, line in state["lines"].items()},
        files=state["files"],
        places=places,
        python=state["python"],
        torch=state["torch"],
        is_from_snapshot=state.get("from_snapshot", False),
    )
    for name, parts in state["own_parts"].items():
        saved.own_parts[name] = set(_as_tuples(parts))
    for chunks, pieces in state["derived"]:
        saved.derived[_decode_chunks(chunks)] = [(name, Cutout(*_as_tuples(cutout))) for name, cutout in pieces]
    for name, (place, dtype, width, shape) in state["tensors"].items():
        saved.tensors[name] = SavedTensor(Place(*place), dtype, width, tuple(shape))
    for own in state["ranks"]:
        saved.ranks.append({name: _decode_record(fields) for name, fields in own["variables"].items()})
        saved.renamed.append(own["renamed"])
        saved.dtensors.append(own["dtensors"])
        saved.state_dicts.append({name: _decode_region(region) for name, region in own["state_dicts"].items()})
    return saved


def _as_tuples(value: Any) -> Any:
    if type(value) is list:
        return tuple(map(_as_tuples, value))
    return value


def _encode_region(region: s.Region) -> list[Any]:
    return [region.size, _encode_chunks(region.chunks), region.on_device]


def _encode_chunks(chunks: Iterable[int]) -> list[str]:
    return [f"{chunk:x}" for chunk in chunks]


def _decode_chunks(chunks: Iterable[str]) -> tuple[int, ...]:
    return tuple(int(chunk, 16) for chunk in chunks)


def _decode_region(fields: list[Any]) -> s.Region:
    size, chunks, on_device = fields
    return s.Region(size, _decode_chunks(chunks), on_device)


def _encode_record(name: str, record: s.VariableRecord) -> dict[str, object]:
    # A load needs the digests only to tell whether a class or function has been defined again.
    identity = {}
    if s.DEFINITION in record.traits:
        identity = {step: digest for (path, step), digest in record.digests.items() if path == name}
    return {
        "graph": _encode_region(record.graph),
        "regions": {path: _encode_region(region) for path, region in record.regions.items()},
        "needs": sorted(record.needs),
        "traits": sorted(record.traits),
        "unstored": record.unstored,
        "placed": sorted(record.paths(s.Use.PLACED)),
        "identity": [name, identity],
    }


def _decode_record(fields: Mapping[str, Any]) -> s.VariableRecord:
    name, identity = fields["identity"]
    return s.VariableRecord(
        graph=_decode_region(fields["graph"]),
        regions={path: _decode_region(region) for path, region in fields["regions"].items()},
        needs=frozenset(fields["needs"]),
        traits=frozenset(fields["traits"]),
        twins={},
        unstored=fields["unstored"],
        progress=0,
        digests={(name, step): digest for step, digest in identity.items()},
        ties={},
        uses={s.Use.PLACED: frozenset(fields["placed"])},
    )
