"""Gives a new rank what its forerunner had: its own snapshot where that still holds, and a survivor's replicas."""

import ast
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import accumulate

from .._base import text
from .._faults.repair import Mended
from .._pool.pool import Pool, successes
from .._protocol import snapshots as s
from .._serialize import global_names
from .._variables.ledger import RANK_NAMES, Ledger, Origin
from .._variables.notebook_objects import Namespace
from . import restoring, undo
from .keeper import Keeper
from .points import RankState, Step, listed
from .restoring import Choice, public

_NOTHING = RankState({}, {}, {}, {})


def heal(pool: Pool, ledger: Ledger, keeper: Keeper, mended: Mended, fatal: int, namespace: Namespace) -> undo.Undone:
    """`fatal` is the serial of the cell in which the ranks died."""
    point, now = keeper.timeline.last, restoring.survey(pool, ledger, pool.processes)
    stored = {rank: state for rank, state in point.ranks.items() if state.store == now[rank].store}
    new = mended.new
    survivors = {rank: state for rank, state in now.items() if rank not in new and rank not in mended.spoilt}
    if (mended.spoilt or not survivors) and len(stored) == len(now):
        heading = f"All ranks {'were replaced, and ' * (len(new) == len(now))}are back at their snapshot from {point}."
        steps, lines = undo.go_back(pool, ledger, keeper, point, now, namespace)
        lost = _lost(ledger, new)
        lines += [f"That undid {listed(steps)}."] * (len(steps) > 1) if steps else []
        return undo.Undone(steps, [" ".join([heading, *lines, *[f"They lost {text.names(lost)}."] * bool(lost)])])
    changed = {name for rank, state in survivors.items() for name in state.differing(point.ranks.get(rank, _NOTHING))}
    choices, donors, borrowed = {}, {}, {}
    with ExitStack() as files:
        for rank in new:
            own = stored.get(rank, _NOTHING)
            finished = [step for step in point.steps if rank in step.ranks and step.serial != fatal]
            donors[rank] = max(survivors, key=lambda one: len(_replicas(survivors[one], rank)), default=rank)
            donor = survivors.get(donors[rank], _NOTHING)
            stale = {
                name
                for name in changed | _touched(own, finished)
                if name not in own.slots or ledger.is_lost(rank, name) or own.is_written(name)
            }
            choice, borrowed[rank] = _choose(own, donor, stale, rank, ledger, _definitions(point.steps, rank, donor))
            if _gather(pool, choice, keeper.stores[own.store].places if own.store else {}, donors[rank], files):
                choices[rank] = choice
        failed = restoring.restore(pool, ledger, choices, namespace)
    keeper.note_change(None)
    reports = {}
    for rank in new:
        choice = choices.get(rank, Choice())
        back = {name: choice.records[name] for name in choice.bind if name not in failed.get(rank, [name])}
        back = {name: record for name, record in back.items() if not ledger.is_copy(rank, name)}
        sources = {
            f"rank {donors[rank]}": {name: back[name] for name in back.keys() & borrowed[rank]},
            f"the snapshot {'at ' * bool(point.inside)}{point}": {n: back[n] for n in back.keys() - borrowed[rank]},
        }
        reports[rank] = _report(sources, _lost(ledger, [rank]))
    lines = [
        f"{text.who(ranks).capitalize()} {'was' if len(ranks) == 1 else 'were'} replaced{report}."
        for report, ranks in text.alike(reports).items()
    ]
    if sound := survivors.keys() - mended.doubtful:
        lines.append(f"The variables on {text.who(sound)} are intact.")
    if mended.spoilt:
        lines.append(f"There is no snapshot to go back to, so load a checkpoint on {text.who(mended.spoilt)}.")
    if _lost(ledger, new):
        back_to = f", or take all ranks back to {point} with `%distributed undo`" * (
            len(stored) == len(now) and bool(point.steps)
        )
        lines.append(f"Assign what was lost again{back_to}.")
    return undo.Undone([], [" ".join(lines), *restoring.failures(failed)])


def _lost(ledger: Ledger, ranks: Iterable[int]) -> frozenset[str]:
    """To a crash, and not to a resize."""
    slots = [(name, ledger.ranks[rank].slots[name]) for rank in ranks for name in ledger.lost_names(rank)]
    return public(name for name, slot in slots if not slot.resized)


