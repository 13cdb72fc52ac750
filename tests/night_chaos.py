"""Random accidents in one long cell of a named world, which must end as an undisturbed twin does.

For a long run: python tests/night_chaos.py ACCIDENTS [SEED]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from long_runs import LongRun, Shell
from support import Kernel, on, until

import nbdist

NAME = "night"
SIZES = {"ddp": 2, "fsdp": 2, "mesh": 4}
# It trains until the file `morning` appears, or for `limit` steps.
NIGHT = """
sampler = DistributedSampler(data, 2, rank // (world_size // 2))
losses = []
is_over = torch.zeros(1)
for epoch in range(10**6):
    sampler.set_epoch(epoch)
    for (x,) in DataLoader(data, 4, sampler=sampler):
        losses.append(learn(x))
        nbdist.report(loss=losses[-1])
        is_over += len(losses) == limit or (limit is None and os.path.exists(f"{home}/morning"))
        dist.all_reduce(is_over)
        if is_over:
            break
    if is_over:
        break
"""
RESULT = "weights(), losses"


class Night:
    def __init__(self, shell, seed, kernels):
        self.shell = shell
        self.run = LongRun(shell.folder)
        self.rng = random.Random(seed)
        self.done = []
        self._kernels = kernels
        self._kernel = None
        self._is_attached = False

    def kernel(self):
        if self._kernel is None:
            self._kernel = self._kernels.enter_context(Kernel(self.shell.folder, **self.shell.environment))
            self._kernel.run("%load_ext nbdist")
        return self._kernel

    def begin(self, kind, options):
        kernel = self.kernel()
        kernel.run(f"%%distributed -n {SIZES[kind]} --name {NAME} {options}\n{self.run.setup(kind)}\nlimit = None")
        kernel.run(f"%%distributed --retry 1000 --background{NIGHT}")
        self._is_attached = True
        self.wait_for_training()

    def wait_for_training(self, steps=3):
        goal = self.run.steps + steps
        with suppress(AssertionError):
            until(lambda: self.run.steps >= goal, 60)
        assert self.run.steps >= goal, f"after {self.done}:\n{self.shell('status', NAME)}"

    def accident(self):
        """The next one often comes while the world still recovers from this one."""
        if self._is_attached:
            choices = [self.kill_ranks, self.kill_ranks, self.kill_kernel, self.detach]
        else:
            choices = [self.kill_ranks, self.kill_ranks, self.kill_stand_in, self.attach]
        accident = self.rng.choice(choices)
        self.done.append(accident.__name__)
        accident()
        if self.rng.random() < 0.5:
            self.wait_for_training(self.rng.choice([3, 30, 300]))
        time.sleep(self.rng.random() * self.rng.choice([0.05, 0.6]))  # This chooses the moment.

    def kill_ranks(self):
        ranks = self.shell.living_ranks(NAME)
        for pid in self.rng.sample(ranks, min(len(ranks), self.rng.choice([1, 1, 2, 4]))):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_kernel(self):
        self._kernel.manager.signal_kernel(signal.SIGKILL)
        self._kernels.close()
        self._kernel = None
        self._is_attached = False

    def kill_stand_in(self):
        with suppress(psutil.NoSuchProcess):
            until(lambda: self.shell.stand_in(NAME)).kill()

    def attach(self):
        self.kernel().run(f"%distributed attach {NAME}")
        self._is_attached = True

    def detach(self):
        self.kernel().run("%distributed detach")
        self._is_attached = False

    def end(self):
        """Return each rank's weights and losses."""
        self.wait_for_training()
        (self.shell.folder / "morning").touch()
        self.attach()
        kernel = self.kernel()
        kernel.run("%distributed wait")
        results = kernel.ranks(RESULT)
        kernel.run("%distributed stop")
        self._kernels.close()
        return results


def processes_of(shell):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if shell.environment.items() <= process.environ().items():
                found.append(process)
    return found


def run(folder, kind, accidents, seed):
    """Return the names of the accidents."""
    options = "--autosave auto --autosave-every 1s" if seed % 2 else ""
    with Shell(folder) as shell, ExitStack() as kernels:
        night = Night(shell, seed, kernels)
        night.begin(kind, options)
        for _ in range(accidents):
            night.accident()
        found = night.end()
        until(lambda: not processes_of(shell))
        assert not os.listdir(shell.environment["NBDIST_RUNTIME_DIR"])
        assert not list(folder.glob("tmp/nbdist-*"))

    with nbdist.World(SIZES[kind], device="cpu") as twin:
        on(twin, f"{night.run.setup(kind)}\nlimit = {len(found[0][1])}")
        on(twin, NIGHT)
        assert found == on(twin, RESULT), f"seed {seed}: {night.done}"
    return night.done


if __name__ == "__main__":
    total = int(sys.argv[1])
    first_seed = int(sys.argv[2]) if sys.argv[2:] else 0
    counts = Counter()
    for seed, before in enumerate(range(0, total, 20), first_seed):
        kind = list(SIZES)[seed % len(SIZES)]
        with tempfile.TemporaryDirectory() as folder:
            counts.update(run(Path(folder), kind, min(20, total - before), seed))
        print(f"seed {seed}, {kind}: {counts.total()} accidents so far", flush=True)
    print(dict(counts))
