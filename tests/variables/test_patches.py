"""Patches, registrations and settings, made in ordinary cells of one kernel. Each case undoes its own."""

import pytest
from support import Kernel, run_script

PLUGIN = """
import pandas
@pandas.api.extensions.register_dataframe_accessor("plugged")
class Plugged:
    def __init__(self, frame): self.rows = len(frame)
"""
REGISTRY = """
MODELS, HOOKS, LIMIT = {"built in": len}, [], 1
def register(name): return lambda made: MODELS.setdefault(name, made)
@__import__("functools").singledispatch
def describe(value): return "anything"
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(folder := tmp_path_factory.mktemp("patches")) as kernel:
        (folder / "plugin.py").write_text(PLUGIN)
        (folder / "zoo.py").write_text(REGISTRY)
        kernel.run(
            "import builtins, logging, math, os, warnings, numpy as np, torch, torch._dynamo, zoo\nfrom torch import nn"
        )
        kernel.run("nn.Tanh.early = 'before the extension'\n%load_ext nbdist")
        kernel.run("def tried(probe):\n  try: return probe()\n  except Exception as error: return type(error).__name__")
        yield kernel


def agreed(notebook, probe):
    here = notebook.value(probe := f"repr(tried(lambda: {probe}))")
    assert notebook.ranks(probe) == [here] * 2
    return here


RELU = "nn.ReLU()(torch.tensor(-2.0))"
BACKENDS = "[tried(lambda: eval('torch.backends.' + name)) for name in ('cudnn.allow_tf32', 'cudnn.conv.fp32_precision', 'cudnn.rnn.fp32_precision', 'cuda.matmul.allow_tf32', 'cuda.matmul.fp32_precision', 'mkldnn.enabled')]"


@pytest.mark.parametrize(
    ("change", "probe", "undo"),
    [
        (
            "old = nn.ReLU.forward; k = 3\ndef mine(self, x): return old(self, x) + k\nnn.ReLU.forward = mine",
            RELU,
            "nn.ReLU.forward = old",
        ),
        (
            "old = nn.ReLU.forward\ndef patch(): nn.ReLU.forward = lambda self, x: x\npatch()",
            RELU,
            "setattr(nn.ReLU, 'forward', old)",
        ),
        (
            "for cls in (nn.ReLU, nn.GELU): setattr(cls, 'size', property(lambda self: 4))",
            "nn.ReLU().size, nn.GELU().size",
            "del nn.ReLU.size, nn.GELU.size",
        ),
        ("old = math.sqrt; math.sqrt = lambda x: old(x) + 1", "math.sqrt(4)", "math.sqrt = old"),
        ("torch.Tensor.twice = lambda self: self * 2", "torch.ones(1).twice()", "del torch.Tensor.twice"),
        ("old = nn.ReLU.extra_repr; del nn.ReLU.extra_repr", "nn.ReLU(True)", "nn.ReLU.extra_repr = old"),
        (
            "zoo.LIMIT += 4; zoo.MODELS['built in'] = abs",
            "zoo.LIMIT, zoo.MODELS['built in']",
            "zoo.LIMIT = 1; zoo.MODELS['built in'] = len",
        ),
        (
            "from zoo import register\n@register('net')\nclass Net: size = 5",
            "zoo.MODELS['net'].size",
            "del zoo.MODELS['net']",
        ),
        ("zoo.HOOKS.append(lambda: 6)", "[hook() for hook in zoo.HOOKS]", "zoo.HOOKS.clear()"),
        ("h = nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1)", RELU, "h.remove()"),
        (
            "torch.backends.cudnn.allow_tf32 = False; torch.backends.mkldnn.enabled = False",
            BACKENDS,
            "torch.backends.cudnn.allow_tf32 = torch.backends.mkldnn.enabled = True",
        ),
        ("torch.backends.cuda.matmul.allow_tf32 = True", BACKENDS, "torch.backends.cuda.matmul.allow_tf32 = False"),
        (
            "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
            BACKENDS,
            "torch.backends.cudnn.conv.fp32_precision = 'tf32'",
        ),
        (
            "torch.backends.cuda.enable_flash_sdp(False)",
            "torch.backends.cuda.flash_sdp_enabled()",
            "torch.backends.cuda.enable_flash_sdp(True)",
        ),
        (
            "torch.set_grad_enabled(False); torch.autograd.set_detect_anomaly(True)",
            "torch.is_grad_enabled(), torch.is_anomaly_enabled()",
            "torch.set_grad_enabled(True); torch.autograd.set_detect_anomaly(False)",
        ),
        (
            "from torch._dynamo import config; patch = config.patch(recompile_limit=77); patch.__enter__()",
            "torch._dynamo.config.recompile_limit",
            "patch.__exit__(None, None, None)",
        ),
        (
            "torch.set_printoptions(precision=1); np.set_printoptions(precision=2)",
            "torch.tensor([1 / 3]), np.array([1 / 3])",
            "torch.set_printoptions(precision=4); np.set_printoptions(precision=8)",
        ),
        ("np.seterr(divide='raise')", "np.ones(1) / 0", "np.seterr(divide='ignore')"),
        (
            "class Mine(UserWarning): pass\nwarnings.filterwarnings('error', category=Mine)",
            "warnings.warn('x', Mine)",
            "warnings.filters.pop(0); warnings.simplefilter('ignore', Mine)",
        ),
        (
            "logging.getLogger('mine').setLevel(5)",
            "logging.getLogger('mine').level",
            "logging.getLogger('mine').setLevel(0)",
        ),
    ],
)
def test_the_ranks_follow_a_change_and_its_undoing(notebook, change, probe, undo):
    probe = f"({probe})"
    notebook.run(change)
    changed = agreed(notebook, probe)
    notebook.run(undo)
    assert agreed(notebook, probe) != changed


@pytest.mark.parametrize(
    ("change", "probe", "expected"),
    [
        (
            "@zoo.describe.register\ndef _(value: int): return 'whole'",
            "zoo.describe(1) + zoo.describe('')",
            "'wholeanything'",
        ),
        ("", "nn.Tanh.early", "'before the extension'"),
        ("import plugin, pandas as pd", "pd.DataFrame([1, 2]).plugged.rows", "2"),
        (
            "import pandas as pd\n@pd.api.extensions.register_series_accessor('mine')\nclass A:\n  def __init__(self, s): self.n = len(s)",
            "pd.Series([1]).mine.n",
            "1",
        ),
        ("import pandas as pd; pd.set_option('display.max_rows', 7)", "pd.get_option('display.max_rows')", "7"),
        (
            "import matplotlib.pyplot as plt; plt.style.use('ggplot'); plt.rcParams['lines.linewidth'] = 9",
            "plt.rcParams['lines.linewidth'], plt.rcParams['axes.grid']",
            "(9.0, True)",
        ),
        (
            "@torch.library.custom_op('mine::f', mutates_args=())\ndef f(x: torch.Tensor) -> torch.Tensor: return x + 1",
            "torch.ops.mine.f(torch.ones(1)).item()",
            "2.0",
        ),
    ],
)
def test_the_ranks_have_what_the_notebook_registered(notebook, change, probe, expected):
    notebook.run(change or "pass")
    assert agreed(notebook, f"({probe})") == expected
    notebook.run("%distributed restart")
    assert agreed(notebook, f"({probe})") == expected


def test_a_patch_follows_its_globals_and_the_ranks_keep_their_own(notebook):
    notebook.run(
        "%%distributed\nzoo.LIMIT = 50; torch.set_printoptions(linewidth=33); warnings.filterwarnings('error', 'own')"
    )
    notebook.run(
        "k = 1; zoo.get = lambda: k; torch.set_printoptions(edgeitems=2); warnings.filterwarnings('ignore', 'theirs')\ndef never(): zoo.LIMIT = 0"
    )
    assert notebook.ranks("zoo.get()") == [1, 1]
    notebook.run("k = 2")
    probe = "zoo.get(), zoo.LIMIT, torch._tensor_str.PRINT_OPTS.linewidth, tried(lambda: warnings.warn('own'))"
    assert notebook.ranks(probe) == [(2, 50, 33, "UserWarning")] * 2


def test_a_patch_that_cannot_travel_gets_one_note_and_fails_no_cell(notebook):
    notebook.run("import threading; zoo.guard = threading.Lock()")
    first, second = (notebook.run("%%distributed\n1").text for _ in range(2))
    assert "`zoo.guard` is not changed on the ranks" in first and "--everywhere" in first and "guard" not in second
    notebook.run("del zoo.guard")


def test_logging_shows_under_each_rank(notebook):
    notebook.run("logging.basicConfig(level=logging.INFO, format='<%(message)s>', force=True)")
    assert "[rank 1] <from 1>" in notebook.run("%%distributed\nlogging.info(f'from {rank}')").text
    notebook.run("logging.basicConfig(level=logging.INFO, filename='log', format='%(message)s', force=True)")
    assert notebook.run("%%distributed\nlogging.info(f'to {rank}')").text == ""
    assert sorted((notebook.folder / "log").read_text().split("\n")) == ["", "to 0", "to 1"]


def test_a_scripts_patches_and_strict_warnings(tmp_path):
    script = """
        import warnings, nbdist, torch
        torch.nn.ReLU.forward = lambda self, x: x * 3
        sparse = torch.eye(2).to_sparse_csr()
        warnings.simplefilter("error")
        print(list(nbdist.launch(lambda: (torch.nn.ReLU()(2), sparse)[0], n=2)))
    """
    assert run_script(tmp_path, script).stdout == "[6, 6]\n"
