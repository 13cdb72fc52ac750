"""A saved folder can be read without nbdist, and outlasts a mesh, a class and a release of torch."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support import on
from training import MODEL, OPTIMIZER, crash, run, source, weights

MESH = """
mesh = init_device_mesh("cpu", (world_size // 2, 2), mesh_dim_names=("dp", "tp"))
parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
"""
MOMENTS = (
    "[state['exp_avg'].full_tensor().tolist() for state in optimizer.state.values()], scheduler.last_epoch, weights()"
)


def tensors_in(folder):
    [file] = folder.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp", "fsdp1", "zero"])
def test_state_is_stored_whole_under_its_real_names(world, tmp_path, kind):
    run(world, source(kind), "train(2)")
    world.save(tmp_path)
    stored = tensors_in(tmp_path)
    shapes = {"up.weight": (12, 6), "up.bias": (12,), "down.weight": (5, 12), "down.bias": (5,)}
    for name, shape in shapes.items():
        assert stored[f"model.{name}"].shape == stored[f"optimizer.state.{name}.exp_avg"].shape == shape
    world.push(stored={name: stored[f"model.{name}"] for name in shapes})
    assert on(world, "digest(stored.values())") == [weights(world)] * 2
    wanted = {"model.down.weight": torch.zeros(5, 12)}
    dcp.load(wanted, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), no_dist=True)
    assert wanted["model.down.weight"].equal(stored["model.down.weight"])


def test_odd_layouts_are_stored_once_and_in_their_logical_order(world, tmp_path):
    setup = """
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        torch.manual_seed(0)
        conv = nn.Conv2d(64, 64, 8).to(memory_format=torch.channels_last)
        columns = distribute_tensor(torch.rand(512, 513), init_device_mesh("cpu", (2,)), [Shard(1)])
        tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)); tied[1].weight = tied[0].weight
        wrapped, own = DDP(tied), torch.tensor([rank])
    """
    look = "conv.weight.detach(), conv.weight.stride(), columns.full_tensor(), tied[1].weight is tied[0].weight"
    [expected, _] = run(world, setup, look)
    world.save(tmp_path)
    assert 2 << 20 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * (2 << 20)
    stored = tensors_in(tmp_path)
    assert stored["conv.weight"].equal(expected[0]) and stored["columns"].equal(expected[2])
    assert stored["wrapped.1.weight"].equal(stored["wrapped.0.weight"])
    assert (stored["own"].item(), stored["own@rank1"].item()) == (0, 1)
    world.restart()
    world.load(tmp_path)
    for weight, strides, columns, is_tied in on(world, look):
        assert weight.equal(expected[0]) and strides == expected[1] and columns.equal(expected[2]) and is_tied


def test_into_crosses_meshes(make_world, tmp_path):
    setup = [MODEL, MESH, OPTIMIZER]
    run(four := make_world(4), *setup, "train(2); step = 2")
    [expected, *_] = on(four, MOMENTS)
    four.save(tmp_path)
    after = on(four, "train(1); weights()")
    on(four, "second = torch.optim.SGD(model.parameters(), 1)")
    four.load(tmp_path)
    assert on(four, "train(1); weights()") == after
    assert all(on(four, "second.param_groups[0]['params'][0] is next(model.parameters())"))
    four.close()
    run(two := make_world(2), *setup)
    with pytest.raises(ValueError, match=r"fit only 4 ranks.*--into model,optimizer,scheduler$"):
        two.load(tmp_path)
    two.load(tmp_path, into=["model", "optimizer", "scheduler", "step"])
    assert on(two, MOMENTS) == [expected] * 2 and on(two, "step") == [2, 2]
    assert on(two, "train(1); weights()") != [expected[2]] * 2
    two.undo(2)
    assert on(two, "scheduler.last_epoch") == [0, 0]


@pytest.mark.parametrize(("saved", "loaded"), [("ddp", "fsdp1"), ("fsdp1", "tp"), ("zero", "fsdp"), ("fsdp", "zero")])
def test_into_crosses_wrappers(world, tmp_path, saved, loaded):
    same_batches = "model.eval(); torch.manual_seed(0); random.seed(0); np.random.seed(0); train(2)"
    run(world, source(saved), same_batches)
    world.save(tmp_path / "first")
    before = weights(world)
    on(world, same_batches)
    world.save(tmp_path / "expected")
    world.restart()
    run(world, source(loaded))
    world.load(tmp_path / "first", into="model, optimizer, scheduler")
    assert weights(world) == before
    on(world, same_batches)
    world.save(tmp_path / "found")
    found, expected = tensors_in(tmp_path / "found"), tensors_in(tmp_path / "expected")
    for name in ("model.up.weight", "model.down.bias", "optimizer.state.down.weight.exp_avg_sq"):
        torch.testing.assert_close(found[name], expected[name])


def test_into_an_edited_class(world, tmp_path, capsys):
    run(world, source(), "train(2)")
    world.save(tmp_path)
    [up, _] = on(world, "model.module.up.weight.tolist()")
    run(
        world,
        source().replace("self.up, self.drop,", "self.gain = nn.Parameter(torch.ones(1))\n        self.up, self.drop,"),
    )
    world.load(tmp_path, into=["model", "optimizer"])
    assert "The folder has nothing for `gain` of `model`." in capsys.readouterr().out
    assert (
        on(world, "model.module.up.weight.tolist(), optimizer.state[model.module.up.weight]['step'].item()")
        == [(up, 2)] * 2
    )
    run(world, source().replace("12", "13"))
    before = weights(world)
    for into, error in (
        ("scheduler,model", r"has the shape \((5, )?13.*Nothing was changed"),
        ("modle", "has no `modle`"),
    ):
        with pytest.raises(Exception, match=error):
            world.load(tmp_path, into=into)
    assert on(world, "weights(), scheduler.last_epoch") == [(before, 0)] * 2


def test_a_notebooks_value_that_is_not_the_saved_one_is_named(world, main, make_world, tmp_path, capsys):
    main("net, rate, same = nn.Linear(2, 2), 0.1, {'a': [torch.ones(2)]}")
    look = "net.weight.tolist(), rate, len(same)"
    saved = on(world, look)
    world.save(tmp_path)
    main("net, rate, same = nn.Linear(2, 2), 0.2, {'a': [torch.ones(2)]}")
    (other := make_world(2)).load(tmp_path)
    assert (
        f"`net`, `rate` stays, and is not what was saved. For the saved one, run: %distributed load {tmp_path} --into net,rate"
        in capsys.readouterr().out
    )
    assert on(other, look) == [main[look]] * 2
    other.load(tmp_path, into="net,rate")
    assert on(other, look) == saved


def test_a_save_deletes_no_file_that_it_did_not_list_and_follows_the_umask(world, tmp_path):
    on(world, "x = torch.ones(3)")
    (mine := tmp_path / "rank0-20261229.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="is not empty"):
        world.save(tmp_path)
    before = os.umask(0o027)
    try:
        for _ in range(2):
            on(world, "x += 1")
            world.save(tmp_path, force=True)
    finally:
        os.umask(before)
    assert mine.read_text() == "mine" and len(list(tmp_path.glob("tensors-*"))) == 1
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir() if file != mine} == {0o640}


def test_force_never_puts_less_in_the_place_of_a_checkpoint(world, tmp_path):
    run(world, source("fsdp"), "train(1)")
    before = weights(world)
    world.save(tmp_path)
    with pytest.raises(Exception, match="a rank cannot save a world"):
        on(world, f"nbdist.current().save({str(tmp_path)!r}, force=True)", ranks=0)
    crash(world, "train(1); die(1)")
    with pytest.raises(ValueError, match=r"some ranks have lost .*`model`"):
        world.save(tmp_path, force=True)
    world.restart()
    with pytest.raises(ValueError, match=r"no weights to put in the place of .*`model`"):
        world.save(tmp_path, force=True)
    world.load(tmp_path)
    assert weights(world) == before


def test_what_is_saved_can_be_loaded(world, tmp_path):
    broken = """
        class Broken:
            def __init__(self, net): self.net = net
            def __reduce__(self): return Broken, ()
        box = Broken(nn.Linear(2, 2))
    """
    before = run(world, broken, "box.net.weight.tolist()")
    world.save(tmp_path)
    world.restart()
    world.load(tmp_path)
    assert on(world, "box.net.weight.tolist()") == before


OTHER_STACK = """
import sys, nbdist
sys.path.insert(0, {tests!r})
from training import source
with nbdist.World(2, device="cpu") as world:
    for kind in ("ddp", "fsdp"):
        world.restart()
        world.execute(source(kind))
        world.load({folder!r} + "/new-" + kind, into=None if kind == "ddp" else "model,optimizer,scheduler")
        print("found", world.execute("weights(), scheduler.last_epoch")[0])
        world.execute("train(2)")
        print("found", world.execute("weights(), scheduler.last_epoch")[0])
        world.save({folder!r} + "/old-" + kind)
