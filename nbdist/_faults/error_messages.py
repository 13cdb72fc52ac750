"""Turns the record of a failed cell into one error: what happened, where, what it cost and what to do."""

from collections.abc import Mapping
from contextlib import suppress

from .._base import stacks, text
from .._base.errors import Deadlock, RankCrashed, RankError, RankTimeout, interruption
from .._base.stacks import Stack
from .._pool.process import RankProcess
from .._protocol import messages as m
from .._protocol.traffic import Mismatch, Route
from .._serialize import pickling
from . import crashes
from .cell_record import CellRecord
from .deadlocks import Need

MESSAGE_LIMIT = 20_000


def traceback(failure: m.Failure) -> str:
    return text.shorten(failure.traceback.rstrip(), MESSAGE_LIMIT)


def error(
    record: CellRecord, dead: Mapping[int, RankProcess], hints: list[str], aftermath: list[str], timeout: float | None
) -> BaseException:
    causes = {rank: failure for rank, failure in record.failures.items() if record.is_cause(rank)}
    crashed = {rank: process for rank, process in dead.items() if not process.killed} or (
        {} if record.stopped else dead
    )
    kind: type[RankError] = RankError
    first_raised = min((failure.time for failure in causes.values()), default=float("inf"))
    if record.intrusion is not None:
        first, lines = record.ranks[0], [f"{record.intrusion}, so the cell was stopped.", *_crashed(record, dead)]
    elif record.stopped is not None:
        kind, first = RankTimeout, min(record.stacks, default=record.ranks[0])
        lines = [f"the cell was still running after {timeout:g} s." if record.timed_out else "the cell was stopped."]
        lines += [*positions(record.stacks, whole=record.timed_out), *_raised(causes), *_crashed(record, dead)]
    elif crashed and min(process.died or 0 for process in crashed.values()) < first_raised:
        kind, first = RankCrashed, min(crashed, key=lambda rank: crashed[rank].died or 0)
        lines = [*_crashed(record, crashed), *_mismatched(record), *_raised(causes)]
    elif record.mismatch and not record.mismatch.ran and not causes:
        kind, first, lines = Deadlock, min(record.mismatch.calls), _mismatched(record)
    elif causes and first_raised < min(record.cut.values(), default=float("inf")):
        first = _first(causes)
        lines = [*_raised(causes), *hints, *_crashed(record, dead), *_followers(record, causes)]
    elif record.mismatch or record.stuck:
        kind = RankError if record.overdue else Deadlock
        calls = record.mismatch.calls if record.mismatch else {}
        first = min(record.stuck or [rank for rank, call in calls.items() if call])
        lines = [*(_mismatched(record) or _stuck(record)), *_raised(causes), *_crashed(record, dead)]
    else:  # only the process group complained
        first = min(record.failures, key=lambda rank: record.failures[rank].time)
        lines = [*_raised({first: record.failures[first]}), *_followers(record, {first: record.failures[first]})]
    message = text.encodable("\n".join([*lines, *aftermath]))
    if record.stopped is not None and not record.timed_out and record.intrusion is None:
        return interruption(message, first)
    rebuilt = {rank: _rebuild(failure) for rank, failure in sorted(record.failures.items())}
    errors: dict[int, BaseException] = {rank: RankCrashed(crashes.headline(rank, dead[rank]), rank) for rank in dead}
    for rank, failure in record.failures.items():
        errors[rank] = rebuilt[rank] or RuntimeError(f"{failure.kind}: {failure.message}")
    result = kind(message, first, dict(sorted(errors.items())))
    result.__cause__ = rebuilt.get(first) if kind is RankError and record.stopped is None else None
    return result


def _first(causes: Mapping[int, m.Failure]) -> int:
    """Of ranks that raised the very same error, the lowest stands for all."""
    earliest = min(causes.values(), key=lambda failure: failure.time)
    return min(rank for rank, failure in causes.items() if failure.traceback == earliest.traceback)


def _rebuild(failure: m.Failure) -> BaseException | None:
    with suppress(Exception):
        if failure.exception and isinstance(rebuilt := pickling.take(failure.exception), BaseException):
            return rebuilt
    return None


def _raised(causes: Mapping[int, m.Failure]) -> list[str]:
    """Each distinct error once, earliest first. Those from one place that differ only in their text take a line."""
    lines: list[str] = []
    places: set[tuple[str, Stack]] = set()
    groups = text.alike({rank: failure.traceback for rank, failure in causes.items()}).values()
    for ranks in sorted(groups, key=lambda ranks: min(causes[rank].time for rank in ranks)):
        failure = causes[ranks[0]]
        gist = text.shorten(failure.message.strip().partition("\n")[0], 300)
        lines.append(f"{text.who(ranks)} raised {failure.kind}{': ' if gist else ''}{gist}")
        if (failure.kind, failure.stack) not in places and len(places) < 3:
            places.add((failure.kind, failure.stack))
            lines += ["", traceback(failure), ""]
    return lines


