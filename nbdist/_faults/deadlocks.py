"""Is a rank stuck, and are the ranks in step? Pure functions of what the ranks report.

A lane is the sequence of one process group's collectives of one kind. A route is the sends from one rank to another
under one tag. To cut a rank is to shut down its sockets, so that its wait ends with an error and its variables survive.

Ranks number their operations alike, from 1: the n-th collective on a lane is the same one for all members, and the n-th
send on a route pairs with the n-th receive. So comparing counts tells whom an operation still waits for (`need`),
whether those ranks can ever come (`stuck`), and whether a cell has left an operation unmatched (`out_of_step`).
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .._protocol.traffic import Call, Lane, Mismatch, Route, Traffic, Wait

# torch's flight recorder does not list the operations on these kinds of lane.
_CALL_BY_LANE_KIND = {"creation": "new_group", "monitor": "monitored_barrier"}


@dataclass(frozen=True)
class Position:
    """Where one rank stands.

    | State   | Meaning                                                                                       |
    | ------- | --------------------------------------------------------------------------------------------- |
    | running | It may yet issue anything.                                                                    |
    | waiting | It goes on only when one of its `pending` operations finishes.                                |
    | over    | It has finished the cell, or is not in it.                                                    |
    | broken  | It died or was cut off. It may have entered a collective that it will never finish.           |
    """

    state: Literal["running", "waiting", "over", "broken"]
    traffic: Traffic
    pending: tuple[Wait, ...] = ()
    needs_threads: bool = False  # The rank does nothing itself, and is taken to wait for any one of its threads.

    @property
    def has_free_thread(self) -> bool:
        """Whether one of the user's other threads waits for no operation, and so may yet issue any."""
        return None in self.traffic.threads  # It has, for each thread, the operation that it waits for or None.

    def without_free_threads(self) -> Position:
        waiting_threads = tuple(filter(None, self.traffic.threads))
        return replace(self, traffic=replace(self.traffic, threads=waiting_threads))


class Need(NamedTuple):
    """An operation can finish once all these ranks have acted or, if `any_one`, one of them."""

    wait: Wait
    ranks: frozenset[int]
    any_one: bool = False
    mismatch: bool = False  # The ranks have acted, but differently.

    def can_be_met_by(self, able: set[int]) -> bool:
        if self.mismatch:
            return False
        if self.any_one and self.ranks:
            return not able.isdisjoint(self.ranks)
        return self.ranks <= able

    def is_hopeless_without(self, gone: set[int]) -> bool:
        return not self.can_be_met_by(set(self.ranks) - gone)


def need(rank: int, wait: Wait, positions: Mapping[int, Position]) -> Need:
    """Find the ranks for which an operation of `rank` still waits. With none, it is matched and only takes time."""
    if isinstance(wait.on, Lane):
        return _need_of_collective(rank, wait, wait.on, positions)
    return _need_of_transfer(rank, wait, wait.on, positions)


def _need_of_collective(rank: int, wait: Wait, lane: Lane, positions: Mapping[int, Position]) -> Need:
    def call_of(member: int) -> Call | None:
        return positions[member].traffic.recent.get(lane, {}).get(wait.ordinal)

    others = [member for member in lane.members if member != rank]
    own_call = call_of(rank)
    differing = [other for other in others if _are_known_to_differ(own_call, call_of(other))]
    if differing:
        return Need(wait, frozenset(differing), mismatch=True)
    late = [other for other in others if positions[other].traffic.issued.get(lane, 0) < wait.ordinal]
    broken = [other for other in others if positions[other].state == "broken"]
    return Need(wait, frozenset(late + broken))


def _are_known_to_differ(first: Call | None, second: Call | None) -> bool:
    return first is not None and second is not None and first.differs_from(second)


def _need_of_transfer(rank: int, wait: Wait, route: Route, positions: Mapping[int, Position]) -> Need:
    sent, received = _totals(route, {member: positions[member].traffic for member in route.members})
    if route.source is None:
        if sent >= received:
            return Need(wait, frozenset(), any_one=True)
        return Need(wait, frozenset(route.members) - {rank}, any_one=True)
    if wait.name == "send":
        peer = route.target
        receiver = positions[peer].traffic
        has_own_receive = receiver.received.get(route, 0) >= wait.ordinal
        is_matched = has_own_receive or _is_taken_by_receive_from_any(route, receiver, sent, received)
    else:
        peer = route.source
        is_matched = positions[peer].traffic.sent.get(route, 0) >= wait.ordinal
    if is_matched and positions[peer].state != "broken":
        return Need(wait, frozenset())
    return Need(wait, frozenset([peer]))


def _totals(route: Route, traffic: Mapping[int, Traffic]) -> tuple[int, int]:
    """Count all sends and all receives that have this route's group, target and tag, whatever their source."""
    routes = [route._replace(source=source) for source in (*route.members, None)]
    sent = sum(sender.sent.get(inbound, 0) for inbound in routes for sender in traffic.values())
    received = sum(traffic[route.target].received.get(inbound, 0) for inbound in routes)
    return sent, received


def _is_taken_by_receive_from_any(route: Route, receiver: Traffic, sent: int, received: int) -> bool:
    """Nobody knows which send a `recv` without a source gets, so only the `_totals` can show that all are taken."""
    return route._replace(source=None) in receiver.received and received >= sent


