"""`%distributed who`."""

from .._base import text
from .._pool.pool import Pool
from .._protocol import snapshots as s
from .._variables.ledger import Ledger
from .keeper import Keeper
from .points import listed, survey_of
from .restoring import public

HEADER = ["variable", "ranks", "type", "size on each", "device", ""]


def take(pool: Pool, ledger: Ledger, keeper: Keeper) -> tuple[list[str], list[list[object]]]:
    """Return notes, and the rows of a table."""
    surveys = map(survey_of, ledger.ranks)
    answers = pool.ask_all({rank: s.ListVariables(public(one.names | one.copies)) for rank, one in enumerate(surveys)})
    last, lost = keeper.timeline.last, {rank: public(ledger.lost_names(rank)) for rank in answers}
    rows: list[list[object]] = []
    for name in sorted({name for own in (*answers.values(), *lost.values()) for name in own}, key=str.casefold):
        looks = {}
        for rank, own in answers.items():
            if (one := own.get(name)) is not None and one.kind != "module":
                refusal = rank in last.ranks and last.ranks[rank].refused.get(name)
                remark = (
                    "the notebook's" if ledger.is_copy(rank, name) else f"no snapshot: {refusal}" if refusal else ""
                )
                looks[rank] = (one.kind, text.size(one.size), ", ".join(sorted(one.devices)), remark)
            elif name in lost[rank]:
                looks[rank] = ("", "", "", "lost")
        rows += [[name, text.spans(ranks), *look] for look, ranks in text.alike(looks).items()]
    heading = text.count(len({row[0] for row in rows}), "variable") + " on the ranks."
    return [heading, _cover(keeper)], rows


def _cover(keeper: Keeper) -> str:
    *earlier, last = keeper.timeline.points
    if keeper.is_off:
        return "Snapshots are off."
    if last.steps:
        return f"No snapshot covers {listed(last.steps)}. {keeper.trouble or ''}".strip()
    size = sum(
        store.size(frozenset[str]().union(*(one.files.get(name, ()) for one in keeper.timeline.points)))
        for name, store in keeper.stores.items()
    )
    reach = text.count(sum(len(one.steps) for one in earlier), "cell")
    return f"Snapshots take {text.size(size)}, and `undo` can go back {reach}."
