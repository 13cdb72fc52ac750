import os
import stat

import numpy as np
import pytest
import torch
from support import on, run_script, spill_files, unshared

import nbdist

BASE = torch.arange(24.0).reshape(2, 3, 4)
TENSORS = {
    "bfloat16": BASE.bfloat16(),
    "float8": BASE.to(torch.float8_e4m3fn),
    "bool": BASE > 5,
    "conjugate": torch.complex(BASE, BASE).conj(),
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 3),
    "permuted": BASE.permute(2, 0, 1),
    "strided": BASE[:, 1:, ::2],
    "expanded": torch.arange(3).expand(4, 3),
    "channels last": torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last),
    "leaf": BASE.clone().requires_grad_(),
    "computed": BASE.clone().requires_grad_() * 2,
    "parameter": torch.nn.Parameter(BASE.clone()),
    "coo": BASE[0].to_sparse().requires_grad_(),
    "uncoalesced": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True),
    "csr": BASE[0].to_sparse_csr(),
    "large": torch.rand(600, 600).t(),
}


@pytest.mark.parametrize("threshold", [0, 1 << 30])
def test_tensors_make_the_round_trip(main, make_world, threshold):
    world = make_world(1, spill_threshold=threshold)
    main.variables["tensors"] = TENSORS
    (back,) = on(world, "tensors")
    for name, sent in TENSORS.items():
        got = back[name]
        assert (type(got), got.dtype, got.layout, got.requires_grad) == (
            type(sent),
            sent.dtype,
            sent.layout,
            sent.requires_grad,
        ), name
        assert got.detach().to_dense().tolist() == sent.detach().to_dense().tolist(), name
        assert got.layout != torch.strided or got.stride() == sent.stride(), name
    back["permuted"].zero_()
    assert back["strided"].count_nonzero() == 0 and BASE.count_nonzero() > 0
    assert not spill_files(world)


def test_arrays_make_the_round_trip(main, world):
    base = np.arange(12).reshape(3, 4)
    arrays = [base, base.T, base[::-1, 1], np.array("x"), np.zeros(0), np.array([{}, 1]), np.zeros(2, "i1,f8")]
    arrays += [np.array(["2020-01-01"], "datetime64[D]"), np.ma.masked_less(base, 3), np.broadcast_to(1.0, (2, 2))]
    main.variables["arrays"] = arrays
    back = on(world, "arrays")[0]
    for sent, got in zip(arrays, back, strict=True):
        assert (type(got), got.dtype, got.tolist()) == (type(sent), sent.dtype, sent.tolist())
    assert np.shares_memory(back[0], back[2]) and back[0].flags.writeable and not back[-1].flags.writeable


def test_meta_quantized_and_subclassed_tensors(main, world):
    main("class Tagged(torch.Tensor): pass\nt = torch.ones(2).as_subclass(Tagged); t.tag = 'x'")
    main("m = torch.empty(2, device='meta'); lazy = nn.LazyLinear(1)")
    t, m, shape = on(world, "t, m, lazy(torch.ones(3)).shape")[0]
    assert type(t) is main["Tagged"] and t.tag == "x" and m.is_meta and shape == (1,)


def test_a_slice_does_not_drag_its_storage(main, world):
    main("big = torch.rand(2000, 2000); row, column, other = big[5], big[:, 5], big[:, 6]")
    assert on(world, "[t.untyped_storage().nbytes() for t in (column, other)]")[0] == [8000, 8000]
    (row, column), _ = on(world, "own = torch.ones(2000, 2000); own[0, 1:], own[1:, 0]")
    assert row.untyped_storage().nbytes() + column.untyped_storage().nbytes() <= 17_000_000
    assert on(world, "own[7]")[0].untyped_storage().nbytes() == 8000


def test_a_large_value_is_one_private_mapping(main, world):
    main("big = torch.zeros(1 << 22); weight = nn.Parameter(big.clone())")
    source = "big[0] = rank + 1; dist.barrier(); weight.untyped_storage().resize_(0)\n"
    source += "import psutil; big[0].item(), [m.path for m in psutil.Process().memory_maps() if 'spill-' in m.path]"
    (first, files), (second, same) = on(world, source)
    assert (first, second, main["big[0]"]) == (1, 2, 0)
    assert files == same and len(files) == 1 and not os.path.exists(files[0])
    assert stat.S_IMODE(os.stat(os.path.dirname(files[0])).st_mode) == 0o700
    assert not spill_files(world)


def test_huge_errors_and_values_arrive_whole(world):
    with pytest.raises(nbdist.RankError, match="characters cut") as caught:
        on(world, "raise ValueError('x' * 5_000_000)")
    assert str(caught.value.__cause__) == "x" * 5_000_000 and len(str(caught.value)) < 30_000
    (tensor,) = on(world, "torch.arange(25_000_000)", ranks=0)
    assert torch.equal(tensor, torch.arange(25_000_000))
    shown = world.execute("from IPython.display import HTML\ndisplay(HTML('y' * 3_000_000))").outputs[1].displays
    assert shown[0]["text/html"] == "y" * 3_000_000
    assert not spill_files(world)


