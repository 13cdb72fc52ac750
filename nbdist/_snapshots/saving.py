"""Writes the ranks' state to a folder, and brings it back onto any number of ranks."""

import os
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from .._base import text
from .._base.errors import BadOption, TransferError
from .._collectives.groups import merge_groups
from .._compat.torchrun import torch_version
from .._pool.pool import Died, Pool
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.spill import Parcel
from .._protocol.traffic import GroupSpec
from .._variables.ledger import Ledger, Origin, Slot
from .._variables.notebook_objects import Namespace
from . import folder as folders
from . import resizing, restoring
from .folder import Saved
from .points import RankState, survey_of
from .restoring import Choice, public


class Written(NamedTuple):
    saved: Saved
    states: list[RankState]
    notes: list[str]


def save(pool: Pool, ledger: Ledger, default: GroupSpec, folder: str, for_size: int | None = None) -> Written:
    """With `for_size`, only what this kernel needs to go on with so many ranks."""
    surveys = {rank: survey_of(own, labelled=True) for rank, own in enumerate(ledger.ranks)}
    if for_size is None:
        surveys = {rank: replace(one, names=one.names | one.copies) for rank, one in surveys.items()}
    manifests = dict(sorted(pool.ask_all(surveys).items()))
    for rank, manifest in manifests.items():
        ledger.note_edits(rank, m.Edits(manifest.edited, complete=False))
    states = [RankState.of(manifest, ledger.ranks[rank]) for rank, manifest in manifests.items()]
    written = {name for state in states for name in state.records if state.is_written(name)}
    copies = frozenset(name for state in states for name in state.records) - written - {s.PROCESS}
    groups = merge_groups(default, [one.groups for one in manifests.values()])[1:]
    saved = Saved([state.records for state in states], copies, groups, {}, {})
    if for_size is not None:
        resizing.fit(saved.ranks, copies)
    try:
        os.makedirs(folder, exist_ok=True)
        for rank, manifest in manifests.items():
            _write_rank(pool, rank, manifest, folder, saved)
        folders.write_index(folder, saved)
    except OSError as error:
        raise TransferError(f"cannot save to {folder}: {error.strerror}. What was there before is unchanged.") from None
    finally:
        folders.remove_unlisted(folder)
    refused = {name: why for one in states for name, why in one.refused.items() if why and one.is_written(name)}
    notes = [f"`{name}` is left out ({why})." for name, why in refused.items()]
    lost = {rank: public(ledger.lost_names(rank)) for rank in manifests}
    notes += [
        f"On {text.who(ranks)}, {text.names(names)} had been lost."
        for names, ranks in text.alike(lost).items()
        if names
    ]
    return Written(saved, states, notes)


def _write_rank(pool: Pool, rank: int, manifest: s.Manifest, folder: str, saved: Saved) -> None:
    """Only what no lower rank has written."""

    def is_new(region: s.Region) -> bool:
        return not all(chunk in saved.places for chunk in region.chunks)

    records = manifest.records
    tensors = [(label, records[name].regions[number]) for (name, number), label in manifest.labels.items()]
    files = {
        "safetensors": folders.tensors_head(pair for pair in tensors if is_new(pair[1])),
        "pickles": (b"", list(dict.fromkeys(filter(is_new, (record.pickle for record in records.values()))))),
    }
    for kind, (head, regions) in files.items():
        if not (parts := [part for region in regions for part in region.parts()]):
            continue
        if (parcel := pool.ask({rank: s.Export(head, [chunk for chunk, _ in parts])}).get(rank)) is None:
            raise Died
        if isinstance(parcel, m.Failure):
            pool.job.check()
            raise OSError(0, f"rank {rank} could not write its part to the temp folder ({parcel.message})")
        try:
            name, saved.files[name] = folders.add_file(folder, rank, kind, parcel.open()[0])
        finally:
            parcel.discard()
        offsets = accumulate((size for _, size in parts), initial=len(head))
        saved.places.update((chunk, s.Place(name, offset)) for (chunk, _), offset in zip(parts, offsets, strict=False))


