"""Brings a saved folder's variables back, onto any number of ranks, or only its state dicts into the present ones."""

import os
import shlex
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import xxhash

from .._base import text
from .._base.errors import BadOption
from .._compat.torchrun import torch_version
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.saved_files import FileIdentity, IdentifyFiles
from .._protocol.spill import Parcel
from .._protocol.stored_bytes import Sources
from .._protocol.traffic import GroupSpec
from .._variables import parts
from .._variables.ledger import Ledger
from .._variables.notebook_objects import Namespace
from . import folder as folders
from . import graph, resizing, restoring, undo
from .folder import SavedState
from .points import RankState
from .resizing import Fate
from .restoring import RestoreOrder, public

_IDENTITY = (graph.FRAME, ".__defaults__", ".__kwdefaults__", ".source")  # the parts that a new definition changes


class Loading:
    """What all kinds of load share. Each raises BadOption, before anything changes, if the state does not fit."""

    def __init__(
        self, folder: str, files: Iterable[str], groups: Sequence[GroupSpec], old_size: int, size: int
    ) -> None:
        self.folder = folder
        self.old_size = old_size
        self.size = size
        self._files = list(files)
        self._saved_groups = groups
        self._group_names: dict[str, str] = {}
        self._era = uuid.uuid4().int >> 80

    def wanted_from_notebook(self, namespace: Namespace) -> set[str]:
        """The notebook's values that the ranks must be sent first."""
        raise NotImplementedError

    def restore(self, pool: Pool, ledger: Ledger, namespace: Namespace) -> list[str]:
        """Return what to tell the user. Raises `undo.Incomplete`."""
        raise NotImplementedError

    def advice(self) -> str:
        """What to try if it fails."""
        return ""

    def missing_groups(self, present: Collection[GroupSpec], backend: str) -> tuple[GroupSpec, ...]:
        """Return the saved process groups that must be made, and note the name that each has in this world.

        A present group stands for a saved one if it has the same name and members. On another number of ranks, only
        the groups that spanned the whole world are kept.
        """
        known = {(spec.name, spec.members) for spec in present}
        missing = []
        for spec in self._saved_groups:
            if self.size != self.old_size and spec.members != tuple(range(self.old_size)):
                continue
            members = spec.members if self.size == self.old_size else tuple(range(self.size))
            if (spec.name, members) in known:
                continue
            name = f"{spec.name}-{xxhash.xxh32_hexdigest(f'{spec.name} {len(self._saved_groups)}'.encode())}"
            if any(other == name for other, _ in known) and (name, members) not in known:
                name = f"{spec.name}-{self._era}"
            self._group_names[spec.name] = name
            if (name, members) not in known:
                own_backend = spec.backend if spec.backend == "gloo" or "nccl" in backend else backend
                missing.append(GroupSpec(name, members, own_backend, spec.timeout))
        return tuple(missing)

    @contextmanager
    def offered_files(self, pool: Pool) -> Iterator[dict[int, Sources]]:
        """Say for each rank where the folder's files are. It reads those that it sees, and is sent the others.

        To see a file, it must find the very one that the notebook has checked. Another at that path may be damaged.
        """
        paths = {name: os.path.join(self.folder, name) for name in self._files}
        identities = {name: FileIdentity.of(path) for name, path in paths.items()}
        found = pool.ask_all(dict.fromkeys(range(self.size), IdentifyFiles(list(paths.values()))))
        offers = {rank: Sources(era=self._era) for rank in found}
        with ExitStack() as links:
            for name, path in paths.items():
                # A node keeps its copy of a file for as long as the path exists, so the real path would not do.
                link = os.path.join(pool.launcher.folder, f"spill-{self._era}-{name}")
                os.symlink(path, link)
                parcel = Parcel((identities[name].size,), path=link)
                links.callback(parcel.discard)
                for rank, offer in offers.items():
                    if found[rank].get(path) == identities[name]:
                        offer.paths[name] = path
                    else:
                        offer.parcels[name] = parcel
            yield offers

    def mark_lost(self, ledger: Ledger, rank: int, names: Iterable[str], namespace: Namespace) -> None:
        """Mark variables that did not fit this number of ranks as lost, unless the rank has made its own already."""
        for name in names:
            if not ledger.has_written(rank, name):
                ledger.mark_lost(rank, name, namespace, resized=True)

    def refuse_other_python(self, python: str, compiled: Collection[str]) -> None:
        if python != folders.PYTHON and compiled:
            raise BadOption(
                f"{self.folder} was saved by Python {python}, whose code in {text.names(compiled)} Python "
                f"{folders.PYTHON} cannot run. Nothing was changed. Run the cells that define it, and load again. "
                f"{self.advice()}".strip()
            )


