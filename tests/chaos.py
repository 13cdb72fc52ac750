"""Random faults between DDP steps. For a long run: python tests/chaos.py FAULTS [SEED]"""

import os
import random
import sys
import threading
import time
from collections import Counter

import psutil
from support import on, sums_rightly

import nbdist

SETUP = """
import ctypes, os, sys, time
from torch.nn.parallel import DistributedDataParallel as DDP

def step(trouble=lambda: None):
    model.zero_grad()
    loss = model(torch.full((1, 4), rank + 1.0)).sum()
    trouble()
    loss.backward()
    return model.module.weight.grad.unique().tolist()

model, t = DDP(torch.nn.Linear(4, 4)), torch.ones(4)
"""

# What the chosen rank does in the middle of a step, and the error that must follow.
FAULTS = {
    "raise": ("1 / 0", nbdist.RankError),
    "exit": ("sys.exit(2)", nbdist.RankError),
    "extra barrier": ("dist.barrier()", nbdist.Deadlock),
    "lone recv": ("dist.recv(t, (rank + 1) % world_size)", nbdist.Deadlock),
    "lone isend": ("globals().update(work=dist.isend(t, (rank + 1) % world_size))", nbdist.Deadlock),
    "lone new_group": ("dist.new_group()", nbdist.Deadlock),
    "timeout": ("time.sleep(600)", nbdist.RankTimeout),
    "interrupt": ("[dist.all_reduce(t * 0) for _ in iter(int, 1)]", KeyboardInterrupt),
    "segfault": ("ctypes.string_at(0)", nbdist.RankCrashed),
    "kill": ("os.kill(os.getpid(), 9)", nbdist.RankCrashed),
}


def resources(world):
    on(world, "import gc; sys.last_traceback = sys.last_value = work = None; gc.collect()")
    ranks = [psutil.Process(status.pid) for status in world.status()]
    folders = world._session._thread.runner.pool.launcher._folders.paths
    files = [name for folder in folders for name in os.listdir(folder) if not name.startswith("log")]
    return [(one.num_threads(), one.num_fds()) for one in (psutil.Process(), ranks[0].parent(), *ranks)], len(files)


def inflict(world, size, rng):
    name, victim = rng.choice(list(FAULTS)), rng.randrange(size)
    action, expected = FAULTS[name]
    # An interrupt lands anywhere in a loop of collectives that every rank runs.
    source = f"step(lambda: {action})" if name == "interrupt" else f"step(lambda: rank == {victim} and {action})"
    timer = threading.Timer(0.1 + rng.random() / 10, world.interrupt)
    if name == "interrupt":
        timer.start()
    began = time.monotonic()
    try:
        on(world, source, timeout=0.2 if name == "timeout" else 60)
    except BaseException as error:
        # gloo may also answer the wrong collective with an abort.
        aborted = name == "extra barrier" and type(error) is nbdist.RankCrashed
        assert type(error) is expected or aborted, f"{name} on rank {victim}: {error!r}"
        assert "restarted" not in str(error), error
        seconds = time.monotonic() - began
        if type(error) is nbdist.RankCrashed:
            on(world, SETUP)
    else:
        raise AssertionError(f"{name} on rank {victim} went unnoticed")
    if name == "interrupt":
        timer.join()
    assert sums_rightly(world), name
    assert all(abs(got[0] - (size + 1) / 2) < 1e-5 and len(got) == 1 for got in on(world, "step()")), name
    return name, seconds


def run(size, faults, seed):
    rng, times = random.Random(seed), []
    with nbdist.World(size, device="cpu") as world:
        on(world, SETUP)
        on(world, "pair = dist.new_group([0, 1])")
        before = resources(world)
        times += [inflict(world, size, rng) for _ in range(faults)]
        after = resources(world)
    return before, after, times


if __name__ == "__main__":
    import statistics

    import torch._dynamo  # noqa: F401

    total, times = int(sys.argv[1]), []
    for size in (2, 3, 4):
        before, after, more = run(size, (total + 4 - size) // 3, int(sys.argv[2]) if sys.argv[2:] else 0)
        print(f"{size} ranks, (threads, descriptors) and files:\n  before {before}\n  after  {after}", flush=True)
        times += more
    for name, count in Counter(name for name, _ in times).items():
        own = [seconds for other, seconds in times if other == name]
        print(f"{name:15} {count:4} times, median {statistics.median(own):.2f} s, slowest {max(own):.2f} s")