class Loading:
    """Raises BadOption, before anything has changed, if the state does not fit."""

    def __init__(self, folder: str, saved: Saved, size: int, links: list[RankState] | None = None) -> None:
        """`links` tell which of the values are this notebook's."""
        self._folder, self._saved, self._size, self._links = folder, saved, size, links
        self._number = uuid.uuid4().int >> 80
        self._fit = None if size == len(saved.ranks) else resizing.fit(saved.ranks, saved.copies)
        records = [pair for own in saved.ranks for pair in own.items()]
        self.definitions = frozenset(() if links else (name for name, one in records if s.DEFINITION in one.traits))

    def groups(self, backend: str) -> tuple[GroupSpec, ...]:
        whole = tuple(range(len(self._saved.ranks)))
        return tuple(
            GroupSpec(
                s.loaded_name(spec.name, self._number),
                spec.members if self._fit is None else tuple(range(self._size)),
                spec.backend if spec.backend == "gloo" or "nccl" in backend else backend,
                spec.timeout,
            )
            for spec in self._saved.groups
            if self._fit is None or spec.members == whole
        )

    def choose(self, ledger: Ledger, namespace: Namespace) -> dict[int, Choice]:
        choices = {rank: self._choose(rank, ledger, namespace) for rank in range(self._size)}
        if self._saved.python != folders.PYTHON:
            compiled = {name for one in choices.values() for name in _opened(one) if s.CODE in one.records[name].traits}
            if compiled:
                raise BadOption(
                    f"{self._folder} was saved by Python {self._saved.python}, whose code in {text.names(compiled)} "
                    f"Python {folders.PYTHON} cannot run. Nothing was changed. Run the cells that define it, and load "
                    "again"
                )
        return choices

    def _choose(self, rank: int, ledger: Ledger, namespace: Namespace) -> Choice:
        saved, fit = self._saved, self._fit
        records = dict(saved.ranks[0 if fit else rank])
        names = (fit.carried if fit else set(records)) - {s.PROCESS}
        present = {name for name, slot in ledger.ranks[rank].slots.items() if not slot.hidden}
        # The notebook's own values stand, and so does code that has been defined again.
        if self._links is None:
            names -= (saved.copies & namespace.values.keys()) | (self.definitions & present)
        needed = restoring.with_needs(names, records)
        choice = Choice(
            {name: one for name, one in records.items() if name in needed}, order=tuple(records), saved=self._number
        )
        choice.bind = [name for name in records if name in names]
        for name in choice.bind:
            inert = not records[name].traits.isdisjoint({s.ATOM, s.IMPORT})
            choice.slots[name] = self._links[0].slots[name] if self._links else Slot(Origin.OWN, ledger.now, inert)
        choice.twins = self._links[0].twins if self._links else {}
        if fit:
            sharded = restoring.with_needs([name for name in needed if records[name].shards], records).intersection(
                *saved.ranks
            )
            choice.pieces = [{name: own[name] for name in sharded} for own in saved.ranks]
        is_new = rank >= len(saved.ranks)
        processes = {s.PROCESS: saved.ranks[0 if is_new else rank][s.PROCESS]}
        if is_new:
            processes[s.OTHERS] = saved.ranks[-1][s.PROCESS]
        choice.records |= processes
        choice.bind += processes
        return choice

    def restore(self, pool: Pool, ledger: Ledger, choices: Mapping[int, Choice], namespace: Namespace) -> list[str]:
        """Return what to tell the user. Raises TransferError if only a part could be loaded."""
        with ExitStack() as links:
            parcels = {name: self._link(name, pool.launcher.folder, links) for name in self._saved.files}
            for choice in choices.values():
                choice.places = {chunk: self._saved.places[chunk] for chunk in choice.chunks()}
                choice.parcels = {place.file: parcels[place.file] for place in choice.places.values()}
            failed = restoring.restore(pool, ledger, choices, namespace)
        if len(failed) < len(choices):
            raise Died
        lost = self._fit.lost if self._fit else frozenset()
        for rank in choices:
            for name in lost:
                ledger.set_slot(rank, name, Slot(Origin.LOST, ledger.now, hidden=True, resized=True), namespace)
                ledger.ranks[rank].to_hide.add(name)
        ledger.ahead |= {name for name in choices[0].slots if not ledger.is_copy(0, name)}
        if problems := restoring.failures(failed):
            raise TransferError(
                " ".join([*problems, f"The rest of {self._folder} was loaded. Mend the cause, and load again."])
            )
        lines = [f"{text.names(lost, 20)} belonged to single ranks, and must be assigned again."] * bool(lost)
        if self._saved.torch not in ("", torch_version()):
            lines.append(
                f"It was saved by torch {self._saved.torch}. Should a wrapped model not run under {torch_version()}, "
                "build it again, and take its weights from the folder's safetensors files."
            )
        return lines

    def _link(self, name: str, private: str, links: ExitStack) -> Parcel:
        """A cluster's node keeps its copy of a file for as long as the path exists."""
        source = os.path.join(self._folder, name)
        os.symlink(source, path := os.path.join(private, f"spill-{self._number}-{name}"))
        links.callback((parcel := Parcel((os.path.getsize(source),), path=path)).discard)
        return parcel


def _opened(choice: Choice) -> set[str]:
    """The records that are unpickled, as opposed to the definitions that one on the rank stands in for."""
    found = set(choice.bind)
    for name in reversed(choice.records):
        for need, inside in choice.records[name].needs.items() if name in found else ():
            found |= {need} if inside or s.DEFINITION not in choice.records[need].traits else set()
    return found
