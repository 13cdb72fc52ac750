import os
import re

import lab as jupyterlab
import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if jupyterlab.chromium() is None:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium on PATH, or in NBDIST_CHROMIUM")
    with jupyterlab.running(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def gate(lab):
    os.mkfifo(path := lab.folder / "gate")
    yield path
    path.unlink()


def hovered(lab, view):
    """At the chart's top right."""
    (chart := view.locator(".nbd-chart")).hover(position={"x": chart.bounding_box()["width"] - 17, "y": 10})
    return lab.page.locator(".nbd-tip").inner_text()


def test_a_cell_from_its_first_line_to_a_reload(lab, gate):
    story = """
        %%distributed -n 3
        from tqdm.notebook import tqdm
        print("from all"); print("only from", rank)
        for step in tqdm(range(3)):
            nbdist.report(loss=rank + 1 / (step + 1), step=step)
        for line in ("second wave", "third wave"):
            rank or open("gate").read()
            dist.barrier()
            print(line)
        assert rank != 2, "rank two is unwell"
        rank or open("gate").read();
    """
    lab.create("story.ipynb", "%load_ext nbdist", story)
    lab.run(0)
    lab.start(1)
    view = lab.output(1)
    expect(view.get_by_text("only from 2")).to_be_visible()
    expect(view.get_by_text("ranks 1-2 waiting in barrier for rank 0")).to_be_visible()
    expect(view.get_by_text("from all")).to_have_count(1)

    view.locator(".nbd-t1").click()
    expect(view.get_by_text("only from 2")).to_be_hidden()
    expect(view.locator(".nbd-own.nbd-s1")).to_contain_text("MiB")
    gate.write_text("")
    expect(view.get_by_text("second wave")).to_be_visible()
    expect(view.get_by_text("only from 2")).to_be_hidden()
    expect(view.get_by_text("only from 1")).to_be_visible()

    assert hovered(lab, view) == "rank 1, step 2: 1.3333"

    view.locator(".nbd-all").click()
    gate.write_text("")
    expect(view.locator(".nbd-error")).to_contain_text("AssertionError: rank two is unwell")
    gate.write_text("")
    lab.finish(1)

    def everything_is_there():
        for text in ("from all", "only from 0", "only from 2", "third wave", "rank 2 raised AssertionError"):
            expect(view.get_by_text(text).first).to_be_visible()
        expect(view.get_by_text("100%")).to_have_count(3)
        assert view.locator(".nbd-chart").bounding_box()["width"] > 100
        expect(view).not_to_contain_text("model not found")

    lab.save_and_restart()
    lab.open("story.ipynb")
    everything_is_there()
    view.locator(".nbd-t0").click()
    expect(view.get_by_text("only from 2")).to_be_hidden()
    assert hovered(lab, view) == "rank 0, step 2: 0.33333"

    untrusted = nbformat.read(lab.folder / "story.ipynb", 4)
    untrusted.cells[0].source += "  # edited elsewhere"
    nbformat.write(untrusted, lab.folder / "untrusted.ipynb")
    lab.open("untrusted.ipynb")
    everything_is_there()
    expect(view.locator("style")).to_have_count(0)
    expect(view.locator(".nbd-tabs")).to_be_hidden()


LOG = """
    %%distributed -n 2
    from tqdm import tqdm
    bar = tqdm(total=4, mininterval=0)
    for wave in range(4):
        for step in range(wave * 50, wave * 50 + 50 + (wave == 3) * 3000):
            print("step", step, "of all"); print(f"rank {rank} at {step}.")
        bar.update()
        rank or open("gate").read()
        dist.barrier()
    print("the end")
"""


def test_the_view_holds_still_while_output_arrives(lab, gate):
    lab.create("still.ipynb", "%load_ext nbdist", LOG)
    lab.run(0)
    lab.start(1)
    view = lab.output(1)
    expect(view.get_by_text("1/4")).to_have_count(2)
    expect(view.get_by_text("rank 1 at 49.")).to_be_in_viewport()
    assert view.bounding_box()["height"] < 500
    view.locator(".nbd-t1").click()
    (line := view.get_by_text("step 20 of all")).scroll_into_view_if_needed()
    line.select_text()
    place = line.bounding_box()["y"] - view.bounding_box()["y"]

    def nothing_has_moved():
        assert lab.page.evaluate("getSelection().toString().trim()") == "step 20 of all"
        assert line.bounding_box()["y"] - view.bounding_box()["y"] == pytest.approx(place, abs=2)
        expect(view.locator(".nbd-t1 input")).to_be_checked()

    for wave in (2, 3):
        gate.write_text("")
        expect(view.get_by_text(f"rank 1 at {wave * 50 - 1}.")).to_have_count(1)
        expect(view.get_by_text(f"{wave}/4").last).to_be_in_viewport()
        nothing_has_moved()
    gate.write_text("")
    expect(view.get_by_text("4/4")).to_have_count(2)
    gate.write_text("")
    lab.finish(1)
    nothing_has_moved()
    lab.page.evaluate(
        "getSelection().empty(); document.querySelectorAll('.nbd-scroll').forEach(box => box.scrollTop = 0)"
    )
    expect(view.get_by_text("the end")).to_be_in_viewport()

    lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
    lab.command("notebook:duplicate-below")
    lab.output(2).locator(".nbd-t0").click()
    expect(lab.output(2).get_by_text("rank 0 at 0.")).to_be_attached()
    expect(view.locator(".nbd-t1 input")).to_be_checked()


def test_nothing_that_was_shown_is_lost(lab, gate):
    waits = (
        "print('before', rank); rank or open('gate').read(); dist.barrier(); print('after'); assert not rank, 'late'"
    )
    lab.create(
        "kept.ipynb", "%load_ext nbdist", f"%%distributed --background\n{waits}", f"%%distributed --fresh\n{waits}"
    )
    lab.run(0)
    lab.run(1)
    expect(lab.output(1).get_by_text("before 1").first).to_be_visible()
    lab.save()
    lab.open("kept.ipynb")
    gate.write_text("")
    for text in ("before 1", "after", "AssertionError: late"):
        expect(lab.output(1).get_by_text(text).first).to_be_visible()
    lab.run(lab.add("%distributed wait"))

    lab.start(2)
    expect(lab.output(2).get_by_text("before 1")).to_be_visible()
    expect(last := lab.output(2).get_by_text("the last that was heard")).to_be_hidden()
    lab.save_and_restart()
    assert "[rank 1] before 1" in str(nbformat.read(lab.folder / "kept.ipynb", 4).cells[2].outputs)
    expect(last).to_be_visible()
    expect(lab.output(2).locator(".nbd-summary")).to_be_hidden()
    lab.open("kept.ipynb")
    for index in (1, 2):
        expect(lab.output(index).get_by_text("before 1").first).to_be_visible()
        expect(lab.output(index).get_by_text("model not found")).to_be_hidden()


WIDGETS = """
    %%distributed
    import ipywidgets
    print("a line beside it")
    button, log, label = ipywidgets.Button(description=f"press {rank}"), ipywidgets.Output(), ipywidgets.Label("unset")
    @button.on_click
    def pressed(_):
        button.description, label.value = f"pressed {rank}", f"set by {rank}"
        with log: print("callback ran on", rank)
        print("a stray print")
    display(ipywidgets.VBox([button, log]), label)
    rank or ipywidgets.interact(lambda x=3: print("doubled:", 2 * x));
"""
FIGURES = r"""
    %%distributed
    import plotly.graph_objects as go
    from IPython.display import Markdown, clear_output
    for frame in range(2):
        clear_output(wait=True)
        display(Markdown(r"so $\alpha^2$")); print("$5 and $6")
        display(go.Figure(go.Bar(y=[1]), {"title": f"frame {frame} on {rank}", "height": 200}))
        rank or open("gate").read()
        dist.barrier()
"""


def test_rich_output_behaves_as_in_an_ordinary_cell(lab, gate):
    lab.create("rich.ipynb", "%load_ext nbdist", WIDGETS, "%%distributed\nbutton.description", FIGURES)
    lab.run(0)
    lab.run(1)
    lab.output(1).get_by_role("button", name="press 1").click()
    after = ("callback ran on 1", "set by 1", "a stray print", "a line beside it", "doubled: 6")

    def widgets_show():
        for text in after:
            expect(lab.output(1).get_by_text(text).filter(visible=True)).to_have_count(1)

    widgets_show()
    lab.run(2)
    expect(lab.output(2)).to_contain_text(re.compile("'press 0'.*'pressed 1'"))
    expect(lab.output(2)).not_to_contain_text("stray")

    lab.start(3)
    view = lab.output(3)
    expect(view.get_by_text("frame 0 on 1")).to_be_visible()
    expect(view.locator("[data-part=stage] mjx-container")).to_be_visible()
    gate.write_text("")
    expect(view.get_by_text("frame 1 on 1")).to_be_visible()
    expect(view.get_by_text("frame 0")).to_have_count(0)
    view.locator(".nbd-t0").click()
    expect(view.get_by_text("frame 1 on 1")).to_be_hidden()
    expect(view.get_by_text("frame 1 on 0")).to_be_visible()
    gate.write_text("")
    lab.finish(3)
    expect(view.locator("[data-part=stage] mjx-container")).to_be_visible()
    lab.save_and_restart()
    lab.open("rich.ipynb")
    widgets_show()

    if not os.path.exists(mathjax := "/usr/share/javascript/mathjax/MathJax.js"):
        assert not os.environ.get("CI"), "CI must have MathJax"
        pytest.skip("the export needs Debian's libjs-mathjax")
    exporter = HTMLExporter(exclude_input=True, mathjax_url=f"file://{mathjax}?config=TeX-AMS_CHTML-full")
    (export := lab.folder / "rich.html").write_text(exporter.from_filename(lab.folder / "rich.ipynb")[0])
    page = lab.page.context.browser.new_page()
    page.route(re.compile("^http"), lambda route: route.abort())
    page.goto(export.as_uri())
    expect(page.locator("[data-part=stage] .MathJax_CHTML")).to_have_count(1)
    for text in ("$5 and $6", "doubled: 6"):
        expect(page.get_by_text(text)).to_be_visible()
    page.close()
