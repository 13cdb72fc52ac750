"""What a cluster asks of whoever starts its workers for it."""

from ..launcher import Ending


class Provider:
    """The defaults suit workers that the user starts."""

    def delay(self) -> str | None:
        """Why no worker can come yet. That time does not count. Raises if they never will."""
        return None

    def cause_of_loss(self, host: str) -> str | None:
        return None

    def hear_warning(self) -> None:
        """A worker has got a signal that announces the end."""

    def ending(self) -> Ending | None:
        return None

    def describe(self) -> str:
        return ""

    def close(self) -> None:
        """After the workers were dismissed."""
