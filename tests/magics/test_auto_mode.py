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
    assert lr == 2 and kernel.run("%%local\ndata[0].sum().item(), learning_rate[0]").text.endswith(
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


@pytest.fixture
def auto(kernel):
    kernel.run("%distributed auto on")
    return kernel


def test_commands_run_once_and_in_their_turn(auto):
    assert "ranks" not in auto.run("%env NBDIST_WORD=one").text
    assert auto.run("!echo $NBDIST_WORD").text == "one"
    cell = auto.run("""
        import os; first = os.environ["NBDIST_WORD"]; first
        %env NBDIST_WORD=two
        !echo $NBDIST_WORD >> turns.txt
        names = !cat turns.txt
        !echo {first}{rank} > own{rank}.txt
        first, os.environ["NBDIST_WORD"], names
    """)
    lines = list(filter(None, cell.text.splitlines()))  # The kernel may send a line and its end apart.
    assert lines == ["env: NBDIST_WORD=two", "[ranks 0-1] ('one', 'two', ['two'])"]
    assert (auto.folder / "own1.txt").read_text() == "one1\n"
    assert "line 3, in <module>" in auto.fail("x = 1\n!true\n1 / 0").traceback


def test_a_wrapper_goes_by_what_it_wraps(auto):
    assert auto.run("%%capture\n!echo said | tee -a captured.txt\nprint(mine := rank)").text == ""
    assert (auto.folder / "captured.txt").read_text() == "said\n"
    timed = auto.run("%%time\n%%distributed --ranks 1\nmine").text
    assert timed.startswith("[rank 1] 1") and timed.count("Wall time") == 1
    assert "[rank" in auto.run("%%time\nprint(mine)").text


def test_reset_clears_both_sides_and_leaves_the_ranks_names(new_kernel):
    kernel = new_kernel
    kernel.run("%load_ext nbdist\nhere = 1\n%distributed auto on")
    kernel.run("there = here + 1")
    cell = kernel.start("%reset", stdin=True)
    kernel.answer("n")
    kernel.finish(cell)
    assert kernel.run("here, there").text == "[ranks 0-1] (1, 2)"
    kernel.run("spare = 1\n%xdel spare")
    assert "NameError" in kernel.fail("spare").traceback
    assert kernel.run("%reset -f\nrank == dist.get_rank()").text == "[ranks 0-1] True"
    for cell in ("here", "there", "%%local\nhere"):
        assert "NameError" in kernel.fail(cell).traceback
    kernel.run("%%local\nimport math; math.answer = 42")
    assert kernel.run("math.answer").text == "[ranks 0-1] 42"


def test_load_and_store(auto):
    (auto.folder / "snippet.py").write_text("loaded = 1")
    assert "loaded = 1" in auto.run("%load snippet.py").reply["payload"][0]["text"]
    auto.run("kept = [world_size]\n%store kept")
    auto.run("kept = None")
    auto.run("%store -r kept")
    assert auto.run("kept").text.endswith("[ranks 0-1] [2]")


def test_a_note_comes_once_and_a_cell_that_stays_says_so_if_it_fails(kernel):
    kernel.run("%precision 3")
    kernel.run("batch_size_of_the_run = 16")
    kernel.run("1", "above")
    kernel.run("%distributed auto on")
    assert "auto on" not in kernel.run("%precision").text
    assert kernel.run("batch_size_of_the_run = 32").text.count("If it is an edit") == 1
    assert "ran in the notebook, since it ran there" in kernel.finish(kernel.start("rank", cell_id="above")).text
    assert "ran in the notebook" in kernel.fail("%distributed status\nworld_size").text
