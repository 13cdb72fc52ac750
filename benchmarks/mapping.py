"""What `map` costs on cheap items, beside multiprocessing's. Both have four warm workers."""

from harness import kernel
from peers import interleaved

SETUP = """
import multiprocessing, nbdist
def one(item): return item + 1
def many(items): return [item + 1 for item in items]
items, expected = list(range(100_000)), list(range(1, 100_001))
pool = multiprocessing.get_context("fork").Pool(4)
"""
CELLS = ["assert nbdist.map(many, items, batch_size=256) == expected", "assert pool.map(one, items, 256) == expected"]


def overhead(rounds=21):
    yield "100,000 items in batches of 256", "`multiprocessing.Pool.map`", "Ratio", "Target"
    with kernel() as bench:
        bench.run(SETUP)
        bench.run("%load_ext nbdist\n%distributed start -n 4")
        bench.settle()
        ours, theirs = interleaved(bench, CELLS, rounds)
        bench.run("pool.terminate()")
    verdict = "met" if ours < 2 * theirs else "**missed**"
    yield f"{ours * 1000:.0f} ms", f"{theirs * 1000:.0f} ms", f"{ours / theirs:.2f}", f"2: {verdict}"
