"""`make bench`: nbdist beside ipyparallel, Monarch and torchrun, and its growth. It rewrites docs/performance.md."""

import argparse
import os
import platform
import re
import statistics
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import everyday
import growth
import mapping
import overnight
import peers
import psutil
import saving
import snapshots
from tools import TOOLS

DOCS = Path(__file__).parent.parent / "docs"
PEERS = [name for name in TOOLS if name != "nbdist"]
# The work, our figure, the figures of which the least is the yardstick, that in words, and the target.
TARGETS = [
    ("kernel start to the first `all_reduce`", "nbdist start", "start", "the fastest peer", 0.55),
    ("the first cell after warming up", "first cell", "start", "the fastest peer's start", 0.1),
    ("a restart, and an `all_reduce`", "restart", "start", "the same", 0.1),
    ("`--fresh`", "fresh", "start", "the same", 0.1),
    ("a raise, to the next right `all_reduce`, with DDP", "recovery", "start", "the same", 0.1),
    ("`%load_ext nbdist`", "load", "import torch", "`import torch`", 0.15),
    ("a trivial cell", "nbdist trivial", "nbdist plain", "a plain cell", 2.2),
    ("a trivial cell", "nbdist trivial", "Monarch trivial", "Monarch's", 1),
    ("reading an unchanged 1 GiB tensor", "unchanged", "trivial beside", "a trivial cell", 2),
    ("idle memory", "nbdist memory", "memory", "the leanest peer", 0.45),
    ("idle memory, with torch's compiler preloaded", "warmed memory", "memory", "the same", 0.45),
    ("send 256 MiB and read it", "nbdist send", "send", "the fastest peer", 0.25),
    ("fetch 256 MiB and read it", "nbdist fetch", "clone", "`clone()` and read", 1.5),
    ("a DDP step", "nbdist step", "torchrun step", "torchrun", 1.02),
    ("a small `all_reduce`", "nbdist reduce", "torchrun reduce", "torchrun", 1.02),
]
SHARED = {
    "start": "Start",
    "trivial": "A trivial cell",
    "memory": "Idle memory",
    "send": "Send 256 MiB",
    "copies": "Copies it adds",
    "fetch": "Fetch 256 MiB",
}


def isolate():
    """The peers and torchrun listen on every interface, so everything runs where there is only loopback."""
    if [name for name, stats in psutil.net_if_stats().items() if stats.isup and name != "lo"]:
        setup = 'ip link set lo up && hostname localhost && exec "$@"'
        os.execvp("unshare", ["unshare", "-r", "--net", "--uts", "sh", "-c", setup, "sh", sys.executable, *sys.argv])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or only nbdist, being editable, would be compiled each time


def written(name, *values):
    if name.endswith("memory"):
        return [f"{value:.0f}" for value in values], " MiB"
    if name.endswith("copies"):
        return [f"{value:.1f}" for value in values], ""
    scale, unit = (1, " s") if values[0] >= 0.1 else (1000, " ms")
    return [f"{value * scale:#.3g}".rstrip(".") for value in values], unit


def figure(found, name):
    """The median, with the quartiles."""
    low, middle, high = statistics.quantiles(found[name], method="inclusive")
    (middle, low, high), unit = written(name, middle, low, high)
    return f"{middle}{unit} ({low}-{high})"


def against_targets(found):
    yield "Work", "Measured", "Against", "Which takes", "Ratio", "Target"
    for work, ours, theirs, words, target in TARGETS:
        candidates = [theirs] if theirs in found else [f"{peer} {theirs}" for peer in PEERS]
        best = min(candidates, key=lambda name: statistics.median(found[name]))
        ratio = statistics.median(found[ours]) / statistics.median(found[best])
        verdict = f"{target}: {'met' if ratio <= target else '**missed**'}"
        yield work, figure(found, ours), words, figure(found, best), f"{ratio:.3f}", verdict


def side_by_side(found):
    yield "", *TOOLS
    for key, title in SHARED.items():
        yield title, *(figure(found, f"{tool} {key}") for tool in TOOLS)


def draw(found):
    import matplotlib.pyplot as plt

    shown = {key: title for key, title in SHARED.items() if key != "copies"}
    chart, panels = plt.subplots(1, len(shown), figsize=(10, 1.8), sharey=True, layout="constrained")
    for panel, (key, title) in zip(panels, shown.items(), strict=True):
        medians = [statistics.median(found[f"{tool} {key}"]) for tool in TOOLS]
        bars = panel.barh(list(TOOLS), medians, color=["#3b82f6", *["#b6bcc6"] * len(PEERS)])
        panel.bar_label(bars, [digits + unit for (digits,), unit in (written(key, one) for one in medians)], padding=3)
        panel.set(title=title, xlim=(0, 1.6 * max(medians)), ylim=(len(TOOLS) - 0.5, -0.5), xticks=[], frame_on=False)
        panel.tick_params(length=0)
    chart.savefig(DOCS / "performance.png", dpi=130)


def table(rows):
    header, *body = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return "\n".join([header, re.sub(r"[^|]+", " --- ", header), *body])


def publish(name, text):
    print(text, end="\n\n", flush=True)
    page, marks = DOCS / "performance.md", (f"<!-- {name} -->\n", f"\n<!-- /{name} -->")
    before, rest = page.read_text().split(marks[0])
    page.write_text(before + marks[0] + text + marks[1] + rest.split(marks[1])[1])


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "ipykernel", "ipyparallel", "torchmonarch"))
    hardware = f"{os.cpu_count()} cores ({model[1] if model else platform.machine()})"
    memory = round(psutil.virtual_memory().total / 2**30)
    return f"Linux, {hardware}, {memory} GiB, with no GPU in use.\nPython {platform.python_version()}, {packages}."


def compare(rounds):
    found = defaultdict(list)
    for name in TOOLS:  # reads each tool's files into the page cache
        next(warming := peers.shared_work(name))
        warming.close()
    for number in range(1, rounds + 1):
        print(f"Round {number} of {rounds}", file=sys.stderr, flush=True)
        for part in (peers.floors(), *map(peers.shared_work, TOOLS), peers.own_work(), peers.beside_torchrun()):
            for name, value in part:
                found[name].append(value)
    publish("machine", machine())
    publish("peers", table(side_by_side(found)))
    publish("targets", table(against_targets(found)))
    draw(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part",
        nargs="?",
        choices=("peers", "everyday", "snapshots", "unchanged", "saving", "overnight", "map", "growth"),
        help="default: all",
    )
    parser.add_argument("--rounds", type=int, default=5, choices=range(2, 21), metavar="N")
    given = parser.parse_args()
    isolate()
    if given.part in (None, "peers"):
        compare(given.rounds)
    if given.part in (None, "everyday"):
        publish("everyday", table(everyday.reads()) + "\n\n" + table(everyday.reads(scale=10, rounds=1)))
    if given.part in (None, "snapshots"):
        publish("snapshots", table(snapshots.costs()))
    if given.part in (None, "unchanged"):
        publish("unchanged", table(snapshots.unchanged_state()))
    if given.part in (None, "saving"):
        publish("saving", table(saving.costs()))
    if given.part in (None, "overnight"):
        publish("overnight", table(overnight.costs()))
    if given.part in (None, "map"):
        publish("map", table(mapping.overhead()))
    if given.part in (None, "growth"):
        parts = (growth.starts, growth.ranks, growth.values, growth.cells, growth.floods)
        publish("growth", "\n\n".join(table(part()) for part in parts))
