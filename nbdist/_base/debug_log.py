"""The log that `NBDIST_LOG=debug` switches on, in the notebook and on the ranks.

A module writes to it through `logging.getLogger(__name__)`.
"""

import logging
import os
import sys

NAME = "nbdist"
_logger = logging.getLogger(NAME)


class _ToStandardError(logging.Handler):
    """Jupyter and the ranks replace `sys.stderr`, so it is looked up for each record."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{self.format(record)}\n")


def configure(process: str = "notebook") -> None:
    """Follow the environment. Without the variable, a user's own `level=DEBUG` does not show our records."""
    is_wanted = os.environ.get("NBDIST_LOG", "").strip().lower() == "debug"
    level = logging.DEBUG if is_wanted else logging.WARNING
    if _logger.level != level:  # Setting it touches every logger, and so copies pages that a rank shares with its fork.
        _logger.setLevel(level)
    _logger.handlers = [handler for handler in _logger.handlers if not isinstance(handler, _ToStandardError)]
    if is_wanted:
        handler = _ToStandardError()
        handler.setFormatter(logging.Formatter(f"%(asctime)s {process} %(name)s: %(message)s"))
        _logger.addHandler(handler)


class ignoring_errors:
    """Use this in the place of `suppress(Exception)`. `during` completes "An error was ignored while ..."."""

    def __init__(self, during: str) -> None:
        self._during = during

    def __enter__(self) -> None:
        return None

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        _logger.debug("An error was ignored while %s.", self._during, exc_info=error)
        return True
