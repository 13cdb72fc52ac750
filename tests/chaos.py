"""Random faults in DDP training, which must end as an undisturbed twin does.

For a long run: python tests/chaos.py FAULTS [SEED]
"""

import contextlib
import io
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from itertools import groupby

import psutil
import training
from support import on, sums_rightly
from training import settle, weights

import nbdist

SETUP = f"""{training.MODEL}
import ctypes
model, t = DDP(model.eval()), torch.ones(4, device=device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

def train(steps=1, trouble=lambda: None):
    for _ in range(steps):
        x = torch.randn(4, 6, generator=torch.Generator().manual_seed(8 * scheduler.last_epoch + rank)).to(device)
        loss = (model(x) - x[:, :5]).square().mean()
        trouble()
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
"""

# What the chosen rank does in the middle of a step, and the error that must follow.
FAULTS = {
    "raise": ("1 / 0", nbdist.RankError),
    "exit": ("sys.exit(2)", nbdist.RankError),
    "extra barrier": ("dist.barrier()", nbdist.Deadlock),
    "lone recv": ("dist.recv(t, (rank + 1) % world_size)", nbdist.Deadlock),
    "lone isend": ("globals().update(_work=dist.isend(t, (rank + 1) % world_size)) or 1 / 0", nbdist.RankError),
    "lone new_group": ("dist.new_group()", nbdist.Deadlock),
    "timeout": ("time.sleep(600)", nbdist.RankTimeout),
    "interrupt": ("time.sleep(0.002)", KeyboardInterrupt),
    "segfault": ("ctypes.string_at(0)", nbdist.RankCrashed),
    "kill": ("os.kill(os.getpid(), 9)", nbdist.RankCrashed),
}


def resources(world):
    on(world, "import gc; sys.last_traceback = sys.last_value = _work = None; gc.collect()")
    on(world, "import threading; [one.join(5) for one in threading.enumerate() if one.name == 'nbdist-helper']")
    settle(world)
    ranks = [psutil.Process(status.pid) for status in world.status()]
    folders = world._session._thread.runner.pool.launcher._folders.paths
    files = [name for folder in folders for name in os.listdir(folder) if not name.startswith("log")]
    return [(one.num_threads(), one.num_fds()) for one in (psutil.Process(), ranks[0].parent(), *ranks)], len(files)


class Chaos:
    def __init__(self, world, seed, folder):
        self.world, self.rng, self.folder = world, random.Random(seed), folder
        self.sizes = []  # the number of ranks at each step that counts
        self.saved = None
        self.times = []
        training.run(world, SETUP, "pair = dist.new_group([0, 1])")

    @property
    def size(self):
        return len(self.world.status())

    def steps(self):
        [count] = set(on(self.world, "scheduler.last_epoch"))
        return count

    def fault(self):
        rng, world = self.rng, self.world
        name, victim, good = rng.choice(list(FAULTS)), rng.randrange(self.size), rng.randrange(3)
        action, expected = FAULTS[name]
        steps = 10**9 if name == "interrupt" else 1
        timer = threading.Timer(0.1 + rng.random() / 10, world.interrupt)
        if name == "interrupt":
            timer.start()
        source, began = f"train({good}); train({steps}, lambda: rank == {victim} and ({action}))", time.monotonic()
        try:
            on(world, source, timeout=0.3 if name == "timeout" else 60)
        except BaseException as error:
            # gloo may also answer the wrong collective with an abort.
            aborted = name == "extra barrier" and type(error) is nbdist.RankCrashed
            # On NCCL a first send waits for its peer.
            waited = name == "lone isend" and "waits in send" in str(error)
            assert type(error) is expected or aborted or waited, f"{name} on rank {victim}: {error!r}"
            assert "All ranks" not in str(error) and "lost" not in str(error), error
            self.times.append((name, time.monotonic() - began))
        else:
            raise AssertionError(f"{name} on rank {victim} went unnoticed")
        if name == "interrupt":
            timer.join()
        taken = self.steps() - len(self.sizes)
        assert taken == good or name in ("interrupt", "timeout"), name
        self.sizes += [self.size] * taken
        assert sums_rightly(world), name
        settle(world)

    def undo(self):
        before = weights(self.world)
        with contextlib.suppress(nbdist.RankError):
            on(self.world, f"train(2); die({self.rng.choice([-1, 0, 1])}); model.module.up.bias.data /= 0")
        self.world.undo()
        assert weights(self.world) == before

    def resize(self):
        self.world.resize(self.rng.choice([size for size in (2, 3, 4) if size != self.size]))

    def save(self):
        self.world.save(self.folder, force=True)
        self.saved = list(self.sizes), weights(self.world)

    def load(self):
        if self.saved:
            self.world.load(self.folder)
            self.sizes = list(self.saved[0])
            assert (self.steps(), weights(self.world)) == (len(self.sizes), self.saved[1])


def run(size, faults, seed, **options):
    """Return the resources before and after the first half, in which there are only faults, and each fault's time."""
    options = {"device": "cpu"} | options
    with nbdist.World(size, **options) as world, tempfile.TemporaryDirectory() as folder:
        chaos = Chaos(world, seed, folder)
        before = resources(world)
        for _ in range(faults // 2):
            chaos.fault()
        after = resources(world)
        moves = [chaos.undo, chaos.resize, chaos.save, chaos.load] * -(-faults // 20)
        events = moves + [chaos.fault] * (faults - faults // 2)
        for event in chaos.rng.sample(events, len(events)):
            event()
            settle(world)
        found = weights(world)
    with nbdist.World(size, **options) as twin:
        on(twin, SETUP)
        for size, steps in groupby(chaos.sizes):
            twin.resize(size)
            on(twin, f"train({len(list(steps))})")
        assert found == weights(twin), f"seed {seed}"
    return before, after, chaos.times


if __name__ == "__main__":
    import statistics

    import torch._dynamo  # noqa: F401

    total, first, times = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0, []
    for seed, done in enumerate(range(0, total, 40), first):
        with contextlib.redirect_stdout(io.StringIO()):
            before, after, more = run(2 + seed % 3, min(40, total - done), seed)
        assert before == after, (seed, before, after)
        times += more
        print(f"{len(times)} faults", flush=True)
    for name, count in Counter(name for name, _ in times).items():
        own = [seconds for other, seconds in times if other == name]
        print(f"{name:15} {count:4} times, median {statistics.median(own):.2f} s, slowest {max(own):.2f} s")
