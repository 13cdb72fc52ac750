"""Loads a saved folder of version 1. Its variables are unpickled anew, since it has no graph to refill them from."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from .._base import text
from .._compat.torchrun import torch_version
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Sources
from .._variables.ledger import Ledger
from .._variables.notebook_objects import Namespace
from . import restoring, undo, version_1
from .loading import Loading
from .points import RankState
from .restoring import public


class Version1(Loading):
    def __init__(self, folder: str, saved: version_1.Saved, size: int) -> None:
        super().__init__(folder, saved.files, saved.groups, len(saved.ranks), size)
        self._saved = saved
        self._names = {name for records in saved.ranks for name in records} - {s.PROCESS}
        self._carried = self._names if size == self.old_size else version_1.carried(saved)
        records = (pair for own in saved.ranks for pair in own.items())
        self._definitions = {name for name, record in records if s.DEFINITION in record.traits}

    def wanted_from_notebook(self, namespace: Namespace) -> set[str]:
        return self._definitions & namespace.values.keys()

    def restore(self, pool: Pool, ledger: Ledger, namespace: Namespace) -> list[str]:
        now = restoring.survey(pool, ledger, range(self.size), with_copies=True)
        with self.offered_files(pool) as offers:
            requests = {rank: self._request(rank, now[rank], namespace, offers[rank]) for rank in now}
            answers = pool.ask(requests)
        outcomes = {}
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                answer = s.Restored(dict.fromkeys(requests[rank].bind, f"{answer.kind}: {answer.message}"))
            outcomes[rank] = answer
            self._enter(ledger, rank, requests[rank], answer, namespace)
        undo.require_complete(outcomes, len(requests))
        return self._notes(now[0], requests[0].bind)

    def _request(self, rank: int, now: RankState, namespace: Namespace, offer: Sources) -> s.RestoreVersion1:
        saved = self._saved
        is_resized = self.size != self.old_size
        records = saved.ranks[0 if is_resized else rank]
        # The notebook's own values stand, unless a loaded one holds them. So does code that has been defined again.
        bound = (self._carried & records.keys()) - (saved.copies & namespace.values.keys())
        bound |= restoring.with_needs(bound, records) & saved.copies
        bound -= self._definitions & now.records.keys()
        self.refuse_other_python(saved.python, [name for name in _opened(bound, records) if _is_code(records[name])])
        needed = restoring.with_needs(bound, records)
        is_added = rank >= self.old_size
        sent = {name: record for name, record in records.items() if name in needed}
        sent[s.PROCESS] = saved.ranks[0 if is_added else rank][s.PROCESS]
        if is_added:
            sent[version_1.OTHER_PROCESS] = saved.ranks[-1][s.PROCESS]
        bind = tuple(name for name in records if name in bound)
        return s.RestoreVersion1(
            records=sent,
            bind=bind,
            sources=replace(offer, places=saved.places),
            groups=self._group_names,
            pieces=saved.ranks if is_resized else [],
        )

    def _enter(
        self, ledger: Ledger, rank: int, request: s.RestoreVersion1, outcome: s.Restored, namespace: Namespace
    ) -> None:
        for name in set(request.bind) - outcome.failed.keys():
            is_inert = bool(request.records[name].traits & {s.ATOM, s.IMPORT})
            ledger.note_loaded(rank, name, namespace, inert=is_inert)
        self.mark_lost(ledger, rank, self._names - self._carried - self._saved.copies, namespace)
        ledger.recheck_all(rank)

    def _notes(self, before: RankState, bound: Collection[str]) -> list[str]:
        notes = []
        if lost := public(self._names - self._carried - self._saved.copies - before.records.keys()):
            notes.append(f"Each rank had its own {text.names(lost, 20)}, which must be assigned again.")
        replaced = {name for name in before.records.keys() & bound if before.records[name].paths(s.Use.WEIGHT)}
        if stranded := public(restoring.with_holders(replaced, before.records) - set(bound)):
            notes.append(f"Make {text.names(stranded)} again: it holds weights that the load has replaced.")
        if self._saved.torch != torch_version():
            notes.append(
                f"It was saved by torch {self._saved.torch}. Should a wrapped model not run under {torch_version()}, "
                "build it again, and take its weights from the folder's safetensors files."
            )
        return notes


def _is_code(record: version_1.PickledVariable) -> bool:
    return s.CODE in record.traits


def _opened(bound: set[str], records: Mapping[str, version_1.PickledVariable]) -> set[str]:
    """The records that are unpickled, as opposed to the definitions that one on the rank stands in for."""
    found = set(bound)
    for name in reversed(list(records)):
        if name in found:
            for need, is_inside in records[name].needs.items():
                if is_inside or s.DEFINITION not in records[need].traits:
                    found.add(need)
    return found
