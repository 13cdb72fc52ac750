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


ARCHITECTURES = """
import torch, transformers
def make(kind, **sizes):
    sizes = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, vocab_size=9) | sizes
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
def recorded(models):
    outputs = [m(torch.tensor([[1, 2]]), output_hidden_states=True, output_attentions=True) for m in models]
    return [[round(t.abs().sum().item(), 3) for t in (*o.hidden_states, *o.attentions)] for o in outputs]
"""


def test_models_record_their_hidden_states_wherever_they_land(notebook, tmp_path):
    notebook.run(ARCHITECTURES)
    notebook.run("nets = [make('llama', intermediate_size=8), make('bert', intermediate_size=8), make('gpt2')]")
    notebook.run("recorded(nets[:1])")  # which installs hooks in one of them
    on_ranks = notebook.ranks("recorded(nets)")
    expected = notebook.value("recorded(nets)")
    assert on_ranks == [expected] * 2 and [len(values) for values in expected] == [5] * 3

    theirs = notebook.ranks(
        "import copy; torch.manual_seed(0); own = [make('gpt_neox', intermediate_size=8, hidden_size=16)]; recorded(copy.deepcopy(own))",
        "--pull home=own",
    )
    assert notebook.value("recorded(home)") == theirs[0]
    for line in (f"save {tmp_path}/saved", "restart", f"load {tmp_path}/saved"):
        notebook.run(f"%distributed {line}")
    assert notebook.ranks("recorded(own)") == theirs


@pytest.mark.parametrize("called_at_home", [False, True])
def test_a_call_with_padding_is_no_change_to_a_tokenizer(notebook, called_at_home):
    notebook.run("""
        from tokenizers import Tokenizer, models
        backend = Tokenizer(models.WordLevel({"a": 0, "[PAD]": 1}, "a"))
        words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    """)
    if called_at_home:
        notebook.run("words(['a'], padding='max_length', max_length=5)")
    notebook.run("%%distributed\nwords(['a', 'a'], padding=True, truncation=True, max_length=3)")
    assert "ranks" not in notebook.run("words.add_tokens(['new'])").text
    assert notebook.ranks("words('new').input_ids") == [[2]] * 2
