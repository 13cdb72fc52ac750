"""Turns the record of a failed cell into one error: what happened, where, what it cost and what to do."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._base import debug_log, stacks, text
from .._base.errors import Deadlock, RankCrashed, RankError, RankTimeout, interruption
from .._base.stacks import Stack
from .._pool.process import RankProcess
from .._protocol import messages as m
from .._protocol.traffic import Mismatch, Route
from .._serialize import pickling
from . import crashes
from .cell_record import CellRecord
from .deadlocks import Need

MESSAGE_LIMIT = 20_000  # characters of one traceback
_MOST_TRACEBACKS = 3
_MOST_CRASH_DETAILS = 2


class _Explanation(NamedTuple):
    kind: type[RankError]
    first: int  # the rank that the error is put down to
    lines: list[str]


def traceback(failure: m.Failure) -> str:
    return text.shorten(failure.traceback.rstrip(), MESSAGE_LIMIT)


def error(
    record: CellRecord, dead: Mapping[int, RankProcess], hints: list[str], aftermath: list[str], timeout: float | None
) -> BaseException:
    """Make the exception for the user. `hints` follow a rank's own error, and `aftermath` ends the message."""
    kind, first, lines = _explain(record, dead, hints, timeout)
    message = text.encodable("\n".join([*lines, *aftermath]))
    if record.stopped is not None and not record.timed_out and record.intrusion is None:
        return interruption(message, first)
    rebuilt = {rank: _rebuild(failure) for rank, failure in sorted(record.failures.items())}
    errors: dict[int, BaseException] = {rank: RankCrashed(crashes.headline(rank, dead[rank]), rank) for rank in dead}
    for rank, failure in record.failures.items():
        errors[rank] = rebuilt[rank] or RuntimeError(f"{failure.kind}: {failure.message}")
    result = kind(message, first, dict(sorted(errors.items())))
    has_remote_cause = kind is RankError and record.stopped is None
    result.__cause__ = rebuilt.get(first) if has_remote_cause else None
    return result


def _explain(
    record: CellRecord, dead: Mapping[int, RankProcess], hints: list[str], timeout: float | None
) -> _Explanation:
    """Choose the fault that leads the message.

    One fault brings on others: a crash makes the other ranks' collectives raise, and an exception leaves them stuck.
    The user needs the first cause first, so the order of these cases matters.
    """
    causes = {rank: failure for rank, failure in record.failures.items() if record.is_cause(rank)}
    first_raised = min((failure.time for failure in causes.values()), default=math.inf)

    if record.intrusion is not None:
        lines = [f"{record.intrusion}, so the cell was stopped.", *_crashed(record, dead)]
        return _Explanation(RankError, record.ranks[0], lines)

    if record.stopped is not None:
        headline = f"the cell was still running after {timeout:g} s." if record.timed_out else "the cell was stopped."
        places = positions(record.stacks, whole=record.timed_out)
        lines = [headline, *places, *_raised(causes), *_crashed(record, dead)]
        return _Explanation(RankTimeout, min(record.stacks, default=record.ranks[0]), lines)

    # The ranks that we killed count only if none died by itself.
    died_unaided = {rank: process for rank, process in dead.items() if not process.killed}
    crashed = died_unaided or dead
    if crashed:
        first = _in_order_of_death(crashed)[0]
        if (crashed[first].died or 0) < first_raised:
            lines = [*_crashed(record, crashed), *_mismatched(record), *_raised(causes)]
            return _Explanation(RankCrashed, first, lines)

    if record.mismatch and not record.mismatch.ran and not causes:  # `--check` refused the calls.
        return _Explanation(Deadlock, min(record.mismatch.calls), _mismatched(record))

    if first_raised < min(record.cut.values(), default=math.inf):
        lines = [*_raised(causes), *hints, *_crashed(record, dead), *_followers(record, causes)]
        return _Explanation(RankError, _first(causes), lines)

    if record.mismatch or record.stuck:
        deadlock = _mismatched(record) or _stuck(record)
        lines = [*deadlock, *_raised(causes), *_crashed(record, dead)]
        return _Explanation(RankError if record.overdue else Deadlock, _first_in_deadlock(record), lines)

    # Only the process group complained.
    first = min(record.failures, key=lambda rank: record.failures[rank].time)
    earliest = {first: record.failures[first]}
    return _Explanation(RankError, first, [*_raised(earliest), *_followers(record, earliest)])


def _in_order_of_death(dead: Mapping[int, RankProcess]) -> list[int]:
    return sorted(dead, key=lambda rank: dead[rank].died or 0)


def _first_in_deadlock(record: CellRecord) -> int:
    if record.stuck:
        return min(record.stuck)
    assert record.mismatch is not None
    return min(record.mismatch.calls_made)


def _first(causes: Mapping[int, m.Failure]) -> int:
    """Of ranks that raised the very same error, the lowest stands for all."""
    earliest = min(causes.values(), key=lambda failure: failure.time)
    return min(rank for rank, failure in causes.items() if failure.traceback == earliest.traceback)


def _rebuild(failure: m.Failure) -> BaseException | None:
    """Return the rank's own exception, if it can be unpickled here."""
    if failure.exception is None:
        return None
    with debug_log.ignoring_errors("unpickling a rank's exception"):
        rebuilt = pickling.take(failure.exception)
        if isinstance(rebuilt, BaseException):
            return rebuilt
    return None