def _report(sources: Mapping[str, Mapping[str, s.Record]], lost: frozenset[str]) -> str:
    parts = []
    for source, records in sources.items():
        code = {name for name, record in records.items() if record.traits & {s.DEFINITION, s.IMPORT}}
        data = public(records.keys() - code)
        kinds = [*filter(None, [text.names(data)]), *["definitions"] * bool(code)]
        kinds += ["random state"] * (s.PROCESS in records)
        if what := " and ".join(filter(None, [", ".join(kinds[:-1]), *kinds[-1:]])):
            parts.append(f"{what} from {source}")
    got = f", and got {', and '.join(parts)}" if parts else ""
    return got + (f", {'but' if got else 'and'} lost {text.names(lost)}" if lost else "")


def _replicas(state: RankState, rank: int) -> set[str]:
    return {name for name, record in state.records.items() if rank in record.replica}


def _touched(own: RankState, steps: list[Step]) -> set[str]:
    """What cells may have changed that ended without a snapshot."""
    read = restoring.with_needs({name for step in steps for name in step.read} & own.records.keys(), own.records)
    fixed = {s.DEFINITION, s.IMPORT, s.ATOM}
    return {name for name in read if fixed.isdisjoint(own.records[name].traits)}.union(*(step.bound for step in steps))


def _definitions(steps: Iterable[Step], rank: int, donor: RankState) -> set[str]:
    """The imports, functions and classes of these cells that cannot have come out differently on another rank."""
    found: set[str] = set()
    imports = {name for name, record in donor.records.items() if s.IMPORT in record.traits}
    for step in (step for step in steps if rank in step.ranks):
        found -= step.bound
        for node in ast.parse(step.python).body:
            cell = global_names.of_cell(ast.unparse(node)) if not isinstance(node, ast.Expr) else global_names.Cell()
            varying = cell.reads.keys() & (RANK_NAMES | {n for n in donor.slots if donor.is_written(n)} - found)
            defines = isinstance(
                node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
            )
            found = found | cell.stores if defines and not varying - imports else found - cell.stores
    return {name for name in found & donor.records.keys() if donor.records[name].traits & {s.DEFINITION, s.IMPORT}}


def _choose(
    own: RankState, donor: RankState, stale: set[str], rank: int, ledger: Ledger, defined: set[str]
) -> tuple[Choice, set[str]]:
    """Also return the names that come from the donor."""

    def is_wanted(name: str, state: RankState) -> bool:
        return ledger.is_lost(rank, name) or (state is own and name in own.slots and own.slots[name].set_up)

    def fits(name: str) -> bool:
        """Whether what refers into one rank's record finds the same in the other's."""
        return name in own.records and name in donor.records and own.records[name].pickle == donor.records[name].pickle

    mine = own.records.keys() - stale
    while True:
        offered = {name for name in (_replicas(donor, rank) | defined) - mine if is_wanted(name, donor)}
        theirs = set(offered)
        for name in reversed(donor.records):
            for need, inside in donor.records[name].needs.items() if name in theirs else ():
                theirs |= set() if need in mine and (fits(need) or not inside) else {need}
        broken = (mine & theirs) | {
            name
            for name in mine
            for need, inside in own.records[name].needs.items()
            if need not in mine and not (need in offered and (fits(name) or not inside))
        }
        if not broken:
            break
        mine -= broken
    wanted = {name for name in mine if name == s.PROCESS or is_wanted(name, own)}
    records = {name: own.records[name] for name in mine} | {name: donor.records[name] for name in theirs}
    loaded = restoring.with_needs(wanted | theirs, records)
    choice = Choice(
        {name: records[name] for name in loaded}, order=tuple(dict.fromkeys((*donor.records, *own.records)))
    )
    choice.twins = (
        own.twins | donor.twins | {t: own.twins[t] for name in mine for t in records[name].twins if t in own.twins}
    )
    for name in sorted(loaded, key=choice.order.index):
        slot = (donor if name in theirs else own).slots.get(name)
        is_copy = slot is not None and slot.origin is Origin.COPY and name not in ledger.ranks[rank].slots
        if name in wanted or name in offered or is_copy:
            choice.bind.append(name)
            choice.slots |= {name: slot} if slot else {}
    return choice, offered


def _gather(pool: Pool, choice: Choice, known: Mapping[int, s.Place], donor: int, files: ExitStack) -> bool:
    """Find each chunk in the rank's store, or else have the donor write it. Return whether that worked."""
    chunks = choice.chunks()
    choice.places = {chunk: known[chunk] for chunk in chunks if chunk in known}
    if not (missing := [chunk for chunk in chunks if chunk not in known]):
        return True
    for parcel in successes(pool.ask({donor: s.Export(b".", missing)})).values():
        files.callback(parcel.discard)
        offsets = accumulate(map(chunks.__getitem__, missing), initial=1)
        choice.places |= {chunk: s.Place("donor", offset) for chunk, offset in zip(missing, offsets, strict=False)}
        choice.parcels["donor"] = parcel
    return bool(choice.parcels)
