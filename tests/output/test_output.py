"""What a cell shows, through a real kernel."""

import base64
import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from support import on

from nbdist._output import transcript
from nbdist._output.widget_mirror import WIDGET
from nbdist._pool import logs

EVERY_WAY = """
import ctypes, logging, os, subprocess, sys, warnings
print("print", rank); print("stderr", rank, file=sys.stderr)
logging.warning("logging %d", rank); warnings.warn(f"warning {rank}")
os.write(2, b"descriptor %d\\n" % rank); ctypes.CDLL(None).printf(b"printf %d\\n", rank)
subprocess.run(["echo", f"subprocess {rank}"]); print("unfinished", rank, end="")
"""


@pytest.mark.parametrize("view", ["auto", "text"])
def test_every_kind_of_output_appears_live_under_its_rank(kernel, gate, view):
    cell = kernel.start(f"%%distributed --view {view}{EVERY_WAY}\nrank or open('{gate}').read(); dist.barrier();")
    words = ("print", "stderr", "logging", "warning", "descriptor", "printf", "subprocess", "unfinished")
    kernel.wait(lambda: all(cell.has_sent(f"{word} {rank}") for word in words for rank in (0, 1)))
    gate.write_text("")
    kernel.finish(cell)
    for word in words:
        assert re.search(rf"^\[rank 1\] .*{word} 1$", cell.text, re.MULTILINE), cell.text
    assert not any(WIDGET in output.get("data", ()) for output in cell.outputs)


def test_the_view_says_who_waits_for_whom(kernel, gate):
    cell = kernel.start(f"%%distributed -n 3\nrank or open('{gate}').read(); dist.barrier();")
    kernel.wait(lambda: cell.has_sent("ranks 1-2 waiting in barrier for rank 0"))
    gate.write_text("")
    assert kernel.finish(cell).error is None and cell.text == ""


def test_identical_output_shows_once_and_in_order(kernel):
    body = "import sys\nprint('same'); print('own', rank % 2, file=sys.stderr); display([1]); print('same'); rank > 0"
    assert kernel.run(f"%%distributed -n 4\n{body}").text.splitlines() == [
        *("[ranks 0-3] same", "[ranks 0, 2] own 0", "[ranks 1, 3] own 1", "[ranks 0-3] [1]", "[ranks 0-3] same"),
        *("[rank 0] False", "[ranks 1-3] True"),
    ]


def test_a_silent_cell_shows_nothing_and_a_quick_one_makes_no_widget(kernel, monkeypatch):
    kernel.run("%distributed start\nimport nbdist._output.notebook_view as v; patient, v._QUICK = v._QUICK, 600")
    try:
        assert kernel.run("%%distributed\nx = 1").outputs == []
        kinds = [message["msg_type"] for message in kernel.run("%%distributed\nx").messages]
    finally:
        kernel.run("v._QUICK = patient")
    assert kinds == ["status", "execute_input", "display_data", "status"]


@pytest.mark.parametrize("view", ["auto", "text"])
def test_a_flood_is_cut_in_the_cell_and_whole_in_the_log(kernel, view):
    cell = kernel.run(f"%%distributed -n 4 -o flood --view {view}\nfor i in range(200_000): print(rank, i)")
    assert len(cell.messages) < 200 and len(str(cell.outputs)) < 450_000
    assert "[rank 3] 3 0\n" in cell.text and "[rank 3] 3 199999" in cell.text and "lines cut" in cell.text
    expected = "".join(f"2 {i}\n" for i in range(200_000))
    assert kernel.run("%distributed log 2").text == expected.strip()
    assert kernel.value("len(flood.outputs[2].stdout)") == len(expected)


def test_an_endless_flood_can_be_interrupted(kernel):
    cell = kernel.start("%%distributed\nwhile True: print('x' * 50)")
    kernel.wait(lambda: cell.has_sent("lines cut"))
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt" and "intact" in cell.traceback


