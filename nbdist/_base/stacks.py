"""Stacks as the user should see them."""

import contextlib
import linecache
import os
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

import IPython

from .._compat import torch_text
from . import libraries, sources

_HIDDEN = (
    libraries.OURS,
    os.path.dirname(IPython.__file__) + os.sep,
    contextlib.__file__,
    "<string>",
    "<decorator-gen",
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str
    users: bool  # in the user's own code, as opposed to a library


Stack = tuple[Frame, ...]


def is_ours(filename: str) -> bool:
    return filename.startswith(libraries.OURS)


def is_hidden(filename: str) -> bool:
    return filename.startswith(_HIDDEN) or torch_text.is_logging_wrapper(filename)


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def places(frames: Iterable[FrameType]) -> list[tuple[str, int, str]]:
    """For `from_lines`, from what `walk` gives."""
    return [(one.f_code.co_filename, one.f_lineno, one.f_code.co_name) for one in frames][::-1]


def from_lines(lines: Iterable[tuple[str, int, str]]) -> Stack:
    shown = [(file, line or 0, name) for file, line, name in lines if not is_hidden(file)]
    return tuple(
        Frame(sources.label(file) or file, line, name, linecache.getline(file, line).strip(), is_users(file))
        for file, line, name in shown
    )


def is_users(filename: str) -> bool:
    generated = filename.startswith("<frozen") or torch_text.is_generated(filename)
    return not (generated or libraries.is_installed(filename))


def where(stack: Stack) -> str:
    """The innermost line of the user's own."""
    frame = next((frame for frame in reversed(stack) if frame.users), stack[-1])
    place = (
        f"line {frame.line}" if frame.function == "<module>" and sum(one.users for one in stack) == 1 else _place(frame)
    )
    return f"{place}:  {frame.source}" if frame.source else place


def lines(stack: Stack) -> list[str]:
    return [line for frame in stack for line in (f"  {_place(frame)}", f"    {frame.source}") if line.strip()]


def _place(frame: Frame) -> str:
    return f"{frame.file}, line {frame.line}" + ("" if frame.function == "<module>" else f", in {frame.function}")
