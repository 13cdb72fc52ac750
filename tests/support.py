import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty
from textwrap import dedent

import psutil
import pytest
from jupyter_client.manager import KernelManager

import nbdist

# Tests mean CPU ranks unless they say otherwise.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def until(condition, seconds=30):
    """Wait for something that offers no event of its own."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def in_thread(function, *args, **kwargs):
    future = Future()

    def work():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def on(world, source, **options):
    return list(world.execute(dedent(source).strip(), **options))


def sums_rightly(world):
    size = len(world.status())
    found = on(world, "_t = torch.tensor(rank + 1.0, device=device); dist.all_reduce(_t); _t.item()")
    return found == [size * (size + 1) / 2] * size


def says_intact(error):
    """A rank that was cut on its GPU is never called so."""
    return "All variables are intact" in str(error) or "the GPU went on from the cut collective" in str(error)


def fails(world, kind, source, **options):
    """The cell raises exactly `kind`, every variable survives, and the next sum is right."""
    on(world, "import time, sys, os; kept = [rank]; t = torch.ones(4, device=device); c = t.cpu()")
    with pytest.raises(kind) as caught:
        on(world, source, **options)
    assert caught.type is kind, caught.value
    assert sums_rightly(world)
    if kind is not nbdist.RankCrashed:
        assert says_intact(caught.value)
        assert on(world, "kept == [rank]") == [True] * len(world.status())
    return caught.value


def spill_files(world):
    launcher = world._session._thread.runner.pool.launcher
    folders = filter(None, [launcher.folder, launcher.shared_memory])
    return [name for folder in folders for name in os.listdir(folder) if name.startswith("spill")]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def unshared(flags, setup, as_root=False):
    """A command prefix for new namespaces, in which the shell command `setup` has run."""
    prefix = [
        "unshare",
        *["--map-root-user"] * (not as_root),
        *flags.split(),
        "sh",
        "-c",
        f'{setup} && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        assert not os.environ.get("CI"), "CI must be able to make namespaces"
        pytest.skip("this machine does not let the tests make namespaces")
    return prefix


def run_script(folder, source, *, prefix=(), **environment):
    (script := folder / "script.py").write_text(dedent(source))
    command = [*prefix, sys.executable, str(script)]
    done = subprocess.run(command, cwd=folder, env=os.environ | NO_GPU | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@dataclass
class Cell:
    """What a front end would show for one cell."""

    id: str
    messages: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    reply: dict | None = None
    error: dict | None = None
    done: bool = False

    @property
    def text(self):
        return "\n".join(output.get("text") or output["data"].get("text/plain", "") for output in self.outputs).strip()

    @property
    def html(self):
        return "".join(output.get("data", {}).get("text/html", "") for output in self.outputs)

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(self.error["traceback"]))

    def has_sent(self, text):
        kinds = ("stream", "display_data", "update_display_data", "comm_open", "comm_msg")
        return any(text in str(message["content"]) for message in self.messages if message["msg_type"] in kinds)


class Kernel:
    def __init__(self, folder, prefix=(), **environment):
        self.folder = folder
        self.temp = folder / "tmp"
        self.temp.mkdir(exist_ok=True)
        # A socket file reaches into another network namespace.
        self.sockets = tempfile.TemporaryDirectory(dir="/tmp")
        self.manager = KernelManager(transport="ipc", ip=f"{self.sockets.name}/kernel")
        self.manager.kernel_spec.argv[:1] = [*prefix, sys.executable]
        places = {"TMPDIR": str(self.temp), "IPYTHONDIR": str(folder / "ipython")}
        self.manager.start_kernel(cwd=folder, env=os.environ | NO_GPU | places | environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.cells = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self.sockets.cleanup()

    def start(self, source, stdin=False, cell_id=None):
        content = {"code": dedent(source).lstrip("\n"), "silent": False, "allow_stdin": stdin, "stop_on_error": False}
        message = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id} if cell_id else {})
        self.client.shell_channel.send(message)
        cell = Cell(message["header"]["msg_id"])
        self.cells[cell.id] = cell
        return cell

    def wait(self, condition):
        while not condition():
            self._take(self.client.get_iopub_msg(timeout=90))

    def drain(self):
        """Take the messages that have come."""
        with suppress(Empty):
            while True:
                self._take(self.client.get_iopub_msg(timeout=0.01))

    def finish(self, cell):
        self.wait(lambda: cell.done)
        while (reply := self.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != cell.id:
            pass
        cell.reply = reply["content"]
        cell.error = reply["content"] if reply["content"]["status"] == "error" else None
        return cell

    def answer(self, reply):
        """Wait for a prompt, answer it, and return it."""
        prompt = self.client.get_stdin_msg(timeout=60)["content"]["prompt"]
        self.client.input(reply(prompt) if callable(reply) else reply)
        return prompt

    def request(self, kind, code):
        sent = getattr(self.client, kind)(code)
        while (reply := self.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != sent:
            pass
        return reply["content"]

    def run(self, source, cell_id=None):
        cell = self.finish(self.start(source, cell_id=cell_id))
        assert cell.error is None, cell.error["evalue"] + cell.traceback
        return cell

    def fail(self, source):
        cell = self.finish(self.start(source))
        assert cell.error is not None, cell.text
        return cell

    def value(self, expression):
        outputs = self.run(f"print(repr(({expression})))").outputs
        return eval("".join(one["text"] for one in outputs if one.get("name") == "stdout"))

    def ranks(self, body, options=""):
        """Each rank's last expression."""
        self.run(f"%%distributed -o _last {options}\n{dedent(body).strip()}")
        return self.value("list(_last)")

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "update_display_data":
            for output in (output for cell in self.cells.values() for output in cell.outputs):
                if output.get("transient") == content["transient"]:
                    output["data"] = content["data"]
        if (cell := self.cells.get(message["parent_header"].get("msg_id"))) is None:
            return
        cell.messages.append(message)
        if kind in ("stream", "display_data", "execute_result"):
            cell.outputs.append(dict(content))
        cell.done |= kind == "status" and content["execution_state"] == "idle"
