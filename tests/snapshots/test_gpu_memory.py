"""What snapshots copy from a GPU, and the kinds of memory that come back. Unless marked, these use `fake_gpu`."""

import fake_gpu
import pytest
import xxhash
from support import on
from training import crash, run

MIB = 1 << 20
ONLY_SUMS = 32 << 10  # bytes, where the ranks' tensors have 24 MiB
TRAINING = f"""%%distributed
torch.manual_seed(0)
frozen = gpu.put(torch.rand({3 * MIB}), "cuda:1")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train():
    model(torch.rand(2)).sum().backward()
    optimizer.step()
train()
"""
KINDS = """%%distributed
held = {"pinned": gpu.put(torch.ones(4), "pinned"), "second": gpu.put(torch.ones(4), "cuda:1"), "plain": torch.ones(4)}
held["paged"] = gpu.get_paged(2, 2, device=torch.device("cuda:1")).fill_(1)
held["row"] = held["paged"][0]
"""
LOOK = "[(gpu.kind(value), value.sum().item()) for value in held.values()], vars(held['paged'])"
AS_MADE = (
    [("pinned", 4), ("cuda:1", 4), ("", 4), ("paged", 4), ("paged", 2)],
    {"is_paged": True, "page_deviceid": 1},
)


def start(kernel, options=""):
    kernel.run(f"%distributed start -n 2 {options}")
    kernel.run(fake_gpu.SET_UP)


def copied(kernel):
    """The bytes that all ranks have copied from their devices since the last call."""
    kernel.run("%distributed who")
    return sum(kernel.ranks("gpu.take_copied()"))


def test_only_what_changed_leaves_the_device(kernel, tmp_path):
    start(kernel, "--snapshots off")
    kernel.run(TRAINING)
    assert "intact" in kernel.fail("%%distributed\ntrain(); rank and typo; train()").error["evalue"]
    assert 0 < copied(kernel) < ONLY_SUMS

    kernel.run("%distributed start --snapshots auto")
    assert copied(kernel) // MIB == 12  # The two ranks share the work.
    kernel.run("%%distributed\ntrain()")
    assert 0 < copied(kernel) < ONLY_SUMS
    [before] = set(kernel.ranks("frozen.sum().item()"))
    kernel.run("%%distributed\nfrozen[-2:] *= -1")
    kernel.run("%distributed undo")
    assert copied(kernel) // MIB == 4
    assert kernel.ranks("frozen.sum().item()") == [before] * 2

    # A folder knows a chunk by the hash of its bytes, wherever those lay.
    kernel.run("%%distributed\nfrozen = gpu.put(torch.zeros(4), 'cuda:1')")
    kernel.run(f"%distributed save {tmp_path}")
    assert f"{xxhash.xxh3_128_intdigest(bytes(16)):x}" in (tmp_path / "nbdist.json").read_text()


def test_tensors_keep_their_kind_of_memory(kernel, tmp_path):
    start(kernel)
    kernel.run(KINDS)
    kernel.run(f"%distributed save {tmp_path}")
    kernel.run("%%distributed\ndel held")
    kernel.run("%distributed undo")
    assert kernel.ranks(LOOK) == [AS_MADE] * 2
    kernel.fail("%%distributed\nrank and os._exit(1)")
    assert kernel.ranks(LOOK) == [AS_MADE] * 2
    kernel.run("%distributed resize 3")
    assert kernel.ranks(LOOK) == [AS_MADE] * 3

    # A load does not write into living memory of another kind.
    kernel.run("%%distributed\nheld = {name: torch.zeros(4) for name in held}")
    kernel.run(f"%distributed load {tmp_path}")
    assert kernel.ranks(LOOK) == [AS_MADE] * 3
    assert kernel.ranks("held['row'].zero_(); held['paged'].sum().item()") == [2] * 3

    kernel.run("%%distributed\ndel held; gpu.count = 1")
    refusal = kernel.fail(f"%distributed load {tmp_path}").error["evalue"]
    assert "`held['second']` was on cuda:1, and this rank sees 1 GPU" in refusal and "Nothing was changed" in refusal

    # Folders from before the kinds were stored have a paged tensor as ordinary memory with bitsandbytes' attributes.
    kernel.run("%%distributed\nold = torch.ones(4); old.is_paged = True; old.page_deviceid = 0")
    unnamed = "sys.modules['nbdist._snapshots.rank_memory'].Buffer"
    kernel.run(f"%%distributed\nsetattr({unnamed}, 'kind', lambda *_: '')")
    kernel.run(f"%distributed save {tmp_path}/old")
    kernel.run(f"%distributed load {tmp_path}/old")
    assert kernel.ranks("gpu.kind(old), old.tolist()") == [("paged", [1] * 4)] * 3


def test_shards_stay_pinned_and_each_replica_stays_on_its_own_gpu(kernel):
    start(kernel)
    kernel.run(
        """%%distributed
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
shards = distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (world_size,)), [Shard(0)])
gpu.put(shards.to_local(), "pinned")
replica = gpu.put(torch.zeros(4), f"cuda:{rank}")"""
    )
    kernel.run("%%distributed\nreplica.add_(1)")
    kernel.fail("%%distributed\nrank and os._exit(1); replica.add_(1)")
    assert kernel.ranks("gpu.kind(replica), replica.sum().item()") == [("cuda:0", 8), ("cuda:1", 8)]
    kernel.run("%distributed resize 1")
    assert kernel.ranks("gpu.kind(shards.to_local()), shards.to_local().tolist()") == [("pinned", [0, 1, 2, 3, 4, 5])]


@pytest.mark.gpu
def test_pinned_memory_and_a_second_gpu_come_back(make_world):
    world = make_world(1, device="cuda")
    run(world, "import os; last = torch.cuda.device_count() - 1")
    run(world, "held = torch.ones(4).pin_memory(), torch.ones(4, device=last)")
    crash(world, "os._exit(1)")
    assert on(world, "held[0].is_pinned(), held[1].device.index == last") == [(True, True)]


@pytest.mark.gpu
def test_a_paged_optimizer_trains_on_after_a_crash(make_world):
    pytest.importorskip("bitsandbytes")
    world = make_world(1, device="cuda")
    step = "net(torch.ones(512, device=device)).sum().backward(); optimizer.step(); net.weight.sum().item()"
    run(world, "import os, bitsandbytes; net = nn.Linear(512, 512, device=device)")
    run(world, "optimizer = bitsandbytes.optim.PagedAdamW32bit(net.parameters())", step)
    expected = on(world, step)
    world.undo()
    run(world, "len(optimizer.state)")
    crash(world, "os._exit(1)")
    assert on(world, step) == expected
