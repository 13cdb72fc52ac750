"""Conversations with the ranks that never block the world's thread, so that a cell can cut one short."""

from collections.abc import Generator, Mapping
from typing import Any, TypeVar

from .._base import text
from .._protocol import messages as m

T = TypeVar("T")

# It yields requests by rank, and is sent the replies. It is closed if it is given up.
Exchange = Generator[dict[int, m.Request[Any]], dict[int, Any], T]


class NotKept(Exception):
    """Ends a snapshot that cannot be kept. The user hears of each `subject` only once."""

    def __init__(self, subject: str, trouble: str) -> None:
        self.subject = subject
        self.trouble = trouble


class Postponed(Exception):
    """Ends a snapshot inside a cell that would cost too much of the time since the last one."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # that it is expected to take


def require_success(answers: Mapping[int, object], verb: str) -> None:
    for rank, answer in answers.items():
        if isinstance(answer, m.Failure):
            cause = text.shorten(f"{answer.kind}: {answer.message}", 200)
            raise NotKept(verb, f"A snapshot could not be {verb} on rank {rank} ({cause}).")
