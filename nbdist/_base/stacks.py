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
    """Yield the frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def places(frames: Iterable[FrameType]) -> list[tuple[str, int, str]]:
    """Copy the file, line and function of the frames that `walk` gives, outermost first, for `from_lines`.

    Unlike that, it reads no file. So it never gives up the GIL, and is safe with another thread's frames.
    """
    return [(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames][::-1]


def from_lines(lines: Iterable[tuple[str, int, str]]) -> Stack:
    """Make a stack for the user: with the source of each line, and without the frames of nbdist and IPython."""
    frames = []
    for file, line, function in lines:
        if not is_hidden(file):
            frames.append(_frame(file, line or 0, function))
    return tuple(frames)


def _frame(file: str, line: int, function: str) -> Frame:
    source = linecache.getline(file, line).strip()
    return Frame(file=sources.label(file) or file, line=line, function=function, source=source, users=is_users(file))


def is_users(filename: str) -> bool:
    generated = filename.startswith("<frozen") or torch_text.is_generated(filename)
    return not (generated or libraries.is_installed(filename))


def where(stack: Stack) -> str:
    """Describe the innermost line of the user's own or, if there is none, the innermost of all."""
    users_frames = [frame for frame in stack if frame.users]
    frame = (users_frames or stack)[-1]
    is_in_the_cell_itself = frame.function == "<module>" and len(users_frames) == 1
    place = f"line {frame.line}" if is_in_the_cell_itself else _place(frame)
    return f"{place}:  {frame.source}" if frame.source else place


def lines(stack: Stack) -> list[str]:
    """Lay a whole stack out as a traceback does."""
    found = []
    for frame in stack:
        found.append(f"  {_place(frame)}")
        if frame.source.strip():
            found.append(f"    {frame.source}")
    return found


def _place(frame: Frame) -> str:
    if frame.function == "<module>":
        return f"{frame.file}, line {frame.line}"
    return f"{frame.file}, line {frame.line}, in {frame.function}"
