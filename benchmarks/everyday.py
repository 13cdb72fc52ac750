"""Data of many small objects, on 4 ranks, against plain pickle in the same kernel."""

import statistics

from harness import kernel
from peers import interleaved

SETUP = """
%load_ext nbdist
import dataclasses, pickle, time, pandas, torch
@dataclasses.dataclass
class Example:
    text: str
    label: int
def timed(work, *args):
    began = time.perf_counter()
    return work(*args), time.perf_counter() - began
%distributed start -n 4
"""
VALUES = {
    "{:,} small dicts": (100_000, "[{{'id': i, 'text': f'row {{i}}', 'score': i / 7}} for i in range({})]"),
    "{:,} small class instances": (100_000, "[Example(f'row {{i}}', i % 10) for i in range({})]"),
    "{:,} (tensor, label) pairs": (20_000, "[(torch.ones(16), i) for i in range({})]"),
    "a state dict of {:,} tensors": (10_000, "{{str(i): torch.ones(16) for i in range({})}}"),
    "{:,} strings": (1_000_000, "[f'row {{i}}' for i in range({})]"),
    "a DataFrame of {:,} texts": (
        1_000_000,
        "pandas.DataFrame({{'text': [f'row {{i}}' for i in range({})]}}, dtype=object)",
    ),
}
READ = "%%distributed\nassert len(value) == {}"


def _round(bench, make, count):
    bench.run("%%distributed\nimport pandas")
    bench.run(f"value = {make.format(count)}")
    bench.run("pickled, dumps = timed(pickle.dumps, value); loads = timed(pickle.loads, pickled)[1]; del pickled")
    dumps, loads = bench.value("dumps, loads")
    before, first = bench.memory(), bench.seconds(read := READ.format(count))
    _, later = interleaved(bench, ["x = 1", read], 3)
    trivial, quiet = interleaved(bench, ["%%distributed\nx = 1", read], 9)
    added = bench.memory() - before
    bench.run("del value\n%distributed restart")
    return dumps, loads, first, first / (dumps + 2 * loads), later, later / dumps, quiet / trivial, added


def reads(scale=1, rounds=3):
    yield (
        "Value",
        "`dumps`",
        "`loads`",
        "First read",
        "Ratio",
        "Later read",
        "Ratio",
        "Next read, in trivial cells",
        "Memory",
    )
    with kernel() as bench:
        bench.run(SETUP)
        for name, (count, make) in VALUES.items():
            figures = zip(*(_round(bench, make, count * scale) for _ in range(rounds)), strict=True)
            forms = ("{:.3f} s", "{:.3f} s", "{:.2f} s", "{:.2f}", "{:.3f} s", "{:.2f}", "{:.1f}", "{:,.0f} MiB")
            yield (
                name.format(count * scale),
                *(form.format(statistics.median(one)) for form, one in zip(forms, figures, strict=True)),
            )
