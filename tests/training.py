"""Small training runs with dropout, Adam and a scheduler, to compare bit for bit."""

import pytest
from support import on

import nbdist

MODEL = """
import os, random, sys, time, numpy as np, xxhash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(6, 12), nn.Dropout(0.2), nn.Linear(12, 5)

    def forward(self, x):
        return self.drop(self.down(self.up(x).relu()))

def train(steps=1, trouble=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 6, device=device) + random.random() + np.random.rand()).square().mean()
        trouble()
        loss.backward()
        optimizer.step()
        scheduler.step()

def digest(tensors):
    return xxhash.xxh64_hexdigest(torch.cat([p.detach().flatten() for p in tensors]).cpu().numpy().tobytes())

def weights():
    if not isinstance(model, FSDP1):
        return digest(p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    with FSDP1.summon_full_params(model, writeback=False):
        return digest(model.parameters())

def die(victim):
    if rank == victim:
        os.kill(os.getpid(), 9)

torch.manual_seed(0)
model = Net().to(device)
"""
WRAPPERS = {
    "ddp": "model = DDP(model)",
    "zero": "model = DDP(model)",
    "fsdp1": "model = FSDP1(model, device_id=device)",
    "fsdp": "mesh = init_device_mesh(device.type, (world_size,))\n"
    "fully_shard(model.up, mesh=mesh); fully_shard(model, mesh=mesh)",
    "tp": "mesh = init_device_mesh(device.type, (world_size,))\n"
    "parallelize_module(model, mesh, {'up': ColwiseParallel(), 'down': RowwiseParallel()})",
    "mesh": "mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=('data', 'tensor'))\n"
    "parallelize_module(model, mesh['tensor'], {'up': ColwiseParallel(), 'down': RowwiseParallel()})\n"
    "fully_shard(model, mesh=mesh['data'])",
}
OPTIMIZER = """
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
"""
ZERO = """
from torch.distributed.optim import ZeroRedundancyOptimizer
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
"""
SEEDS = "torch.manual_seed({0}); random.seed({0}); np.random.seed({0})"


def source(kind="ddp"):
    optimizer = ZERO if kind == "zero" else OPTIMIZER
    seed = {"tp": "0", "mesh": "rank // 2"}.get(kind, "rank")  # Tensor-parallel ranks need equal inputs.
    return "\n".join([MODEL, WRAPPERS[kind], optimizer, SEEDS.format(seed)])


def settle(world):
    """Wait for a large snapshot, as a user's pause would. Return the notes and the rows of `who`."""
    return world._session.who()


def run(world, *cells):
    """As under Run All. Return the last one's values."""
    for cell in cells:
        values = on(world, cell)
    return values


def fails(world, cell, kind=nbdist.RankError):
    """Return the error's message."""
    with pytest.raises(kind) as caught:
        on(world, cell)
    return str(caught.value)


def crash(world, cell):
    return fails(world, cell, nbdist.RankCrashed)


def weights(world):
    [one] = set(on(world, "weights()"))
    return one
