"""Code written for torchrun, run twice in a row and compared with one process."""

import re

import pytest
import torch
from support import on, sums_rightly

import nbdist

TUTORIAL = """
import argparse, datetime, os
import torch, torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=1.0)
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "12355"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    init_process_group("gloo", rank=rank, world_size=size, timeout=datetime.timedelta(seconds=60))
    total = torch.tensor(parser.parse_args().lr * (rank + 1))
    dist.all_reduce(total)
    destroy_process_group()
    print(total.item(), dist.is_initialized())

if __name__ == "__main__":
    main()
"""

SHARED = """
import copy
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 2)
    def forward(self, x):
        return self.down(self.up(x).tanh())

blank, X, Y = Net(), torch.rand(8, 4), torch.rand(8, 2)

def fit(model, X, Y):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X), Y).backward()
        optimizer.step()
    return model

reference = fit(copy.deepcopy(blank), X, Y)
"""


def assert_trained(main, models):
    for model in models:
        for got, wanted in zip(model.parameters(), main["reference.parameters()"], strict=True):
            torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("init_method", ["file", "env", "tcp"])
def test_a_pasted_tutorial_works_twice(make_world, init_method):
    world = make_world(2, init_method=init_method)
    for _ in range(2):
        assert world.execute(TUTORIAL).outputs[1].stdout == "3.0 False\n"
        assert sums_rightly(world)
        with pytest.raises(nbdist.Deadlock):
            on(world, "rank and dist.new_group()")
    listening = "import psutil; {c.laddr.ip for c in psutil.Process().net_connections() if c.status == 'LISTEN'}"
    assert on(world, listening) == [{"127.0.0.1"}] * 2
    with pytest.raises(nbdist.RankCrashed):
        on(world, "rank or os._exit(1); dist.barrier()")
    assert sums_rightly(world)


def test_a_script_runs_with_its_arguments_and_its_errors_count(world, tmp_path):
    (script := tmp_path / "train.py").write_text(TUTORIAL)
    for _ in range(2):
        assert world.execute(f"%run {script} --lr 0.5").outputs[0].stdout == "1.5 False\n"
    script.write_text("import torch.distributed as dist\nassert dist.get_rank(), 'in the script'\ndist.barrier()")
    with pytest.raises(nbdist.RankError, match=r'(?s)train.py", line 2.*in the script'):
        on(world, f"%run {script}\nwent_on = True")
    assert on(world, "'went_on' in globals()") == [False, False]


@pytest.mark.parametrize(
    ("call", "complaint"), [("'nccl'", "asks for nccl"), ("world_size=8", "8 ranks"), ("rank=0", "this is rank 1")]
)
def test_asking_for_another_group_is_a_clear_error(world, call, complaint):
    with pytest.raises(nbdist.RankError, match=complaint):
        on(world, f"dist.destroy_process_group(); dist.init_process_group({call})")
    assert sums_rightly(world)


def test_the_collective_timeout(make_world):
    world = make_world(2, collective_timeout=2)
    with pytest.raises(nbdist.RankError, match="Timed out waiting 2000ms"):
        on(world, "import time; rank and time.sleep(4); dist.barrier()")
    assert sums_rightly(world)


PARALLELISMS = {
    "ddp": "fit(DDP(net), X[rank::4], Y[rank::4])",
    "compiled": "fit(torch.compile(DDP(net)), X[rank::4], Y[rank::4])",
    "fsdp": """
        from torch.distributed.fsdp import fully_shard
        fully_shard(net.up); fit(fully_shard(net), X[rank::4], Y[rank::4])
    """,
    "2-d": """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(net, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fit(fully_shard(net, mesh=mesh["dp"]), X[rank // 2 :: 2], Y[rank // 2 :: 2])
    """,
}


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "kind", [*sorted(PARALLELISMS.keys() - {"compiled"}), pytest.param("compiled", marks=pytest.mark.long)]
)
def test_parallel_training_matches_one_process(main, make_world, kind):
    main(SHARED)
    size = 2 if kind == "compiled" else 4  # each rank runs a C++ compiler
    world = make_world(size)
    for _ in range(2):
        on(world, "net = copy.deepcopy(blank)")
        assert_trained(main, on(world, PARALLELISMS[kind].replace("::4", f"::{size}")))


def test_pipeline_parallel_matches_one_process(main, world):
    main(SHARED)
    source = """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        net = copy.deepcopy(blank)
        part = net.down if rank else nn.Sequential(net.up, nn.Tanh())
        schedule = Schedule1F1B(PipelineStage(part, rank, 2, device), 4, nn.functional.mse_loss)
        optimizer = torch.optim.SGD(part.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            schedule.step(target=Y) if rank else schedule.step(X)
            optimizer.step()
        part
    """
    for _ in range(2):
        assert_trained(main, [torch.nn.Sequential(*on(world, source))])


