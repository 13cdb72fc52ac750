"""Brings the ranks' models back to the start of an iteration, and tells how far their training had got."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from .._base import text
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


class Damage(NamedTuple):
    """How far each rank's training got in a cell that failed."""

    trained: bool  # some rank began a backward pass, or took a step
    has_ddp: bool
    stopped_together: bool  # at the end of the same iteration
    steps: dict[int, int]
    unsound: frozenset[int]  # their step was left half done, or ran on garbage
    garbage: frozenset[int]  # the latter
    beyond_copying: frozenset[int]  # the unsound ones whose state no other rank has a replica of
    ahead_on_shards: tuple[int, ...]  # the ranks that stepped their shards, if others did not


def assess(inventories: Mapping[int, r.Inventory]) -> Damage:
    garbage = frozenset(rank for rank, found in inventories.items() if found.unsound)
    unsound = garbage | {rank for rank, found in inventories.items() if found.torn}
    beyond_copying = {rank for rank in unsound if inventories[rank].split_steps or not inventories[rank].replicas}
    for replicas in _models(inventories).values():
        if unsound >= replicas.keys():
            beyond_copying |= replicas.keys()
    paces = text.alike({rank: found.split_steps for rank, found in inventories.items() if found.split_steps})
    return Damage(
        trained=any(found.backward or found.steps for found in inventories.values()),
        has_ddp=any(found.replicas for found in inventories.values()),
        stopped_together=all(found.stopped for found in inventories.values()),
        steps={rank: found.steps for rank, found in inventories.items()},
        unsound=unsound,
        garbage=garbage,
        beyond_copying=frozenset(beyond_copying),
        ahead_on_shards=tuple(paces[max(paces, key=sum)]) if len(paces) > 1 else (),
    )
