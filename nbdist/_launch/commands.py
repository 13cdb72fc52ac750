"""Runs the user's own `ssh`, `srun` and their like, where they cannot prompt and Ctrl-C does not reach them."""

import logging
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from .._base import text
from .._base.errors import BadOption

_log = logging.getLogger(__name__)


def start(words: Sequence[str], given: bytes, log: str, environ: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start a command with `given` on its standard input, and its output appended to the file `log`."""
    with open(log, "ab") as file:
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=file, stderr=file, env=environ, start_new_session=True
            )
        except FileNotFoundError:
            raise _absent(words[0]) from None
    assert process.stdin is not None
    with suppress(OSError), process.stdin:
        process.stdin.write(given)
    _log.debug("Started %s, with pid %s.", words[0], process.pid)
    return process


def run(words: Sequence[str], environ: Mapping[str, str], given: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words, input=given, capture_output=True, errors="replace", env=environ, start_new_session=True
        )
    except FileNotFoundError:
        raise _absent(words[0]) from None


def end(process: subprocess.Popen[bytes]) -> None:
    """Give the process a second to end by itself, then terminate it, and then kill it."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    process.kill()
    code = process.wait()
    _log.debug("The command with pid %s ended with code %s.", process.pid, code)


def tail(log: str) -> str:
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - 20_000))
        last_lines = file.read().decode(errors="replace").strip().splitlines()[-20:]
        return text.shorten("\n".join(last_lines), 4000)
    return ""


def _absent(program: str) -> BadOption:
    return BadOption(f"there is no {program} on this machine's PATH. To run here instead, use --launcher local")