@pytest.mark.parametrize(
    "save", ["dcp.save(state, checkpoint_id=folder)", "saving = dcp.async_save(state, checkpoint_id=folder)"]
)
def test_a_sharded_checkpoint_loads_on_another_world(main, make_world, tmp_path, save):
    main(SHARED + "import torch.distributed.checkpoint as dcp\nfrom torch.distributed.fsdp import fully_shard")
    writer, reader = make_world(2), make_world(3)
    for attempt in range(2):
        main(f"folder = '{tmp_path}/{attempt}'")
        on(writer, f"state = fit(fully_shard(copy.deepcopy(blank)), X[rank::2], Y[rank::2]).state_dict(); {save}; None")
        on(writer, "'saving' in globals() and saving.result(); None")
        assert_trained(
            main, on(reader, "net = fully_shard(Net()); dcp.load(net.state_dict(), checkpoint_id=folder); net")
        )


def test_torch_save_finds_a_class_that_the_cell_never_names(main, world, tmp_path):
    main(SHARED + f"path = '{tmp_path}/model.pt'")
    for _ in range(2):
        on(world, "torch.save(reference, path)", ranks=0)
        assert_trained(main, [main["torch.load(path, weights_only=False)"]])
    with pytest.raises(nbdist.RankError, match="--push Net"):
        on(world, "torch.load(path, weights_only=False)", ranks=1)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_data_loader_workers_get_the_notebooks_dataset(main, world, method):
    main(
        """
import dataclasses
table, offset, __file__ = torch.arange(8) * 10, None, "/no/such/script.py"
@dataclasses.dataclass
class Batch:
    values: list
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return len(table)
    def __getitem__(self, i): return int(np.add(table[i].item(), offset))
def start(worker):
    global offset
    offset = rank
"""
    )
    source = f"""
        loader = torch.utils.data.DataLoader(Numbers(), 4, num_workers=2, multiprocessing_context="{method}",
                                             worker_init_fn=start, collate_fn=lambda items: Batch(items))
        __file__ and list(loader)
    """
    assert on(world, source)[1] == main["[Batch([1, 11, 21, 31]), Batch([41, 51, 61, 71])]"]


FRAMEWORKS = {
    "accelerate": """
        from accelerate import Accelerator
        accelerator, net = Accelerator(), copy.deepcopy(blank)
        loader = torch.utils.data.DataLoader(list(zip(X, Y)), 4)
        model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.5), loader)
        for x, y in [*loader] * 3:
            optimizer.zero_grad(); trip()
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
        accelerator.end_training()
        assert str(accelerator.device) == "cpu"
        model
    """,
    "lightning": """
        import lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                trip()
                self.log("error", error := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
                return error
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.5)
        module = Module(); module.net = copy.deepcopy(blank)
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, log_every_n_steps=1, enable_checkpointing=False)
        trainer.fit(module, torch.utils.data.DataLoader(list(zip(X, Y)), 4))
        module.net
    """,
    "fabric": """
        from lightning.fabric import Fabric
        fabric, net = Fabric(accelerator="cpu", devices=world_size, strategy="ddp"), copy.deepcopy(blank)
        fabric.launch()
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.5))
        for _ in range(3):
            optimizer.zero_grad(); trip()
            fabric.backward(nn.functional.mse_loss(model(X[rank::2]), Y[rank::2]))
            optimizer.step()
        net
    """,
}


def twice_around_a_fault(world, source):
    on(world, "def trip(): pass")
    first = on(world, source)
    on(world, "def trip(): assert rank == 0, 'tripped'")
    with pytest.raises(nbdist.RankError, match="rank 1 raised AssertionError: tripped") as caught:
        on(world, source)
    # If the first run was long enough for a snapshot of its own, that has shown a trainer's counters to move in step.
    assert re.search("All variables are intact|`trainer` was brought in step with rank 0", str(caught.value))
    on(world, "def trip(): pass")
    return first + on(world, source)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_frameworks_average_gradients(main, world, name, capsys):
    main(SHARED)
    assert_trained(main, twice_around_a_fault(world, FRAMEWORKS[name]))
    assert ("[rank 1] error: " in capsys.readouterr().out) == (name == "lightning")  # the chart, as text


def test_accelerate_takes_new_settings_in_a_later_cell(world):
    for precision in ("no", "bf16"):
        source = f"import accelerate; one = accelerate.Accelerator(mixed_precision='{precision}')"
        on(world, source)
        assert on(world, "one.mixed_precision, one.num_processes") == [(precision, 2)] * 2


def test_the_hugging_face_trainer_averages_gradients(main, make_world, tmp_path, capsys):
    main(
        f"""
import copy, transformers
config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
blank, tokens, folder = transformers.GPT2LMHeadModel(config), torch.randint(16, (8, 4)), "{tmp_path}"
def train(batch, *callbacks):
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=batch, num_train_epochs=3, optim="sgd", learning_rate=0.1, max_grad_norm=0,
        save_strategy="no", report_to=[], logging_steps=1, use_cpu=torch.cuda.is_available())
    data = [dict(input_ids=row, labels=row) for row in tokens]
    trainer = transformers.Trainer(copy.deepcopy(blank), arguments, train_dataset=data, callbacks=list(callbacks))
    assert trainer.train().global_step == 3
    return nn.ParameterList(trainer.model.parameters())
reference = train(8)
"""
    )
    source = "class Trip(transformers.TrainerCallback):\n  def on_step_begin(self, *_, **__): trip()\ntrain(4, Trip())"
    assert_trained(main, twice_around_a_fault(make_world(2), source))
    assert re.search(r"\[rank 1\] loss: [\d.]+; .*learning_rate", capsys.readouterr().out)