def _followers(record: CellRecord, causes: Mapping[int, m.Failure]) -> list[str]:
    followers = (record.failures.keys() | record.cut.keys()) - causes.keys()
    calls = {record.stuck[rank].wait.name if rank in record.stuck else "a collective" for rank in followers}
    where = calls.pop() if len(calls) == 1 else "collectives"
    return [f"That stopped {text.who(followers)}, waiting in {where}."] if followers else []


def _crashed(record: CellRecord, dead: Mapping[int, RankProcess]) -> list[str]:
    lines: list[str] = []
    for index, rank in enumerate(sorted(dead, key=lambda rank: dead[rank].died or 0)):
        if (headline := f"{crashes.headline(rank, dead[rank])}.") not in lines:  # a lost node's ranks share theirs
            lines += [headline, *(crashes.details(dead[rank], record.last_seen.get(rank)) if index < 2 else ())]
    return lines


def _mismatched(record: CellRecord) -> list[str]:
    if record.mismatch is None:
        return []
    made = {rank: call for rank, call in record.mismatch.calls.items() if call is not None}
    absent = record.mismatch.calls.keys() - made.keys()
    sides = [
        f"{text.who(ranks)} called {call}" for call, ranks in text.alike({r: str(c) for r, c in made.items()}).items()
    ]
    if len(sides) > 1:
        effect = "Any result is wrong." if record.mismatch.ran else "It was stopped before it ran."
        headline = f"{', but '.join(sides)}. {effect}"
    else:
        headline = f"{sides[0]}, but {_absence(absent, record) if absent else 'no rank answered it'}."
    return [headline, *positions({rank: call.stack or record.stacks.get(rank, ()) for rank, call in made.items()})]


def _absence(ranks: set[int] | frozenset[int], record: CellRecord) -> str:
    left_out, done = ranks - set(record.ranks), ranks & set(record.ranks)
    parts = [f"{text.who(done)} finished the cell without calling it"] * bool(done)
    parts += [f"{text.who(left_out)} did not run this cell"] * bool(left_out)
    return " and ".join(parts)


def _stuck(record: CellRecord) -> list[str]:
    phrases = {}
    for rank, need in record.stuck.items():
        phrases[rank] = f"in {need.wait.name}"
        among_some = isinstance(need.wait.on, Route) or len(need.wait.on.members) < len(record.ranks)
        if among_some or need.ranks - record.stuck_over:
            phrases[rank] += f" for {'any of ' * need.any_one}{text.who(need.ranks)}" if need.ranks else ""
    waits = [
        f"{text.who(ranks)} wait{'s' * (len(ranks) == 1)} {phrase}" for phrase, ranks in text.alike(phrases).items()
    ]
    awaited = frozenset().union(*(need.ranks for need in record.stuck.values()))
    if record.overdue:
        ending = ", and the collective timeout has passed. To allow more, raise --collective-timeout."
    elif absent := awaited & record.stuck_over:
        ending = f", but {_absence(absent, record)}."
    elif awaited:
        ending = ", so none can go on."
    else:
        ending = ", and nothing moves. Run the cell with --check to compare the calls."
    return ["; ".join(waits) + ending, *positions({rank: record.stacks.get(rank, ()) for rank in record.stuck})]


def positions(by_rank: Mapping[int, Stack], whole: bool = False) -> list[str]:
    """Where each rank is, with ranks in the same place merged."""
    known = {rank: stack for rank, stack in by_rank.items() if stack}
    if not whole:
        places = text.alike({rank: stacks.where(stack) for rank, stack in known.items()})
        return [f"  {text.who(ranks)}, {place}" for place, ranks in places.items()]
    return [
        line for stack, ranks in text.alike(known).items() for line in (f"{text.who(ranks)}:", *stacks.lines(stack))
    ]


def waiting_for_threads(stuck: Mapping[int, Need], with_threads: list[int]) -> str:
    waits = text.alike({rank: f"in {need.wait.name} for {text.who(need.ranks)}" for rank, need in stuck.items()})
    who = "; ".join(f"{text.who(ranks)} wait{'s' * (len(ranks) == 1)} {what}" for what, ranks in waits.items())
    return f"{who.capitalize()}. Only a thread on {text.who(with_threads)} can still end that. If none will, interrupt."


def left_to_threads(mismatch: Mismatch, with_threads: set[int]) -> str:
    made = {rank: call for rank, call in mismatch.calls.items() if call is not None}
    return (
        f"{text.who(made).capitalize()} called {made[min(made)]}, which is still unmatched. If no thread on "
        f"{text.who(with_threads)} matches it, a later cell's call will, and give a wrong result."
    )
