"""How nbdist's time and memory grow with the work. Each function yields a table's header, and then its rows."""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

from harness import kernel
from peers import interleaved


def _ms(seconds):
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.1f} ms"


def _first_cell(size):
    return f"%%distributed -n {size}\ndist.all_reduce(t := torch.ones(1)); assert t.item() == {size}"


def starts(rounds=5, target=5):
    """The bare processes show how much of the growth is gloo's, and the CPU how much is due to the number of cores."""
    yield "Start, to the first `all_reduce`", "8 ranks", "64 ranks", "Cores busy at 8", "At 64", "Ratio", "Target"
    command = [sys.executable, Path(__file__).with_name("bare_gloo.py")]
    found = defaultdict(list)
    with kernel() as bench, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bare:

        def ours(size):
            before = bench.cpu_by_thread().total()
            measured = bench.seconds(_first_cell(size)), bench.cpu_by_thread().total() - before
            bench.run("%distributed stop")
            return measured

        def theirs(size):
            print(size, file=bare.stdin, flush=True)
            return tuple(map(float, bare.stdout.readline().split()))

        sides = {"nbdist": ours, "bare forked processes with gloo": theirs}
        bench.run("%load_ext nbdist")
        for side in sides.values():
            side(2)
        for _, size, name in product(range(rounds), (8, 64), sides):
            bench.settle(2)
            found[name, size].append(sides[name](size))

    cores = len(os.sched_getaffinity(0))
    for name in sides:
        few, many = (statistics.median(seconds for seconds, _ in found[name, size]) for size in (8, 64))
        busy = [statistics.median(cpu / seconds for seconds, cpu in found[name, size]) for size in (8, 64)]
        verdict = f"{target}: {'met' if many / few <= target else '**missed**'}" if name == "nbdist" else ""
        yield name, _ms(few), _ms(many), *(f"{used:.1f} of {cores}" for used in busy), f"{many / few:.1f}", verdict


def ranks():
    yield (
        "Ranks",
        "Start, to the first `all_reduce`",
        "A trivial cell",
        "Memory with the kernel",
        "Idle CPU in gloo's threads",
        "In all other threads",
    )
    with kernel() as bench:
        bench.run("%load_ext nbdist")
        bench.settle(2)
        for size in (2, 8, 32, 64):
            seconds = []
            for _ in range(3):
                bench.run("%distributed stop")
                seconds.append(bench.seconds(_first_cell(size)))
            (trivial,) = interleaved(bench, ["%%distributed\nx = 1"], 30)
            bench.settle()
            before = bench.cpu_by_thread()
            time.sleep(5)
            used = bench.cpu_by_thread() - before
            idle = f"{used.pop('gloo_tcp_loop', 0) / 5:.1%}", f"{used.total() / 5:.2%}"
            yield size, _ms(statistics.median(seconds)), _ms(trivial), f"{bench.memory():,.0f} MiB", *idle


def values():
    yield "Value", "Send to 4 ranks and read", "Memory that it adds", "Read again", "Fetch and read"
    sized = {
        f"a tensor of {size:,} MiB": (f"torch.ones({size} << 17, dtype=torch.int64)", "{}.sum()", size << 17)
        for size in (25, 250, 2560)
    }
    many = {
        f"a state dict of {count:,} tensors": (
            f"{{str(i): torch.ones(16) for i in range({count})}}",
            "sum({}.values())[0]",
            count,
        )
        for count in (1000, 10_000)
    }
    with kernel() as bench:
        bench.run("%load_ext nbdist\nimport nbdist, torch\n%distributed start -n 4")
        for name, (make, read, total) in (sized | many).items():
            rounds, check = [], f"assert {read} == {total}"
            for _ in range(3):
                bench.run(f"value = {make}")
                before, reading = bench.memory(), "%%distributed\n" + check.format("value")
                figures = [bench.seconds(reading), bench.memory() - before, bench.seconds(reading)]
                fetch = "back = nbdist.current().pull('value', 0)[0]; " + check.format("back")
                rounds.append([*figures, bench.seconds(fetch)])
                bench.run("del value, back")
                bench.run("%distributed restart")
            send, added, again, back = map(statistics.median, zip(*rounds, strict=True))
            yield name, _ms(send), f"{added:,.0f} MiB", _ms(again), _ms(back)


def cells():
    yield "Cells in a row, each a new one", "A cell, over the last 1,000", "Memory with the kernel"
    with kernel() as bench:
        bench.run("%load_ext nbdist\n%distributed start -n 4")
        for thousands in range(1, 11):
            seconds = [bench.seconds(f"%%distributed\nx = {thousands}{index}") for index in range(1000)]
            if thousands in (1, 5, 10):
                yield f"{thousands},000", _ms(statistics.median(seconds)), f"{bench.memory():.0f} MiB"


def floods():
    yield "200,000 lines on each of 4 ranks, to", "Time", "Messages to the front end"
    with kernel() as bench:
        bench.run("%load_ext nbdist\n%distributed start -n 4")
        for stream in ("stdout", "stderr"):
            seconds, messages = [], []
            for _ in range(3):
                began = time.perf_counter()
                cell = bench.run(
                    f"%%distributed\nimport sys\nfor i in range(200_000): print('line', i, file=sys.{stream})"
                )
                seconds.append(time.perf_counter() - began)
                messages.append(len(cell.messages))
                assert "line 199999" in cell.text
            yield stream, _ms(statistics.median(seconds)), max(messages)
