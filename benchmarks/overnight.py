"""What a long cell's own snapshots cost, and how long it takes to attach."""

import statistics
import tempfile
import time
from contextlib import ExitStack

from harness import kernel, until

SETUP = """%%distributed -n 4 {options}
from torch import nn
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear({width}, {width}) for _ in range(4))))
optimizer = torch.optim.Adam(model.parameters())
x = torch.randn(32, {width})
"""
LOOP = """%%distributed {options}
for step in range({steps}):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    if step % 10 == 0:
        nbdist.report(step=step)
"""
CELL_SECONDS = 15


def verdict(ratio, target):
    return f"{ratio:.3f}", f"{target}: {'met' if ratio <= target else '**missed**'}"


def long_cell(width, pairs=8):
    """Return the median seconds with and without snapshots, and the ratio of each pair."""
    times = {"auto": [], "off": []}
    with kernel() as bench:
        bench.run("%load_ext nbdist")
        bench.run(SETUP.format(options="", width=width))
        bench.run(LOOP.format(options="", steps=20))
        steps = round(100 * CELL_SECONDS / bench.seconds(LOOP.format(options="", steps=100)))
        for pair in range(pairs):
            for mode in sorted(times, reverse=pair % 2):
                bench.run(f"%distributed start --snapshots {mode}\n%distributed who")
                times[mode].append(bench.seconds(LOOP.format(options="", steps=steps)))
    ratios = [on / off for on, off in zip(times["auto"], times["off"], strict=True)]
    return statistics.median(times["auto"]), statistics.median(times["off"]), ratios


def attach(rounds=5):
    """Return the median seconds until a new kernel shows the running cell, and has the ranks' answer to `status`."""
    times = []
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime, ExitStack() as stack:
        prepare = f"%env NBDIST_RUNTIME_DIR={runtime}\n%load_ext nbdist"
        first = stack.enter_context(kernel())
        first.run(prepare)
        first.run(SETUP.format(options="--name bench", width=256))
        first.run(LOOP.format(options="--background", steps=10**9))
        first.run("%distributed detach")
        for _ in range(rounds):
            with kernel() as bench:
                bench.run(prepare)
                until(lambda: any("unattended" in str(process.cmdline()) for process in first.family()))
                time.sleep(10)  # A user would read on for as long, while the kernel and the stand-in load.
                times.append(bench.seconds("%distributed attach bench\n%distributed status"))
                bench.run("%distributed detach")
        first.run("%distributed attach bench\n%distributed stop")
    return statistics.median(times)


def costs():
    yield "Work", "Measured", "Against", "Which takes", "Ratio", "Target"
    for width, state in ((256, "4 MiB"), (1024, "64 MiB")):
        on, off, ratios = long_cell(width)
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        ratio, target = verdict(middle, 1.02)
        spread = f"{ratio} ({low:.3f}-{high:.3f})"
        yield f"a long cell, with {state} of state", f"{on:.2f} s", "`--snapshots off`", f"{off:.2f} s", spread, target
    seconds = attach()
    yield "`attach` to a running cell", f"{seconds:.2f} s", "the limit", "1 s", *verdict(seconds, 1)