def test_memory_and_the_log_have_caps(make_world, monkeypatch, capsys):
    monkeypatch.setattr(logs, "MOST", 1 << 20)
    monkeypatch.setattr(transcript, "KEPT_CHARACTERS", 1 << 20)
    world = make_world(1)
    kept = world.execute("import time\nfor i in range(500): print(i, 'x' * 20_000)").outputs[0].stdout
    log = world._session.log(0)
    assert kept.startswith("0 x") and "characters cut" in kept and "\n499 x" in kept and len(kept) < 3 << 20
    assert log.startswith("[... some earlier") and "\n499 x" in log and len(log) < 4 << 20


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_one_moving_bar_per_rank_saved_at_the_end(kernel, gate, module):
    body = f"from {module} import tqdm\nfor i in tqdm(range(4), mininterval=0):\n  i == 2 and (rank or open('{gate}').read(), dist.barrier())"
    cell = kernel.start(f"%%distributed\n{body}")
    kernel.wait(lambda: cell.has_sent("2/4"))
    gate.write_text("")
    lines = kernel.finish(cell).text.splitlines()
    assert [line[:8] for line in lines] == ["[rank 0]", "[rank 1]"] and all(
        "100%" in line and "4/4" in line for line in lines
    )
    assert cell.html.count("4/4") == 2 and not any(WIDGET in output["data"] for output in cell.outputs)


def test_output_stays_with_its_own_cell(kernel):
    cells = [
        kernel.start(f"%%distributed\nimport os; os.write(2, b'e{i}\\n'); print('o{i}', end='')") for i in range(20)
    ]
    for i, cell in enumerate(cells):
        assert set(re.findall(r"[oe]\d+", kernel.finish(cell).text)) == {f"o{i}", f"e{i}"}


def test_what_a_thread_prints_between_cells_shows_with_the_next(world, gate):
    on(
        world,
        f"import threading; t = threading.Thread(target=lambda: print(open('{gate}').read())); t.start()",
        ranks=0,
    )
    gate.write_text("late")
    assert world.execute("t.join()", ranks=0).outputs[0].stdout == "late\n"


def test_rich_output(kernel):
    cell = kernel.run(
        r"""
        %%distributed
        import matplotlib.pyplot as plt, pandas as pd
        from IPython.display import HTML, Markdown, Math, clear_output
        print("cleared"); clear_output(wait=True)
        handle = display("before", display_id=True); handle.update("after")
        display(HTML("<b>bold</b>"), Markdown("*slanted* $a_1 * b_2 * c$"), Math(r"\alpha"))
        display({"application/vnd.plotly.v1+json": {"rank": rank}}, raw=True)
        print("\x1b[31mred\x1b[0m <script>alert(1)</script>")
        import os; os.write(1, b"bad \xff byte\n")
        plt.plot([0, rank])
        pd.DataFrame({"column": [1]})
        """
    )
    html = next(one["data"]["text/html"] for one in cell.outputs if "bold" in str(one))
    wanted = [
        "'after'",
        "<b>bold</b>",
        "<em>slanted</em> $a_1 * b_2 * c$",
        r"\alpha$",
        '<span class="ansi-red-fg">red</span>',
    ]
    places = [
        html.index(part) for part in (*wanted, "&lt;script&gt;", "bad \ufffd byte", "<th>column</th>", "data:image/png")
    ]
    assert places == sorted(places) and html.count("data:image/png") == 2
    assert not any(part in html for part in ("cleared", "before", "<script>alert"))
    label, plot = cell.outputs[-2:]
    [rank] = plot["data"]["application/vnd.plotly.v1+json"].values()
    assert f">rank {rank}<" in label["data"]["text/html"]


def test_reports_feed_one_chart_and_the_metrics(kernel):
    cell = kernel.run(
        "%%distributed -o run\nfor i in range(3000): nbdist.report(loss=torch.tensor(rank + 1 / (i + 1)), step=i, tag='<a>')"
    )
    (encoded,) = re.findall('class="nbd-chart" src="data:image/svg\\+xml;base64,([^"]*)"', cell.html)
    assert base64.b64decode(encoded).decode().count('fill="none"') == 2 and len(encoded) < 60_000
    assert kernel.value("(len(run.metrics[1]), run.metrics[1][1])") == (3000, {"loss": 1.5, "step": 1, "tag": "<a>"})


def test_one_nan_in_thousands_of_steps_leaves_a_mark(kernel):
    cell = kernel.run(
        "%%distributed\nfor i in range(3000): nbdist.report(loss=float('nan') if (rank, i) == (1, 1234) else 1, step=i)"
    )
    assert "nan on rank 1, first at step 1234" in cell.text and "▼ nan on rank 1, first at step 1234" in cell.html


def charted(cell):
    """Each panel's x axis and its first line."""
    panels = []
    for encoded in re.findall('class="nbd-chart" src="data:image/svg\\+xml;base64,([^"]*)"', cell.html):
        svg = base64.b64decode(encoded).decode()
        points = re.search('data-points="([^"]*)"', svg)[1].split()
        panels.append((re.search('data-x="([^"]*)"', svg)[1], [eval(point) for point in points]))
    return panels


