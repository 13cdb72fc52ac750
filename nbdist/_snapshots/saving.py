"""Writes the ranks' state to a folder."""

import logging
import shlex
from collections.abc import Collection, Mapping, Sequence

from .._base import text
from .._base.errors import BadOption, TransferError
from .._collectives.groups import merge_groups
from .._pool.pool import Pool
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Place
from .._protocol.traffic import GroupSpec
from .._variables import notebook_code
from .._variables.ledger import Ledger
from . import file_pieces, made_from_rank, resizing, restoring, tensor_file
from . import folder as folders
from .file_writing import FileWriting, PlannedFile
from .folder import FolderWriter, SavedState
from .points import survey_of
from .restoring import public
from .whole_tensors import Whole

_log = logging.getLogger(__name__)


class Saving:
    """Surveys the ranks at once. What they hold can then be checked, before `write` puts it into a folder."""

    def __init__(
        self,
        pool: Pool,
        ledger: Ledger,
        default: GroupSpec,
        cells: Sequence[tuple[str, str]],
        changed_in_place: Collection[str],
        *,
        for_resize: bool = False,
        in_cell: Collection[int] = (),
    ) -> None:
        """`cells` are those that have run on the ranks, each with its label.

        With `for_resize`, the notebook's values are left out, and the ranks' settings are kept. A user's folder never
        gets the settings, since they may hold secrets. The ranks `in_cell` wait in a pause of their cell.
        """
        self._pool = pool
        self._ledger = ledger
        surveys = {
            rank: survey_of(own, with_copies=not for_resize, rehearse=True, in_cell=rank in in_cell)
            for rank, own in enumerate(ledger.ranks)
        }
        manifests = pool.ask_all(surveys)
        self.states = list(restoring.states_of(manifests, ledger, in_cell=bool(in_cell)).values())
        ranks = [dict(state.records) for state in self.states]
        if not for_resize:
            for records in ranks:
                del records[s.SETTINGS]
        names = {name for records in ranks for name in records}
        written: set[str] = set()
        for state in self.states:
            written.update(filter(state.is_written, names))
        copies = frozenset(names - written - {s.PROCESS, s.SETTINGS})
        self.models: set[str] = set()
        for records in ranks:
            self.models |= {name for name in records if resizing.has_weights(name, records)}
        found = made_from_rank.find(notebook_code.sources(), cells, self.models)
        self.looped = found.looped
        lines = {name: line for name, line in found.lines.items() if _variable_of(name) in written}
        own_parts = resizing.own_parts(ranks, copies)
        self.saved = SavedState(
            ranks=ranks,
            copies=copies,
            groups=merge_groups(default, [manifest.groups for manifest in manifests.values()])[1:],
            spreads=resizing.spreads(ranks, own_parts, copies, lines.keys() - set(changed_in_place)),
            own_parts=own_parts,
            lines=lines,
        )

    @property
    def has_variables(self) -> bool:
        return bool(restoring.public(self.saved.spreads))

    def check_replacing(self, folder: str) -> None:
        """Raises BadOption if the folder holds a better checkpoint than these ranks could give."""
        try:
            earlier = folders.describe(folder)
        except BadOption:
            return
        if isinstance(earlier, SavedState):
            models = {name for name, spread in earlier.spreads.items() if spread.has_weights}
        else:
            models = earlier.models()
        lost = {name for rank in range(len(self.states)) for name in self._ledger.lost_names(rank)}
        if lacking := public(models & lost):
            cause = f"some ranks have lost {text.names(lacking)}"
        elif models and not self.models:
            cause = f"the ranks have no weights to put in the place of {text.names(models)}"
        elif _has_tensors(earlier.ranks) and not _has_tensors(self.saved.ranks):
            cause = "the ranks have no tensors to put in the place of those"
        else:
            return
        raise BadOption(
            f"{folder} holds a checkpoint, and {cause}. Nothing was changed. To replace it anyway, delete the folder "
            f"first. To keep both, run %distributed save {shlex.quote(folders.free_name(folder))}"
        )

    def write(self, folder: str, known: folders.KnownFiles | None = None) -> list[str]:
        """Write the state, replacing what the folder held only once all is there. Return what to tell the user.

        With `known`, each large tensor gets a file of its own, and the files that the folder has already are left.
        """
        saved = self.saved
        _log.debug("Saving %s ranks to %s.", len(saved.ranks), folder)
        listings = self._pool.ask_all(dict.fromkeys(range(len(saved.ranks)), s.ListTensors()))
        tensors = [listings[rank] for rank in range(len(saved.ranks))]
        saved.dtensors = [own.dtensors for own in tensors]
        saved.state_dicts = [own.state_dicts for own in tensors]
        writer = FolderWriter(folder, known)
        try:
            writer.begin()
            regions = [{*self._regions(rank), *_of_shards(own)} for rank, own in enumerate(tensors)]
            writing = FileWriting(self._pool, writer, regions)
            tensor_file.write(writing, [own.shards for own in tensors], saved)
            self._write_objects(writing)
            saved.files = writer.files
            writer.commit(saved)
            _log.debug("Saved %s tensors in %s files to %s.", len(saved.tensors), len(saved.files), folder)
        except OSError as error:
            raise TransferError(
                f"cannot save to {folder}: {error.strerror}. What was there before is unchanged."
            ) from None
        finally:
            writer.abandon()
        return self._notes({name: reason for own in tensors for name, reason in own.failures.items()})

    def _regions(self, rank: int) -> list[s.Region]:
        """Return the regions that a load of this rank's variables or state dicts reads."""
        return [*restoring.regions_of(self.saved.ranks[rank].values()), *self.saved.state_dicts[rank].values()]

    def _write_objects(self, writing: FileWriting) -> None:
        """Write a file for each rank, with those of its bytes that neither the tensors nor a lower rank's file have."""
        saved = self.saved
        planned: set[int] = set()
        files = []
        for rank in range(len(saved.ranks)):
            wholes = []
            for region in self._regions(rank):
                if not tensor_file.has_region(saved, region) and not planned.issuperset(region.chunks):
                    planned.update(region.chunks)
                    wholes.append(Whole("", {rank: file_pieces.as_bytes(region)}))
            files += [PlannedFile(f"rank{rank}", "objects", b"", own) for own in writing.divide(wholes)]
        for file, name in zip(files, writing.write(files), strict=True):
            for whole, offset in zip(file.wholes, file.offsets(), strict=False):
                saved.note_stretch(whole.first.region, Place(name, offset))

    def _notes(self, failures: Mapping[str, str]) -> list[str]:
        notes = []
        unstored: dict[str, str] = {}
        for state in self.states:
            for name, record in state.records.items():
                if state.is_written(name):
                    unstored |= record.unstored
        if parts := restoring.described(unstored):
            notes.append(f"That leaves out {parts}.")
        for name, reason in failures.items():
            notes.append(f"`{name}` has no state dict in the folder, so `--into` cannot load it ({reason}).")
        lost = {rank: public(self._ledger.lost_names(rank)) for rank in range(len(self.states))}
        for names, ranks in text.alike(lost).items():
            if names:
                notes.append(f"On {text.who(ranks)}, {text.names(names)} had been lost.")
        return notes


def _of_shards(tensors: s.Tensors) -> list[s.Region]:
    return [shard.region for shard in tensors.shards.values()]


def _variable_of(target: str) -> str:
    return target.partition(".")[0].partition("[")[0]


def _has_tensors(ranks: Sequence[Mapping[str, object]]) -> bool:
    return any(getattr(record, "regions", None) for records in ranks for record in records.values())