"""


def test_state_crosses_between_torch_releases(world, tmp_path):
    """The other stack is that of `make test-old`, with Python 3.12 and torch 2.10."""
    python = Path(__file__).parents[2] / ".venv-old/bin/python"
    if not python.exists() or python.samefile(sys.executable):
        assert not os.environ.get("CI"), "CI must have both stacks"
        pytest.skip("run `make test-old` first, which installs the other stack")
    sent = []
    for kind in ("ddp", "fsdp"):
        world.restart()
        sent += run(world, source(kind), "train(2); weights(), scheduler.last_epoch")[:1]
        world.save(tmp_path / f"new-{kind}")
    script = OTHER_STACK.format(tests=str(Path(__file__).parents[1]), folder=str(tmp_path))
    done = subprocess.run([python, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = [eval(line.removeprefix("found ")) for line in done.stdout.splitlines() if line.startswith("found")]
    assert found[::2] == sent
    with pytest.raises(ValueError, match=r"from torch 2\.10.*--into model,optimizer,scheduler$"):
        world.load(tmp_path / "old-fsdp")
    for kind, into, expected in (
        ("ddp", None, found[1]),
        ("ddp", "model,optimizer,scheduler", found[1]),
        ("fsdp", "model,optimizer,scheduler", found[3]),
    ):
        world.restart()
        on(world, source(kind) if into else MODEL)
        world.load(tmp_path / f"old-{kind}", into=into)
        assert on(world, "weights(), scheduler.last_epoch") == [expected] * 2
        assert len(set(on(world, "train(2); weights()")) - {expected[0]}) == 1
