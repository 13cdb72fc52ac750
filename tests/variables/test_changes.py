"""No write and no change in place goes unseen, on either side, and nothing outlives its use."""

import contextlib

import psutil
import pytest
import torch
from support import on, until
from training import run

import nbdist
from nbdist._serialize import memory


@pytest.mark.parametrize(
    "write",
    [
        "for i in range(2): best = [i]",
        "def go():\n  global best\n  for i in range(2): best = [i]\ngo()",
        "best = None\nfor i in range(2): best = [i]\n1 / 0",
        "if True:\n  for i in range(2): best = {i: i}\n  for i in range(2): best = [i]",
        "for i in range(1): best = same",
    ],
)
def test_a_write_is_seen_whatever_id_the_new_object_has(main, world, write):
    on(world, "best = same = [1]")
    for _ in range(8):
        main("best = ['old']")
        with pytest.raises(nbdist.RankError) if "/ 0" in write else contextlib.nullcontext():
            on(world, write)
        assert on(world, "best") == [[1], [1]]


def test_a_write_after_a_change_in_the_notebook_is_no_conflict(main, world):
    main("best = ['old']")
    for _ in range(8):
        on(world, "for i in range(2): best = [i]")
        assert on(world, "best") == [[1], [1]]
        main("best.append(0)")


def test_a_value_that_the_cell_does_not_assign_after_all_can_still_be_pulled(main, world):
    on(world, "best = [rank]")
    main("best = ['newer']")
    on(world, "if rank > 5: best = None")
    assert list(world.pull("best")) == [[0], [1]]


@pytest.mark.parametrize(
    "change",
    [
        "sq.t_()",
        "sq.t_(); sq[0, 1] = 9",
        "sq.t_(); late = sq[0]",
        "sq.data = sq.data.t()",
        "sq.data = sq.t().contiguous()",
        "sq.data = sq.t().contiguous().t() + 1",
        "sq.data = other.view(2, 2); other += 1",
        "sq.set_(base.untyped_storage(), 0, (2, 2), (1, 2))",
        "sq.unsqueeze_(0)",
        "sq.as_strided_((4,), (1,))",
        "odd.t_()",
    ],
)
def test_a_change_of_layout_reads_as_in_one_process(main, world, change):
    setup = "base, other = torch.arange(12), torch.arange(4) * 10; sq, late = base[4:8].view(2, 2), base[:1]; odd = base.view(3, 4)[:2, ::2]"
    names, local = "[base, other, sq, odd, late, holder[0], own]", {"torch": torch}
    probe = f"[(t.tolist(), t.stride()) for t in {names}]"
    for ordinary, source in [
        (True, setup),
        (False, "holder, own = [sq], sq[1]; base, other, odd"),
        (True, change),
        (False, probe),
        (False, "sq.add_(100); late.add_(1000)"),
    ]:
        exec(source, local)
        main(source) if ordinary else on(world, source)
    assert on(world, probe) == [eval(probe, local)] * 2


def test_the_ranks_change_of_layout_is_a_change(main, world):
    main("sq = torch.arange(4).view(2, 2)")
    on(world, "sq.t_()")
    world.push(sq=main["sq"])
    assert on(world, "sq.tolist(), sq.stride()") == [([[0, 1], [2, 3]], (2, 1))] * 2


COPYING = "class C:\n  def __setstate__(self, state): self.rows = [list(row) for row in state['rows']]\nv = C(); v.rows = [[0]]"


@pytest.mark.parametrize("editors", [None, 1])
@pytest.mark.parametrize(
    ("made", "edit", "read"),
    [
        ("v = [[i] for i in range(5000)]", "v[2500][0] = -1", "v"),
        ("v = [torch.zeros(1) for i in range(2200)]", "v[1500].data += 1", "v"),
        ("v = np.zeros((5000, 100))", "v[2501, 51] = 1", "v"),
        ("v = torch.zeros(5000, 100)", "v.numpy()[2501, 51] = 1", "v"),
        ("v = nn.Embedding(5000, 100)", "v.weight.data[2501, 51] = 1", "v"),
        ("v = __import__('pandas').DataFrame({'a': np.zeros(500_000)})", "v.loc[250_001, 'a'] = 1", "v"),
        (COPYING, "v.rows[0].append(1)", "v"),
        ("v = [[0], [0]]; alias = v[1]", "v[1].append(1)", "alias"),
        ("v = torch.zeros(4); view = v[2:]", "v += 1", "view"),
    ],
)
def test_any_edit_of_a_dead_rank_is_healed_or_lost_and_never_undone(main, world, made, edit, read, editors):
    main(made)
    on(world, f"v, {read}; None")
    run(world, edit if editors is None else f"if rank == {editors}: {edit}")
    look = "import nbdist._tools.compare as it; [one.digest for one in it.of(getattr(v, 'rows', v) if not hasattr(v, 'a') else v.a.values, 'v', {}).values()]"
    before = run(world, look)
    with pytest.raises(nbdist.RankCrashed):
        on(world, "import os; rank and os.abort()")
    assert on(world, look) == before
    world._session.adjust(world._session.options.updated({"snapshots": "off"}))
    on(world, "pass")
    with pytest.raises(nbdist.RankCrashed):
        on(world, "import os; rank and os.abort()")
    with pytest.raises(nbdist.RankError, match=f"`{read}` was lost when rank 1 was replaced"):
        on(world, f"{read}; None")
    world.push(**{read: main[read]})
    assert on(world, f"{read} is not None") == [True, True]


