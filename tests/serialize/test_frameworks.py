"""Objects that noted, when they were made in the notebook, that it is the only process."""

import pytest
from support import Kernel

MODEL = """
import torch, transformers
class Net(torch.nn.Module):
    def __init__(self): super().__init__(); self.line = torch.nn.Linear(1, 1)
    def forward(self, x, labels=None): return {"loss": self.line(x).square().mean(), "logits": self.line(x)}
model, rows = Net(), [{"x": torch.tensor([float(i)]), "labels": torch.zeros(1)} for i in range(16)]
args = transformers.TrainingArguments("out", use_cpu=True, bf16=True, report_to=[], max_steps=1, save_strategy="no")
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("frameworks")) as kernel:
        kernel.run(f"{MODEL}\n%load_ext nbdist")
        yield kernel


def test_arguments_work_as_if_made_on_the_ranks_and_the_model_comes_home_plain(notebook):
    source = "made = transformers.Trainer(model, args, train_dataset=rows); made.train()\n"
    source += "args.process_index, args.world_size, len(made.predict(rows).predictions)"
    assert notebook.ranks(source, "--pull model,home=args") == [(0, 2, 16), (1, 2, 16)]
    assert notebook.value(
        "type(model) is Net, 'forward' in vars(model), str(model(torch.ones(1))['logits'].dtype)"
    ) == (True, False, "torch.float32")
    assert notebook.value("home.world_size") == 1


@pytest.mark.parametrize(
    "line",
    [
        "it = transformers.Trainer(model, args)",
        "it = __import__('accelerate').Accelerator(mixed_precision='bf16', cpu=True)",
        "it = {'loader': __import__('accelerate').data_loader.prepare_data_loader(torch.utils.data.DataLoader(rows))}",
        "it = __import__('lightning').Trainer(logger=False)",
        "it = __import__('lightning').Fabric()",
    ],
)
def test_a_trainer_is_refused_with_the_line_to_move(notebook, line):
    notebook.run(line)
    error = notebook.fail("%%distributed\nit").traceback
    assert "TransferError" in error and f"Move this line into the cell:\n  {line}" in error, error


def test_a_model_that_is_registered_by_a_call_is_found_on_the_ranks(notebook):
    notebook.run("""
        class Config(transformers.PretrainedConfig): model_type = "mine"
        class Mine(transformers.PreTrainedModel): config_class = Config
        transformers.AutoConfig.register("mine", Config); transformers.AutoModel.register(Config, Mine)
    """)
    assert (
        notebook.ranks("type(transformers.AutoModel.from_config(transformers.AutoConfig.for_model('mine'))).__name__")
        == ["Mine"] * 2
    )
