"""The exceptions that users catch."""

import traceback
from collections.abc import Mapping
from functools import partial


class Explained(Exception):
    """An error whose message is the whole story, so IPython shows none of our frames with it."""

    def _render_traceback_(self) -> list[str]:
        return render(self)


def render(error: BaseException) -> list[str]:
    return f"\x1b[31m{type(error).__name__}\x1b[39m: {error}".splitlines()


def interruption(message: str, rank: int | None = None) -> KeyboardInterrupt:
    """Make the error of a stopped cell. `rank` is one that was still running."""
    stop = KeyboardInterrupt(message)
    if rank is not None:
        stop.rank = rank  # type: ignore[attr-defined]
    stop._render_traceback_ = partial(render, KeyboardInterrupt(message))  # type: ignore[attr-defined]
    return stop


def add_line(error: BaseException, line: str) -> None:
    """End the message of one of our errors with this line."""
    message = f"{error}\n{line}"
    error.args = (message,)
    if isinstance(error, KeyboardInterrupt):
        error._render_traceback_ = partial(render, KeyboardInterrupt(message))  # type: ignore[attr-defined]


def chain(error: BaseException | None) -> list[BaseException]:
    """List the error and those that led to it, latest first. The chain may be a cycle."""
    links: list[BaseException] = []
    while error is not None and not any(error is link for link in links):
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def clear_frames(error: BaseException) -> None:
    for link in chain(error):
        traceback.clear_frames(link.__traceback__)


class TransferError(Explained):
    """A value cannot travel between the notebook and the ranks. The ranks' variables are intact."""

    __module__ = "nbdist"


class RankError(Explained):
    """Code failed on a rank.

    `rank` is the rank that failed first, and `errors` maps each rank that raised to its exception.
    `__cause__` is the first rank's exception, if it could be rebuilt in this process.
    """

    __module__ = "nbdist"

    def __init__(self, message: str, rank: int = 0, errors: Mapping[int, BaseException] | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.errors = dict(errors or {})


class RankCrashed(RankError):
    """A rank's process died, or did not start."""

    __module__ = "nbdist"


class Deadlock(RankError):
    """The ranks' collectives do not match, so some could never finish, or would finish wrongly."""

    __module__ = "nbdist"


class RankTimeout(RankError):
    """The ranks were still running when the time allowed had passed."""

    __module__ = "nbdist"


class Detached(Explained):
    """This process is no longer in charge of a named world, and so cannot say how its work ends."""


class BadOption(ValueError):
    """An option that cannot be honoured. The magics turn it into a one-line UsageError."""
