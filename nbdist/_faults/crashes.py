"""Explains a rank's death from its exit code, its last stack and its last output."""

from __future__ import annotations

import re
import signal
import textwrap

from .._base import stacks
from .._pool.pool import RankProcess
from .._protocol.traffic import Stack

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_CAUSES = {
    signal.SIGKILL: "The system probably ran out of memory and killed it; otherwise somebody did.",
    signal.SIGSEGV: "Native code touched memory that it does not own, or recursed too deeply.",
    signal.SIGABRT: "Native code gave up; its last output should say why.",
    signal.SIGBUS: "Shared memory (/dev/shm) is probably full, or a mapped file was cut short.",
    signal.SIGILL: "A native library was built for another processor.",
    signal.SIGTERM: "Another process asked it to end.",
}
_GLOO_SIZES = (
    "gloo aborts when ranks pass tensors of different sizes or types to one collective. "
    "Run the cell with --check to see both sides."
)


def is_whole(stack_dump: str) -> bool:
    """Whether faulthandler has got to the bottom of the main thread, which it lists last."""
    return stack_dump.endswith((" in <module>\n", "  ...\n")) and "_run_rank" in stack_dump


def parse_stack(stack_dump: str) -> Stack:
    frames = _FRAME.findall(stack_dump.rpartition("(most recent call first):")[2])
    return stacks.from_lines((file, int(line), function) for file, line, function in reversed(frames))


def headline(rank: int, member: RankProcess) -> str:
    if member.loss:
        return member.loss
    if member.killed:
        return f"rank {rank} was killed {member.killed}"
    if member.code is None:
        return f"rank {rank} vanished, with the process that supervised it"
    if member.code >= 0:
        return f"rank {rank} exited with code {member.code}"
    known = -member.code in signal.Signals._value2member_map_
    return f"rank {rank} was killed by {signal.Signals(-member.code).name if known else f'signal {-member.code}'}"


def details(member: RankProcess) -> list[str]:
    lines: list[str] = []
    if member.loss:
        return lines
    if not member.killed and member.code is not None:
        if "op.preamble.length" in member.tail or "op.nread == op.preamble" in member.tail:
            lines.append(_GLOO_SIZES)
        elif member.code >= 0:
            lines.append("Its code, or a library, ended the process directly, as os._exit does.")
        elif cause := _CAUSES.get(-member.code):  # type: ignore[call-overload]
            lines.append(cause)
    if stack := parse_stack(member.stack_dump):
        lines.append(f"  at {stacks.where(stack)}")
    elif member.stack:
        lines.append(f"  last seen at {stacks.where(member.stack)}")
    return lines + last_output(member, 8)


def last_output(member: RankProcess, count: int) -> list[str]:
    tail = "\n".join(member.tail.strip().splitlines()[-count:])
    return ["Its last output:", textwrap.indent(tail, "  ")] if tail else []
