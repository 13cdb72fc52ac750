import os
import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import lab as jupyterlab
import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect
from support import in_thread

in_both_browsers = pytest.mark.parametrize(
    "lab", ["chromium", pytest.param("firefox", marks=pytest.mark.long)], indirect=True
)


@pytest.fixture(scope="module")
def lab(request, tmp_path_factory):
    browser = getattr(request, "param", "chromium")
    if getattr(jupyterlab, browser)() is None:
        assert not os.environ.get("CI"), f"CI must have {browser}"
        pytest.skip(f"needs {browser} on PATH")
    with jupyterlab.running(tmp_path_factory.mktemp("lab"), browser) as running:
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


@in_both_browsers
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


@in_both_browsers
@pytest.mark.long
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
    expect(lab.output(2)).to_contain_text(re.compile("'press 0'.*'pressed 1'", re.DOTALL))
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


EXPORTED = r"""
    %%distributed
    import ipywidgets
    from IPython.display import Math
    for line in range(400):
        print(f"rank {rank} has 1234567.{line:03}")
        nbdist.report(loss=1 / (line + 1), step=line)
    display(Math(r"\alpha^2")); print("$5 and $6")
    rank or ipywidgets.interact(lambda x=3: print("doubled:", 2 * x));
"""


@pytest.fixture(scope="module")
def export(lab):
    """The address of an exported notebook, which brings MathJax 2."""
    if not os.path.exists(mathjax := "/usr/share/javascript/mathjax"):
        assert not os.environ.get("CI"), "CI must have MathJax"
        pytest.skip("the export needs Debian's libjs-mathjax")
    lab.create("export.ipynb", "%load_ext nbdist", *[EXPORTED] * 3)
    for index in range(4):
        lab.run(index)
    lab.save()
    (lab.folder / "mathjax").symlink_to(mathjax)
    exporter = HTMLExporter(exclude_input=True, mathjax_url="mathjax/MathJax.js?config=TeX-AMS_CHTML-full")
    (lab.folder / "export.html").write_text(exporter.from_filename(lab.folder / "export.ipynb")[0])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=lab.folder)) as server:
        in_thread(server.serve_forever)
        yield f"http://127.0.0.1:{server.server_port}/export.html"
        server.shutdown()


@pytest.mark.parametrize("scripts", [True, pytest.param(False, marks=pytest.mark.long)])
def test_an_export_is_whole_on_a_slow_connection_and_without_scripts(lab, export, scripts):
    page = lab.page.context.browser.new_page(java_script_enabled=scripts)
    page.route(re.compile("^https:"), lambda route: route.abort())
    devtools = page.context.new_cdp_session(page)
    two_megabits = {"offline": False, "latency": 20, "downloadThroughput": 250_000, "uploadThroughput": 250_000}
    devtools.send("Network.enable")
    devtools.send("Network.emulateNetworkConditions", two_megabits)
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": 2})
    page.goto(export, timeout=90_000)
    if scripts:
        expect(page.locator(".nbd-rich .MathJax_CHTML").filter(visible=True)).to_have_count(3)
        expect(page.locator("svg.nbd-chart").filter(visible=True)).to_have_count(3)
    shown = page.locator("body").inner_text()
    for line in range(400):
        assert shown.count(f"rank 0 has 1234567.{line:03}") == shown.count(f"rank 1 has 1234567.{line:03}") == 3
    assert shown.count("$5 and $6") == shown.count("doubled: 6") == 3
    page.close()


EPOCHS = """
    %%distributed -n {ranks}
    for epoch in range(5):
        print("Epoch", epoch)
        for step in range(40):
            print("by chance" if step == 3 * rank else f"rank {{rank}} at {{epoch}}.{{step}};")
            if step == 20:
                rank or open("gate").read()
                dist.barrier()
    dist.barrier()
    import time; time.sleep(2.1)
    rank or print("the newest line");
"""
WATCH_HEIGHTS = """area => {
    window.heights = new Set();
    const measure = () => { heights.add(Math.round(area.getBoundingClientRect().height)); requestAnimationFrame(measure) };
    measure();
}"""