def test_what_a_dead_rank_only_read_comes_back(main, world):
    main("import pandas; rows, array, net = [[i] for i in range(5000)], np.ones(1 << 20), nn.Linear(600, 600)")
    main("frame = pandas.DataFrame({'a': np.ones(500_000), 's': 'x'})")
    source = "len(rows), array.sum(), net(torch.ones(600)).sum().item(), frame.groupby('s').a.sum().item()"
    before = on(world, source)
    with pytest.raises(nbdist.RankCrashed):
        on(world, "import os; rank and os.abort()")
    assert on(world, source) == before


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8])
def test_the_sums_that_stand_for_a_device_tensors_digest_see_any_edit(dtype):
    tensor = (torch.rand(50_001, generator=torch.Generator().manual_seed(0)) * 100 + 1).to(dtype)[1:]
    seen = {memory.sums_of(tensor)}
    for index in (0, 7, 25_000, 49_999):
        tensor[index] += 2
        seen.add(memory.sums_of(tensor))
    seen |= {memory.sums_of(tensor.flip(0)), memory.sums_of(tensor.neg_()), memory.sums_of(tensor)}
    assert len(seen) == 7


@pytest.mark.parametrize("made", ["bytes(200 << 20) + b'.'", "'x' * (200 << 20)", "(b'x' * (200 << 20),)"])
def test_a_pulled_value_is_freed_by_del(kernel, made):
    kernel.run("%distributed start\nimport psutil")
    resident = "psutil.Process().memory_info().rss >> 20"
    before = kernel.value(resident)
    kernel.run(f"%%distributed --pull blob\nblob = {made}")
    kernel.run("%%distributed\nlen(blob)")
    assert kernel.value(resident) > before + 150
    kernel.run("del blob")
    assert kernel.value(resident) < before + 50


@pytest.mark.parametrize("fault", ["error", "transfer", "interrupt"])
def test_failed_cells_leave_no_copy_of_what_they_were_sent(kernel, fault):
    kernel.run("import gc, threading; gc.disable(); lock = threading.Lock()")
    pids = kernel.ranks("import gc, os, time; gc.disable(); os.getpid()")
    kernel.run(
        'class Slow:\n  def __reduce__(self): return eval, (\'print("arriving") or __import__("time").sleep(600)\',)\nslow = Slow()'
    )
    try:
        for _ in range(4):
            kernel.run(
                "import weakref; x = torch.rand(1_000_000); watches = globals().get('watches', []) + [weakref.ref(x.untyped_storage())]"
            )
            cell = kernel.start(
                "%%distributed\nx.shape; " + {"error": "1 / 0", "transfer": "lock", "interrupt": "slow"}[fault]
            )
            if fault == "interrupt":
                kernel.wait(lambda cell=cell: cell.has_sent("arriving"))
                kernel.manager.interrupt_kernel()
            assert kernel.finish(cell).error
        mapped = [{one.path for one in psutil.Process(pid).memory_maps() if "spill-" in one.path} for pid in pids]
        assert [len(files) for files in mapped] == [fault == "error"] * 2
        kernel.run("del x")
        assert kernel.value("[watch() is None for watch in watches]") == [True] * 4
    finally:
        kernel.run("gc.enable()")


MANY = "v = [{'a': i} for i in range(20_000)] + [torch.zeros(1) for _ in range(4000)]"


@pytest.mark.parametrize(("editors", "pause"), [(None, False), (1, True), (1, False)])
def test_an_edit_to_a_value_that_takes_long_to_check_is_lost_or_named(main, make_world, editors, pause):
    world = make_world(2, snapshots="off")
    main(MANY)
    on(world, "len(v)")
    if not pause:
        on(world, "import nbdist._variables.rank_variables as it; it._THINKING = 600")
    on(world, "v[10_000]['a'] = -1", ranks=editors)
    until(lambda: not pause or not world._session._thread.runner.ledger.ranks[1].unchecked)
    with pytest.raises(nbdist.RankCrashed) as caught:
        on(world, "import os; rank and os.abort()")
    if editors == 1 and not pause:
        assert "send `v` again, without any edit that only rank 1 made" in str(caught.value)
        assert on(world, "v[10_000]") == [{"a": 10_000}] * 2
    else:
        with pytest.raises(nbdist.RankError, match="`v` was lost"):
            on(world, "len(v)")
