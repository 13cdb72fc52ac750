"""Describes an exception with the user's frames and none of ours."""

import logging
import re
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from .._base import debug_log, errors, sources, stacks, text
from .._base.errors import TransferError
from .._collectives.rank_check import Refused
from .._compat import torch_text
from .._environment import warning_filters
from .._protocol import messages as m
from .._protocol.spill import IN_MEMORY, Spill
from .._serialize import pickling

_log = logging.getLogger(__name__)
_SEARCHED_LENGTH = 2000  # characters of a message in which torch's phrases are looked for


class Unloadable(Exception):
    """The function, its arguments or the pushed values could not be unpickled."""


def pack(error: BaseException, spill: Spill) -> m.Failed:
    now = time.time()
    chain = errors.chain(error)
    message = text.summary(error).partition(": ")[2]
    frames = traceback.walk_tb(error.__traceback__)
    stack = stacks.from_lines((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    exception = None
    with debug_log.ignoring_errors("pickling an exception"):
        exception = pickling.dumps(error, IN_MEMORY, homeward=True)
    failure = m.Failure(
        kind=type(error).__name__,
        message=message,
        traceback=_format(error),
        exception=exception,
        time=now,
        stack=stack,
        interrupted=any(isinstance(link, KeyboardInterrupt) for link in chain),
        from_group=any(map(_from_group, chain)),
        unloadable=isinstance(error, Unloadable),
        missing_name=_missing_name(error, message),
        out_of_memory=any(map(_is_out_of_memory, chain)),
    )
    try:
        return m.Failed(pickling.dumps(failure, spill))
    except TransferError:  # The temp folder is full.
        return m.Failed(pickling.dumps(failure, IN_MEMORY))


def _missing_name(error: BaseException, message: str) -> str | None:
    """Return the name of the variable or the notebook's class that the rank lacked, if that was the error."""
    unpickling = re.match(r"Can't get attribute '(\w+)' on <module '__main__'", message)
    if unpickling:
        return unpickling[1]
    return getattr(error, "name", None) if isinstance(error, NameError) else None


def _from_group(error: BaseException) -> bool:
    if isinstance(error, Refused):
        return True
    return isinstance(error, RuntimeError) and torch_text.is_group_error(text.summary(error)[:_SEARCHED_LENGTH])


def _is_out_of_memory(error: BaseException) -> bool:
    return torch_text.is_out_of_memory(text.summary(error)[:_SEARCHED_LENGTH])


def _format(error: BaseException) -> str:
    """Format the traceback, and those of all chained and grouped exceptions, with cells under their own names."""
    top = traceback.TracebackException.from_exception(error)
    pending = [top]
    while pending:
        report = pending.pop()
        report.stack[:] = [frame for frame in report.stack if not stacks.is_hidden(frame.filename)]
        for frame in report.stack:
            frame.filename = sources.label(frame.filename) or frame.filename
        pending += [chained for chained in (report.__cause__, report.__context__) if chained is not None]
        pending += getattr(report, "exceptions", None) or ()
    return "".join(top.format())


def answer(handlers: Mapping[type, Callable[[Any], object]], spill: Spill, request: m.Request[Any]) -> object:
    """Answer a request in the middle of a cell. Its error becomes the reply, so that it does not end the cell."""
    _log.debug("The paused cell handles %s.", type(request).__name__)
    try:
        with warning_filters.muted():
            return handlers[type(request)](request)
    except Exception as error:
        return pack(error, spill)
