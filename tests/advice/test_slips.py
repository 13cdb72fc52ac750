"""Each slip gets its note, once, and right programs get none."""

import re
from textwrap import dedent

import pytest

SETUP = """
import os, time, numpy as np, torch.distributed.checkpoint as dcp
from pathlib import Path
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset, random_split

X = torch.arange(256.0).reshape(64, 4).sin()
data = TensorDataset(X, X.sum(1, keepdim=True))
mesh = init_device_mesh("cpu", (world_size,))
hybrid = init_device_mesh("cpu", (world_size, 1), mesh_dim_names=("replicas", "shards"))

def net(width=8, dropout=0.0):
    return nn.Sequential(nn.Linear(4, width), nn.Dropout(dropout), nn.Linear(width, 1))

def split(model, **layouts):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(**layouts), "2": RowwiseParallel()})

def divided(dataset=data, **options):
    return DataLoader(dataset, 8, sampler=DistributedSampler(dataset, **options))

def fit(model, loader, lr=0.01, epochs=2, sets_epoch=True, before_step=lambda: 0, after_epoch=lambda: 0, scale=1):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for epoch in range(epochs):
        if sets_epoch and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            loss = scale * (model(x) - y[:1]).square().mean()
            loss.backward()
            before_step()
            optimizer.step()
        after_epoch()

def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= world_size

def evaluate(model, loader):
    for x, y in loader:
        with torch.no_grad():
            model(x)
"""
WHOLE = "DataLoader(data, 8)"
SAME = "Ranks 0-1 give `model` the same batches"
LOOSE = "Ranks 0-1 each train their own copy of `model`"
SHARDS = "`model.pt` has only one rank's shards"
SLIPS = {
    "no sampler": (f"model = DDP(net()); fit(model, {WHOLE})", SAME),
    "no sampler, with dropout": (f"model = DDP(net(dropout=0.5)); fit(model, {WHOLE})", SAME),
    "no sampler under FSDP2": (f"model = fully_shard(net(), mesh=mesh); fit(model, {WHOLE})", SAME),
    "one seed": ("torch.manual_seed(0); model = DDP(net()); fit(model, DataLoader(data, 8, shuffle=True))", SAME),
    "a loader that Accelerate has not prepared": (
        f"from accelerate import Accelerator\nmodel = Accelerator().prepare(net()); fit(model, {WHOLE})",
        SAME,
    ),
    "keywords": (
        """
        model = DDP(nn.Linear(4, 1)); optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(input=X).mean().backward(); optimizer.step()
        """,
        SAME,
    ),
    "no set_epoch": ("fit(DDP(net()), divided(), sets_epoch=False, epochs=3)", "`for x, y in loader:`: The Distr"),
    "an unseeded split": ("fit(DDP(net()), divided(random_split(data, [48, 16])[0]))", "divides differs between"),
    "an unseeded shuffle": (
        """
        class Rows(Dataset):
            def __init__(self): self.rows = np.random.permutation(64)
            def __len__(self): return 64
            def __getitem__(self, index): return data[self.rows[index]]
        fit(DDP(net()), divided(Rows()))
        """,
        "divides differs between",
    ),
    "a sampler seeded by rank": ("fit(DDP(net()), divided(seed=rank))", "`seed` differs between"),
    "no wrapper": ("model = net(); fit(model, divided())", LOOSE),
    "no edit at all": (f"torch.manual_seed(0); model = net(); fit(model, {WHOLE})", LOOSE),
    "no wrapper, with a logged mean": (
        "model = net(); fit(model, divided(), before_step=lambda: average([torch.ones(1)]))",
        LOOSE,
    ),
    "the wrapper is passed by": ("model = DDP(net()); fit(model.module, divided())", "`0.weight` is the first that"),
    "rates that differ": ("fit(DDP(net()), divided(), lr=0.01 + rank / 100)", "have drifted apart"),
    "averaged from different starts": (
        "model = net(); fit(model, divided(), before_step=lambda: average(p.grad for p in model.parameters()))",
        "They differed before this cell's first step",
    ),
    "hybrid sharding from different starts": (
        "fit(fully_shard(net(), mesh=hybrid), divided())",
        "`0.weight` is the first that differs, between rank 0 and rank 1. They differed before",
    ),
    "torch.save": ("torch.save(net().state_dict(), 'model.pt')", "Several ranks write `model.pt`"),
    "open": ("for n in 'ab':\n    open(f'{n}.txt', 'w').close()", "Line 3, `open(f'{n}.txt', 'w').close()`: Several"),
    "a library": ("np.save('array', X.numpy())", "Several ranks write `array.npy`"),
    "shards on rank 0": (
        "state = fully_shard(net(), mesh=mesh).state_dict()\nif rank == 0: torch.save({'model': state}, 'model.pt')",
        SHARDS,
    ),
    "shards over each other": ("torch.save(split(net()).state_dict(), 'model.pt')", SHARDS),
    "tensor parallel": ("fit(split(net()), divided())", "Ranks 0-1 are one tensor-parallel group"),
}
RIGHT = {
    "DDP": "fit(DDP(net(dropout=0.1)), divided())",
    "FSDP2": "fit(fully_shard(net(), mesh=mesh), divided())",
    "hybrid sharding": "torch.manual_seed(0); fit(fully_shard(net(), mesh=hybrid), divided())",
    "ZeRO": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(net())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        for _ in range(6):
            optimizer.zero_grad(); model(X + rank).mean().backward(); optimizer.step()
    """,
    "seeds that differ": "torch.manual_seed(rank); fit(DDP(net()), DataLoader(data, 8, shuffle=True))",
    "one input, other targets": "fit(DDP(net()), DataLoader(TensorDataset(X, X[:, :1] + rank), 8))",
    "no shuffling": "fit(DDP(net()), divided(shuffle=False), sets_epoch=False)",
    "a seeded split": "fit(DDP(net()), divided(random_split(data, [48, 16], torch.Generator().manual_seed(0))[0]))",
    "evaluation": f"""
        model = DDP(net())
        held_out = divided()
        fit(model, divided(), epochs=3, after_epoch=lambda: (evaluate(model, held_out), evaluate(model, {WHOLE})))
    """,
    "two trainings of one epoch": "loader = divided()\nfor model in [DDP(net()), DDP(net())]: fit(model, loader, epochs=1)",
    "averaged by hand": """
        torch.manual_seed(0); model = net()
        fit(model, divided(), before_step=lambda: average(p.grad for p in model.parameters()))
    """,
    "federated": "model = net(); fit(model, divided(), after_epoch=lambda: average(p.data for p in model.parameters()))",
    "a sweep of rates": f"fit(net(), {WHOLE}, lr=0.01 + rank / 100)",
    "a sweep of widths": f"fit(net(8 + rank), {WHOLE})",
    "a sweep of dropout": f"fit(net(dropout=rank / 10), {WHOLE})",
    "a sweep of losses": f"torch.manual_seed(0); fit(net(), {WHOLE}, scale=1 + rank)",
    "a sweep of schedules": """
        model = net(); optimizer = torch.optim.SGD(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 - rank / 10)
        for _ in range(6):
            model(X).mean().backward(); optimizer.step(); schedule.step()
    """,
    "an ensemble": "torch.manual_seed(rank); fit(net(), DataLoader(data, 8, shuffle=True))",
    "one rank trains": f"if rank == 0: fit(net(), {WHOLE})",
    "tensor parallel": f"fit(split(net()), {WHOLE})",
    "sequence parallel": "fit(split(net(), input_layouts=Shard(0)), divided())",
    "a pipeline": """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        layer = nn.Linear(4, 4)
        schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, device), 2, loss_fn=nn.functional.mse_loss)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(6):
            optimizer.zero_grad()
            schedule.step(target=X) if rank else schedule.step(X)
            optimizer.step()
    """,
    "files": """
        with open("all.log", "a") as log: print(rank, file=log)
        open(os.devnull, "w").close()
        Path(f"own-{rank}.txt").write_text("")
        if rank == 0: torch.save(X, "once.pt")
    """,
    "a file for each rank's shards": "torch.save(split(net()).state_dict(), f'shard-{rank}.pt')",
    "a distributed checkpoint": "dcp.save(fully_shard(net(), mesh=mesh).state_dict(), checkpoint_id='checkpoint')",
    "Accelerate": f"""
        from accelerate import Accelerator
        fit(*Accelerator().prepare(net(), {WHOLE}))
    """,
    "the Trainer": """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=4, n_embd=8, n_layer=1, n_head=1))
        rows = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(64)]
        arguments = TrainingArguments("out", num_train_epochs=2, use_cpu=True, save_strategy="epoch", report_to=[])
        Trainer(model, arguments, train_dataset=rows).train()
    """,
    "Lightning": """
        import lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch): return self.net(batch[0]).square().mean()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        module = Module(); module.net = net()
        lightning.Trainer(max_epochs=2, accelerator="cpu").fit(module, DataLoader(data, 8, shuffle=True))
    """,
}
ADVICE = re.compile(r"(?im)^(?:.*line \d+[^`\n]*`.*`: |.*nothing keeps them in step).*")


@pytest.fixture
def ranks(kernel):
    kernel.run(f"%%distributed -n 2{SETUP}")
    return kernel


def advice(kernel, cell, options=""):
    return ADVICE.findall(kernel.run(f"%%distributed {options}\n{dedent(cell).strip()}").text)


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_named_once(ranks, name):
    cell, words = SLIPS[name]
    [note] = advice(ranks, cell)
    assert words in note
    assert advice(ranks, cell) == []


def test_right_programs_get_no_note(ranks):
    noted = {name: advice(ranks, f"torch.seed()\n{dedent(cell)}") for name, cell in RIGHT.items()}
    assert {name: notes for name, notes in noted.items() if notes} == {}


def test_advice_changes_nothing_and_can_be_turned_off(ranks):
    cell = f"torch.manual_seed(0); model = DDP(net(dropout=0.5)); fit(model, {WHOLE})"
    result = "[p.tolist() for p in model.parameters()], torch.rand(1).item()"
    assert advice(ranks, cell, "--advice off") == []
    unobserved = ranks.ranks(result)
    assert len(advice(ranks, cell, "--advice on")) == 1
    assert ranks.ranks(result) == unobserved


def test_notes_come_early_in_a_long_run(ranks):
    cell = """
        model = fully_shard(net(), mesh=mesh)
        state = model.state_dict()
        if rank == 0: torch.save(state, "model.pt")
        fit(model, DataLoader(data, 8), epochs=10**6)
    """
    running = ranks.run(f"%%distributed --background\n{dedent(cell)}")
    ranks.wait(lambda: SAME in running.text and SHARDS in running.text)
    ranks.run("%distributed interrupt")
    running = ranks.run("%%distributed --background\nmodel = net(); fit(model, divided(), epochs=10**6)")
    ranks.wait(lambda: LOOSE in running.text)


def test_a_map_trains_a_model_for_each_item_on_purpose(ranks):
    ranks.run("""
        import nbdist
        def train(_):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(100):
                model(torch.randn(4)).sum().backward(); optimizer.step()
    """)
    assert not ADVICE.search(ranks.run("nbdist.map(train, range(8))").text)


@pytest.mark.parametrize("magic", ["", "%%distributed\n"], ids=["in the notebook", "on the ranks"])
def test_a_class_that_is_defined_again_gets_the_lines_that_carry_the_weights_over(ranks, magic):
    definition = magic + "class Net(nn.Linear):\n    def forward(self, x): return {} * super().forward(x)"
    build = "%%distributed\nmodel = DDP(Net(4, 1)); optimizer = torch.optim.Adam(model.parameters())"
    ranks.run(definition.format(1))
    ranks.run(build)
    assert "old code" not in ranks.run(definition.format(1)).text
    ranks.run(build)
    [before, _] = ranks.ranks("model(X + rank).sum().backward(); optimizer.step(); model(X[0]).item()")

    note = ranks.run(definition.format(2)).text
    assert "The old code of `Net` stays in the ranks' trained `model`" in note
    assert "old code" not in ranks.run(definition.format(2)).text
    save, load = re.findall("`(%distributed .*?)`", note)
    for cell in (save, build, load):
        ranks.run(cell)
    assert ranks.ranks("model(X[0]).item(), len(optimizer.state)") == [(2 * before, 2)] * 2


def test_a_compiled_model_is_judged_by_its_loaders_batches(ranks):
    ranks.run("%%distributed\ndef compiled(model): return torch.compile(model, backend='eager')")
    assert advice(ranks, "fit(compiled(DDP(net())), divided())") == []
    assert advice(ranks, f"torch.manual_seed(0); fit(compiled(net(dropout=rank / 10)), {WHOLE})") == []
    [note] = advice(ranks, f"fit(compiled(DDP(net())), {WHOLE})")
    assert "the same batches" in note