def stuck(positions: Mapping[int, Position]) -> dict[int, Need]:
    """Return the ranks with an operation that can never finish, each with what that operation needs.

    Looking for a cycle of waits would miss a rank that waits for one that has finished, and would misjudge a receive
    that any rank can satisfy. So this works from the other side: it finds all who can go on, and the rest are stuck.
    """
    needs = {rank: _needs(rank, position.pending, positions) for rank, position in positions.items()}
    able, blocked = _find_who_can_go_on(needs, positions)
    found = {rank: needs[rank][0] for rank in blocked}

    gone = _in_state(positions, "over", "broken") - able
    for rank, position in positions.items():
        # A rank that seems to run may be blocked where we cannot see, as on a GPU. Cutting it harms no work of its own.
        if position.state == "running" and _are_all_hopeless(needs[rank], gone):
            found[rank] = needs[rank][0]
        elif position.needs_threads:
            for thread_need in _needs_of_threads(rank, positions):
                if not thread_need.can_be_met_by(able):
                    found[rank] = thread_need
                    break
    return {rank: found[rank] for rank in sorted(found)}


def _find_who_can_go_on(
    needs: Mapping[int, list[Need]], positions: Mapping[int, Position]
) -> tuple[set[int], set[int]]:
    """Return the ranks that may yet issue operations, and those whose main thread waits in vain.

    Slow is not stuck: whoever runs may yet do anything. So may whoever waits only for such ranks, and so on. A rank
    can be in both sets, if another of its threads can go on.
    """
    able = _in_state(positions, "running")
    able |= {rank for rank, position in positions.items() if position.has_free_thread}
    blocked = _in_state(positions, "waiting")

    def is_freed(rank: int) -> bool:
        return not needs[rank] or any_can_be_met(needs[rank])

    def any_can_be_met(options: list[Need]) -> bool:
        return any(option.can_be_met_by(able) for option in options)

    while True:
        freed = {rank for rank in blocked if is_freed(rank)}
        with_freed_thread = {
            rank for rank in positions.keys() - able if any_can_be_met(_needs_of_threads(rank, positions))
        }
        if not freed and not with_freed_thread:
            return able, blocked
        able |= freed | with_freed_thread
        blocked -= freed


def _in_state(positions: Mapping[int, Position], *states: str) -> set[int]:
    return {rank for rank, position in positions.items() if position.state in states}


def _needs(rank: int, waits: Iterable[Wait], positions: Mapping[int, Position]) -> list[Need]:
    return [need(rank, wait, positions) for wait in waits]


def _needs_of_threads(rank: int, positions: Mapping[int, Position]) -> list[Need]:
    return _needs(rank, filter(None, positions[rank].traffic.threads), positions)


def _are_all_hopeless(needs: list[Need], gone: set[int]) -> bool:
    if not needs:
        return False
    return all(needed.is_hopeless_without(gone) for needed in needs)


def out_of_step(traffic: Mapping[int, Traffic]) -> Mismatch | None:
    """Return the first operation, of those that the ranks have left behind them, that does not match."""
    # While work goes on in a rank's background, the counts may still move, so they prove nothing.
    if any(report.background for report in traffic.values()):
        return None
    lanes = dict.fromkeys(lane for report in traffic.values() for lane in report.issued)
    for lane in lanes:
        mismatch = _differing_call(lane, traffic) or _missing_call(lane, traffic)
        if mismatch is not None:
            return mismatch
    routes = dict.fromkeys(route for report in traffic.values() for route in (*report.sent, *report.received))
    for route in routes:
        mismatch = _unpaired_transfer(route, traffic)
        if mismatch is not None:
            return mismatch
    return _missing_new_group(traffic)


def _differing_call(lane: Lane, traffic: Mapping[int, Traffic]) -> Mismatch | None:
    recent = {rank: traffic[rank].recent.get(lane, {}) for rank in lane.members}
    for ordinal in sorted(set().union(*recent.values())):
        calls = {rank: own[ordinal] for rank, own in recent.items() if ordinal in own}
        first = next(iter(calls.values()))
        if any(first.differs_from(call) for call in calls.values()):
            return Mismatch(calls)
    return None


def _missing_call(lane: Lane, traffic: Mapping[int, Traffic]) -> Mismatch | None:
    counts = {rank: traffic[rank].issued.get(lane, 0) for rank in lane.members}
    least = min(counts.values())
    if least == max(counts.values()):
        return None
    unrecorded = Call(_CALL_BY_LANE_KIND.get(lane.kind, "a collective"))
    calls: dict[int, Call | None] = dict.fromkeys(counts)
    for rank, count in counts.items():
        if count > least:
            calls[rank] = traffic[rank].recent.get(lane, {}).get(least + 1, unrecorded)
    return Mismatch(calls)


def _unpaired_transfer(route: Route, traffic: Mapping[int, Traffic]) -> Mismatch | None:
    sent, received = _totals(route, traffic)
    tag = (("tag", str(route.tag)),) if route.tag else ()
    if route.source is None:
        if received > sent:
            return Mismatch({route.target: Call("recv", tag)})
        return None
    receiver = traffic[route.target]
    surplus = traffic[route.source].sent.get(route, 0) - receiver.received.get(route, 0)
    if surplus < 0:
        receive = Call("recv", (("src", str(route.source)), *tag))
        return Mismatch({route.target: receive, route.source: None})
    if surplus > 0 and not _is_taken_by_receive_from_any(route, receiver, sent, received):
        send = Call("send", (("dst", str(route.target)), *tag))
        return Mismatch({route.source: send, route.target: None})
    return None


def _missing_new_group(traffic: Mapping[int, Traffic]) -> Mismatch | None:
    """Every rank must call `new_group`, even one that is no member. Otherwise later groups get different names."""
    used = {rank: report.names_used for rank, report in traffic.items()}
    least = min(used.values())
    if least == max(used.values()):
        return None
    return Mismatch({rank: Call("new_group") if count > least else None for rank, count in used.items()})
