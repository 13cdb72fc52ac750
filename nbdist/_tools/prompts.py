"""Answers the ranks' prompts on the caller's thread, one rank at a time."""

import builtins
import getpass
import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from .._base import text
from .._output import html_page
from .._pool.job import Job
from .._protocol import messages as m


class Prompter:
    def __init__(self, job: Job, reply: Callable[[int, int, m.Answer], None], *, attended: bool) -> None:
        self._job = job
        self._reply = reply
        self._attended = attended
        self._holder: int | None = None  # the rank whose debugger has the prompt

    def serve(self, interrupt: Callable[[], None], asking: Callable[[], AbstractContextManager[None]]) -> None:
        """Answer the prompts that are due. The user is asked inside `asking`."""
        if self._holder in self._job.over:
            self._holder = None
        while due := self._take_due_prompt():
            rank, number, prompt = due
            if rank in self._job.over or (self._job.interrupts and prompt.text is not None):
                continue
            self._holder = rank if prompt.holds else None
            try:
                self._reply(rank, number, self._answer(rank, prompt, asking))
            except KeyboardInterrupt:
                interrupt()

    def _take_due_prompt(self) -> tuple[int, int, m.Prompt] | None:
        """Remove and return the oldest prompt. While a debugger holds the prompt, only its rank is heard."""
        for entry in list(self._job.prompts):  # It is copied, since the world's thread appends to it.
            if self._holder in (None, entry[0]):
                self._job.prompts.remove(entry)
                return entry
        return None

    def _answer(self, rank: int, prompt: m.Prompt, asking: Callable[[], AbstractContextManager[None]]) -> m.Answer:
        if not self._attended:
            return m.Answer(None, "the cell runs in the background")
        with asking():
            if prompt.before.strip():
                print("\n".join(html_page.labelled([rank], prompt.before.strip("\n").split("\n"))), flush=True)
            if prompt.text is None:
                return m.Answer(None, "nothing was asked")
            return self._ask(rank, prompt)

    def _ask(self, rank: int, prompt: m.Prompt) -> m.Answer:
        """Ask the user. Only an exception gets a thread out of `input()`, so Ctrl-C must raise one meanwhile."""
        ask = getpass.getpass if prompt.secret else builtins.input
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread:
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return m.Answer(ask(f"[rank {rank}] {prompt.text}"))
        except Exception as error:
            return m.Answer(None, text.summary(error))
        finally:
            if is_main_thread:
                signal.signal(signal.SIGINT, previous)
