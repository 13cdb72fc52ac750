"""Takes all ranks back to an earlier point."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .._base import text
from .._base.errors import BadOption
from .._pool.pool import Pool
from .._protocol import snapshots as s
from .._variables.ledger import Ledger, Origin, Slot
from .._variables.notebook_objects import Namespace
from . import restoring
from .keeper import Keeper
from .points import Point, RankState, Step, distinct, listed
from .restoring import Choice, public

_WORTH_ASKING = 30.0  # seconds of work that would be undone without having been asked for


class Undone(NamedTuple):
    steps: list[Step]
    lines: list[str]


def undo(pool: Pool, ledger: Ledger, keeper: Keeper, count: int, namespace: Namespace) -> Undone:
    if keeper.is_off:
        raise BadOption("snapshots are off, so there is nothing to go back to; see %distributed start --snapshots auto")
    now = restoring.survey(pool, ledger, pool.processes)
    points = keeper.timeline.points
    if not points[-1].steps or points[-1].has_variables_of(now):
        points = points[:-1]
    point = _target([point for point in points if point.ranks], count, keeper.trouble)
    if moved := [rank for rank, state in point.ranks.items() if state.store not in ("", now[rank].store)]:
        raise BadOption(f"the snapshots of {text.who(moved)} went with their node; only a saved folder has that state")
    pool.job.check()
    heading = f"The ranks are back at {point}." if point.inside else ""
    steps, lines = go_back(pool, ledger, keeper, point, now, namespace)
    return Undone(steps, [heading or f"Undid {listed(steps)}.", *lines])


def _target(points: list[Point], count: int, trouble: str | None) -> Point:
    steps: list[Step] = []
    for point in reversed(points):
        steps = point.steps + steps
        if len(steps) < count:
            continue
        if sum(step.seconds for step in steps[:-count]) > _WORTH_ASKING:
            raise BadOption(
                f"there is no snapshot from just before {steps[-count]}, so nothing was undone. "
                f"To undo {listed(distinct(steps))} together, run %distributed undo {len(steps)}"
            )
        return point
    reach = f"the snapshots go back {text.count(len(steps), 'cell')}" if steps else "there is nothing to undo"
    raise BadOption(
        reach + (f", so at most %distributed undo {len(steps)} works" if steps else f". {trouble}" * bool(trouble))
    )


def go_back(
    pool: Pool, ledger: Ledger, keeper: Keeper, point: Point, now: Mapping[int, RankState], namespace: Namespace
) -> Undone:
    ledger.observe(namespace)
    choices, reclaimed = {}, set[str]()
    for rank, then in point.ranks.items():
        choice = choices[rank] = _choose(then, now[rank], ledger, rank)
        reclaimed |= _choose_slots(choice, then, now[rank], ledger)
        known = keeper.stores[then.store].places if then.store else {}
        choice.places = {chunk: known[chunk] for chunk in choice.chunks()}
    lines = restoring.failures(restoring.restore(pool, ledger, choices, namespace))
    ledger.ahead -= {name for choice in choices.values() for name in choice.unbind}
    left = {
        name
        for rank, then in point.ranks.items()
        for name, why in then.refused.items()
        if why and name in now[rank].refused
    }
    if left := set(public(left)):
        lines.append(f"{text.names(left)} could not be stored, and stay{'s' * (len(left) == 1)} as before the undo.")
    if reclaimed := set(public(reclaimed)):
        push = f"--push {','.join(sorted(reclaimed))}"
        lines.append(f"The ranks have their own {text.names(reclaimed)} again. To send the notebook's, add {push}.")
    steps = keeper.timeline.go_back(point)
    keeper.note_change(None)
    return Undone(steps, lines)


def _choose(then: RankState, now: RankState, ledger: Ledger, rank: int) -> Choice:
    """What has not changed stays as it is, with all that refers to it."""
    stored = then.records
    changed = {
        name for name, one in stored.items() if name not in now.records or now.records[name].content != one.content
    }
    if changed - {s.PROCESS}:  # a graph would lead to the old weights
        changed |= {name for name, one in stored.items() if s.GRAPH in one.traits}
    reload = restoring.with_holders(changed, stored)
    made = {name for name in (*now.records, *now.refused) if now.is_written(name) and not now.slots[name].set_up}
    choice = Choice({name: stored[name] for name in stored if name in reload}, twins=then.twins, order=tuple(stored))
    choice.bind, choice.unbind = list(choice.records), made - stored.keys() - then.refused.keys()
    # A copy of the notebook's that holds any of the objects that are replaced is sent again when a cell needs it.
    kept = {token for name, one in stored.items() if name not in reload for token in one.twins}
    gone = {token for name in reload | choice.unbind if name in now.records for token in now.records[name].twins}
    gone |= {token for one in choice.records.values() for token in one.twins}
    gone |= {token for token, twin in ledger.ranks[rank].twins.items() if twin.edited}
    copies = {n: slot.tokens for n, slot in now.slots.items() if slot.origin is Origin.COPY and n not in stored}
    while holders := [name for name, tokens in copies.items() if not (gone - kept).isdisjoint(tokens)]:
        choice.unbind.update(holders)
        gone = gone.union(*map(copies.pop, holders))
    choice.release = gone - kept
    return choice


def _choose_slots(choice: Choice, then: RankState, now: RankState, ledger: Ledger) -> set[str]:
    """Return the names under which a value of the rank's takes the place of the notebook's again."""
    reclaimed = set()
    for name in {*choice.bind, *choice.unbind, *now.slots} - {s.PROCESS}:
        old, new = then.slots.get(name), now.slots.get(name)
        if old is not None and name in choice.records:
            slot = choice.slots[name] = replace(old)
            waiting = new is not None and not new.hidden and ledger.is_outdated(name, new)
            if then.is_written(name) and ledger.is_outdated(name, old) and not waiting:
                slot.origin, slot.since, slot.shadow = Origin.OWN, ledger.now, None
                reclaimed.add(name)
            elif new is not None and then.is_written(name) and not waiting:
                slot.since = max(old.since, new.since)
        elif name in choice.unbind or (
            new is not None and new.origin is not Origin.COPY and _is_absent(name, then, now)
        ):
            if old is not None and old.origin in (Origin.LOST, Origin.OWN):
                choice.slots[name] = old
            else:  # what the notebook pulled from an undone cell must not come back in its place
                choice.slots[name] = Slot(Origin.OWN, ledger.now) if ledger.is_pulled(name) else None
    return reclaimed


def _is_absent(name: str, *states: RankState) -> bool:
    return not any(name in state.records or name in state.refused for state in states)
