"""The file names and messages by which torch's frames and errors are recognised."""

import re

_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. Expected number .*\n")
_UNFINISHED_GREETING = re.compile(r"\[Gloo\] Rank [\w .:]*\Z")
_COMPILERS_GLOBAL = re.compile(r"__import_|__.*_\d|___")
# How gloo, NCCL and the stores report that another rank is gone.
_GROUP_ERRORS = (
    "gloo/transport",
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe [",
    "communicator was aborted",
    "remote process exited",
    "ncclRemoteError",
    "Too many levels of symbolic links",
    "Connection was likely closed",
)


def is_group_error(message: str) -> bool:
    return any(sign in message for sign in _GROUP_ERRORS)


def without_greeting(output: str) -> tuple[str, str]:
    """Drop the line that torch 2.10's gloo prints, in pieces, for each group.

    Return what can be shown, and the end that must be held back because it may be the start of such a line.
    """
    output = _GREETING.sub("", output)
    unfinished = _UNFINISHED_GREETING.search(output)
    start = unfinished.start() if unfinished else len(output)
    return output[:start], output[start:]


def is_out_of_memory(message: str) -> bool:
    return any(sign in message for sign in ("MemoryError", "out of memory", "can't allocate memory"))


def is_size_abort(output: str) -> bool:
    """Whether gloo ended the process over tensors of different sizes."""
    return "op.preamble.length" in output or "op.nread == op.preamble" in output


def is_generated(filename: str) -> bool:
    return filename.startswith("<eval_with_key>") or "torchinductor" in filename


def is_logging_wrapper(filename: str) -> bool:
    return filename.endswith("distributed/c10d_logger.py")


def is_optimizer_step(filename: str, function: str) -> bool:
    return function == "wrapper" and filename.endswith("torch/optim/optimizer.py")


def is_step(filename: str, function: str) -> bool:
    """Whether a frame is that of an optimizer's, a scheduler's or a scaler's step."""
    if is_optimizer_step(filename, function):
        return True
    return function in ("step", "update") and filename.endswith(("optim/lr_scheduler.py", "amp/grad_scaler.py"))


def is_in_pipeline(traceback: str) -> bool:
    return "distributed/pipelining/schedules.py" in traceback


def is_compilers_global(name: str) -> bool:
    """torch.compile keeps the likes of `__compiled_fn_1` in a function's globals, and fails if they come or go."""
    return name.startswith("__") and _COMPILERS_GLOBAL.match(name) is not None
