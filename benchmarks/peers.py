"""One round of each measurement on 4 ranks. Each function yields a name and a figure at a time."""

import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product

from harness import kernel
from tools import ALL_REDUCE, COUNT, TOOLS

NBDIST = TOOLS["nbdist"]
TRAINING = """
import time, torch, torch.distributed as dist
from torch import nn
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)))
optimizer, batch, one = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(64, 256), torch.ones(1)
def step():
    optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
def reduce():
    dist.all_reduce(one.fill_(1)); assert one.item() == 4
def timed(work):
    dist.barrier(); began = time.perf_counter()
    for _ in range(count := {'step': 100, 'reduce': 1000}[work.__name__]): work()
    return (time.perf_counter() - began) / count
step(); step()
"""
_UNDER_TORCHRUN = f"""
import torch.distributed as dist
dist.init_process_group('gloo')
{TRAINING}
while True:
    asked = [open(__file__ + '.ask').read() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(asked)
    if not asked[0]: break
    seconds = timed(globals()[asked[0]])
    if dist.get_rank() == 0: print(seconds, flush=True)
"""


def interleaved(bench, sources, count=100):
    """Each cell's median. They take turns, so that all meet the same noise."""
    rounds = [[bench.seconds(source) for source in sources] for _ in range(count)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def shared_work(name):
    tool, began = TOOLS[name], time.perf_counter()
    with kernel() as bench:
        for source in tool.start:
            bench.run(source)
        yield f"{name} start", time.perf_counter() - began
        bench.settle()
        yield f"{name} memory", bench.memory()
        yield from zip((f"{name} plain", f"{name} trivial"), interleaved(bench, ["x = 1", tool.trivial]), strict=True)
        bench.run(tool.make)
        for _ in range(3):
            bench.run(f"import numpy as np; sent = np.ones({COUNT})")
            before = bench.memory()
            yield f"{name} send", bench.seconds(tool.send)
            yield f"{name} copies", (bench.memory() - before) / 256
            yield f"{name} fetch", bench.seconds(tool.fetch)
            bench.run(tool.forget)
            bench.run("del sent, got")


def floors():
    with kernel() as bench:
        yield "import torch", bench.seconds("import torch")
        bench.run(f"made = torch.ones({COUNT}, dtype=torch.float64)")
        for _ in range(3):
            yield "clone", bench.seconds(f"got = made.clone(); assert got.numpy().sum() == {COUNT}")
            bench.run("del got")


def own_work():
    with kernel() as bench:
        yield "load", bench.seconds("%load_ext nbdist")
        bench.run("import sys; assert 'torch' not in sys.modules")
        bench.settle(2)
        yield "first cell", bench.seconds(NBDIST.start[1])
        bench.settle()
        yield "warmed memory", bench.memory()
        for _ in range(3):
            yield "restart", bench.seconds("%distributed restart") + bench.seconds(NBDIST.start[1])
            yield "fresh", bench.seconds(f"%%distributed --fresh\n{ALL_REDUCE}")
        bench.run("import torch; big = torch.ones(1 << 28)")
        bench.run(reading := "%%distributed\nassert big[-1] == 1")
        yield from zip(("trivial beside", "unchanged"), interleaved(bench, [NBDIST.trivial, reading]), strict=True)
        bench.run("del big")
        bench.run(f"%%distributed\n{TRAINING}")
        for _ in range(5):
            fault = bench.seconds("%%distributed\nif rank == 1: raise ValueError\nstep()", fails=True)
            yield "recovery", fault + bench.seconds(NBDIST.start[1])


def beside_torchrun(turns=12):
    """Both stay up and take turns. The figures are means over a whole loop, so that every pause of ours counts."""
    with kernel() as bench, tempfile.TemporaryDirectory() as folder:
        (script := bench.folder / "train.py").write_text(_UNDER_TORCHRUN)
        subprocess.run(["mkfifo", ask := f"{script}.ask"], check=True)
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-port=29501"]
        command += [f"--log-dir={folder}", script]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as torchrun:

            def request(work):
                with open(ask, "w") as pipe:
                    pipe.write(work)

            def theirs(work):
                request(work)
                return float(torchrun.stdout.readline())

            sides = {"torchrun": theirs, "nbdist": lambda work: bench.ranks(f"timed({work})")[0]}
            try:
                bench.run("%load_ext nbdist")
                bench.run(f"%%distributed -n 4\n{TRAINING}")
                for side in sides.values():
                    side("step")
                for turn, work in product(range(turns), ("step", "reduce")):
                    for side in sorted(sides, reverse=turn % 2):
                        yield f"{side} {work}", sides[side](work)
            finally:
                request("")
