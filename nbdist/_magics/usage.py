"""Makes a bad option one line, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from IPython.core.error import UsageError

from .._base.errors import BadOption
from .._protocol import output


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        if output.emit is not None:
            raise BadOption("this code is already running on a rank")
        yield
    except BadOption as error:
        raise UsageError(str(error)) from None