@pytest.mark.parametrize("ranks", [2, pytest.param(16, marks=pytest.mark.long)])
def test_a_log_with_shared_lines_is_one_steady_box(lab, gate, ranks):
    lab.create(f"epochs{ranks}.ipynb", "%load_ext nbdist", EPOCHS.format(ranks=ranks))
    lab.run(0)
    lab.start(1)
    view = lab.output(1)
    for epoch in range(5):
        expect(view.get_by_text(f"rank {ranks - 1} at {epoch}.20;")).to_be_attached()
        if not epoch:
            view.locator("[data-part=stage]").evaluate(WATCH_HEIGHTS)
        gate.write_text("")
    lab.finish(1)
    expect(view.get_by_text("the newest line")).to_be_in_viewport()
    heights = lab.page.evaluate("[...heights]")
    assert 350 < min(heights) <= max(heights) < min(heights) + 20 < 520
    scrolling = "area => [...area.querySelectorAll('[data-part=stage] *')].filter(box => box.scrollHeight > box.clientHeight + 9 && getComputedStyle(box).overflowY == 'auto').length"
    assert view.evaluate(scrolling) == 1
    lab.run(lab.add("%distributed stop"))


TERMINAL = r"""
    %%distributed --ranks 0
    import pandas as pd
    print("\x1b[37;41mon the ranks\x1b[0m")
    frame = pd.DataFrame([[1.2345e-05] * 14])
    display(frame)
    print(frame.to_string())
"""


def test_colours_are_jupyters_and_a_wide_table_keeps_its_rows(lab):
    lab.create("terminal.ipynb", "%load_ext nbdist\nprint('\\x1b[37;41min the notebook')", TERMINAL)
    lab.run(0)
    lab.run(1)
    colours = "span => [getComputedStyle(span).color, getComputedStyle(span).backgroundColor]"
    ours = lab.output(1).get_by_text("on the ranks").evaluate(colours)
    assert ours == lab.output(0).get_by_text("in the notebook").evaluate(colours) and ours[0] != ours[1]
    assert lab.output(1).locator("pre", has_text="0.000012").bounding_box()["height"] == 2 * 18
    assert lab.output(1).locator("tbody tr").bounding_box()["height"] < 35


QUESTIONS = """
    %%distributed --ranks 0
    for number in (1, 2):
        print("question", number)
        print("heard", input("well? "))
"""


@in_both_browsers
def test_at_a_prompt_the_view_lives_and_answers_follow_their_questions(lab):
    lab.create("questions.ipynb", "%load_ext nbdist", QUESTIONS)
    lab.run(0)
    lab.start(1)
    view = lab.output(1)
    for number, answer in ((1, "red"), (2, "blue")):
        expect(view.get_by_text(f"question {number}")).to_be_visible()
        if number == 1:
            # A silent kernel is taken for gone after 5.5 s.
            expect(view.locator(".nbd-summary")).to_contain_text(re.compile(r"· ([7-9]|\d\d)\.\d s"))
            expect(view.get_by_text("the last that was heard")).to_be_hidden()
        prompt = view.locator(".jp-Stdin-input").filter(visible=True).last
        prompt.fill(answer)
        prompt.press("Enter")
    lab.finish(1)
    expect(view.get_by_text("heard blue")).to_be_visible()
    story = re.findall(r"question \d|well\? +\w+|heard \w+", view.inner_text())
    assert [" ".join(line.split()) for line in story] == [
        *("question 1", "well? red", "heard red"),
        *("question 2", "well? blue", "heard blue"),
    ]


SLIDER = """
    %%distributed --ranks 0
    import ipywidgets
    ipywidgets.interact(lambda x=3: print("doubled:", 2 * x));
"""


@pytest.mark.long
@pytest.mark.parametrize("verb", ["stop", "restart"])
def test_a_slider_outlasts_a_reload_and_is_switched_off_with_its_rank(lab, verb):
    lab.create(name := f"slider-{verb}.ipynb", "%load_ext nbdist", SLIDER, f"%distributed {verb}")
    lab.run(0)
    lab.run(1)
    view = lab.output(1)
    view.get_by_role("slider").press("ArrowRight")
    expect(view.get_by_text("doubled: 8").filter(visible=True)).to_have_count(1)
    if is_reloaded := verb == "restart":
        lab.save()
        lab.open(name)
    view.get_by_role("slider").press("ArrowRight")
    expect(view.get_by_text("doubled: 10").filter(visible=True)).to_have_count(1)

    lab.run(2)
    expect(view.locator(".noUi-target")).to_have_attribute("disabled", "true")
    if not is_reloaded:  # After a reload, Jupyter updates widgets but no other output.
        expect(view.get_by_text("The widgets here are switched off").filter(visible=True)).to_have_count(1)
    lab.save()
    lab.open(name)
    expect(view.locator(".noUi-target")).to_have_attribute("disabled", "true")
    expect(view.locator(".widget-readout")).to_have_text("5")
