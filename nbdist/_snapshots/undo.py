"""Takes all ranks to another point: back for `undo`, forward for `redo`, and to where they were if either fails."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from .._base import text
from .._base.errors import BadOption, TransferError
from .._pool.pool import Died, Pool
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Sources
from .._variables.ledger import Ledger, Origin, Slot
from .._variables.notebook_objects import Namespace
from . import restoring
from .points import Point, RankState, Step, chunks_of, distinct, joined, listed
from .restoring import RestoreOrder, public
from .snapshotter import Snapshotter

_log = logging.getLogger(__name__)


class TimelineMove(NamedTuple):
    """The result of taking the ranks to another point."""

    steps: list[Step]  # those that were undone, or redone
    lines: list[str]


class Incomplete(Exception):
    """Some rank could not restore what it was told to. Its argument says what and why."""


def undo(pool: Pool, ledger: Ledger, snapshotter: Snapshotter, count: int, namespace: Namespace) -> TimelineMove:
    """Take all ranks back by `count` steps. The present is stored first, for `redo` and in case the undo fails."""
    if snapshotter.is_off:
        raise BadOption("snapshots are off, so there is nothing to go back to; see %distributed start --snapshots auto")
    snapshotter.finish()
    trouble = snapshotter.trouble
    pool.job.check()
    if trouble:  # the present cannot be stored for good, so it is not worth storing for an undo that will be refused
        target([point for point in snapshotter.timeline.points if point.ranks], count, trouble)
    is_secured = snapshotter.secure()
    can_redo = is_secured and not trouble
    point = target([point for point in snapshotter.timeline.points if point.ranks], count, trouble)
    _log.debug("Undoing %s steps. Whether that can be redone: %s.", count, can_redo)
    with all_or_nothing(pool, ledger, snapshotter, namespace, "undo", is_secured=is_secured):
        lines = go_to(pool, ledger, snapshotter, point, namespace)
    steps = snapshotter.timeline.go_back(point, can_redo=can_redo)
    snapshotter.note_change()
    heading = f"The ranks are back at {point}." if point.inside else f"Undid {listed(steps)}."
    if not can_redo:
        lines.append("There was no room to keep what was undone, so `redo` cannot bring it back.")
    return TimelineMove(steps, [heading, *lines])


def redo(pool: Pool, ledger: Ledger, snapshotter: Snapshotter, namespace: Namespace) -> TimelineMove:
    is_secured = snapshotter.secure()
    timeline = snapshotter.timeline
    if not timeline.undone or timeline.last.steps:
        raise BadOption("there is nothing to redo; an undo can be taken back until a cell changes a variable")
    _log.debug("Taking back the last undo.")
    with all_or_nothing(pool, ledger, snapshotter, namespace, "redo", is_secured=is_secured):
        lines = go_to(pool, ledger, snapshotter, timeline.undone[-1][-1], namespace)
    steps = timeline.go_forward()
    snapshotter.note_change()
    return TimelineMove(steps, [f"Redid {listed(steps)}.", *lines])


def target(points: Sequence[Point], count: int, trouble: str | None = None) -> Point:
    """The point from just before the last `count` steps. Raises BadOption if there is none."""
    steps: list[Step] = []
    was_passed_over = False
    for point in reversed(points):
        steps = joined(point.steps, steps) if was_passed_over else point.steps + steps
        was_passed_over = point.is_passed_over
        if was_passed_over:
            continue
        if len(steps) == count:
            return point
        if len(steps) > count:
            raise BadOption(
                f"there is no snapshot from just before {steps[-count]}, so nothing was undone. "
                f"To undo {listed(distinct(steps))} together, run %distributed undo {len(steps)}"
            )
    if was_passed_over and steps:
        if len(steps) == 1:
            raise BadOption(f"there was no room to keep the snapshot from before {steps[0]}, so nothing was undone")
        del steps[0]
    if steps:
        reach = text.count(len(steps), "cell")
        raise BadOption(f"the snapshots go back {reach}, so at most %distributed undo {len(steps)} works")
    if trouble:
        raise BadOption(f"there is nothing to undo. {trouble}")
    raise BadOption("there is nothing to undo")


@contextmanager
def all_or_nothing(
    pool: Pool,
    ledger: Ledger,
    snapshotter: Snapshotter,
    namespace: Namespace,
    what: str,
    *,
    is_secured: bool,
    advice: Callable[[], str] = str,
) -> Iterator[None]:
    """If the work inside fails on any rank, take all ranks back. With `is_secured`, the last point is the present."""
    try:
        yield
    except (Incomplete, Died) as failure:
        is_back = is_secured and _try_to_go_to(pool, ledger, snapshotter, snapshotter.timeline.last, namespace)
        _log.debug("The %s failed. Whether the ranks are back where they were: %s.", what, is_back)
        snapshotter.note_change()
        if isinstance(failure, Died):
            raise
        outcome = "Nothing was changed."
        if not is_back:
            outcome = "The ranks could not be taken back either, so they may now hold a mixture of both states."
        raise TransferError(f"the {what} failed. {failure} {outcome} {advice()}".strip()) from None


def _try_to_go_to(pool: Pool, ledger: Ledger, snapshotter: Snapshotter, point: Point, namespace: Namespace) -> bool:
    try:
        go_to(pool, ledger, snapshotter, point, namespace)
    except Incomplete:
        return False
    return True


def require_complete(outcomes: Mapping[int, s.Restored], expected: int) -> None:
    if len(outcomes) < expected:
        raise Died
    if problems := restoring.failures(outcomes):
        raise Incomplete(" ".join(problems))


def go_to(pool: Pool, ledger: Ledger, snapshotter: Snapshotter, point: Point, namespace: Namespace) -> list[str]:
    """Restore the point on the ranks that live. Return what to tell the user. Raises Incomplete."""
    now = restoring.survey(pool, ledger, pool.alive())
    moved = [rank for rank, state in now.items() if point.ranks[rank].store not in ("", state.store)]
    if moved:
        raise BadOption(f"the snapshots of {text.who(moved)} went with their node; only a saved folder has that state")
    ledger.observe(namespace)
    for state in point.ranks.values():
        for name in state.slots:  # The ledger has never heard of those that a cell wrote before it crashed.
            ledger.follow_name(name, namespace)
    orders = {}
    reclaimed: set[str] = set()
    for rank, state in now.items():
        then = point.ranks[rank]
        orders[rank] = _order(then, state, ledger, rank)
        reclaimed |= _choose_slots(orders[rank], then, state, ledger)
        request = orders[rank].request
        request.sources = snapshotter.sources(then.store, chunks_of(request.records.values()))
    outcomes = restoring.restore(pool, ledger, orders, namespace)
    require_complete(outcomes, len(orders))
    for order in orders.values():
        for name in order.request.records.keys() | set(order.request.unbind):
            if ledger.is_ranks_work(name):
                ledger.stale.changed.add(name)
            else:
                ledger.stale.forget([name])
    lines = [*_not_taken_back(point, now, outcomes), *restoring.placeholders(outcomes)]
    if names := public(reclaimed):
        push = f"--push {','.join(sorted(names))}"
        lines.append(f"The ranks have their own {text.names(names)} again. To send the notebook's, add {push}.")
    return lines


def _not_taken_back(point: Point, now: Mapping[int, RankState], outcomes: Mapping[int, s.Restored]) -> list[str]:
    left: dict[str, str] = {}
    for rank in now:
        for record in point.ranks[rank].records.values():
            left |= {path: reason for path, reason in record.unstored.items() if path not in outcomes[rank].missing}
    if not (parts := restoring.described(left)):
        return []
    return [f"What cannot be stored stays as it was just now: {parts}."]


def _order(then: RankState, now: RankState, ledger: Ledger, rank: int) -> RestoreOrder:
    """Make the order that takes one rank from `now` to `then`. What has not changed stays as it is."""
    stored = then.records
    changed = set()
    for name, record in stored.items():
        if name not in now.records or now.records[name].content != record.content:
            changed.add(name)
    rewritten = restoring.with_holders(changed, stored)
    standing = stored.keys() - rewritten
    written = filter(now.is_written, now.records)
    made = {name for name in written if not now.slots[name].set_up}
    unbind = made - stored.keys()

    # The rank forgets which of the notebook's objects the changed ones are twins of.
    kept = _tokens_in(then, standing)
    gone = _tokens_in(now, (rewritten | unbind) & now.records.keys()) | _tokens_in(then, rewritten)
    gone |= {token for token, twin in ledger.ranks[rank].twins.items() if twin.edited}

    # A copy of the notebook's that holds any of those is dropped too, and sent again when a cell needs it.
    copies = {}
    for name, slot in now.slots.items():
        if slot.origin is Origin.COPY and name not in stored:
            copies[name] = slot.tokens
    while True:
        released = gone - kept
        holders = [name for name, tokens in copies.items() if not released.isdisjoint(tokens)]
        if not holders:
            break
        for name in holders:
            unbind.add(name)
            gone |= copies.pop(name)

    records = {name: record for name, record in stored.items() if name in rewritten}
    request = s.Restore(
        records=records,
        bind=tuple(records),
        sources=Sources(),
        unbind=tuple(unbind),
        order=tuple(stored),
        survey=then.survey,
        standing=frozenset(standing),
        release=frozenset(released),
    )
    return RestoreOrder(request, twins=then.twins)


def _tokens_in(state: RankState, names: Iterable[str]) -> set[int]:
    return {token for name in names for token in state.records[name].twins}


def _choose_slots(order: RestoreOrder, then: RankState, now: RankState, ledger: Ledger) -> set[str]:
    """Put into the order what the ledger is to say of each name after the restore.

    Return the names under which a value of the rank's takes the place of the notebook's again.
    """
    request = order.request
    reclaimed = set()
    for name in {*request.bind, *request.unbind, *now.slots} - {s.PROCESS, s.SETTINGS}:
        old = then.slots.get(name)
        new = now.slots.get(name)
        if old is not None and name in request.records:
            order.slots[name] = slot = replace(old)
            # The notebook has assigned the name since, and no cell has taken that value yet.
            is_waiting = new is not None and not new.hidden and ledger.is_outdated(name, new)
            if not then.is_written(name) or is_waiting:
                continue
            if ledger.is_outdated(name, old):
                order.slots[name] = ledger.reclaimed_slot(old)
                reclaimed.add(name)
            elif new is not None:
                slot.since = max(old.since, new.since)
        elif name in request.unbind or _has_no_value(name, new, then, now):
            if old is not None and old.origin in (Origin.LOST, Origin.OWN):
                order.slots[name] = old
            elif ledger.is_pulled(name):  # what the notebook pulled from an undone cell must not come back in its place
                order.slots[name] = ledger.own_slot(deleted=True)
            else:
                order.slots[name] = None
    return reclaimed


def _has_no_value(name: str, slot: Slot | None, then: RankState, now: RankState) -> bool:
    """Whether the slot only says that the name was deleted or lost."""
    if slot is None or slot.origin is Origin.COPY:
        return False
    return name not in then.records and name not in now.records