def into_line(folder: str, saved: SavedState) -> str:
    """Return the command that loads the folder's models and optimizers with `--into`."""
    names = {name for name, spread in saved.spreads.items() if spread.has_weights}
    if saved.state_dicts:
        stateful = {expression for own in saved.state_dicts for expression in own}
        nested = {expression for expression in stateful if _variable(expression) in names - stateful}
        names = (names & stateful) | nested
    return f"%distributed load {shlex.quote(folder)} --into {shlex.quote(','.join(sorted(names)))}"


def _variable(expression: str) -> str:
    return expression.partition(".")[0].partition("[")[0]


def fates(saved: SavedState) -> dict[str, Fate]:
    return {name: resizing.fate(spread, len(saved.ranks)) for name, spread in saved.spreads.items()}


def misfit(saved: SavedState) -> str | None:
    """Why the variables cannot go to another number of ranks."""
    if not (names := resizing.with_fate(fates(saved), Fate.MISFIT)):
        return None
    return (
        f"the weights in {text.names(names)} fit only {text.count(len(saved.ranks), 'rank')}: they differ by rank, "
        "are split by FSDP1 or ZeRO, or are on a mesh or group that is not the whole world. Nothing was changed."
    )


def pending(saved: SavedState) -> str | None:
    if not (names := resizing.with_fate(fates(saved), Fate.PENDING)):
        return None
    return f"{text.names(names)} holds gradients that differ by rank, as after `no_sync`. Nothing was changed."


def _refuse_if_from_snapshot(folder: str, saved: SavedState) -> None:
    if saved.is_from_snapshot:
        steps = [f"%distributed start -n {len(saved.ranks)}", f"%distributed load {shlex.quote(folder)}"]
        cause = (
            f"{folder} was made from a snapshot as its kernel ended, so it loads only as a whole, onto "
            f"{text.count(len(saved.ranks), 'rank')}. Nothing was changed. A save from there has no such limit:"
        )
        raise BadOption("\n  ".join([cause, *steps]))