def _raised(causes: Mapping[int, m.Failure]) -> list[str]:
    """List each distinct error once, earliest first. Errors from the same place share one traceback."""
    lines: list[str] = []
    places: set[tuple[str, Stack]] = set()
    groups = text.alike({rank: failure.traceback for rank, failure in causes.items()}).values()
    for ranks in sorted(groups, key=lambda ranks: min(causes[rank].time for rank in ranks)):
        failure = causes[ranks[0]]
        gist = text.shorten(failure.message.strip().partition("\n")[0], 300)
        headline = f"{text.who(ranks)} raised {failure.kind}"
        lines.append(f"{headline}: {gist}" if gist else headline)
        place = (failure.kind, failure.stack)
        if place not in places and len(places) < _MOST_TRACEBACKS:
            places.add(place)
            lines += ["", traceback(failure), ""]
    return lines


def _followers(record: CellRecord, causes: Mapping[int, m.Failure]) -> list[str]:
    """Name the ranks that failed only because they waited for those in `causes`."""
    followers = (record.failures.keys() | record.cut.keys()) - causes.keys()
    if not followers:
        return []
    calls = {record.stuck[rank].wait.name for rank in followers & record.stuck.keys()} or {"a collective"}
    where = calls.pop() if len(calls) == 1 else "collectives"
    return [f"That stopped {text.who(followers)}, waiting in {where}."]


def _crashed(record: CellRecord, dead: Mapping[int, RankProcess]) -> list[str]:
    lines: list[str] = []
    for index, rank in enumerate(_in_order_of_death(dead)):
        headline = f"{crashes.headline(rank, dead[rank])}."
        if headline in lines:  # The ranks of a lost node share theirs.
            continue
        lines.append(headline)
        if index < _MOST_CRASH_DETAILS:
            lines += crashes.details(dead[rank], record.last_seen.get(rank))
    return lines


def _mismatched(record: CellRecord) -> list[str]:
    if record.mismatch is None:
        return []
    made = record.mismatch.calls_made
    absent = record.mismatch.calls.keys() - made.keys()
    callers = text.alike({rank: str(call) for rank, call in made.items()})
    sides = [f"{text.who(ranks)} called {call}" for call, ranks in callers.items()]
    if len(sides) > 1:
        effect = "Any result is wrong." if record.mismatch.ran else "It was stopped before it ran."
        headline = f"{', but '.join(sides)}. {effect}"
    elif absent:
        headline = f"{sides[0]}, but {_absence(absent, record)}."
    else:
        headline = f"{sides[0]}, but no rank answered it."
    call_stacks = {rank: call.stack or record.stacks.get(rank, ()) for rank, call in made.items()}
    return [headline, *positions(call_stacks)]


def _absence(ranks: set[int] | frozenset[int], record: CellRecord) -> str:
    """Say why these ranks never made the call."""
    done = ranks & set(record.ranks)
    left_out = ranks - set(record.ranks)
    reasons = []
    if done:
        reasons.append(f"{text.who(done)} finished the cell without calling it")
    if left_out:
        reasons.append(f"{text.who(left_out)} did not run this cell")
    return " and ".join(reasons)


def _stuck(record: CellRecord) -> list[str]:
    waits = _who_waits({rank: _describe_wait(need, record) for rank, need in record.stuck.items()})
    awaited = frozenset().union(*(need.ranks for need in record.stuck.values()))
    absent = awaited & record.stuck_over
    if record.overdue:
        ending = ", and the collective timeout has passed. To allow more, raise --collective-timeout."
    elif absent:
        ending = f", but {_absence(absent, record)}."
    elif awaited:
        ending = ", so none can go on."
    else:
        ending = ", and nothing moves. Run the cell with --check to compare the calls."
    return [waits + ending, *positions({rank: record.stacks.get(rank, ()) for rank in record.stuck})]


def _describe_wait(need: Need, record: CellRecord) -> str:
    """The awaited ranks are left out where the rest of the sentence makes plain who they are."""
    among_some = isinstance(need.wait.on, Route) or len(need.wait.on.members) < len(record.ranks)
    awaits_running_ranks = bool(need.ranks - record.stuck_over)
    if not need.ranks or not (among_some or awaits_running_ranks):
        return f"in {need.wait.name}"
    if need.any_one:
        return f"in {need.wait.name} for any of {text.who(need.ranks)}"
    return f"in {need.wait.name} for {text.who(need.ranks)}"


def _who_waits(phrases: Mapping[int, str]) -> str:
    """As in "rank 0 waits in barrier; ranks 1-2 wait in recv"."""
    clauses = []
    for phrase, ranks in text.alike(phrases).items():
        verb = "waits" if len(ranks) == 1 else "wait"
        clauses.append(f"{text.who(ranks)} {verb} {phrase}")
    return "; ".join(clauses)


def positions(by_rank: Mapping[int, Stack], whole: bool = False) -> list[str]:
    """Say where each rank is, in one line or with its `whole` stack. Ranks in the same place are merged."""
    known = {rank: stack for rank, stack in by_rank.items() if stack}
    if not whole:
        places = text.alike({rank: stacks.where(stack) for rank, stack in known.items()})
        return [f"  {text.who(ranks)}, {place}" for place, ranks in places.items()]
    lines = []
    for stack, ranks in text.alike(known).items():
        lines += [f"{text.who(ranks)}:", *stacks.lines(stack)]
    return lines


def waiting_for_threads(stuck: Mapping[int, Need], with_threads: Iterable[int]) -> str:
    who = _who_waits({rank: f"in {need.wait.name} for {text.who(need.ranks)}" for rank, need in stuck.items()})
    return f"{who.capitalize()}. Only a thread on {text.who(with_threads)} can still end that. If none will, interrupt."


def left_to_threads(mismatch: Mismatch, with_threads: set[int]) -> str:
    made = mismatch.calls_made
    return (
        f"{text.who(made).capitalize()} called {made[min(made)]}, which is still unmatched. If no thread on "
        f"{text.who(with_threads)} matches it, a later cell's call will, and give a wrong result."
    )
