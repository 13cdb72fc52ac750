"""The view's pure parts."""

import io
import math
import random

import pytest
from rich.console import Console
from rich.live import Live
from rich.table import Table

from nbdist._output import ansi, axes, chart, merge, metrics
from nbdist._output.screen import Gap, Line, Screen
from nbdist._protocol import output
from nbdist._protocol.spill import Spill


def shown(*pieces, limit=100):
    screen = Screen(limit)
    for piece in pieces:
        screen.write(*(piece if isinstance(piece, tuple) else ("stdout", piece)))
    return list(map(str, screen.entries()))


def test_bars_are_rewritten_in_place():
    assert shown("\r10%", "\r50%", "\r100%\n") == ["100%"]
    assert shown(("stderr", "\r10%"), "printed\n", ("stderr", "\r100%\n")) == ["100%", "printed"]
    assert shown("\router 1\n", "\rinner 1\x1b[A", "\n\r       \x1b[A", "\router 2\n") == ["outer 2"]
    assert shown("a\r", "\nb\x08c\r\n") == ["a", "c"]


def live_frames(heights, transient=False):
    """What rich's Live writes to a terminal, for tables of these heights."""
    console = Console(file=io.StringIO(), force_terminal=True, height=200)
    with Live(console=console, auto_refresh=False, transient=transient, redirect_stdout=False) as live:
        for frame, height in enumerate(heights):
            table = Table("frame", "row", box=None)
            for row in range(height):
                table.add_row(str(frame), str(row))
            live.update(table, refresh=True)
            console.print("log", frame)
    return console.file.getvalue()


@pytest.mark.parametrize("heights", [(3, 3, 3), (1, 6, 2), (60, 60, 50)])
@pytest.mark.parametrize("transient", [False, True])
@pytest.mark.parametrize("chunk", [1, 7, 100_000])
def test_a_live_table_leaves_its_last_frame(heights, transient, chunk):
    written = live_frames(heights, transient)
    pieces = [written[start : start + chunk] for start in range(0, len(written), chunk)]
    rows = [ansi.strip(line).split() for line in shown(*pieces, limit=1000)]
    table = [["frame", "row"], *(["2", str(row)] for row in range(heights[-1]))]
    assert rows == [["log", "0"], ["log", "1"], ["log", "2"], *([] if transient else table)]


@pytest.mark.parametrize("back", ["\x1b[2F\x1b[J", "\x1b[2A\x1b[0J", "\x1b[2J\x1b[H", "\x1b[1A\x1b[2K" * 2 + "\x1b[1G"])
def test_other_ways_to_redraw(back):
    assert shown("old 1\nold 2\n", back, "new\n") == ["new"]


@pytest.mark.parametrize("seed", range(5))
def test_however_text_is_chunked_the_same_head_and_tail_are_kept(seed):
    rng, text = random.Random(seed), "".join(f"{i}\n" for i in range(1000))
    cuts = sorted(rng.sample(range(len(text)), rng.choice([1, 30, 900])))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert shown(*pieces) == [*map(str, range(25)), str(Gap(900)), *map(str, range(925, 1000))]


def test_a_long_line_is_cut_visibly():
    (line,) = shown("a" * 5000, "z" * 5000)
    assert line == "a" * 1000 + " [... 8,000 characters cut ...] " + "z" * 1000


@pytest.mark.parametrize("seed", range(30))
def test_merging_keeps_each_ranks_output_exactly(seed):
    rng = random.Random(seed)
    outputs = {
        rank: [rng.choice(["a", "b", "c", "", str(rank)]) for _ in range(rng.randrange(12))] for rank in range(4)
    }
    rows = merge.rows({rank: [Line("stdout", text) for text in texts] for rank, texts in outputs.items()})
    for rank, texts in outputs.items():
        assert [line.text for row in rows if rank in row.ranks for line in row.entries] == texts


def test_ansi_becomes_styles_and_markup_stays_text():
    assert ansi.to_html("\x1b[1;38;2;1;2;3m<b>\x1b[22m&\x1b[0m\x1b]0;title\x07\0.") == (
        '<span style="font-weight:bold;color:#010203">&lt;b&gt;</span><span style="color:#010203">&amp;</span>.'
    )


@pytest.mark.parametrize(
    ("codes", "classes"),
    [
        ("37;41", "ansi-white-fg ansi-red-bg"),
        ("97;40", "ansi-white-intense-fg ansi-black-bg"),
        ("38;5;9", "ansi-red-intense-fg"),
        ("32;7", "ansi-default-inverse-fg ansi-green-bg"),
        ("31;44;39", "ansi-blue-bg"),
    ],
)
def test_named_colours_get_jupyters_classes(codes, classes):
    assert ansi.to_html(f"\x1b[{codes}mx") == f'<span class="{classes}">x</span>'


def test_thinning_keeps_spikes_gaps_and_ends():
    points = [(x, {777: 50.0, 4000: math.nan}.get(x, 1.0)) for x in range(10_000)]
    thinned = metrics.thin(points, 100)
    assert len(thinned) <= 102 and {0, 777, 4000, 9999} <= {x for x, _ in thinned}


@pytest.mark.parametrize("values", [[1], [0, 0], [math.nan], [1e-30, 2e-30], [-1e308, math.inf, 1e308, 5], [True]])
def test_any_numbers_can_be_charted(values):
    for size in (1, 9):
        assert "&lt;x&gt;" in chart.to_html({"<x>": dict.fromkeys(range(size), metrics.Curve(list(enumerate(values))))})


@pytest.mark.parametrize("values", [[1.00001, 1.00004], [123456, 123459], [1e-7, 3.0], [-5, 5], [0.25]])
def test_ticks_differ_and_decades_get_a_log_scale(values):
    axis = axes.for_values(values)
    assert len(set(axis.ticks.values())) == len(axis.ticks) > 1 and axis.is_log == (values == [1e-7, 3.0])
    assert all(float(label) == pytest.approx(tick, rel=1e-9) for tick, label in axis.ticks.items())


def test_of_many_ranks_only_the_outliers_are_named():
    rng = random.Random(0)
    lines = {rank: [(x, 1 + rng.random() / 10 + (rank == 5)) for x in range(50)] for rank in range(16)}
    lines[11][20] = (20, 3.0)
    spread = axes.spread(lines, axes.for_values([1, 3]))
    assert spread.outliers == [5, 11] and max(y for _, y in spread.high) < 1.1


@pytest.mark.parametrize("seed", range(5))
def test_events_survive_any_split_of_the_pipe(capfdbinary, seed):
    rng, marker = random.Random(seed), output.new_marker()
    writer, display = (
        output.Writer(marker, Spill("", None, 1 << 30), False),
        output.Display({"text/plain": "é" * 9000}, {}),
    )
    print("before é", flush=True)
    writer.stderr("é".encode() * 5000)
    writer.event(display)
    data, reader, events = capfdbinary.readouterr().out, output.Reader(marker, "stdout"), []
    while data:
        events += reader.feed(data[: (size := rng.choice([1, 3, 700]))])
        data = data[size:]
    text = {name: "".join(one.text for one in events[:-1] if one.stream == name) for name in ("stdout", "stderr")}
    assert events[-1] == display and text == {"stdout": "before é\n", "stderr": "é" * 5000}
