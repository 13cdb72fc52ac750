import re

import pytest
from support import on
from training import run, settle, source, weights

import nbdist


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp"])
def test_a_cell_gives_the_same_bits_after_an_undo(world, kind):
    run(world, source(kind))
    results = [run(world, cell + "; weights()") for cell in ("train(1)", "train(3)", "train(2)")]
    assert len({one[0] for one in results}) == 3
    world.undo()
    assert run(world, "train(2); weights()") == results[2]
    world.undo(3)
    assert [run(world, cell + "; weights()") for cell in ("train(1)", "train(3)", "train(2)")] == results
    with pytest.raises(nbdist.RankError, match="ZeroDivisionError") as caught:
        on(world, "train(2); train(1, lambda: rank and 1 / 0)")
    world.undo(1 if "back at their snapshot" in str(caught.value) else 2)  # an old torch cannot reset FSDP2
    assert run(world, "train(2); weights()") == results[2]


def test_undo_names_its_cell_and_skips_those_that_changed_nothing(world, capsys):
    run(world, "a = [rank]; b = {'a': a}", "a.append(1); made = 5\ndel b", "print(len(a))")
    capsys.readouterr()
    world.undo()
    assert "Undid `a.append(1); made = 5 ...`" in capsys.readouterr().out
    assert on(world, "a, b['a'] is a, 'made' in globals()") == [([0], True, False), ([1], True, False)]
    with pytest.raises(ValueError, match="at most %distributed undo 1 works"):
        world.undo(2)
    world.undo()
    with pytest.raises(ValueError, match="nothing to undo"):
        world.undo()
    for bad in (0, -1, 1.5, "all"):
        with pytest.raises(ValueError, match="number of cells"):
            world.undo(bad)


def test_what_was_shared_stays_shared(world):
    run(
        world,
        "import numpy as np\nt = torch.arange(6.); row = t[2:4]; array = t.numpy(); box = [t, {'t': t}]; box.append(box)",
        "t += 10; box.clear()",
    )
    world.undo()
    check = "t[2] = -1; row.tolist(), float(array[2]), box[0] is t is box[1]['t'], box[2] is box"
    assert on(world, check) == [([-1, 3], -1, True, True)] * 2


def test_undo_and_the_notebooks_values(world, main):
    main("data = torch.zeros(2); lr = 1; model = nn.Linear(1, 1, bias=False); model.weight.data.fill_(1)")
    run(world, "data.sum(), lr", "data += 1; lr = 2")
    world.undo()
    assert on(world, "data.tolist(), lr") == [([0, 0], 1)] * 2
    run(world, "model.weight.data.fill_(7 + rank)")
    main("model = nn.Linear(1, 1, bias=False); model.weight.data.fill_(2)")
    assert run(world, "model.weight.item()") == [2, 2]
    world.undo()
    assert on(world, "model.weight.item()") == [7, 8]
    world.push(model=main["model"])
    assert on(world, "model.weight.item()") == [2, 2]


def test_what_cannot_be_stored_costs_only_itself(world, capsys):
    run(world, "x = 1")
    on(world, "batches = (i for i in range(9)); log = open(__import__('os').devnull); n = [0]")
    run(world, "n[0] = next(batches) + 1", "n[0] = next(batches) + 1")
    assert capsys.readouterr().err.count("Snapshots leave out `batches`") == 1
    assert [row[-1] for row in settle(world)[1] if row[0] == "log"] == ["no snapshot: an open file"]
    world.undo()
    assert "stays as it was just now: `batches` (a generator), `log` (an open file)" in capsys.readouterr().out
    assert on(world, "n, next(batches), log.closed") == [([1], 2, False)] * 2


@pytest.mark.usefixtures("backend")
def test_a_mark_inside_a_cell_is_a_nearer_point(world, capsys):
    run(world, source())
    marked, ended = run(world, "train(2); before = weights(); nbdist.snapshot(); train(2); before, weights()")[0]
    world.undo()
    assert "back at an `nbdist.snapshot()` in" in capsys.readouterr().out
    assert on(world, "before, weights()") == [(marked, marked)] * 2
    assert run(world, "train(2); weights()") == [ended] * 2
    with pytest.raises(nbdist.Deadlock):
        on(world, "rank or nbdist.snapshot()")
    assert weights(world) == ended
    assert nbdist.snapshot() is None


def test_export_and_replay_leave_undone_cells_out_until_a_redo(kernel):
    for cell in ("steps = [1]", "steps.append(2)", "steps.append(3)"):
        kernel.run(f"%%distributed -n 2\n{cell}")
    assert "steps.append(3)" in kernel.run("%distributed undo").text
    kernel.run("%distributed undo")
    assert "Redid Cell In[" in kernel.run("%distributed redo").text
    kernel.run("%%distributed\nsteps.append(4)")
    kernel.run("%distributed export undone.py --force")
    script = (kernel.folder / "undone.py").read_text()
    assert [n for n in (2, 3, 4) if f"append({n})" in script] == [2, 4]
    kernel.run("%distributed restart --replay")
    assert kernel.ranks("steps") == [[1, 2, 4]] * 2


def test_who_lists_the_variables(kernel):
    kernel.run("%%distributed -n 2\nmodel = nn.Linear(255, 1)\nif rank: only = torch.ones(512, dtype=torch.int8)")
    rows = [line.split() for line in kernel.run("%distributed who").text.splitlines()]
    assert [row[:3] + row[-1:] for row in rows if row[0] in ("model", "only")] == [
        ["model", "0-1", "Linear", "cpu"],
        ["only", "1", "Tensor", "cpu"],
    ]


def test_who_counts_a_ranks_shards_and_folds_the_code(kernel):
    layers = "model = nn.Sequential(*[nn.Linear(1024, 1024, bias=False) for _ in range(4)]); layer = model[0]"
    shard = "from torch.distributed.fsdp import fully_shard\nfor part in (*model, model): fully_shard(part)\ndef helper(): pass"
    kernel.run(f"%%distributed -n 2\n{layers}\n{shard}\noptimizer = torch.optim.Adam(model.parameters())")
    listed = kernel.run("%distributed who").text
    assert re.search(r"layer .* 2 MiB.*\nmodel .* 8 MiB", listed)
    assert "Imports and definitions: `fully_shard`, `helper`, `nn`, `torch`." in listed
    kernel.run("%%distributed\nmodel(torch.ones(1024)).sum().backward(); optimizer.step()")
    assert re.search(r"model .* 16 MiB.*\noptimizer .* 16 MiB", kernel.run("%distributed who").text)
