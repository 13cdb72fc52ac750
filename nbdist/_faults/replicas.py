"""Brings the ranks' models back to the start of an iteration, and tells how far their training had got."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from .._base import text
from .._protocol import messages as m
from .._protocol import regrouping as r
from .._protocol.traffic import Replica

UNDO = "To go back to before this cell, run `%distributed undo`."
BucketLayout = list[list[int]]  # the indices of the parameters in each of DDP's gradient buckets


class Ask(Protocol):
    def __call__(self, ranks: Iterable[int], request: m.Request[m.R], /) -> dict[int, m.R]: ...


def _models(inventories: Mapping[int, r.Inventory]) -> dict[Any, dict[int, Replica]]:
    """Return each DDP model's replicas, by the model's key and then by rank."""
    models: dict[Any, dict[int, Replica]] = {}
    for rank, inventory in inventories.items():
        for replica in inventory.replicas:
            models.setdefault(replica.key, {})[rank] = replica
    return models


def reset(inventories: Mapping[int, r.Inventory], ask: Ask, rebuilt: bool, serial: int = -1) -> list[str]:
    """Reset the models after the cell with this serial has failed. Return the lines to show the user.

    A fault leaves each rank's DDP and FSDP wrappers at another point of an iteration, from which their next
    collectives would not match. If the groups were `rebuilt`, all wrappers need a reset, and otherwise only those.
    """
    ended = inventories.values()
    models = _models(inventories)
    if rebuilt:
        to_renew = frozenset(models)
    else:
        to_renew = frozenset(key for key, replicas in models.items() if _is_mid_iteration(replicas.values()))
    layouts = _agree_on_buckets(to_renew, inventories, ask)
    fsdp = rebuilt or any(inventory.fsdp_busy for inventory in ended)
    has_unfinished_step = any(inventory.backward and not inventory.stopped for inventory in ended)
    cleared = False
    if to_renew or fsdp or has_unfinished_step:
        request = r.Reset(layouts=layouts, fsdp=fsdp, rewind=serial if has_unfinished_step else -1)
        cleared = any(ask(inventories, request).values())
    if not has_unfinished_step and any(inventory.stopped for inventory in ended):
        return ["The ranks stopped after the same optimizer step."]
    if cleared:
        return ["The gradients of the unfinished step were cleared."]
    return []


def _is_mid_iteration(replicas: Iterable[Replica]) -> bool:
    phases = {(replica.mid_backward, replica.syncs_buffers) for replica in replicas}
    return len(phases) > 1 or any(mid_backward for mid_backward, _ in phases)


def _agree_on_buckets(keys: frozenset[Any], ranks: Iterable[int], ask: Ask) -> dict[Any, BucketLayout]:
    """Choose one layout for each of these models, which all its replicas' new reducers must have."""
    if not keys:
        return {}
    plans = ask(ranks, r.Plan(keys)).values()
    agreed = {}
    for key in keys:
        agreed[key] = choose_buckets([plan.layouts[key] for plan in plans if key in plan.layouts])
    return agreed


def choose_buckets(layouts: list[tuple[BucketLayout, BucketLayout]]) -> BucketLayout:
    """Choose from each rank's current layout and the one that it would use next.

    DDP changes its buckets once all ranks have finished an iteration, which shows in their all being ready to.
    """
    if not layouts:
        return []
    current, upcoming = layouts[0]
    if all(theirs == upcoming for _, theirs in layouts):
        return upcoming
    return current


class Damage(NamedTuple):
    """How far each rank's training got in a cell that failed."""

    trained: bool  # Some rank began a backward pass, or took a step.
    has_ddp: bool
    stopped_together: bool  # All stopped at the end of the same iteration.
    steps: dict[int, int]
    unsound: frozenset[int]  # the ranks whose step was left half done
    beyond_copying: frozenset[int]  # the unsound ones whose state no other rank has a replica of
    ahead_on_shards: tuple[int, ...]  # the ranks that stepped their shards, if others did not


def _beyond_copying(unsound: frozenset[int], inventories: Mapping[int, r.Inventory]) -> frozenset[int]:
    found = set()
    for rank in unsound:
        if inventories[rank].split_steps or not inventories[rank].replicas:
            found.add(rank)
    for replicas in _models(inventories).values():
        if unsound >= replicas.keys():  # No sound replica of this model is left.
            found |= replicas.keys()
    return frozenset(found)


def _ahead_on_shards(inventories: Mapping[int, r.Inventory]) -> tuple[int, ...]:
    ranks_by_steps = text.alike({rank: found.split_steps for rank, found in inventories.items() if found.split_steps})
    if len(ranks_by_steps) <= 1:
        return ()
    most_steps = max(ranks_by_steps, key=sum)
    return tuple(ranks_by_steps[most_steps])


def warn_of_garbage(inventories: Mapping[int, r.Inventory]) -> list[str]:
    """Say what the GPUs may have done with the result of a cut collective."""
    cut = {rank: found for rank, found in inventories.items() if found.cut_on_gpu}
    if not cut:
        return []
    sentences = [f"On {text.who(cut)}, the GPU went on from the cut collective, so its last results are garbage."]
    if not all(found.gated for found in cut.values()):
        sentences.append("NBDIST_STEP_WAIT is off, so the weights may be among them.")
    elif any(found.uses_optimizer for found in cut.values()):
        sentences.append("No optimizer step ran on them.")
    elif any(found.backward for found in cut.values()):
        sentences.append("No optimizer step ran on them, but an update by hand or a compiled step may have.")
    return [" ".join(sentences)]


def assess(inventories: Mapping[int, r.Inventory]) -> Damage:
    unsound = frozenset(rank for rank, found in inventories.items() if found.torn)
    steps = {rank: found.steps for rank, found in inventories.items()}
    began_backward = any(found.backward for found in inventories.values())
    has_ddp = any(found.replicas for found in inventories.values())
    stopped_together = all(found.stopped for found in inventories.values())
    return Damage(
        trained=began_backward or any(steps.values()),
        has_ddp=has_ddp,
        stopped_together=stopped_together,
        steps=steps,
        unsound=unsound,
        beyond_copying=_beyond_copying(unsound, inventories),
        ahead_on_shards=_ahead_on_shards(inventories),
    )
