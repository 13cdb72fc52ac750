"""`input()` and the debugger on a rank, through the notebook's prompt."""

import builtins
import getpass
import io
import pdb
import sys
from types import FrameType
from typing import Any

from IPython.core.debugger import Pdb

from .._base import sources, stacks
from .._output import rank_capture
from .._protocol import messages as m
from .._protocol.channel import Caller


class Console:
    """Takes over `input()`, `getpass()` and `breakpoint()` on a rank, and sends their prompts to the notebook."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self._stepping: _Debugger | None = None
        builtins.input = lambda prompt="": self.read(m.Prompt(str(prompt)))
        getpass.getpass = lambda prompt="Password: ", *_, **__: self.read(m.Prompt(prompt, secret=True))
        sys.breakpointhook = pdb.set_trace = self._set_trace

    def _set_trace(self, *_: object, **__: object) -> None:
        self._stepping = _Debugger(self)
        self._stepping.set_trace(sys._getframe(1))  # type: ignore[no-untyped-call]

    def end_cell(self) -> None:
        """Stop stepping. After a step past the cell's last line, the debugger would stop in the next cell."""
        if self._stepping is not None:
            self._stepping.clear_all_breaks()
            self._stepping.set_continue()
            self._stepping = None

    def read(self, prompt: m.Prompt) -> str:
        if not rank_capture.running.is_set():
            raise EOFError("a rank can ask for input only while a cell runs")
        rank_capture.flush()
        answer = self.caller.ask(prompt)
        if answer.line is None:
            raise EOFError(f"there is no input to read: {answer.reason}")
        return answer.line

    def post_mortem(self) -> None:
        traceback = getattr(sys, "last_traceback", None)
        while traceback is not None and _is_hidden(traceback.tb_frame):
            traceback = traceback.tb_next
        if traceback is None:
            print("This rank has no failure to debug.")
            return
        debugger = _Debugger(self)
        debugger.reset()
        debugger.interaction(None, traceback)


def _is_hidden(frame: FrameType) -> bool:
    return stacks.is_hidden(frame.f_code.co_filename)


def _works_for_user(frame: FrameType) -> bool:
    """Whether the frame is the user's, or a library's that the user called. A step passes over what nbdist calls."""
    if _is_hidden(frame):
        return False
    for caller in stacks.walk(frame):
        if stacks.is_ours(caller.f_code.co_filename):
            return False
        if stacks.is_users(caller.f_code.co_filename):
            return True
    return False


class _Debugger(Pdb):
    """A debugger whose output is sent with its next prompt, so that the two stay together in the notebook."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._said = io.StringIO()
        super().__init__(stdin=self, stdout=self._said, nosigint=True)
        self.use_rawinput = False

    def get_stack(self, frame: Any, traceback: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """Return the frames that the user can visit, and the index of the one to open in.

        After a failure, that is the user's own line. A stop or a deadlock is raised deep inside a library, where there
        is nothing to see.
        """
        whole, _ = super().get_stack(frame, traceback)  # type: ignore[no-untyped-call]
        in_cells = (index for index, (outer, _) in enumerate(whole) if sources.is_cell(outer.f_code.co_filename))
        start = next(in_cells, 0)
        stack = [entry for entry in whole[start:] if not _is_hidden(entry[0])]
        if not stack:
            stack = whole
        users = [index for index, (inner, _) in enumerate(stack) if stacks.is_users(inner.f_code.co_filename)]
        if traceback is not None and users:
            return stack, users[-1]
        return stack, len(stack) - 1

    def stop_here(self, frame: FrameType) -> bool:
        return _works_for_user(frame) and super().stop_here(frame)  # type: ignore[no-untyped-call]

    def _take(self) -> str:
        said = self._said.getvalue()
        self._said.seek(0)
        self._said.truncate()
        return sources.with_labels(said)

    def readline(self) -> str:
        before, _, prompt = self._take().rpartition("\n")
        try:
            return self._console.read(m.Prompt(prompt, before, holds=True)) + "\n"
        except KeyboardInterrupt:  # If this got through, pdb would only ask again.
            return "quit\n"

    def interaction(self, frame: Any, tb_or_exc: Any) -> None:
        try:
            super().interaction(frame, tb_or_exc)  # type: ignore[no-untyped-call]
        finally:  # Give up the prompt. A step may wait for another rank, whose debugger needs it meanwhile.
            self._console.caller.ask(m.Prompt(None, self._take()))
