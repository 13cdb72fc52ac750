"""Brings the ranks' models back to the start of an iteration, and their replicas back in step."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from .._base import text
from .._pool.pool import Pool, successes
from .._protocol import messages as m
from .._protocol import regrouping as r
from .._protocol.traffic import Replica

UNDO = "To go back to before this cell, run `%distributed undo`."


class Ask(Protocol):
    def __call__(self, ranks: Iterable[int], request: m.Request[m.R], /) -> dict[int, m.R]: ...


def _models(inventories: Mapping[int, r.Inventory]) -> dict[Any, dict[int, Replica]]:
    models: dict[Any, dict[int, Replica]] = {}
    for rank, inventory in inventories.items():
        for replica in inventory.replicas:
            models.setdefault(replica.key, {})[rank] = replica
    return models


def reset(inventories: Mapping[int, r.Inventory], ask: Ask, rebuilt: bool, serial: int = -1) -> list[str]:
    """After the cell with this serial has failed. Return what to tell the user."""
    models, ended = _models(inventories), inventories.values()
    renewed = frozenset(key for key, replicas in models.items() if rebuilt or _is_mid_iteration(replicas.values()))
    plans = ask(inventories, r.Plan(renewed)).values() if renewed else ()
    layouts = {key: choose_buckets([plan.layouts[key] for plan in plans if key in plan.layouts]) for key in renewed}
    fsdp = rebuilt or any(one.fsdp_busy for one in ended)
    clean = all(one.stopped for one in ended if one.backward or one.stopped)
    rewound = ask(inventories, r.Reset(layouts, fsdp, -1 if clean else serial)) if renewed or fsdp or not clean else {}
    if clean and any(one.stopped for one in ended):
        return ["The ranks stopped after the same optimizer step."]
    return ["The gradients of the unfinished step were cleared."] * any(rewound.values())


def _is_mid_iteration(replicas: Iterable[Replica]) -> bool:
    phases = {(one.mid_backward, one.syncs_buffers) for one in replicas}
    return len(phases) > 1 or any(mid_backward for mid_backward, _ in phases)


def choose_buckets(layouts: list[tuple[list[list[int]], list[list[int]]]]) -> list[list[int]]:
    """DDP changes its buckets once all ranks have finished an iteration, which shows in their all being ready to."""
    if not layouts:
        return []
    return layouts[0][1] if all(upcoming == layouts[0][1] for _, upcoming in layouts) else layouts[0][0]


def bring_in_step(
    pool: Pool,
    inventories: Mapping[int, r.Inventory],
) -> tuple[list[str], frozenset[int]]:
    """Ranks whose step was torn, or ran on garbage, are never the source.

    Return what to tell the user, and the ranks that are left with such garbage.
    """
    garbage = frozenset(rank for rank, one in inventories.items() if one.unsound)
    unsound = garbage | {rank for rank, one in inventories.items() if one.torn}
    trained, lines = any(one.backward for one in inventories.values()), []
    spoilt = {rank for rank, one in inventories.items() if rank in unsound and (one.split_steps or not one.replicas)}
    for key, replicas in _models(inventories).items():
        name = next((f"`{one.name}`" for one in replicas.values() if one.name), "a DDP model")
        sides = list(text.alike({rank: one.weights for rank, one in replicas.items()}).values())
        uneven = len({one.progress for one in replicas.values()}) > 1 or not unsound.isdisjoint(replicas)
        if not (uneven or (trained and len(sides) > 1)):
            lines += [f"The replicas of {name} differ ({' against '.join(map(text.who, sides))})."] * (len(sides) > 1)
        elif not (sound := sorted(replicas.keys() - unsound)):
            spoilt |= replicas.keys()
        else:
            source = max(sound, key=lambda rank: replicas[rank].progress)
            behind, copied = _copy(pool, key, replicas, source, unsound)
            spoilt |= set() if copied else garbage.intersection(behind)
            lines.append(
                f"On {text.who(behind)}, {name} and its optimizer's state were brought in step with rank {source}."
                if copied
                else f"On {text.who(behind)}, {name} is out of step with rank {source}, and could not be brought back. "
                + UNDO
            )
    if spoilt & garbage:
        return [f"On {text.who(spoilt & garbage)}, an optimizer step ran on that garbage."], garbage & spoilt
    if spoilt:
        lines.append(f"On {text.who(spoilt)}, an optimizer step was left half done. {UNDO}")
    elif len(paces := text.alike({rank: one.split_steps for rank, one in inventories.items() if one.split_steps})) > 1:
        ahead = text.who(paces[max(paces, key=sum)])
        lines.append(f"Only {ahead} took the last optimizer step, so the shards no longer fit together. {UNDO}")
    return lines, frozenset()


def _copy(
    pool: Pool, key: object, replicas: Mapping[int, Replica], source: int, unsound: frozenset[int]
) -> tuple[list[int], bool]:
    """Return the ranks that were behind, and whether all have caught up."""
    best = replicas[source]
    behind = [
        rank
        for rank, one in replicas.items()
        if rank in unsound or (one.weights, one.progress) != (best.weights, best.progress)
    ]
    done: Mapping[int, m.Done] = {}
    if all(replicas[rank].companions == best.companions for rank in behind):
        for parcel in successes(pool.ask({source: r.Lend(key)})).values():
            done = successes(pool.ask(dict.fromkeys(behind, r.CatchUp(key, parcel))))
            parcel.discard()
    return behind, len(done) == len(behind)