def test_what_cannot_be_pickled_is_named_and_nothing_is_lost(main, world):
    main("import threading\nclass Box: pass\nbox = Box(); box.me = [box]; box.parts = {'guard': [0, threading.Lock()]}")
    main("fine = 1")
    on(world, "kept = rank")
    with pytest.raises(nbdist.TransferError, match=r"`box` cannot travel.*`box.parts\['guard'\]\[1\]`.*lock"):
        on(world, "fine, box")
    with pytest.raises(nbdist.TransferError, match=r"`args\[0\].parts"):
        world.run(id, (main["box"],))
    with pytest.raises(nbdist.TransferError, match=r"rank 0.*`result\['g'\]`.*generator"):
        on(world, "{'g': (x for x in ())}")
    assert on(world, "kept + fine") == [1, 2]


BROKEN = "class Broken:\n  def __reduce__(self): return int, ('{}',)\nvalue = {{'ok': [1], 'bad': [2, Broken()]}}"


def test_what_cannot_be_unpickled_is_named_and_nothing_is_lost(main, world):
    main(BROKEN.format("outward") + "; fine = [1]")
    on(world, "fine.append(rank)")
    with pytest.raises(nbdist.TransferError, match=r"`value\['bad'\]\[1\]` cannot be unpickled.*outward"):
        on(world, "fine, value")
    with pytest.raises(nbdist.TransferError, match=r"`k\['bad'\]\[1\]` cannot be unpickled"):
        world.run(dict, kwargs={"k": main["value"]})
    on(world, BROKEN.format("homeward"))
    with pytest.raises(nbdist.TransferError, match=r"`value\['bad'\]\[1\]` cannot be unpickled.*homeward"):
        world.pull("value")
    assert on(world, "fine") == [[1, 0], [1, 1]]


PARALLEL = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
import copy
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 12), nn.Linear(12, 3)
    def forward(self, x):
        return self.down(self.up(x).relu())
reference, x = Net(), torch.rand(2, 5)
"""


@pytest.mark.parametrize(
    "wrap",
    [
        "model = torch.compile(DDP(model), backend='eager')",
        "fully_shard(model.up); fully_shard(model); model(x).sum().backward()",
        "mesh = init_device_mesh('cpu', (2, 2), mesh_dim_names=('dp', 'tp'))\n"
        "parallelize_module(model, mesh['tp'], {'up': ColwiseParallel(), 'down': RowwiseParallel()})\n"
        "fully_shard(model, mesh=mesh['dp'])",
    ],
    ids=["ddp", "fsdp", "fsdp and tp"],
)
def test_wrapped_models_come_back_whole(main, make_world, wrap):
    world = make_world(4)
    main(PARALLEL)
    on(world, f"model = copy.deepcopy(reference)\n{wrap}\nbox = {{'models': [model]}}")
    for model in (world.pull("box", 2)[2]["models"][0], on(world, "model")[1]):
        assert type(model) is main["Net"] and type(model.up) is torch.nn.Linear
        assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
        torch.testing.assert_close(model.state_dict(), main["reference.state_dict()"], rtol=0, atol=0)
        assert torch.equal(model(main["x"]), main["reference(x)"])


def test_dtensors_are_put_together_or_refused(main, make_world):
    world = make_world(3)
    main(PARALLEL)
    on(world, "mesh = init_device_mesh('cpu', (3,)); whole = torch.arange(8.0).view(2, 4)")
    on(world, "a, b, c = (distribute_tensor(whole, mesh, [p]) for p in (Shard(0), Shard(1), Replicate()))")
    results = on(world, "a, b, c, DTensor.from_local(whole / 4 * (1 + (rank == 0)), mesh, [Partial()])")
    assert all(torch.equal(tensor, torch.arange(8.0).view(2, 4)) for result in results for tensor in result)
    assert results[0][0] is results[2][0]
    with pytest.raises(nbdist.TransferError, match="ranks 1-2 are missing"):
        on(world, "a", ranks=0)
    with pytest.raises(nbdist.TransferError, match="different DTensor"):
        on(world, "a if rank else b")


def with_small_mounts(**sizes):
    mounts = " && ".join(f"mount -t tmpfs -o size={size} none {path}" for path, size in sizes.items())
    return unshared("--mount", mounts)


def test_small_shared_memory_and_a_full_temp_folder(tmp_path):
    (temp := tmp_path / "temp").mkdir()
    script = """
        import nbdist, torch
        fits, too_big = torch.ones(100 << 18), torch.ones(300 << 18)
        with nbdist.World(2) as world:
            assert world.execute("kept = rank; fits * 2", ranks=0)[0].sum() == 200 << 18
            for source in ("too_big.sum()", "torch.ones(300 << 18)"):
                try:
                    world.execute(source)
                except nbdist.TransferError as error:
                    print(error)
            assert list(world.execute("fits[0].item() + 1")) == [2, 2] and world.execute("kept", ranks=0)[0] == 0
    """
    done = run_script(
        tmp_path, script, prefix=with_small_mounts(**{"/dev/shm": "64m", str(temp): "256m"}), TMPDIR=str(temp)
    )
    assert done.stdout.count("No space left on device") == 2