def test_step_is_an_axis_only_for_a_metric_whose_steps_never_go_back(kernel):
    cell = kernel.run(
        """
        %%distributed
        for epoch in range(3):
            for step in range(1000):
                nbdist.report(loss=3000 - epoch * 1000 - step, step=step)
            nbdist.report(accuracy=epoch)
            nbdist.report(rate=epoch, step=1000 * (epoch + 1))
        """
    )
    (loss_axis, loss), accuracy, rate = charted(cell)
    assert loss_axis == "report" and all(x + y == 3000 for x, y in loss) and {x // 1000 for x, _ in loss} == {0, 1, 2}
    assert accuracy == ("report", [(0, 0), (1, 1), (2, 2)])
    assert rate == ("step", [(1000, 0), (2000, 1), (3000, 2)])


@pytest.mark.parametrize("view", ["auto", "text"])
def test_a_nan_on_a_hidden_rank_is_told(kernel, view):
    body = "for i in range(5): nbdist.report(loss=float('nan') if rank and i > 2 else 1, step=i)"
    cell = kernel.run(f"%%distributed --show 0 --view {view}\n{body}")
    assert cell.text.count("`loss` is nan on rank 1, first at step 3.") == 1


def test_the_text_view_prints_a_redrawn_table_first_and_last(kernel):
    body = "print('a 0\\nb 0')\nfor i in range(1, 50): print(f'\\x1b[2F\\x1b[Ja {i}\\nb {i}')"
    cell = kernel.run(f"%%distributed --view text --ranks 0\n{body}")
    assert re.findall(r"[ab] \d+", cell.text) == ["a 0", "b 0", "a 49", "b 49"]


def test_show_limits_output_but_never_hides_an_error(kernel):
    assert kernel.run("%%distributed --show 1\nprint(rank)").text == "[rank 1] 1"
    kernel.run("%config Distributed.show = 0\n%config Distributed.view = 'text'")
    cell = kernel.fail("%%distributed\nprint(rank); assert not rank, 'hidden rank'")
    assert cell.outputs == [{"name": "stdout", "text": "[rank 0] 0\n"}] and "hidden rank" in cell.traceback
    assert kernel.run("%%distributed --show all --view auto\nrank").text == "[rank 0] 0\n[rank 1] 1"


def test_the_widget_can_be_kept_or_asked_for(kernel):
    kept = kernel.run("%%distributed --view widget -o results\nprint('kept'); rank")
    assert WIDGET in kept.outputs[0]["data"] and "kept" in kept.html
    asked = kernel.run("results.widget()")
    assert WIDGET in asked.outputs[0]["data"] and asked.has_sent("kept")


def test_the_python_api_shows_the_same_view(kernel):
    cell = kernel.run("import nbdist\nnbdist.launch(lambda: print('<hi>') or '<value>', n=2)")
    assert (
        "nbd-tabs" in cell.html
        and "&lt;hi&gt;" in cell.html
        and "&lt;value&gt;" in cell.html
        and "<value>" not in cell.html
    )
    assert "<th>pid</th>" in kernel.run("nbdist.current()").html


def test_a_headless_run_and_its_export_hold_everything(tmp_path):
    sources = [
        "%load_ext nbdist",
        "%%distributed\nimport matplotlib.pyplot as plt\nprint('printed', rank); plt.plot([1, rank]); nbdist.report(loss=1)",
        "%%distributed\nassert not rank, 'the failure'",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.validate(notebook)
    page, _ = HTMLExporter(exclude_input=True).from_notebook_node(notebook)
    assert all(part in page for part in ("printed 1", "data:image/png", 'class="nbd-chart"', "the failure"))


@pytest.mark.parametrize("options", ["", "--view widget", "--view text"])
@pytest.mark.parametrize(
    "source",
    [
        "nbdist.report(**{odd: 1})",
        "display({'text/plain': odd, 'text/html': odd}, raw=True)",
        "import ipywidgets; ipywidgets.Label(odd)",
        "raise ValueError(odd)",
    ],
)
def test_a_lone_surrogate_is_shown(kernel, source, options):
    cell = kernel.finish(kernel.start(f"%%distributed {options}\nodd = 'lo' + chr(0xD800) + 'ss'\n{source}"))
    assert bool(cell.error) == source.startswith("raise")
    assert re.search(r"lo(\\ud800|\?)ss", cell.traceback if cell.error else cell.text)
