"""The folder that `save` writes: version 1. docs/snapshots.md describes it.

Files are named after their contents, and the index is replaced last. So the folder is whole at every moment.
"""

import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import xxhash

from .._base.errors import BadOption
from .._compat.torchrun import torch_version
from .._protocol import snapshots as s
from .._protocol.traffic import GroupSpec

VERSION, INDEX = 1, "nbdist.json"
PYTHON = "{}.{}".format(*sys.version_info)
_OURS = re.compile(r"rank\d+-[0-9a-f]{8}\.(safetensors|pickles)|\.nbdist-.*")
_DTYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_DTYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}


class Saved(NamedTuple):
    ranks: list[dict[str, s.Record]]
    copies: frozenset[str]  # the names whose values were the notebook's
    groups: tuple[GroupSpec, ...]
    places: dict[int, s.Place]
    files: dict[str, str]  # with their hashes
    python: str = PYTHON
    torch: str = ""  # as it was read


def check_target(folder: str, force: bool) -> None:
    try:
        names = os.listdir(folder) if os.path.lexists(folder) else []
    except OSError as error:
        raise BadOption(f"cannot save to {folder}: {error.strerror}") from None
    if not force and not all(map(_OURS.fullmatch, names)):
        what = "holds saved state" if INDEX in names else "is not empty"
        raise BadOption(f"{folder} {what}; choose another folder, or add --force")


def tensors_head(tensors: Iterable[tuple[s.Label, s.Region]]) -> tuple[bytes, list[s.Region]]:
    """What comes before the data in a safetensors file, and the regions in their order there."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    regions, offset = [], 0
    for label, region in sorted(tensors, key=lambda pair: -_width(*pair)):  # the widest first, so that all are aligned
        dtype, shape = (_DTYPES[label.dtype], label.shape) if _width(label, region) else ("U8", (region.size,))
        name = label.name if label.name not in header else f"{label.name} ({len(header)})"
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, offset + region.size)}
        regions.append(region)
        offset += region.size
    head = json.dumps(header).encode()
    head += b" " * (-len(head) % 8)
    return len(head).to_bytes(8, "little") + head, regions


def _width(label: s.Label, region: s.Region) -> int:
    """The bytes of an element, or 0 if the format cannot say what the region is."""
    size = int(re.sub(r"_.*|\D", "", _DTYPES.get(label.dtype, "0")) or 8) // 8
    return size if region.size == size * math.prod(label.shape) else 0


@contextmanager
def _new_file(folder: str) -> Iterator[tuple[BinaryIO, str]]:
    descriptor, path = tempfile.mkstemp(dir=folder, prefix=".nbdist-")
    try:
        with open(descriptor, "wb") as file:
            yield file, path
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        os.unlink(path)
        raise


def add_file(folder: str, rank: int, kind: str, data: memoryview) -> tuple[str, str]:
    """Return its name and its hash."""
    digest = xxhash.xxh3_128_hexdigest(data)
    with _new_file(folder) as (file, path):
        file.write(data)
    os.replace(path, os.path.join(folder, name := f"rank{rank}-{digest[:8]}.{kind}"))
    return name, digest


def write_index(folder: str, saved: Saved) -> None:
    state = {
        "python": saved.python,
        "torch": torch_version(),
        "files": saved.files,
        "groups": saved.groups,
        "copies": sorted(saved.copies),
        "places": {f"{chunk:x}": place for chunk, place in saved.places.items()},
        "ranks": [{name: _encode(record) for name, record in records.items()} for records in saved.ranks],
    }
    with _new_file(folder) as (file, path):
        file.write(json.dumps({"version": VERSION, "hash": _hash(state), "state": state}).encode())
    os.replace(path, os.path.join(folder, INDEX))


def remove_unlisted(folder: str) -> None:
    """Of the files that `save` makes, those that the index does not name."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed = _parse(folder)["state"]["files"] if os.path.exists(os.path.join(folder, INDEX)) else ()
        for name in os.listdir(folder):
            if _OURS.fullmatch(name) and name not in listed:
                os.unlink(os.path.join(folder, name))


def _hash(state: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state).encode())


def _parse(folder: str) -> Any:
    with open(os.path.join(folder, INDEX), "rb") as file:
        return json.load(file)


def read(folder: str) -> Saved:
    """Raises BadOption unless every file is as it was written."""
    name = INDEX
    try:
        index = _parse(folder)
        if index["version"] > VERSION:
            raise BadOption(
                f"{folder} is in format {index['version']}, from a newer nbdist; run %pip install -U nbdist"
            )
        if _hash(state := index["state"]) != index["hash"]:
            raise ValueError
        for name, digest in state["files"].items():
            if not _OURS.fullmatch(name) or _hash_of_file(os.path.join(folder, name)) != digest:
                raise ValueError
    except BadOption:
        raise
    except OSError as error:
        raise BadOption(f"cannot load {folder}: {name}: {error.strerror}. Nothing was changed.") from None
    except (ValueError, LookupError, TypeError):
        raise BadOption(f"cannot load {folder}: {name} is damaged. Nothing was changed.") from None
    ranks = [{name: _decode(record) for name, record in records.items()} for records in state["ranks"]]
    groups = tuple(GroupSpec(name, tuple(members), *rest) for name, members, *rest in state["groups"])
    places = {int(chunk, 16): s.Place(*place) for chunk, place in state["places"].items()}
    return Saved(ranks, frozenset(state["copies"]), groups, places, state["files"], state["python"], state["torch"])


def _hash_of_file(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while data := file.read(s.CHUNK):
            hasher.update(data)
    return hasher.hexdigest()


def _encode(record: s.Record) -> dict[str, object]:
    regions = [
        (one.size, [f"{chunk:x}" for chunk in one.chunks], one.on_device) for one in (record.pickle, *record.regions)
    ]
    rest = {"shards": record.shards, "needs": record.needs, "traits": sorted(record.traits), "replica": record.replica}
    return {"regions": regions, **rest}


def _decode(fields: Mapping[str, Any]) -> s.Record:
    pickle, *regions = (
        s.Region(size, tuple(int(one, 16) for one in chunks), device) for size, chunks, device in fields["regions"]
    )
    shards = tuple(
        s.View(owner, region, offset, tuple(shape), tuple(strides))
        for owner, region, offset, shape, strides in fields["shards"]
    )
    return s.Record(
        pickle, tuple(regions), shards, fields["needs"], frozenset(fields["traits"]), tuple(fields["replica"]), {}
    )
