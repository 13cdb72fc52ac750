"""Random training set-ups, put through random histories. Each must end as an undisturbed twin does.

Where an error names a loss, its advice is followed. Nothing waits for a snapshot.
For a long run: python tests/histories.py COUNT [FIRST_SEED]
"""

import contextlib
import io
import random
import re
import sys
import tempfile
from itertools import groupby
from textwrap import dedent

from support import on

import nbdist

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, x, labels=None):
        loss = (self.down(self.up(x).tanh()) - x).square().mean()
        return loss if labels is None else {"loss": loss}

torch.manual_seed(0)
net = Net()
"""
IMPORTS = """
import copy, os, random, tempfile, threading, types, numpy as np
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(0); random.seed(0); np.random.seed(0)
X = torch.randn(96, 6)
step, after_step, looks = 0, [], {}

def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()

def look():
    with FSDP1.summon_full_params(model, writeback=False):
        found = {"weights": [whole(weight) for weight in model.parameters()], "step": step}
    return found | {name: how() for name, how in looks.items()}
"""
MESH = "mesh = init_device_mesh('cpu', (world_size,))\n"
WRAPPERS = {
    "ddp": "model = DDP(net)",
    "zero": "model = DDP(net)",
    "fsdp1": "model = FSDP1(net, device_id=device)",
    "fsdp2": MESH + "fully_shard(net.up, mesh=mesh); model = fully_shard(net, mesh=mesh)",
    "tp": MESH + "model = parallelize_module(net, mesh, {'up': ColwiseParallel(), 'down': RowwiseParallel()})",
}
OPTIMIZERS = {
    "adam": "optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)",
    "sgd": "optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, foreach=False)",
    "own": """
        class Momentum(torch.optim.Optimizer):
            def __init__(self, weights):
                super().__init__(weights, {"lr": 0.05})
                self.taken = 0

            @torch.no_grad()
            def step(self):
                self.taken += 1
                for p in self.param_groups[0]["params"]:
                    self.state[p]["mean"] = 0.5 * self.state[p].get("mean", 0) + p.grad
                    p -= self.param_groups[0]["lr"] / self.taken * self.state[p]["mean"]

        optimizer = Momentum(model.parameters())
    """,
}
ZERO = """
from torch.distributed.optim import ZeroRedundancyOptimizer
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
"""
# All ranks draw the same indices, and each takes its share of them.
LOADERS = {
    "plain": "loader = torch.utils.data.DataLoader(range(96), 12, shuffle=True)",
    "seeded": "loader = torch.utils.data.DataLoader(range(96), 12, shuffle=True, generator=torch.Generator().manual_seed(1))",
    "stateful": "from torchdata.stateful_dataloader import StatefulDataLoader\nloader = StatefulDataLoader(range(96), 12, shuffle=True)",
}
EXTRAS = {
    "scheduler": """
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n))
        after_step.append(lambda: scheduler.step()); looks["rate"] = lambda: scheduler.get_last_lr()
    """,
    "scaler": "scaler = torch.amp.GradScaler('cpu', growth_interval=2); looks['scale'] = lambda: scaler.get_scale()",
    "ema": """
        ema = [torch.zeros_like(weight) for weight in model.parameters()]
        def average():
            for mean, weight in zip(ema, model.parameters()): mean.mul_(0.9).add_(weight.detach())
        after_step.append(average); looks["ema"] = lambda: [whole(mean) for mean in ema]
    """,
    "metric": """
        net.seen, net.me = Sum(), rank
        after_step.append(lambda: net.seen.update(rank + 1.0)); looks["own"] = lambda: (net.me, net.seen.compute().item())
    """,
    "holder": """
        box = types.SimpleNamespace(model=model, lock=threading.Lock(), file=tempfile.TemporaryFile(), rows=(n for n in "ab"))
        looks["held"] = lambda: box.model is model and not box.lock.locked()
    """,
}
LOOP = """
batches = iter(loader); indices = next(batches)

def train(steps, trouble=lambda where: None):
    global step, batches, indices
    for _ in range(steps):
        trouble("start")
        loss = model(X[indices if SAME_BATCH else indices[rank::world_size]])
        trouble("backward")
        scaler.scale(loss).backward()
        trouble("step")
        scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
        for action in after_step: action()
        step += 1
        if (indices := next(batches, None)) is None:
            batches = iter(loader); indices = next(batches)
"""
TRAINER = """
from transformers import Trainer, TrainingArguments
model = net
arguments = TrainingArguments(tempfile.mkdtemp(), max_steps=2, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True)
trainer = Trainer(net, arguments, train_dataset=[{"x": row, "labels": 0} for row in X])

def train(steps, trouble=lambda where: None):
    global step
    for _ in range(steps):
        trouble("start"); trouble("backward"); trouble("step")
        trainer.train()
        step += 1
"""
# Importing torchmetrics costs each new rank many seconds, so only long runs use it.
OWN_METRIC = """
class Sum(nn.Module):
    def __init__(self): super().__init__(); self.total = torch.zeros(())
    def update(self, value): self.total = self.total + value
    def compute(self): return self.total
"""
REAL_METRIC = """
import torchmetrics
def Sum():
    metric = torchmetrics.SumMetric(sync_on_compute=False); metric.update(0.0)
    return metric
