"""A training loop at the top level of a cell, which a test can hold back while it causes an accident."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import training
from support import NO_GPU, in_thread, is_gone, on, until

# While the file `slow` exists, an iteration takes a tenth of a second. Rank 0 notes how far it has got in `step`.
PACE = """
import nbdist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def pace():
    if rank == 0:
        with open(f"{home}/step", "a") as file:
            file.write(".")
    if os.path.exists(f"{home}/slow"):
        time.sleep(0.1)

def learn(x):
    optimizer.zero_grad()
    loss = model(x + torch.randn(4, 6) + random.random() + np.random.rand()).square().mean()
    loss.backward()
    optimizer.step()
    scheduler.step()
    pace()
    return loss.item()

data = TensorDataset(torch.arange(480.0).reshape(80, 6).sin())
"""
LOOP = """
with open(f"{home}/above-{rank}", "a") as file:
    file.write(".")
sampler = DistributedSampler(data, 2, rank % 2)
losses = []
for epoch in range(12):
    sampler.set_epoch(epoch)
    for (x,) in DataLoader(data, 4, sampler=sampler):
        losses.append(learn(x))
        nbdist.report(loss=losses[-1])
weights(), losses
"""
STEPS = 120


class LongRun:
    def __init__(self, home):
        self.home = Path(home)

    def setup(self, kind="ddp"):
        return f"home = {str(self.home)!r}\n{training.source(kind)}\n{PACE}"

    @property
    def steps(self):
        """How many there have been, also those that were done again."""
        path = self.home / "step"
        return path.stat().st_size if path.exists() else 0

    def hold(self):
        (self.home / "slow").touch()

    def release(self):
        (self.home / "slow").unlink()

    def wait_for_steps(self, count=2):
        goal = self.steps + count
        until(lambda: self.steps >= goal, 90)

    def undisturbed(self, world, cell=LOOP, kind="ddp"):
        """Return the cell's values, and leave the world as it was before the cell."""
        on(world, self.setup(kind))
        values = on(world, cell)
        on(world, self.setup(kind))
        for path in [self.home / "step", *self.home.glob("above-*")]:
            path.unlink(missing_ok=True)
        return values

    def begin(self, world, cell=LOOP, steps=2, **options):
        """Return the future of the cell, which has taken some steps and is held back. None resumes the last one."""
        self.hold()
        future = in_thread(world.resume) if cell is None else in_thread(world.execute, cell, **options)
        self.wait_for_steps(steps)
        return future

    def make_safe_point(self, world):
        """A save pauses the cell at once, where a snapshot would come only after some seconds."""
        world.save(self.home / "saved", force=True)
        self.wait_for_steps()


def kill(world, *ranks):
    for pid in [status.pid for status in world.status() if status.rank in ranks]:
        os.kill(pid, signal.SIGKILL)


def error_of(future, kind):
    with pytest.raises(kind) as caught:
        future.result(90)
    return str(caught.value)


class Shell:
    """Runs the `nbdist` command, on named worlds that no other test sees."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._runtime = tempfile.TemporaryDirectory(dir="/tmp")  # The path of a socket must be short.
        self.environment = {"NBDIST_RUNTIME_DIR": self._runtime.name}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in map(self.host, self.names()):
            os.kill(pid, signal.SIGTERM)
        until(lambda: not self.names())
        self._runtime.cleanup()

    def names(self):
        return [path.stem for path in Path(self._runtime.name).glob("*.json") if not is_gone(self.host(path.stem))]

    def host(self, name):
        with suppress(OSError, ValueError):
            return json.loads(Path(self._runtime.name, f"{name}.json").read_text())["pid"]
        return 2**22  # No process has this id.

    def start(self, *words):
        environment = os.environ | NO_GPU | self.environment
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "nbdist", *map(str, words)]
        return subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **pipes)

    def __call__(self, *words, stdin="", code=0):
        """Return all that it printed."""
        process = self.start(*words)
        printed = "".join(process.communicate(stdin, timeout=120))
        assert process.returncode == code, printed
        return printed

    def json(self, *words, code=0):
        process = self.start(*words, "--json")
        printed, errors = process.communicate("", timeout=120)
        assert process.returncode == code, printed + errors
        return json.loads(printed)

    def living_ranks(self, name):
        return [rank["pid"] for rank in self.json("status", name)["ranks"] if rank["pid"] and rank["state"] != "dead"]

    def stand_in(self, name):
        """Return its process, or None."""
        for child in psutil.Process(self.host(name)).children():
            with suppress(psutil.Error):
                if "nbdist._shell.unattended" in " ".join(child.cmdline()):
                    return child
        return None
