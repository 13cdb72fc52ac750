SETUP = "%%distributed --everywhere\nimport threading\nguard, rate, size = threading.Lock(), 1, 1\nseen.append(1)"
PROBE = "guard.locked(), rate, seen[:1]"


def test_it_runs_on_both_sides_and_on_every_later_rank(kernel):
    kernel.run("seen = []")
    kernel.run(SETUP)
    assert kernel.value(f"{PROBE}, seen") == (False, 1, [1], [1])
    assert kernel.ranks(f"{PROBE}, seen") == [(False, 1, [1], [1])] * 2
    kernel.run("rate = 2")
    kernel.fail("%%distributed\nimport os; size = 5; rank and os.abort()")
    assert kernel.ranks(PROBE) == [(False, 2, [1])] * 2
    assert "`size` was lost" in kernel.fail("%%distributed\nsize").traceback
    kernel.run("%distributed restart --replay")
    assert kernel.ranks(f"{PROBE}, size", "-n 3") == [(False, 2, [1], 1)] * 3
    assert kernel.ranks(PROBE, "--fresh") == [(False, 2, [1])] * 3


def test_a_change_in_place_in_the_notebook_is_not_ignored(kernel):
    kernel.run("%%distributed --everywhere\ncfg = {'lr': 1}")
    kernel.run("cfg['lr'] = 2")
    assert "--push cfg" in kernel.fail("%%distributed\ncfg").traceback


def test_it_is_exported_once(kernel):
    kernel.run("seen = []")
    kernel.run(SETUP)
    kernel.run("%%distributed\nprint(rate)")
    kernel.run("%distributed export everywhere.py --force")
    script = (kernel.folder / "everywhere.py").read_text()
    assert script.count("threading.Lock()") == 1 and script.index("seen = []") < script.index("Lock") < script.index(
        "print(rate)"
    )


def test_one_that_fails_on_either_side_is_not_kept(kernel):
    assert "failed in the notebook" in kernel.fail("%%distributed --everywhere\nprint('ran', local_rank)").traceback
    kernel.fail("%%distributed --everywhere\nprint('ran'); 1 / 0")
    assert kernel.run("%%distributed --fresh\npass").text == ""
    assert "cannot go with --ranks" in kernel.fail("%%distributed --everywhere --ranks 0\n1").text
