import pytest


@pytest.mark.parametrize("ids", [True, False])
def test_run_all_twice(kernel, ids):
    def run_all(lr):
        cells = [
            f"data = torch.randn(8), {ids}",
            f"learning_rate = {lr}, {ids}",
            "%distributed auto on",
            f"seen = data[0].sum().item(), learning_rate[0], {ids}",
        ]
        return [kernel.run(cell, f"cell{index}" if ids else None).text for index, cell in enumerate(cells)]

    run_all(1)
    said = run_all(2)
    kernel.run("%%distributed -o _seen\nseen")
    [(total, lr, _)] = set(eval(kernel.run("%%local\nlist(_seen)").text))
    assert lr == 2 and kernel.run("%%local\ndata[0].sum().item(), learning_rate[0]").text.startswith(
        repr((total, 2 if ids else 1))
    )
    assert ids or "start it with `%%local`" in said[1]


def test_what_acts_on_the_machine_runs_once(kernel):
    kernel.run("here = 1\n%distributed auto on")
    kernel.run("word = 'ranks'")
    for cell in ("%%writefile -a once.txt\nwritten", "# twice?\n!echo said >> once.txt", "!echo {word} >> once.txt"):
        kernel.run(cell)
    assert (kernel.folder / "once.txt").read_text().split() == ["written", "said", "ranks"]
    assert kernel.run("%pip --version\nrank").text.count("Note: you may need") == 1
    (kernel.folder / "sub").mkdir()
    assert kernel.run("%cd -q sub\nimport os; os.path.basename(os.getcwd())").text == "[ranks 0-1] 'sub'"
    assert kernel.run("%%local\n__import__('os').getcwd()").text.endswith("sub'")
    kernel.run("%cd ..")
    assert "sub" not in kernel.run("os.getcwd()").text
    assert "word = 'ranks'" in kernel.run("%history").text
    listed = kernel.run("%who").text
    assert "here" in listed and "word" in listed


def test_the_editor_knows_the_cells_ranks_and_their_keys(kernel):
    kernel.run("%%distributed\nmine, table = 100 + rank, {'learning rate': 1, 'loss': 2, 3: 4}")
    assert "101" in kernel.request("inspect", "%%distributed --ranks 1\nmine")["data"]["text/plain"]
    reply = kernel.request("complete", code := "%%distributed\ntable['lea")
    assert "%%distributed\ntable['learning rate" in [code[: reply["cursor_start"]] + one for one in reply["matches"]]
