import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import in_thread, on
from training import MODEL, run, settle, source, weights

import nbdist

STATE = "[[v.full_tensor().tolist() if hasattr(v, 'full_tensor') else v.tolist() for v in s.values()] for s in optimizer.state.values()], scheduler.last_epoch, weights()"


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp"])
def test_saved_state_goes_on_bit_for_bit_and_on_other_sizes(make_world, tmp_path, kind, capsys):
    first = make_world(2)
    run(first, source(kind), "train(3); mine = [rank]; sampler = torch.utils.data.DistributedSampler(range(9))")
    first.save(tmp_path / "state")
    [state, _], expected = on(first, STATE), on(first, "train(3); weights()")
    first.close()
    (world := make_world(2)).load(tmp_path / "state")
    assert on(world, "mine, sampler.rank") == [([0], 0), ([1], 1)]
    assert run(world, "train(3); weights()") == expected
    world.undo()
    for size in (3, 1):
        world.resize(size)
        assert on(world, STATE) == [state] * size
        on(world, "train(2)")
        assert weights(world) != state[-1]
        with pytest.raises(nbdist.RankError, match="sampler"):
            on(world, "sampler")
        world.load(tmp_path / "state")
        assert on(world, STATE) == [state] * size
        assert "`mine`, `sampler` came from the rank or the number of ranks" in capsys.readouterr().out


def test_a_resize_keeps_ddp_and_gives_new_ranks_their_own_randomness(world, main):
    main("scale = [2]")
    run(world, source(), "train(2); scale[0]")
    world.resize(4)
    main("scale[0] = 3")
    assert on(world, "type(model).__name__, world_size, scale") == [("DistributedDataParallel", 4, [3])] * 4
    assert len(set(on(world, "torch.rand(1).item()"))) == len(set(on(world, "random.random()"))) == 4
    assert len(set(on(world, "train(3); weights()"))) == 1


def test_a_resize_that_would_lose_weights_changes_nothing(world):
    pids = run(world, "import os; torch.manual_seed(rank); expert = torch.nn.Linear(2, 2); os.getpid()")
    for size, cause in ((3, "weights in `expert` fit only 2 ranks"), (0, "from 1 to 256")):
        with pytest.raises(ValueError, match=cause):
            world.resize(size)
    assert on(world, "expert and os.getpid()") == pids


def test_the_folder_holds_each_replica_once_in_safetensors(world, tmp_path):
    from safetensors.torch import load_file

    run(
        world,
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512)); own = torch.tensor([rank])",
    )
    world.save(tmp_path)
    assert 1 << 20 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * (1 << 20)
    [stored] = map(load_file, tmp_path.glob("*.safetensors"))
    assert torch.equal(stored["model.weight"], on(world, "model.module.weight.detach()")[0])
    assert stored.keys() == {"model.weight", "model.bias", "own", "own@rank1"}


def test_a_bad_folder_is_refused_by_name(world, tmp_path):
    run(world, "x = torch.ones(3)")
    world.save(good := tmp_path / "good")
    run(world, "x += 1")
    tensors = next(good.glob("*.safetensors")).name
    newer = json.dumps(json.loads((good / "nbdist.json").read_text()) | {"version": 3}).encode()
    harms = [
        (tensors, lambda data: data[:-1] + b"!", f"{tensors} is damaged"),
        (tensors, None, f"{tensors}: No such file"),
        ("nbdist.json", lambda data: data[:50], "nbdist.json is damaged"),
        ("nbdist.json", lambda data: data.replace(b'"x"', b'"y"'), "nbdist.json is damaged"),
        ("nbdist.json", lambda _: b"[]", "nbdist.json is damaged"),
        ("nbdist.json", lambda _: newer, "format 3, from a newer nbdist"),
    ]
    for number, (name, harm, message) in enumerate(harms):
        file = shutil.copytree(good, tmp_path / str(number)) / name
        file.write_bytes(harm(file.read_bytes())) if harm else file.unlink()
        with pytest.raises(ValueError, match=message):
            world.load(file.parent)
    assert on(world, "x.sum().item()") == [6, 6]


