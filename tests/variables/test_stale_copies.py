"""The note for an ordinary cell that reads a value which the ranks have changed."""

import pytest

NOTE = "the notebook's `model`, not the ranks'"
STEP = "model(torch.ones(1)).sum().backward(); opt.step()"


@pytest.fixture
def trained(kernel):
    kernel.run("import nbdist, torch; model = torch.nn.Linear(1, 1); data = [1]")
    kernel.run(f"%%distributed\nopt = torch.optim.SGD(model.parameters(), 0.1); {STEP}")
    return kernel


def test_the_note_comes_once_and_before_the_cell_runs(trained):
    said = trained.run("print('ran', flush=True); model").text
    assert said.index(NOTE) < said.index("ran\n")
    assert NOTE not in trained.run("model").text


@pytest.mark.parametrize(
    "cell",
    [
        "nbdist.map(lambda x: model.bias.item(), data)",
        "def bias(x): return model.bias.item()\nnbdist.current().map(bias, data)",
        "later = lambda: model",
        "del model",
        "model = 1; model",
    ],
)
def test_a_cell_that_does_not_read_the_copy_gets_no_note(trained, cell):
    assert NOTE not in trained.run(cell).text


def test_after_a_pull_only_a_change_makes_the_copy_stale(trained):
    trained.run(f"%%distributed --pull model\n{STEP}")
    assert NOTE not in trained.run("nbdist.map(lambda x: model.bias.item(), data)").text
    trained.run("%%distributed\nprint(model.bias)")
    assert NOTE not in trained.run("model").text
    trained.run("%%distributed\nopt.step()")
    assert NOTE in trained.run("model").text
    trained.run("%%distributed --pull model")
    trained.run("%distributed undo")
    assert NOTE in trained.run("model").text


def test_a_model_that_a_background_cell_trains_is_stale_at_once(kernel, gate):
    kernel.run("import torch; model = torch.nn.Linear(1, 1); data = torch.ones(1)")
    kernel.run(f"%%distributed --background\nmodel(data).backward()\nrank or open({str(gate)!r}).read()")
    assert "not the ranks'" not in kernel.run("data").text
    assert NOTE in kernel.run("model(data)").text
    gate.write_text("")
