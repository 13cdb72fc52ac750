"""Describes an exception with the user's frames and none of ours."""

import re
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .._base import errors, sources, stacks, text
from .._base.errors import TransferError
from .._collectives.rank_check import Refused
from .._compat import torch_text
from .._environment import warning_filters
from .._protocol import messages as m
from .._protocol.spill import IN_MEMORY, Spill
from .._serialize import pickling


class Unloadable(Exception):
    """The function, its arguments or the pushed values could not be unpickled."""


def pack(error: BaseException, spill: Spill) -> m.Failed:
    now = time.time()
    chain = errors.chain(error)
    message = text.summary(error).partition(": ")[2]
    frames = traceback.walk_tb(error.__traceback__)
    exception = None
    with suppress(Exception):
        exception = pickling.dumps(error, IN_MEMORY, homeward=True)
    failure = m.Failure(
        kind=type(error).__name__,
        message=message,
        traceback=_format(error),
        exception=exception,
        time=now,
        stack=stacks.from_lines((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames),
        interrupted=any(isinstance(link, KeyboardInterrupt) for link in chain),
        from_group=any(map(_from_group, chain)),
        unloadable=isinstance(error, Unloadable),
        missing_name=_missing_name(error, message),
        out_of_memory=any(torch_text.is_out_of_memory(text.summary(link)[:2000]) for link in chain),
    )
    try:
        return m.Failed(pickling.dumps(failure, spill))
    except TransferError:  # the temp folder is full
        return m.Failed(pickling.dumps(failure, IN_MEMORY))


def _missing_name(error: BaseException, message: str) -> str | None:
    if unpickling := re.match(r"Can't get attribute '(\w+)' on <module '__main__'", message):
        return unpickling[1]
    return getattr(error, "name", None) if isinstance(error, NameError) else None


def _from_group(error: BaseException) -> bool:
    return isinstance(error, Refused) or (
        isinstance(error, RuntimeError) and torch_text.is_group_error(text.summary(error)[:2000])
    )


def _format(error: BaseException) -> str:
    top = traceback.TracebackException.from_exception(error)
    pending = [top]
    while pending:
        report = pending.pop()
        report.stack[:] = [frame for frame in report.stack if not stacks.is_hidden(frame.filename)]
        for frame in report.stack:
            frame.filename = sources.label(frame.filename) or frame.filename
        pending += filter(None, [report.__cause__, report.__context__, *(getattr(report, "exceptions", None) or ())])
    return "".join(top.format())


def answer(handlers: Mapping[type, Callable[[Any], object]], spill: Spill, request: m.Request[Any]) -> object:
    """In the middle of a cell, which the request's own error must not end."""
    try:
        with warning_filters.muted():
            return handlers[type(request)](request)
    except Exception as error:
        return pack(error, spill)
