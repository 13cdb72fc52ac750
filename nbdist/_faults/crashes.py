"""Explains a rank's death from its exit code, its last stack and its last output."""

import re
import signal
import textwrap

from .._base import stacks
from .._base.stacks import Stack
from .._compat import torch_text
from .._pool.pool import Pool
from .._pool.process import RankProcess

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_CAUSES = {
    signal.SIGKILL: "The system probably ran out of memory and killed it; otherwise somebody did.",
    signal.SIGSEGV: "Native code touched memory that it does not own, or recursed too deeply.",
    signal.SIGABRT: "Native code gave up; its last output should say why.",
    signal.SIGBUS: "Shared memory (/dev/shm) is probably full, or a mapped file was cut short.",
    signal.SIGILL: "A native library was built for another processor.",
    signal.SIGTERM: "Another process asked it to end.",
}
BROKEN_DEVICE = "because CUDA cannot be used after such an error"
_GLOO_SIZES = (
    "gloo aborts when ranks pass tensors of different sizes or types to one collective. "
    "Run the cell with --check to see both sides."
)


def dumped_stacks(pool: Pool, ranks: list[int]) -> dict[int, Stack]:
    """Find out where ranks are whose control threads cannot answer, because native code holds the GIL."""
    for rank in ranks:
        pool.dump_stack(rank)
    pool.wait(lambda: all(_is_whole(pool.processes[rank].stack_dump) for rank in ranks), 0.3)
    return {rank: _parse_stack(pool.processes[rank].stack_dump) for rank in ranks}


def _is_whole(stack_dump: str) -> bool:
    """Whether faulthandler has got to the bottom of the main thread, which it lists last."""
    return stack_dump.endswith((" in <module>\n", "  ...\n")) and "_run_rank" in stack_dump


def _parse_stack(stack_dump: str) -> Stack:
    main_thread = stack_dump.rpartition("(most recent call first):")[2]
    frames = _FRAME.findall(main_thread)
    return stacks.from_lines((file, int(line), function) for file, line, function in reversed(frames))


def headline(rank: int, process: RankProcess) -> str:
    if process.loss:
        return process.loss
    if process.killed:
        return f"rank {rank} was killed {process.killed}"
    if process.code is None:
        return f"rank {rank} vanished, with the process that supervised it"
    if process.code >= 0:
        return f"rank {rank} exited with code {process.code}"
    number = -process.code
    names = {known.value: known.name for known in signal.Signals}
    name = names.get(number, f"signal {number}")
    return f"rank {rank} was killed by {name}"


def details(process: RankProcess, last_seen: Stack | None) -> list[str]:
    """Return the lines under the headline: the likely cause, where the rank was, and what it printed last."""
    lines: list[str] = []
    if process.loss:
        return lines
    if not process.killed and process.code is not None:
        if torch_text.is_size_abort(process.tail):
            lines.append(_GLOO_SIZES)
        elif process.code >= 0:
            lines.append("Its code, or a library, ended the process directly, as os._exit does.")
        elif cause := _CAUSES.get(-process.code):  # type: ignore[call-overload]
            lines.append(cause)
    stack = _parse_stack(process.stack_dump)
    if stack:
        lines.append(f"  at {stacks.where(stack)}")
    elif last_seen:
        lines.append(f"  last seen at {stacks.where(last_seen)}")
    return lines + last_output(process, 8)


def last_output(process: RankProcess, count: int) -> list[str]:
    tail = "\n".join(process.tail.strip().splitlines()[-count:])
    if not tail:
        return []
    return ["Its last output:", textwrap.indent(tail, "  ")]
