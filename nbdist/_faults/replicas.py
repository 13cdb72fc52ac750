"""Brings the ranks' DDP and FSDP2 models back to the start of an iteration, and finds replicas that differ."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from .._base import text
from .._protocol import messages as m
from .._protocol.traffic import Replica


class Ask(Protocol):
    def __call__(self, ranks: Iterable[int], request: m.Request[m.R], /) -> dict[int, m.R]: ...


def reset(inventories: Mapping[int, m.Inventory], ask: Ask, rebuilt: bool, world_size: int) -> list[str]:
    """Return what to tell the user."""
    models: dict[Any, dict[int, Replica]] = {}
    for rank, inventory in inventories.items():
        for replica in inventory.replicas:
            models.setdefault(replica.key, {})[rank] = replica
    unfinished = frozenset(key for key, replicas in models.items() if step_is_unfinished(replicas.values(), rebuilt))
    uneven = {key for key, replicas in models.items() if len({one.syncs_buffers for one in replicas.values()}) > 1}
    renewed = frozenset(models) if rebuilt else unfinished | uneven
    plans = ask(inventories, m.Plan(renewed)).values() if renewed else ()
    layouts = {key: choose_buckets([plan.layouts[key] for plan in plans if key in plan.layouts]) for key in renewed}
    fsdp = rebuilt or any(one.fsdp_busy for one in inventories.values())
    backward = any(one.fsdp_mid_backward for one in inventories.values())
    if renewed or fsdp:
        ask(inventories, m.Reset(layouts, unfinished, fsdp, backward))
    advice = ["The gradients of the unfinished step were cleared."] if unfinished or backward else []
    return advice + [line for replicas in models.values() for line in divergence(replicas, world_size)]


def step_is_unfinished(replicas: Iterable[Replica], rebuilt: bool) -> bool:
    """Gradients left by half a step would be added to the next one's."""
    replicas = list(replicas)
    return any(one.mid_backward for one in replicas) or (rebuilt and len({one.gradients for one in replicas}) > 1)


def choose_buckets(layouts: list[tuple[list[list[int]], list[list[int]]]]) -> list[list[int]]:
    """DDP changes its buckets once all ranks have finished an iteration, which shows in their all being ready to."""
    if not layouts:
        return []
    return layouts[0][1] if all(upcoming == layouts[0][1] for _, upcoming in layouts) else layouts[0][0]


def divergence(replicas: Mapping[int, Replica], world_size: int) -> list[str]:
    sides = list(text.alike({rank: replica.weights for rank, replica in replicas.items()}).values())
    source = replicas[min(replicas)]
    if len(sides) < 2 or len({replica.name for replica in replicas.values()}) > 1 or source.name is None:
        return [] if len(sides) < 2 else [_differ("a DDP model", sides) + " Broadcast its parameters from one rank."]
    group = f", group={source.name}.process_group" if len(source.members) < world_size else ""
    return [
        _differ(f"`{source.name}`", sides) + " To bring them back in step, run this on the ranks:",
        f"  for p in {source.name}.parameters(): dist.broadcast(p.data, src={min(replicas)}{group})",
        "An optimizer with state (momentum, Adam) differs too: make it anew, or load a checkpoint.",
    ]


def _differ(model: str, sides: list[list[int]]) -> str:
    return (
        f"The replicas of {model} now differ ({' against '.join(map(text.who, sides))}): only some ranks took a step."
    )
