"""What snapshots cost, and how long undo and healing take, on 4 ranks."""

import statistics

import nbformat
from harness import kernel
from lessons import NOTEBOOKS
from peers import interleaved

LESSONS = ("quickstart", "collectives", "sharding")  # those that also run without snapshots
STATE = "%%distributed\nimport os, time; state = [torch.rand(1 << 20) for _ in range(64)]"
CHANGE = "%%distributed\nfor one in state: one += 1\n{}"
LOAD = "%%distributed\nloaded = torch.load(f'state-{rank}.pt'); del loaded"
TRIVIAL = "%%distributed\nx = 1"


def _trivial():
    with kernel() as without, kernel() as bench:
        for one, option in ((without, "off"), (bench, "auto")):
            one.run(f"%load_ext nbdist\n%distributed start -n 4 --snapshots {option}")
            one.settle()
        times = [[interleaved(one, [TRIVIAL], 10)[0] for one in (bench, without)] for _ in range(30)]
    return map(statistics.median, zip(*times, strict=True))


def _run_all(option):
    seconds = 0
    for name in LESSONS:
        cells = [one.source for one in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells if one.cell_type == "code"]
        with kernel() as bench:
            seconds += sum(
                bench.seconds(one.replace("%%distributed", f"%%distributed --snapshots {option}")) for one in cells
            )
    return seconds


def _round(bench):
    def settled(source):
        bench.run(source)
        bench.run("%distributed who")

    bench.run("%distributed restart")
    restart = bench.seconds("%distributed restart")
    settled(STATE + "; torch.save(state, f'state-{rank}.pt')")
    load = bench.seconds(LOAD)
    settled(CHANGE.format(""))
    trivial = interleaved(bench, [TRIVIAL], 9)[0]
    undo = settled(CHANGE.format("")) or bench.seconds("%distributed undo")
    bench.run("%distributed who")
    heal = bench.seconds("%%distributed\nif rank == 1: os.kill(os.getpid(), 9)", fails=True)
    settled(TRIVIAL)
    bench.run(CHANGE.format(""))
    bench.run("__import__('time').sleep(0.35)")  # the snapshot has begun
    return bench.seconds(TRIVIAL) - trivial, undo, heal, load, restart


def costs(rounds=5):
    yield "Work", "Measured", "Against", "Which takes", "Ratio", "Target"
    lessons = map(statistics.median, zip(*((_run_all("auto"), _run_all("off")) for _ in range(rounds)), strict=True))
    with kernel() as bench:
        bench.run("%load_ext nbdist\n%distributed start -n 4")
        wait, undo, heal, load, restart = map(
            statistics.median, zip(*(_round(bench) for _ in range(rounds)), strict=True)
        )
    for work, (ours, theirs), words, target in [
        ("a trivial cell", _trivial(), "`--snapshots off`", 1.1),
        ("Run All of three lessons", lessons, "the same", 1.05),
        ("the delay of a cell that comes during a snapshot", (wait, 0.05), "the limit", 1),
        ("`undo`", (undo, load), "`torch.load` on every rank", 3),
        ("a kill, until the rank is healed, less a restart", (heal - restart, load), "the same", 3),
    ]:
        verdict = f"{target}: {'met' if ours / theirs <= target else '**missed**'}"
        yield work, f"{ours * 1000:,.1f} ms", words, f"{theirs * 1000:,.1f} ms", f"{ours / theirs:.2f}", verdict
