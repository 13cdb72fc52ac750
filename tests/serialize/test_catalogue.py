"""The everyday objects of torch, NumPy, pandas and scikit-learn go to a rank, come home, and behave alike."""

import inspect

import pytest
import torch
from support import on

pytestmark = pytest.mark.filterwarnings("ignore")

# A module's arguments and inputs are guessed. What no guess fits is still compared by its text and its state.
TORCH = """
import inspect, torch
from torch import nn, optim
GUESSES = dict(
    p=1, dims=1, dim=1, start_dim=1, padding=1, kernel_size=1, groups=1, norm_type=2.0, unflattened_size=(2, 2), cutoffs=[1],
    n_classes=4, in_features=4, nhead=2, num_heads=2, d_model=4, embed_dim=4, output_size=2, upscale_factor=2, downscale_factor=2,
    mode="LSTM", encoder_layer=nn.TransformerEncoderLayer(4, 2, 8), decoder_layer=nn.TransformerDecoderLayer(4, 2, 8),
    module=nn.Linear(4, 4), lr_lambda=lambda epoch: 0.9, gamma=0.9, base_lr=0.01, max_lr=0.1, milestones=[2], num_layers=1,
)
def make(cls, **given):
    wanted = [one for one in inspect.signature(cls).parameters.values() if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD]
    given |= dict(output_size=2) if "Fractional" in cls.__name__ else {}
    arguments = {one.name: GUESSES.get(one.name, 4) for one in wanted} | given
    return cls(4, 4) if issubclass(cls, nn.RNNBase) and cls is not nn.RNNBase else cls(**arguments)
def forward(module):
    for shape in ([4] * n for n in (3, 4, 5, 2)):
        for count, kind in ((1, float), (2, float), (3, float), (1, int)):
            try:
                torch.manual_seed(0)
                return repr(module(*[torch.rand(shape) if kind is float else torch.randint(4, shape) for _ in range(count)]))
            except Exception:
                pass
def module_does(module):
    return forward(module), repr(module), repr(module.state_dict())
def trained(cls):
    weight, sparse = nn.Parameter(torch.ones(2, 2)), cls is optim.SparseAdam
    optimizer = (cls if issubclass(cls, optim.Optimizer) else optim.SGD)([weight], lr=0.1)
    steps = [optim.lr_scheduler.StepLR(optimizer, 1, 0.9) for _ in "ab"]
    extra = {"OneCycleLR": dict(total_steps=50), "SequentialLR": dict(schedulers=steps), "ChainedScheduler": dict(schedulers=steps)}
    plan = steps[0] if issubclass(cls, optim.Optimizer) else make(cls, optimizer=optimizer, **extra.get(cls.__name__, {}))
    training_does(parts := (weight, optimizer, plan, sparse))
    return parts
def training_does(parts):
    weight, optimizer, plan, sparse = parts
    def closure():
        optimizer.zero_grad()
        (loss := weight.square().sum()).backward()
        weight.grad = weight.grad.to_sparse(1) if sparse else weight.grad
        return loss
    for _ in range(2):
        optimizer.step(closure)
        plan.step(1.0) if type(plan).__name__ == "ReduceLROnPlateau" else plan.step()
    return weight.tolist(), optimizer.param_groups[0]["lr"]
"""
DATA = """
import datetime, importlib, numpy as np, pandas as pd, sklearn.pipeline
grid, labels = np.arange(24.0).reshape(8, 3) % 7, np.arange(8) % 2
def frame(): return pd.DataFrame({"n": range(4), "text": list("abab"), "when": pd.date_range("2020", periods=4, tz="UTC")})
def fitted(path): return getattr(importlib.import_module("sklearn." + path.split(".")[0]), path.split(".")[1])().fit(grid, labels)
def data_does(value):
    for verb in ("predict", "transform"):
        if type(value).__module__.startswith("sklearn") and hasattr(value, verb):
            return repr(getattr(value, verb)(grid))
    value = value.random(3) if hasattr(value, "random") else value.first() if "GroupBy" in type(value).__name__ else value
    return type(value).__name__, repr(value), repr(getattr(value, "dtypes", getattr(value, "dtype", None)))
"""
ESTIMATORS = """linear_model.LogisticRegression ensemble.RandomForestClassifier ensemble.HistGradientBoostingClassifier svm.SVC
tree.DecisionTreeClassifier neighbors.KNeighborsClassifier preprocessing.StandardScaler preprocessing.OneHotEncoder
decomposition.PCA cluster.KMeans"""
VALUES = [
    *("grid.T", "grid[::-2, 1:]", "np.broadcast_to(labels, (2, 8))", "np.ma.masked_less(grid, 2)", "np.matrix(grid)"),
    *("np.zeros(2, [('a', 'i2'), ('b', 'U3')])", "np.rec.array([(1, 2.5)])", "np.array([[1], 'a'], object)"),
    *("np.arange(3).astype('>i4')", "np.arange(3).astype('M8[D]')", "np.array(3)", "np.empty((0, 2))", "np.float16(2)"),
    *("np.random.default_rng(0)", "np.random.RandomState(0)", "np.polynomial.Polynomial([1, 2])"),
    *("frame()", "frame().astype({'text': 'category', 'n': 'Int64'})", "frame().set_index(['text', 'n'])"),
    *("frame().n.astype('Sparse[int]')", "frame().groupby('text')", "frame().iloc[1:]", "pd.cut(labels, 2)"),
    *("pd.period_range('2020', periods=2, freq='M')", "pd.Timestamp('2020')"),
    "sklearn.pipeline.make_pipeline(fitted('preprocessing.StandardScaler'), fitted('svm.SVC'))",
    *(f"fitted({path!r})" for path in ESTIMATORS.split()),
]


def _classes(module, base):
    found = inspect.getmembers(module, lambda one: inspect.isclass(one) and issubclass(one, base) and one is not base)
    return [f"{module.__name__}.{name}" for name, _ in found if not name.startswith("_")]


MODULES = [f"make({name})" for name in _classes(torch.nn, torch.nn.Module)]
TRAINING = [
    f"trained({name})"
    for name in _classes(torch.optim, torch.optim.Optimizer)
    + _classes(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
]


@pytest.mark.parametrize(
    ("setup", "sources", "does"),
    [(TORCH, MODULES, "module_does"), (TORCH, TRAINING, "training_does"), (DATA, VALUES, "data_does")],
    ids=["modules", "optimizers and schedulers", "data"],
)
def test_it_behaves_alike_on_a_rank_and_back_home(main, make_world, setup, sources, does):
    world, results = make_world(1), []
    main(setup)
    for source in sources:
        source += ".eval()" * ("SyncBatchNorm" in source)  # its training differs wherever there is a process group
        for name in ("value", "twin"):
            main(f"import numpy; numpy.random.seed(0); torch.manual_seed(0); {name} = {source}")
        there = on(world, f"{does}(value)")
        assert there == [main[does](main["twin"])], source
        assert main[does](world.pull("value")[0]) == main[does](main["twin"]), source
        results += there
    assert does != "module_does" or sum(output is not None for output, _, _ in results) > 0.8 * len(sources)