"""
KINDS = [*WRAPPERS, "ddp", "trainer"]


def random_setup(rng, kind, metric):
    """Return the notebook's cell, and the ranks' cells."""
    in_notebook = rng.random() < 0.5
    cells = [IMPORTS] if in_notebook else [NET, IMPORTS]
    if kind == "trainer":
        return NET * in_notebook, [*cells, TRAINER]
    cells += [WRAPPERS[kind], ZERO if kind == "zero" else rng.choice(list(OPTIMIZERS.values()))]
    cells.append(f"SAME_BATCH = {kind == 'tp'}; scaler = torch.amp.GradScaler('cpu', enabled=False)")
    # torch's scaler does not take shards.
    extras = [name for name in EXTRAS if rng.random() < 0.6 and (name != "scaler" or kind in ("ddp", "zero"))]
    cells += [metric] * ("metric" in extras)
    cells += [*(EXTRAS[name] for name in extras), rng.choice(list(LOADERS.values())), LOOP]
    if rng.random() < 0.5:
        cells = ["\n".join(map(dedent, cells))]
    return NET * in_notebook, cells


class History:
    """`sizes` has the number of ranks at each step that counts."""

    def __init__(self, world, rng, folder):
        self.world, self.rng, self.folder = world, rng, folder
        self.sizes, self.past, self.future, self.saved = [], [], [], None
        self.own_is_exact = True  # each rank's metric has counted every step
        self.log = []

    @property
    def size(self):
        return len(self.world.status())

    def note_change(self, sizes):
        self.past.append(self.sizes)
        self.sizes, self.future = sizes, []

    def train(self):
        steps = self.rng.randint(1, 4)
        on(self.world, f"train({steps})")
        self.note_change(self.sizes + [self.size] * steps)

    def peek(self):
        assert set(on(self.world, "step")) == {len(self.sizes)}
        with contextlib.suppress(nbdist.RankError):
            on(self.world, "typo; train(1)")

    def undo(self):
        if self.past:
            count = self.rng.randint(1, min(2, len(self.past)))
            self.world.undo(count)
            self.future.append((self.past, self.sizes))
            self.past, self.sizes = self.past[:-count], self.past[-count]

    def redo(self):
        if self.future:
            self.world.redo()
            self.past, self.sizes = self.future.pop()

    def fault(self):
        self.disturb("1 / 0", self.rng.choice(["start", "backward", "step"]))

    def kill(self):
        self.disturb("os.kill(os.getpid(), 9)", self.rng.choice(["start", "backward"]))

    def disturb(self, action, where):
        victim, good = self.rng.randrange(self.size), self.rng.randint(1, 3)
        cell = f"train({good}); train(1, lambda where: where == {where!r} and rank == {victim} and {action})"
        try:
            on(self.world, cell)
        except nbdist.RankError as error:
            message = str(error)
        else:
            raise AssertionError(f"{cell} went unnoticed")
        self.log.append(f"{cell}\n{message}")
        if "are back at their snapshot" in message:
            self.future = []
        elif re.search(r"`%distributed undo`\.$", message):
            self.world.undo()
            self.future = []
        else:
            [taken] = set(on(self.world, "step"))
            assert taken - len(self.sizes) in (good, good + 1)
            self.own_is_exact &= taken - len(self.sizes) == good
            self.note_change(self.sizes + [self.size] * (taken - len(self.sizes)))

    def save(self):
        self.world.save(self.folder, force=True)
        self.saved = self.sizes, self.size

    def load(self):
        if not self.saved or self.saved[1] != self.size:
            return
        if self.rng.random() < 0.5:
            self.world.restart()
            self.world.load(self.folder)
            self.sizes, self.past, self.future = self.saved[0], [], []
        else:
            self.train()
            self.world.load(self.folder)
            self.note_change(self.saved[0])

    def resize(self):
        [before, *_] = on(self.world, "look()['weights'], step")
        try:
            self.world.resize(5 - self.size)
        except ValueError as refusal:
            assert "Nothing was changed" in str(refusal)
        else:
            self.own_is_exact = False
        self.past, self.future = [], []
        assert on(self.world, "look()['weights'], step") == [before] * self.size


def run(seed, main, events=9, metric=OWN_METRIC):
    """`main` runs a cell in the notebook."""
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    notebook, cells = random_setup(rng, kind, metric)
    main(notebook)
    with nbdist.World(2, device="cpu") as world, tempfile.TemporaryDirectory() as folder:
        for cell in cells:
            on(world, cell)
        history = History(world, rng, folder)
        moves = [
            "train",
            "train",
            "peek",
            "undo",
            "undo",
            "redo",
            "fault",
            "fault",
            "kill",
            "kill",
            "save",
            "load",
            "load",
        ]
        # The Trainer's arguments have noted the number of ranks.
        moves += ["resize"] * (kind != "trainer")
        try:
            for move in ["save", *rng.sample(moves, events), "train"]:
                history.log.append(move)
                getattr(history, move)()
            found = on(world, "look()")
        except Exception as error:
            raise AssertionError("\n".join([f"seed {seed}, {kind}", *history.log])) from error
    with nbdist.World(2, device="cpu") as twin:
        for cell in cells:
            on(twin, cell)
        for size, steps in groupby(history.sizes):
            twin.resize(size)
            on(twin, f"train({len(list(steps))})")
        expected = on(twin, "look()")
    for ours, theirs in zip(found, expected, strict=True):
        differing = [name for name in theirs if ours[name] != theirs[name] and (name != "own" or history.own_is_exact)]
        assert not differing, "\n".join([f"seed {seed}, {kind}: {differing}", *history.log])


if __name__ == "__main__":
    import types

    import torch._dynamo  # noqa: F401

    first = int(sys.argv[2]) if sys.argv[2:] else 0
    for number in range(first, first + int(sys.argv[1])):
        sys.modules["__main__"] = module = types.ModuleType("__main__")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run(
                number,
                lambda source, module=module: exec(source, vars(module)),
                metric=REAL_METRIC if number % 5 == 0 else OWN_METRIC,
            )
        print(f"seed {number} passed", flush=True)
