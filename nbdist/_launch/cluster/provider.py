"""What a cluster asks of whoever starts its workers for it."""

from ..launcher import Ending


class Provider:
    """The defaults suit workers that the user starts."""

    def delay(self) -> str | None:
        """Return why no worker can come yet, which stops the clock of the timeout. Raise if none ever will."""
        return None

    def cause_of_loss(self, host: str) -> str | None:
        """Return why the worker on this host is gone, if that is known."""
        return None

    def hear_warning(self) -> None:
        """Note that a worker has got a signal which announces the end of the job."""

    def ending(self) -> Ending | None:
        """Tell whether the nodes are about to be taken away."""
        return None

    def describe(self) -> str:
        """Return a sentence on the state of the nodes, for the user."""
        return ""

    def close(self) -> None:
        """Clean up, after the workers were dismissed."""
