import os
import signal

import pytest
from support import on

import nbdist


def test_results_come_in_order_and_fn_sees_the_ranks_variables(kernel):
    kernel.run("%%distributed -n 3\nscale = 2")
    kernel.run("from nbdist import *\nimport nbdist\nclass Item:\n  def size(self): return offset\noffset = 7")
    cell = kernel.run("doubled = nbdist.map(lambda x: scale * x, range(10_001))")
    assert (
        kernel.value("doubled == list(map(lambda x: 2 * x, range(10_001)))") and cell.text == "10,001 of 10,001 items"
    )
    assert cell.html.count('class="nbd-bar"') == 1
    assert kernel.value("nbdist.map(lambda x: x if x == 0 else x.size(), [0, 0, Item()]), nbdist.map(len, [])") == (
        [0, 0, 7],
        [],
    )


def test_every_kind_of_items(main, world):
    main("import pandas as pd, datasets; table = pd.DataFrame({'n': [2**60 + 1, 2, 3], 'x': [0.5, 1, 2]}, [9, 8, 7])")
    table, data = main["table"], main["datasets.Dataset.from_dict({'n': [1, 2, 3]})"]
    for items in (main["np.arange(6).reshape(2, 3).T"], main["torch.arange(6).view(2, 3).T"]):
        assert world.map(lambda row: int(row.sum()), items) == [3, 5, 7]
        assert world.map(lambda rows: rows.sum(1), items, batch_size=2) == [3, 5, 7]
    assert (
        world.map(lambda row: row.n, table) == world.map(lambda rows: rows.n, table, batch_size=2) == [2**60 + 1, 2, 3]
    )
    assert world.map(lambda row: row["n"], data) == world.map(lambda rows: rows["n"], data, batch_size=2) == [1, 2, 3]
    assert world.map(len, (letter * 2 for letter in "ab")) == [2, 2]
    assert world.map(lambda row: row.untyped_storage().nbytes(), main["torch.ones(2, 1000)"]) == [4000, 4000]
    assert list(world.execute("table[rank:rank + 1]").aggregate("concat").index) == [9, 8]
    for wrong in (lambda rows: rows[:1], lambda rows: dict.fromkeys(rows), lambda rows: "ab"):
        with pytest.raises(nbdist.RankError, match=r"items 0 to 1.*a result for each item"):
            world.map(wrong, [1, 2], batch_size=2)


def test_a_free_rank_takes_the_next_piece(world, gate):
    def work(item):
        gate.read_text() if item == 0 else item == 19 and gate.write_text("")
        return os.getpid()

    first, *others = world.map(work, range(20))
    assert len(set(others)) == 1 and first not in others


@pytest.mark.parametrize("fn", [lambda x: 1 // (x - 700), lambda x: (one for one in ()) if x == 700 else 0])
def test_a_failure_names_the_item_and_carries_the_finished_results(world, fn):
    with pytest.raises(nbdist.RankError, match=r"map failed on item 700 \(700\): rank . raised") as caught:
        world.map(fn, range(1000))
    results = caught.value.results
    assert (
        caught.value.item == 700 and set(range(700)) <= results.keys() and all(fn(at) == results[at] for at in results)
    )


def test_a_killed_ranks_piece_is_done_again_once(world, tmp_path):
    def work(item, always=False):
        if item == 5 and (always or not (tmp_path / "died").exists()):
            with (tmp_path / "died").open("a") as log:
                log.write("x")
            os.kill(os.getpid(), signal.SIGKILL)
        return -item

    assert world.map(work, range(50)) == [-item for item in range(50)]
    with pytest.raises(nbdist.RankCrashed, match="map failed on item") as caught:
        world.map(lambda item: work(item, True), range(50))
    assert (tmp_path / "died").read_text() == "xxx" and caught.value.results[49] == -49 and on(world, "rank") == [0, 1]


@pytest.mark.parametrize(
    "result",
    ["(b + 1, b * 10)", "(b.tolist(), b.tolist())", "set(b.tolist())", "b[:, None].max(1)", "{0: 1, 1: 2}.keys()"],
)
def test_a_batchs_result_that_is_not_its_rows_is_refused(main, world, result):
    with pytest.raises(nbdist.RankError, match=r"a result for each item"):
        world.map(main[f"lambda b: {result}"], main["torch.arange(4)"], batch_size=2)


def test_results_are_right_when_fn_uses_a_buffer_again(main, world):
    main("buffer, log = torch.zeros(2), []\ndef note(x): log[:] = [x]; return log")
    rows = world.map(main["lambda b: buffer.copy_(b)[:]"], main["torch.arange(400)"], batch_size=2)
    assert [int(row) for row in rows] == list(range(400))
    assert world.map(main["note"], range(400)) == [[item] for item in range(400)]
    assert world.map(lambda b: tuple(-x for x in b), range(3), batch_size=2) == [0, -1, -2]


def test_a_stopped_map_keeps_every_finished_item_past_later_errors(kernel, gate):
    kernel.run("%%distributed -n 1\npass")
    kernel.run(
        f"import nbdist\nmap_results = 'mine'\ndef work(x):\n  if x == 777: print('at' + ' last', flush=True); open({str(gate)!r}).read()\n  return -x"
    )
    cell = kernel.start("nbdist.map(work, range(5000))")
    kernel.wait(lambda: "at last" in cell.text)
    kernel.manager.interrupt_kernel()
    line = kernel.finish(cell).error["evalue"].rpartition("run: ")[2]
    kernel.fail("1 / 0")
    assert kernel.value(line) == {item: -item for item in range(777)}
    assert kernel.value("map_results") == "mine"