class LoadingVariables(Loading):
    """A plain load, or the second half of a resize."""

    def __init__(self, folder: str, saved: SavedState, size: int, links: Sequence[RankState] = ()) -> None:
        """`links` are the old ranks' states in a resize, which tell which of the values are this notebook's."""
        super().__init__(folder, saved.files, saved.groups, len(saved.ranks), size)
        self._saved = saved
        self._links = links
        self._fates = dict.fromkeys(saved.spreads, Fate.STAYS)
        if size != self.old_size:
            _refuse_if_from_snapshot(folder, saved)
            self._fates = fates(saved)
            self._refuse(misfit(saved) or pending(saved))
        self._check_torch()

    def _check_torch(self) -> None:
        saved = self._saved
        fsdp: set[str] = set()
        for records in saved.ranks:
            fsdp |= {name for name, record in records.items() if s.FSDP in record.traits}
        if fsdp and saved.torch.split(".")[:2] != torch_version().split(".")[:2]:
            self._refuse(
                f"{text.names(fsdp)} holds FSDP's private state from torch {saved.torch}, which torch "
                f"{torch_version()} cannot go on from. Nothing was changed."
            )

    def _refuse(self, cause: str | None) -> None:
        if cause is not None:
            raise BadOption(f"{cause} {self.advice()}")

    def advice(self) -> str:
        has_weights = any(spread.has_weights for spread in self._saved.spreads.values())
        if self._links or self._saved.is_from_snapshot or not has_weights:
            return ""
        return (
            f"To get the weights, run the cells that build the model, and then: {into_line(self.folder, self._saved)}"
        )

    def wanted_from_notebook(self, namespace: Namespace) -> set[str]:
        """The notebook's values stand for the saved copies of them, and its code for the saved code."""
        records = [pair for own in self._saved.ranks for pair in own.items()]
        if self._links:
            read = {name for _, record in records for name in record.reads}
            return (read & namespace.values.keys()) - self._saved.spreads.keys()
        definitions = {name for name, record in records if s.DEFINITION in record.traits}
        return (definitions | self._saved.copies) & namespace.values.keys()

    def restore(self, pool: Pool, ledger: Ledger, namespace: Namespace) -> list[str]:
        now = restoring.survey(pool, ledger, range(self.size), with_copies=True)
        orders = {rank: self._order(rank, now[rank], ledger, namespace) for rank in now}
        outcomes = self._send(pool, ledger, orders, now, namespace)
        notes = restoring.placeholders(outcomes)
        differing = public(name for outcome in outcomes.values() for name in outcome.differing) & self._saved.copies
        if differing:
            notes.append(
                f"The notebook's {text.names(differing)} stays, and is not what was saved. For the saved one, run: "
                f"%distributed load {shlex.quote(self.folder)} --into {','.join(sorted(differing))}"
            )
        if self.size == self.old_size:
            return notes
        return [*notes, *self._account_for_size(ledger, now, namespace)]

    def _send(
        self,
        pool: Pool,
        ledger: Ledger,
        orders: dict[int, RestoreOrder],
        now: Mapping[int, RankState],
        namespace: Namespace,
    ) -> dict[int, s.Restored]:
        with self.offered_files(pool) as offers:
            for rank, order in orders.items():
                request = order.request
                regions = restoring.regions_of(request.records.values())
                request.sources = self._sources(rank, regions, offers[rank], request.recut)
            outcomes = restoring.restore(pool, ledger, orders, namespace)
        undo.require_complete(outcomes, len(orders))
        self._note_edits(pool, ledger, now)
        for rank, order in orders.items():
            ledger.stale.changed |= {name for name in order.slots if not ledger.is_copy(rank, name)}
        stranded = public(name for outcome in outcomes.values() for name in outcome.stranded)
        if stranded:
            pool.job.note(f"Make {text.names(stranded)} again: it holds weights that the load has replaced.")
        return outcomes

    def _note_edits(self, pool: Pool, ledger: Ledger, before: Mapping[int, RankState]) -> None:
        """Loading in place may have changed objects that came from the notebook."""
        requests = {rank: m.Compare(frozenset(state.twins)) for rank, state in before.items() if state.twins}
        for rank, answer in pool.ask_all(requests).items():
            ledger.note_edits(rank, m.Edits(answer.changed, complete=False))
            ledger.note_dropped(rank, answer.dropped)

    def _source_rank(self, rank: int) -> int:
        return rank if rank < self.old_size else 0

    def _records_for(self, rank: int) -> dict[str, s.VariableRecord]:
        """A healed rank may not have read some of the notebook's values again. Another rank's copy is as good."""
        records = dict(self._saved.ranks[self._source_rank(rank)])
        for others in self._saved.ranks:
            for name in (self._saved.copies & others.keys()) - records.keys():
                if restoring.with_needs([name], others) <= self._saved.copies and not self._links:
                    records |= {need: others[need] for need in restoring.with_needs([name], others) - records.keys()}
        return records

    def _order(self, rank: int, now: RankState, ledger: Ledger, namespace: Namespace) -> RestoreOrder:
        records = self._records_for(rank)
        standing = {name for name in records.keys() & now.records.keys() if self._stands(name, records[name], now)}
        bound = {name for name in records.keys() - standing if self._reaches(name, rank)}
        if not self._links:  # a value that the notebook could not send still stands
            bound -= (self._saved.copies & namespace.values.keys()) - now.records.keys()
        return self._order_of(rank, records, bound, standing, ledger)

    def _order_of(
        self, rank: int, records: Mapping[str, s.VariableRecord], bound: set[str], standing: set[str], ledger: Ledger
    ) -> RestoreOrder:
        """Make the order that assigns the `bound` variables. The rank's own values are used for the `standing` ones."""
        opened = restoring.with_needs(bound, records, but=standing) - standing
        self.refuse_other_python(self._saved.python, {name for name in opened if s.CODE in records[name].traits})
        needed = restoring.with_needs(bound | standing, records)
        bind = tuple(name for name in records if name in bound)
        request = s.Restore(
            records={name: record for name, record in records.items() if name in needed},
            bind=bind,
            sources=Sources(),
            order=tuple(records),
            standing=frozenset(standing),
            groups=self._group_names,
            from_folder=True,
        )
        if self.size != self.old_size:
            request.recut = self._saved.dtensors[self._source_rank(rank)]
        if rank >= self.old_size:
            request.spared = frozenset(part for name in needed for part in self._saved.own_parts.get(name, ()))
            request.reseed = self._reseeded()
        variables = bound - {s.PROCESS, s.SETTINGS}
        if self._links:
            link = self._links[self._source_rank(rank)]
            return RestoreOrder(request, {name: link.slots[name] for name in variables}, link.twins)
        inert = {name for name in variables if records[name].traits & {s.ATOM, s.IMPORT}}
        return RestoreOrder(request, {name: ledger.own_slot(inert=name in inert) for name in variables})

    def _stands(self, name: str, record: s.VariableRecord, now: RankState) -> bool:
        """Whether the rank's present value is kept in place of the saved one."""
        if name in (s.PROCESS, s.SETTINGS):
            return False
        if s.DEFINITION in record.traits:
            present = now.records[name].digests
            is_same = all(record.digests.get((name, step)) == present.get((name, step)) for step in _IDENTITY)
            return not is_same or (name in self._saved.copies and not now.is_written(name))
        if name in self._saved.copies:
            return not now.is_written(name)
        if self.size == self.old_size:
            return False
        spread = self._saved.spreads[name]
        return self._fates[name] is Fate.DROPPED or (spread.is_made_from_rank and not spread.has_weights)

    def _reaches(self, name: str, rank: int) -> bool:
        """Whether this rank gets the variable, which on another number of ranks not all do."""
        fate = self._fates.get(name, Fate.CARRIED)
        return fate is Fate.CARRIED or (fate is Fate.STAYS and rank < self.old_size)

    def _reseeded(self) -> frozenset[str]:
        """Return the random generators that an added rank seeds anew: those that differed between the old ranks.

        One that was in the same state on all of several ranks was meant to be, as for tensor parallelism.
        """
        if self.old_size == 1:
            return frozenset({"python", "numpy", "cpu", "cuda", "mps"})
        return frozenset(step[1:-1] for _, step in self._saved.own_parts.get(s.PROCESS, ()))

    def _sources(self, rank: int, regions: Iterable[s.Region], offer: Sources, named: Any) -> Sources:
        """With `named`, the rank can also read whole tensors by their names."""
        saved = self._saved
        sources = Sources(paths=offer.paths, era=offer.era)
        for region in regions:
            if region.chunks in saved.derived:
                pieces = saved.derived[region.chunks]
                sources.derived[region.chunks] = [(saved.tensors[name], cutout) for name, cutout in pieces]
            else:
                sources.places |= {chunk: saved.places[chunk] for chunk in region.chunks}
        if named:
            renamed = saved.renamed[self._source_rank(rank)]
            sources.tensors = saved.tensors | {name: saved.tensors[other] for name, other in renamed.items()}
        files = {place.file for place in sources.places.values()}
        if sources.derived or sources.tensors:
            files |= {tensor.place.file for tensor in saved.tensors.values()}
        sources.parcels = {name: parcel for name, parcel in offer.parcels.items() if name in files}
        return sources

    def _account_for_size(self, ledger: Ledger, before: Mapping[int, RankState], namespace: Namespace) -> list[str]:
        saved = self._saved
        for rank in range(self.size):
            expected = [name for name, spread in saved.spreads.items() if spread.on_all_ranks]
            self.mark_lost(ledger, rank, [name for name in expected if not self._reaches(name, rank)], namespace)
        # The user need not be told of what the cells have already made again for this number of ranks.
        remade = set(saved.spreads)
        for state in before.values():
            remade = set(filter(state.is_written, remade))
        models = {name for name, spread in saved.spreads.items() if spread.has_weights}
        lines = {name: line for name, line in saved.lines.items() if _variable(name) not in remade}
        unmade = {name: fate for name, fate in self._fates.items() if name not in remade}
        return [
            *resizing.notes(unmade, saved.own_parts, lines, self.old_size, self.size),
            *resizing.lines_to_rerun(lines, models),
        ]


