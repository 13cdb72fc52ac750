"""`save` and `load` beside torch.distributed.checkpoint, on 4 ranks. Both sides fsync what they write."""

import shutil
import statistics

from harness import kernel

TARGETS = {"save": 1.25, "load": 2.5}
MODELS = {
    "DDP": """
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range({layers})))
model = nn.parallel.DistributedDataParallel(model, init_sync=False)
""",
    "FSDP2": """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
torch.manual_seed(rank)
mesh = init_device_mesh("cpu", (world_size,))
model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="meta") for _ in range({layers})))
for part in (*model, model): fully_shard(part, mesh=mesh)
for weight in model.to_empty(device="cpu").parameters(): weight.detach().to_local().uniform_()
""",
}
# A layer has 16 MiB of weights, and AMSGrad three times as much state. The gradients are dropped after the step.
STATE = """%%distributed
from torch import nn
{model}
optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
for weight in model.parameters():
    weight.grad = weight.detach().clone()
    optimizer.step()
    weight.grad = None
    optimizer.state[weight]["max_exp_avg_sq"] += 1  # Equal tensors would be stored only once.
def state():
    return {{"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}}
def total():
    tensors = [*model.parameters(), *(own["exp_avg"] for own in optimizer.state.values())]
    return sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).sum().item() for tensor in tensors)
"""


def _second_save(bench, cell, name):
    """Time a save just after the same one was removed.

    A virtual machine writes several times faster to pages that were just freed, so both sides must find such pages.
    """
    bench.run(cell)
    shutil.rmtree(bench.folder / name)
    return bench.seconds(cell)


def _round(bench, source):
    """Return the seconds for our save, torch's save, our restart and load, and torch's load."""
    bench.run("%distributed restart")
    bench.run(source)
    before = bench.ranks("total()")
    our_save = _second_save(bench, "%distributed save ours", "ours")
    our_load = bench.seconds("%distributed restart\n%distributed load ours")
    assert bench.ranks("total()") == before
    shutil.rmtree(bench.folder / "ours")
    # This comes after our load, which imports again what the cells have imported.
    bench.run("%%distributed\nimport torch.distributed.checkpoint as dcp")
    their_save = _second_save(bench, "%%distributed\ndcp.save(state(), checkpoint_id='theirs');", "theirs")
    their_load = bench.seconds("%%distributed\ndcp.load(state(), checkpoint_id='theirs')")
    shutil.rmtree(bench.folder / "theirs")
    return our_save, their_save, our_load, their_load


def _medians(kind, gibibytes, rounds):
    source = STATE.format(model=MODELS[kind].format(layers=round(16 * gibibytes)))
    with kernel() as bench:
        bench.run("%load_ext nbdist")
        bench.settle(2)  # Meanwhile the supervisor imports torch's compiler, which any optimizer needs.
        bench.run("%distributed start -n 4 --snapshots off")
        return map(statistics.median, zip(*(_round(bench, source) for _ in range(rounds)), strict=True))


def costs(cases=(("DDP", 1, 3), ("FSDP2", 1, 3), ("FSDP2", 10, 1))):
    """A case is a wrapper, the GiB of state, and the number of rounds."""
    yield "State", "Work", "Measured", "For each GiB", "torch.distributed.checkpoint", "Ratio", "Target"
    for kind, gibibytes, rounds in cases:
        our_save, their_save, our_load, their_load = _medians(kind, gibibytes, rounds)
        for work, ours, theirs, target in [
            ("`save`", our_save, their_save, TARGETS["save"]),
            ("`restart` and `load`", our_load, their_load, TARGETS["load"]),
        ]:
            times = (f"{seconds:.2f} s" for seconds in (ours, ours / gibibytes, theirs))
            verdict = f"{target}: {'met' if ours / theirs <= target else '**missed**'}"
            yield f"{kind}, {gibibytes} GiB", work, *times, f"{ours / theirs:.2f}", verdict
