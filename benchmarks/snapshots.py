"""What snapshots cost, and how long undo and healing take, on 4 ranks."""

import statistics

import nbformat
from harness import MIB, kernel
from lessons import NOTEBOOKS
from peers import interleaved

import fake_gpu  # isort: skip  # `harness` has put the tests on the path

LESSONS = ("quickstart", "collectives", "sharding")  # those that also run without snapshots
STATE = "%%distributed\nimport os, time; state = [torch.rand(1 << 20) for _ in range(64)]"
CHANGE = "%%distributed\nfor one in state: one += 1\n{}"
LOAD = "%%distributed\nloaded = torch.load(f'state-{rank}.pt'); del loaded"
TRIVIAL = "%%distributed\nx = 1"
LOOK = (
    "%%distributed\nx = sum(one.dim() for one in state)"  # It might have changed the state, so all of it is surveyed.
)
READ = "%%distributed\nx = sum(one.sum().item() for one in state)"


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


def _cpu_of(bench, source):
    """The seconds of CPU that a cell and its snapshot take in all processes."""
    before = sum(bench.cpu_by_thread().values())
    bench.run(source)
    bench.settle(0.5)
    return sum(bench.cpu_by_thread().values()) - before


def _cpu_in_passes(size, room, rounds):
    """Return the CPU of a snapshot of unchanged state, and that of reading the state once."""
    with kernel() as bench:
        bench.run(f"%load_ext nbdist\n%distributed start -n 4 --threads 1 --snapshots {room}MiB")
        bench.run(f"%%distributed\nstate = [torch.rand(1 << 20) for _ in range({size // 16})]")
        bench.run("%distributed who")
        bench.settle()
        cells = [TRIVIAL, LOOK, READ]
        trivial, look, read = map(
            statistics.median, zip(*([_cpu_of(bench, cell) for cell in cells] for _ in range(rounds)), strict=True)
        )
    return look - trivial, read - look


def _copied_from_device(size):
    """Return the bytes that a snapshot and a repair copy to the CPU, from a device that the CPU stands in for."""

    def copied_by(run, source):
        bench.run("%distributed who")
        bench.ranks("gpu.take_copied()")
        run(source)
        bench.run("%distributed who")
        return sum(bench.ranks("gpu.take_copied()"))

    with kernel() as bench:
        bench.run(f"%load_ext nbdist\n%distributed start -n 4 --snapshots {3 * size}MiB")
        bench.run(fake_gpu.SET_UP)
        bench.run(f"%%distributed\nstate = [gpu.put(torch.rand(1 << 20), 'cuda:1') for _ in range({size // 16})]")
        bench.run("%%distributed\nmodel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))")
        snapshot = copied_by(bench.run, LOOK)
        bench.run("%distributed start --snapshots off")
        return snapshot, copied_by(bench.fail, "%%distributed\nrank and typo; model(torch.ones(2)).sum().backward()")


def unchanged_state(sizes=(1024, 10240), rounds=5):
    """`sizes` are in MiB, for all four ranks together."""
    yield "Work", "State", "Measured", "Against", "Which takes", "Ratio", "Target"
    for size in sizes:
        state = f"{size / 1024:g} GiB"
        for work, copied in zip(("a snapshot", "a repair"), _copied_from_device(size), strict=True):
            share = copied / (size * MIB)
            verdict = f"only sums: {'met' if share < 0.001 else '**missed**'}"
            figures = f"{copied / MIB:,.2f} MiB", "the state", f"{size:,} MiB", f"{share:.4f}"
            yield f"bytes that leave the device in {work}", state, *figures, verdict
        for work, room, target, words in [
            ("CPU for a snapshot of unchanged state", 3 * size, 2, "2"),
            ("CPU for state that cannot fit the room", size // 2, 0.5, "no pass"),
        ]:
            ours, read = _cpu_in_passes(size, room, rounds)
            verdict = f"{words}: {'met' if ours / read <= target else '**missed**'}"
            figures = f"{ours * 1000:,.0f} ms", "reading it once", f"{read * 1000:,.0f} ms", f"{ours / read:.2f}"
            yield work, state, *figures, verdict