class LoadingInto(LoadingVariables):
    """`load --into`. A variable that has no state dict, such as a step counter, gets its saved value."""

    def __init__(self, folder: str, saved: SavedState, size: int, targets: Sequence[str]) -> None:
        _refuse_if_from_snapshot(folder, saved)
        Loading.__init__(self, folder, saved.files, (), len(saved.ranks), size)
        self._saved = saved
        self._links = ()
        known = {parts.canonical(expression): expression for own in saved.state_dicts for expression in own}
        self._stateful = [known[target] for target in map(parts.canonical, targets) if target in known]
        self._plain = {target for target in targets if parts.canonical(target) not in known}
        if unknown := self._plain - saved.spreads.keys():
            offered = text.names(set(known.values()) or public(saved.spreads), 20) or "no variables"
            raise BadOption(f"{folder} has no {text.names(unknown)}. Nothing was changed. It has {offered}")
        wrapped = {name for name in self._plain if saved.spreads[name].has_weights}
        if wrapped:
            raise BadOption(
                f"{text.names(wrapped)} has no state dict of its own. Nothing was changed. For the models and "
                f"optimizers in the folder, run: {into_line(folder, saved)}"
            )

    def advice(self) -> str:
        return ""

    def wanted_from_notebook(self, namespace: Namespace) -> set[str]:
        needed = {need for own in self._saved.ranks for need in restoring.with_needs(self._plain & own.keys(), own)}
        return (set(map(_variable, self._stateful)) | needed) & namespace.values.keys()

    def restore(self, pool: Pool, ledger: Ledger, namespace: Namespace) -> list[str]:
        now = restoring.survey(pool, ledger, range(self.size), with_copies=True)
        # A tensor that the ranks lack is simply made.
        absent = set(self._stateful).difference(*(state.records for state in now.values()))
        plain = self._plain | {name for name in absent & self._saved.spreads.keys() if self._is_plain_data(name)}
        stateful = [expression for expression in self._stateful if expression not in plain]
        with self.offered_files(pool) as offers:
            requests = {rank: self._request(rank, stateful, offers[rank]) for rank in now}
            undo.require_complete(_ask(pool, requests), len(requests))
            outcomes = _ask(pool, {rank: replace(request, check_only=False) for rank, request in requests.items()})
        undo.require_complete(outcomes, len(requests))
        orders = {}
        for rank, state in now.items():
            records = self._records_for(rank)
            bound = plain & records.keys()
            standing = (restoring.with_needs(bound, records) - bound) & state.records.keys()
            orders[rank] = self._order_of(rank, records, bound, standing, ledger)
        self._send(pool, ledger, orders, now, namespace)
        ledger.stale.changed |= set(map(_variable, stateful))
        return list(dict.fromkeys(note for outcome in outcomes.values() for note in outcome.notes))

    def _is_plain_data(self, name: str) -> bool:
        return not self._saved.spreads[name].has_weights

    def _request(self, rank: int, expressions: Iterable[str], offer: Sources) -> s.LoadStateDicts:
        by_rank = self._saved.state_dicts
        own_first = [by_rank[self._source_rank(rank)], *by_rank]
        wanted = {}
        for name in expressions:
            versions = [own[name] for own in own_first if name in own]
            wanted[name] = list(dict.fromkeys(versions))
        regions = [region for own in wanted.values() for region in own]
        return s.LoadStateDicts(wanted, self._sources(rank, regions, offer, named=True), check_only=True)


def _ask(pool: Pool, requests: Mapping[int, s.LoadStateDicts]) -> dict[int, s.Restored]:
    outcomes = {}
    for rank, answer in pool.ask(requests).items():
        if isinstance(answer, m.Failure):
            answer = s.Restored(dict.fromkeys(requests[rank].state_dicts, f"{answer.kind}: {answer.message}"))
        outcomes[rank] = answer
    return outcomes