def test_a_save_replaces_only_with_force_and_never_in_part(world, tmp_path, gate):
    run(world, "x = torch.full((1 << 17,), rank)")
    world.save(folder := tmp_path / "with space")
    (folder / "notes.txt").write_text("mine")
    before = sorted(os.listdir(folder))
    with pytest.raises(ValueError, match="holds saved state; choose another folder, or add --force"):
        world.save(folder)
    # The system refuses rank 1 a write in the middle of the tensors, and sends it a signal.
    run(world, "x += 5; import resource, signal; limits = resource.getrlimit(resource.RLIMIT_FSIZE)")
    settle(world)
    run(world, "if rank: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))")
    with pytest.raises(nbdist.TransferError, match=r"File too large\. What was there before is unchanged"):
        world.save(folder, force=True)
    assert sorted(os.listdir(folder)) == before
    run(world, f"_ = signal.signal(signal.SIGXFSZ, lambda *_: open({str(gate)!r}).read())")
    saving = in_thread(world.save, folder, force=True)
    with open(gate, "w"):
        world.interrupt()
        assert type(saving.exception()) is KeyboardInterrupt
    assert sorted(os.listdir(folder)) == before
    run(world, "_ = signal.signal(signal.SIGXFSZ, lambda *_: signal.raise_signal(signal.SIGKILL))")
    with pytest.raises(nbdist.RankCrashed):
        world.save(folder, force=True)
    assert sorted(os.listdir(folder)) == before
    world.load(folder)
    assert on(world, "x[0].item()") == [0, 1]
    world.undo()
    world.save(folder, force=True)
    assert len(os.listdir(folder)) == len(before)
    assert (folder / "notes.txt").read_text() == "mine"
    run(world, "del x")
    world.load(folder)
    assert on(world, "x[0].item()") == [5, 6]


def test_state_crosses_a_kernel_restart_and_meets_its_classes(kernel, new_kernel):
    classes = "import torch\nclass Net(torch.nn.Linear):\n    def version(self): return {}"
    kernel.run(classes.format(1))
    kernel.run("%%distributed -n 3\nnet = Net(2, 2); nets = [net]\nclass Mine: pass\nmine = Mine()")
    assert "of 3 ranks" in kernel.run(f"%distributed save {new_kernel.folder}/state").text
    new_kernel.run("%load_ext nbdist")
    assert "onto 3 ranks" in new_kernel.run("%distributed load state").text
    assert new_kernel.ranks("net.version(), nets[0] is net, type(net) is Net") == [(1, True, True)] * 3
    new_kernel.run(classes.format(2))
    assert new_kernel.ranks("net.version(), isinstance(net, Net)") == [(2, True)] * 3
    assert new_kernel.ranks("class Mine: pass") and new_kernel.ranks("isinstance(mine, Mine)") == [True] * 3
    new_kernel.run("%distributed load state")
    assert new_kernel.ranks("net.version(), isinstance(net, Net)") == [(2, True)] * 3


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_each_version_loads(make_world, version):
    """It holds a model, an optimizer and a scheduler of each kind after three steps, and the weights that they had."""
    folder = Path(__file__).parents[1] / "data" / f"saved-{version}"
    if sys.version_info[:2] != (3, 11):
        with pytest.raises(ValueError, match=r"was saved by Python 3\.11"):
            make_world(2).load(folder)
        return
    for size in (2, 3):
        on(world := make_world(size), MODEL)
        world.load(folder)
        for kind in ("ddp", "fsdp", "tp"):
            on(world, f"model, optimizer, scheduler = model_{kind}, optimizer_{kind}, scheduler_{kind}")
            assert on(world, f"weights() == expected[{kind!r}], scheduler.last_epoch") == [(True, 3)] * size
            assert on(world, f"train(); weights() == expected[{kind!r}]") == [False] * size
        assert settle(world)
