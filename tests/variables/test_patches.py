"""Patches, registrations and settings, made in ordinary cells of one kernel. Each case undoes its own."""

import os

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


CONFIG = """
import argparse, dataclasses, os, random, numpy as np, torch
LR, BETAS, TAGS = 0.1, (0.9, [0.99]), {"a"}
OPTS = {"wd": 0, "nested": {"depth": 1}, (1, 2): [3], "pid": os.getpid()}
LAYERS, WEIGHTS, ARGS, RNG = [8, 4], np.zeros(2), argparse.Namespace(epochs=1), random.Random(os.getpid())
@dataclasses.dataclass(frozen=True)
class Frozen:
    size: int = 1
class Settings:
    shared = 1
    def __init__(self): self.own = 1
SETTINGS, FROZEN, NET = Settings(), Frozen(), torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(NET.weight)
def configure(lr):
    global LR
    LR = lr
def scaled(x, by=1): return x * by
def _counter(count=0):
    def add(more=0):
        nonlocal count
        count += more
        return count
    return add
add = _counter()
"""


@pytest.fixture(scope="module")
def configured(notebook):
    (notebook.folder / "config.py").write_text(CONFIG)
    notebook.run("import config")
    return notebook


@pytest.mark.parametrize(
    ("change", "probe", "undo"),
    [
        (
            "for k, v in {'LR': 2, 'NEW': 3}.items(): setattr(config, k, v)",
            "config.LR, config.NEW",
            "vars(config).pop('NEW'); config.LR = 0.1",
        ),
        (
            "config.OPTS.update(wd=1, z=2, a=3)",
            "config.OPTS['wd'], list(config.OPTS)",
            "config.OPTS.update(wd=0); del config.OPTS['z'], config.OPTS['a']",
        ),
        ("alias = config.OPTS['nested']; alias.clear()", "config.OPTS['nested']", "alias['depth'] = 1"),
        ("config.OPTS[1, 2].append(4)", "config.OPTS[1, 2]", "config.OPTS[1, 2].pop()"),
        ("config.add(2)", "config.add()", "config.add(-2)"),
        ("config.configure(5)", "config.LR", "config.configure(0.1)"),
        (
            "config.LAYERS.sort(); config.TAGS.add('b')",
            "config.LAYERS, sorted(config.TAGS)",
            "config.LAYERS.reverse(); config.TAGS.remove('b')",
        ),
        ("config.BETAS[1][0] = 0.5", "config.BETAS", "config.BETAS[1][0] = 0.99"),
        ("config.WEIGHTS.fill(2)", "config.WEIGHTS", "config.WEIGHTS.fill(0)"),
        ("vars(config.ARGS).update(epochs=9)", "config.ARGS", "config.ARGS.epochs = 1"),
        (
            "s = config.SETTINGS; s.own = 2; type(s).shared = 3",
            "config.SETTINGS.own, config.Settings.shared",
            "s.own = type(s).shared = 1",
        ),
        ("object.__setattr__(config.FROZEN, 'size', 4)", "config.FROZEN", "vars(config.FROZEN)['size'] = 1"),
        ("nn.init.zeros_(config.NET.weight)", "config.NET.weight.item()", "nn.init.ones_(config.NET.weight)"),
        ("f = config.scaled; f.__defaults__ = (3,)", "config.scaled(2)", "f.__defaults__ = (1,)"),
        ("zoo.MODELS.update(more=abs)", "list(zoo.MODELS)", "zoo.MODELS.pop('more')"),
    ],
)
def test_the_ranks_follow_any_change_to_an_own_module(configured, change, probe, undo):
    before = agreed(configured, f"({probe})")
    configured.run(change)
    assert agreed(configured, f"({probe})") != before
    configured.run(undo)
    assert agreed(configured, f"({probe})") == before


def test_what_a_module_computed_on_a_rank_stays(configured):
    configured.run("config.OPTS.update(wd=7); config.RNG.random()")
    first, second = configured.ranks("config.OPTS['wd'], config.OPTS['pid'] == os.getpid(), config.RNG.random()")
    assert first[:2] == second[:2] == (7, True) and first[2] != second[2]


def test_a_module_that_was_imported_after_a_change_has_the_changed_value(configured):
    (configured.folder / "trainer.py").write_text("from config import LR as RATE\nSTEP = 2 * RATE")
    configured.run("config.LR = 4\nimport trainer")
    assert agreed(configured, "(trainer.RATE, trainer.STEP)") == "(4, 8)"


def test_changes_from_before_the_extension_and_across_a_reload(tmp_path):
    (source := tmp_path / "early.py").write_text(
        "LR, OTHER = 0.1, 1\nSIZE = 1\nOPTS = {'a': 1, 'b': [1]}\nHOOKS = list()"
    )
    with Kernel(tmp_path) as kernel:
        kernel.run("%load_ext autoreload\n%autoreload 2\nimport early")
        kernel.run(
            "early.LR = 2; vars(early).update(SIZE=3, NEW=4); early.OPTS['b'].append(5); early.HOOKS.append(lambda: 6)"
        )
        kernel.run("%load_ext nbdist")
        probe = "early.LR, early.SIZE, early.NEW, early.OPTS, [hook() for hook in early.HOOKS]"
        assert kernel.ranks(probe) == [(2, 3, 4, {"a": 1, "b": [1, 5]}, [6])] * 2

        source.write_text("LR = 0.2\nSIZE = 10\nOPTS = {}\nHOOKS = []")
        os.utime(source, (0, source.stat().st_mtime + 5))
        kernel.run("early.LR = 2")
        probe = "early.LR, early.SIZE, getattr(early, 'NEW', None), early.OPTS, early.HOOKS"
        assert kernel.ranks(probe) == [kernel.value(probe)] * 2
        assert kernel.value("early.LR, early.SIZE") == (2, 10)


def test_a_scripts_changes_to_its_own_module(tmp_path):
    (tmp_path / "options.py").write_text("VALUES = dict(lr=1)")
    script = """
        import options, nbdist
        options.VALUES.update(lr=2)
        print(list(nbdist.launch(lambda: options.VALUES["lr"], n=2)))
    """
    assert run_script(tmp_path, script).stdout == "[2, 2]\n"


def test_a_change_to_a_module_does_not_make_the_ranks_import_it(notebook):
    (notebook.folder / "heavy").mkdir()
    (notebook.folder / "heavy/__init__.py").write_text("from .sizes import SIZES")
    (notebook.folder / "heavy/sizes.py").write_text("SIZES, DEPTH = [1], 1")
    notebook.run("import heavy; heavy.SIZES.append(2); heavy.sizes.DEPTH = 3")
    assert notebook.ranks("'heavy' in __import__('sys').modules") == [False, False]
    assert notebook.ranks("from heavy.sizes import *; SIZES, DEPTH") == [([1, 2], 3)] * 2
