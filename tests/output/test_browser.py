import os

import lab as jupyterlab
import nbformat
import pytest
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if jupyterlab.chromium() is None:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium on PATH, or in NBDIST_CHROMIUM")
    with jupyterlab.running(tmp_path_factory.mktemp("lab")) as running:
        yield running


def test_a_cell_from_its_first_line_to_a_reload(lab):
    os.mkfifo(gate := lab.folder / "gate")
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
    expect(view.locator(".nbd-s1")).to_contain_text("MiB")
    gate.write_text("")
    expect(view.get_by_text("second wave")).to_be_visible()
    expect(view.get_by_text("only from 2")).to_be_hidden()
    expect(view.get_by_text("only from 1")).to_be_visible()

    view.locator(".nbd-all").click()
    gate.write_text("")
    expect(view.locator(".nbd-error")).to_contain_text("AssertionError: rank two is unwell")
    gate.write_text("")
    lab.finish(1)

    def everything_is_there():
        for text in ("from all", "only from 0", "only from 2", "third wave", "rank 2 raised AssertionError"):
            expect(view.get_by_text(text).first).to_be_visible()
        expect(view.get_by_text("100%")).to_have_count(3)
        assert view.locator(".nbd-chart").evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
        expect(view).not_to_contain_text("model not found")

    lab.save_and_restart()
    lab.open("story.ipynb")
    everything_is_there()
    view.locator(".nbd-t0").click()
    expect(view.get_by_text("only from 2")).to_be_hidden()

    untrusted = nbformat.read(lab.folder / "story.ipynb", 4)
    untrusted.cells[0].source += "  # edited elsewhere"
    nbformat.write(untrusted, lab.folder / "untrusted.ipynb")
    lab.open("untrusted.ipynb")
    everything_is_there()
    expect(view.locator("style")).to_have_count(0)
    expect(view.locator(".nbd-tabs")).to_be_hidden()


def test_a_widget_made_on_a_rank_works_both_ways(lab):
    source = """
        %%distributed
        import ipywidgets
        button, log = ipywidgets.Button(description=f"press {rank}"), ipywidgets.Output()
        @button.on_click
        def pressed(_):
            button.description = f"pressed {rank}"
            with log: print("callback ran on", rank)
        ipywidgets.VBox([button, log])
    """
    lab.create("widgets.ipynb", "%load_ext nbdist", source, "%%distributed\nbutton.description")
    lab.run(0)
    lab.run(1)
    lab.output(1).get_by_role("button", name="press 1").click()
    expect(lab.output(1).get_by_text("callback ran on 1")).to_be_visible()
    lab.run(2)
    expect(lab.output(2)).to_contain_text("'pressed 1'")
    expect(lab.output(2)).to_contain_text("'press 0'")
