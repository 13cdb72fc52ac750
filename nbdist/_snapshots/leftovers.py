"""Turns a world's last snapshot into a saved folder when its kernel has gone.

The kernel may be killed at any moment. So after each snapshot that is worth it, it writes a `LastSnapshot` into the
world's temp folder. The supervisor, which outlives the kernel, calls `keep` for that before it removes the folder.
The result is the autosave folder, or else a *leftover*: a private folder that the next start names.
"""

import os
import pickle
import shlex
import shutil
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import xxhash

from .._base import private_folders
from .._compat.torchrun import torch_version
from .._launch.supervisor import LAST_SNAPSHOT
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Place
from .._protocol.traffic import GroupSpec
from .._variables import places
from . import folder as folders
from . import resizing, restoring
from .points import Point, RankState, chunks_of
from .stores import Store

KEPT_FOR = 3 * 24 * 3600  # seconds


class LastSnapshot(NamedTuple):
    ranks: list[dict[str, s.VariableRecord]]
    copies: frozenset[str]
    groups: tuple[GroupSpec, ...]
    places: dict[int, Place]
    torch: str
    targets: list[str]  # The first of these folders that can be written gets it.


def _home() -> str:
    return private_folders.path_of(tempfile.gettempdir(), "left")


def _prefix() -> str:
    """The leftovers of notebooks in this directory begin with this."""
    return xxhash.xxh32_hexdigest(os.fsencode(os.path.realpath("."))) + "-"


def announce(world_folder: str, point: Point, store: Store, autosave: str | None) -> None:
    """Say that this point is to be kept if the kernel goes. Raises OSError."""
    states = [point.ranks[rank] for rank in sorted(point.ranks)]
    ranks = list(map(_records_for_folder, states))
    names = {name for records in ranks for name in records}
    written: set[str] = set()
    for state in states:
        written.update(filter(state.is_written, names))
    chunks = chunks_of(record for records in ranks for record in records.values())
    leftover = os.path.join(_home(), _prefix() + os.path.basename(world_folder).removeprefix("nbdist-"))
    snapshot = LastSnapshot(
        ranks=ranks,
        copies=frozenset(names - written - {s.PROCESS}),
        groups=point.groups[1:],
        places={chunk: store.places[chunk] for chunk in chunks},
        torch=torch_version(),
        targets=[autosave, leftover] if autosave else [leftover],
    )
    path = os.path.join(world_folder, LAST_SNAPSHOT)
    with open(f"{path}.new", "wb") as file:
        pickle.dump(snapshot, file)
    os.replace(file.name, path)


def _records_for_folder(state: RankState) -> dict[str, s.VariableRecord]:
    """As in any saved folder, the settings and the notebook's patches are left out."""
    records = state.all_records()
    chosen = [name for name in records if name != s.SETTINGS and not name.startswith(places.PREFIX)]
    held = restoring.with_needs(chosen, records)
    return {name: record for name, record in records.items() if name in held}


def withdraw(world_folder: str) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(world_folder, LAST_SNAPSHOT))


def keep(world_folder: str) -> None:
    """Write the snapshot that was announced. Raises OSError if there is none."""
    with open(os.path.join(world_folder, LAST_SNAPSHOT), "rb") as file:
        snapshot: LastSnapshot = pickle.load(file)
    for target in snapshot.targets:
        with suppress(OSError):
            if target == snapshot.targets[-1]:
                private_folders.make(os.path.dirname(target))
            _write(snapshot, os.path.join(world_folder, "snapshots"), target)
            return


def _write(snapshot: LastSnapshot, store: str, target: str) -> None:
    writer = folders.FolderWriter(target, known={})
    try:
        writer.begin()
        names = {}
        for old in {place.file for place in snapshot.places.values()}:
            path = writer.adopt_file(os.path.join(store, old))
            names[old] = writer.keep(path, "chunks", "objects", folders.hash_of_file(path))
        own_parts = resizing.own_parts(snapshot.ranks, snapshot.copies)
        saved = folders.SavedState(
            ranks=snapshot.ranks,
            copies=snapshot.copies,
            groups=snapshot.groups,
            spreads=resizing.spreads(snapshot.ranks, own_parts, snapshot.copies, set()),
            own_parts=own_parts,
            lines={},
            files=writer.files,
            places={chunk: Place(names[place.file], place.offset) for chunk, place in snapshot.places.items()},
            renamed=[{} for _ in snapshot.ranks],
            dtensors=[{} for _ in snapshot.ranks],
            state_dicts=[{} for _ in snapshot.ranks],
            is_from_snapshot=True,
            torch=snapshot.torch,
        )
        writer.commit(saved)
    finally:
        writer.abandon()


def is_leftover(folder: str) -> bool:
    return os.path.dirname(folder) == _home()


def review(but: str = "") -> list[str]:
    """As a world starts, delete the old leftovers. Return a note for each that belongs to this directory.

    `but` is a folder that is about to be loaded, and is left alone.
    """
    if not private_folders.is_private(_home()):
        return []
    notes = []
    for entry in sorted(os.scandir(_home()), key=lambda entry: entry.name):
        if entry.path == but:
            continue
        with suppress(OSError):  # Another start may be deleting it.
            left_at = entry.stat().st_mtime
            if time.time() - left_at > KEPT_FOR:
                shutil.rmtree(entry.path)
            elif entry.name.startswith(_prefix()) and folders.holds_state(entry.path):
                when = time.strftime("%A at %H:%M", time.localtime(left_at))
                notes.append(
                    f"A kernel in this directory ended on {when} with work that was never saved. Its last snapshot "
                    f"is kept for three days. To get it, run `%distributed load {shlex.quote(entry.path)}`."
                )
    return notes
