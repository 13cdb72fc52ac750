"""Where a trivial cell's CPU time goes, by the scheduler's count for each thread."""

from collections import Counter

from harness import kernel, threads
from tools import TOOLS

_CELLS = 500


def trivial_cell():
    yield "CPU time for one cell", "A plain cell", "A trivial cell"
    with kernel() as bench:
        bench.run("%load_ext nbdist\nimport os, threading")
        pids = bench.ranks("import os; os.getpid()", "-n 4")
        main = bench.value("os.getpid()")
        (world,) = bench.value("[one.native_id for one in threading.enumerate() if one.name == 'nbdist-world']")
        bench.settle(2)

        def used():
            seconds, named = Counter(), {main: "the kernel's main thread", world: "the world's thread"}
            for number, _, spent in threads(main):
                seconds[named.get(number, "the kernel's other threads")] += spent
            seconds["the four ranks together"] = sum(spent for pid in pids for _, _, spent in threads(pid))
            return seconds

        columns = []
        for source in ("x = 1", TOOLS["nbdist"].trivial):
            before = used()
            for _ in range(_CELLS):
                bench.seconds(source)
            columns.append(used() - before)
        for place in before:
            yield place, *(f"{column[place] / _CELLS * 1000:.1f} ms" for column in columns)
