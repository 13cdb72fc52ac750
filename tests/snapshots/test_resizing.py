"""Another number of ranks gets all the trained state, or the change is refused."""

import os
import re
import tempfile

import pytest
from support import in_thread, on
from training import fails, run, source, weights

import nbdist

SHARES = """
X = torch.arange(12)
is_main = rank == 0
mine = X[rank::world_size]
share = len(X) // world_size
doubled = 2 * share
"""


@pytest.mark.parametrize(("old", "new"), [(1, 2), (2, 3)])
def test_what_came_from_the_rank_is_named_with_its_lines(make_world, capsys, old, new):
    run(world := make_world(old), source(), SHARES, "train(1)")
    before = weights(world)
    world.resize(new)
    said, _, lines = capsys.readouterr().out.partition("Run these lines again:")
    assert "`doubled`, `is_main`, `mine`, `share` came from the rank or the number of ranks." in said
    assert "model" not in said + lines
    assert "`mine` was lost when the number of ranks changed" in fails(world, "mine")
    on(world, lines)
    assert on(world, "is_main, mine[0].item(), doubled") == [(rank == 0, rank, 24 // new) for rank in range(new)]
    assert len(set(on(world, "torch.rand(1).item()"))) == new
    assert weights(world) == before


def test_what_only_rank_0_had_stays_there(world, capsys):
    keep = "model.module.me = rank; losses = [rank]\nif rank == 0: best = {k: v.clone() for k, v in model.state_dict().items()}"
    run(world, source(), keep, "train(1); losses.append(1)")
    best = on(world, "best['module.up.weight'].tolist()", ranks=0)
    world.resize(3)
    assert "Rank 2 got rank 0's `model.module.me`" in capsys.readouterr().out
    assert on(world, "best['module.up.weight'].tolist()", ranks=0) == best
    assert on(world, "'best' in globals(), globals().get('losses')") == [(True, [0, 1]), (False, [1, 1]), (False, None)]


def test_gradients_that_are_not_added_up_yet_are_not_dropped(world):
    run(world, source(), "with model.no_sync(): model(torch.randn(4, 6)).sum().backward()")
    with pytest.raises(ValueError, match="holds gradients that differ by rank"):
        world.resize(3)
    on(world, "train(1)")
    world.resize(3)


def test_the_only_copy_of_a_tensor_goes_only_once_it_is_saved(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(world, "bank = torch.zeros(9)", "bank += rank\nfor _ in range(2): batch = torch.rand(9)")
    with pytest.raises(ValueError, match="`bank` holds tensors that would go with rank 1") as caught:
        world.resize(1)
    world.save(str(caught.value).rpartition(" ")[2])
    world.resize(1)
    assert on(world, "bank.sum().item()") == [0]


@pytest.mark.parametrize("kind", ["zero", "fsdp1"])
def test_a_refused_resize_gives_lines_that_work(kernel, kind):
    kernel.run(f"%%distributed -n 2\n{source(kind)}\ntrain(2)")
    [before, _] = kernel.ranks("weights(), scheduler.last_epoch")
    lines = re.findall(r"%distributed .*", kernel.fail("%distributed resize 3").error["evalue"])
    for line in lines[:-1]:
        kernel.run(line)
    kernel.run(f"%%distributed\n{source(kind)}")
    kernel.run(lines[-1])
    assert kernel.ranks("weights(), scheduler.last_epoch") == [before] * 3
    assert len(set(kernel.ranks("train(1); weights()"))) == 1


def test_a_load_from_another_size_keeps_what_was_made_for_this_one(world, make_world, tmp_path, capsys):
    data = "sampler = torch.utils.data.DistributedSampler(range(12)); loader = torch.utils.data.DataLoader(range(12), sampler=sampler)"
    setup = [source(), data, SHARES, "model.module.me = rank; box = {'model': model, 'loader': loader}"]
    run(world, *setup, "train(2)")
    world.save(tmp_path)
    run(other := make_world(3), *setup)
    other.load(tmp_path)
    assert "sampler" not in capsys.readouterr().out
    found = on(other, "len(loader), sampler.rank, share, model.module.me, box['loader'] is loader, weights()")
    assert found == [(4, rank, 4, rank, True, weights(world)) for rank in range(3)]


def test_a_resize_that_is_cut_short_goes_back_and_leaves_no_copy(world, tmp_path, gate, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    trap = f"""
        class Trap:
            def __setstate__(self, state):
                if world_size == 3 and rank == 0: open({str(gate)!r}).read()
                if world_size == 4 and rank == 3: raise ValueError("too many")
                vars(self).update(state)
        trap = Trap(); trap.n = 1
    """
    run(world, source("fsdp"), trap, "train(2); mine = [rank]")
    before = on(world, "weights(), mine")
    with pytest.raises(nbdist.RankCrashed, match=r"(?s)too many.*The state is back on 2 ranks"):
        world.resize(4)
    assert on(world, "weights(), mine") == before
    resizing = in_thread(world.resize, 3)
    with open(gate, "w"):
        world.interrupt()
    assert type(resizing.exception()) is KeyboardInterrupt
    assert on(world, "weights(), mine") == before
    assert not [name for name in os.listdir(tmp_path) if name.startswith("saved")]
