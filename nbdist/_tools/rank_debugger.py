"""`input()` and the debugger on a rank, through the notebook's prompt."""

import builtins
import getpass
import io
import pdb
import sys
from typing import Any

from IPython.core.debugger import Pdb

from .._base import stacks
from .._output import rank_capture
from .._protocol import messages as m
from .._protocol.channel import Caller


class Console:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        builtins.input = lambda prompt="": self.read(m.Prompt(str(prompt)))
        getpass.getpass = lambda prompt="Password: ", *_, **__: self.read(m.Prompt(prompt, secret=True))
        sys.breakpointhook = pdb.set_trace = self._set_trace

    def _set_trace(self, *_: object, **__: object) -> None:
        _Debugger(self).set_trace(sys._getframe(1))  # type: ignore[no-untyped-call]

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
        while traceback is not None and stacks.is_hidden(traceback.tb_frame.f_code.co_filename):
            traceback = traceback.tb_next
        if traceback is None:
            print("This rank has no failure to debug.")
            return
        (debugger := _Debugger(self)).reset()
        debugger.interaction(None, traceback)


class _Debugger(Pdb):
    """Its output goes with the next prompt, so that the two stay together in the notebook."""

    def __init__(self, console: Console) -> None:
        self._console, self._said = console, io.StringIO()
        super().__init__(stdin=self, stdout=self._said, nosigint=True)
        self.use_rawinput = False

    def _take(self) -> str:
        said = self._said.getvalue()
        self._said.seek(0)
        self._said.truncate()
        return said

    def readline(self) -> str:
        before, _, prompt = self._take().rpartition("\n")
        try:
            return self._console.read(m.Prompt(prompt, before, holds=True)) + "\n"
        except KeyboardInterrupt:  # pdb would only ask again
            return "quit\n"

    def interaction(self, frame: Any, tb_or_exc: Any) -> None:
        try:
            super().interaction(frame, tb_or_exc)  # type: ignore[no-untyped-call]
        finally:  # a step may wait for another rank, so that one must get the prompt meanwhile
            self._console.caller.ask(m.Prompt(None, self._take()))
