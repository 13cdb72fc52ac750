"""`%distributed who`: a table of the ranks' variables, and how far the snapshots cover them."""

from .._base import text
from .._pool.pool import Pool
from .._protocol import snapshots as s
from .._variables.ledger import Ledger
from . import graph
from .points import listed, survey_of
from .restoring import public
from .snapshotter import Snapshotter

HEADER = ["variable", "ranks", "type", "size on each", "device", ""]


def take(pool: Pool, ledger: Ledger, snapshotter: Snapshotter) -> tuple[list[str], list[list[object]]]:
    """Return notes, and the rows of a table."""
    shown = [public(survey_of(holdings, with_copies=True).names) for holdings in ledger.ranks]
    answers = pool.ask_all({rank: s.ListVariables(names) for rank, names in enumerate(shown)})
    lost = {rank: public(ledger.lost_names(rank)) for rank in answers}
    names = {name for own in (*answers.values(), *lost.values()) for name in own}
    intact = names.difference(*lost.values())
    code = {name for name in intact if _is_code(name, answers)}
    rows: list[list[object]] = []
    for name in sorted(names - code, key=str.casefold):
        looks = {}
        for rank, own in answers.items():
            if name in own:
                variable = own[name]
                remark = _remark(name, rank, ledger, snapshotter)
                looks[rank] = (variable.kind, text.size(variable.size), ", ".join(sorted(variable.devices)), remark)
            elif name in lost[rank]:
                looks[rank] = ("", "", "", "lost")
        rows += [[name, text.spans(ranks), *look] for look, ranks in text.alike(looks).items()]
    notes = [f"{text.count(len(names - code), 'variable')} on the ranks.", _cover(snapshotter)]
    if code:
        notes.append(f"Imports and definitions: {text.names(code, 30)}.")
    return notes, rows


def _is_code(name: str, answers: dict[int, dict[str, s.Variable]]) -> bool:
    return all(own[name].is_code for own in answers.values() if name in own)


def _remark(name: str, rank: int, ledger: Ledger, snapshotter: Snapshotter) -> str:
    if ledger.is_copy(rank, name):
        return "the notebook's"
    record = snapshotter.timeline.last.records().get(rank, {}).get(name)
    if record is None or not record.unstored:
        return ""
    if name in record.unstored:
        return f"no snapshot: {record.unstored[name]}"
    path, reason = min(record.unstored.items())
    more = f", and {len(record.unstored) - 1} more" if len(record.unstored) > 1 else ""
    return f"no snapshot of {graph.label(path)}: {reason}{more}"


def _cover(snapshotter: Snapshotter) -> str:
    *earlier, last = snapshotter.timeline.points
    if snapshotter.is_off:
        return "Snapshots are off."
    if last.steps:
        return f"No snapshot covers {listed(last.steps)}. {snapshotter.trouble or ''}".strip()
    size = 0
    for name, store in snapshotter.stores.items():
        size += store.size({file for point in snapshotter.timeline.all_points() for file in point.files.get(name, ())})
    reach = text.count(sum(len(point.steps) for point in earlier), "cell")
    return f"Snapshots take {text.size(size)}, and `undo` can go back {reach}."
