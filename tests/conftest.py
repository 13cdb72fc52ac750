import gc
import os
import sys
import types

import pytest
import torch
import torch._dynamo  # so that the supervisor imports it once, for all worlds
from support import Kernel

import nbdist
from nbdist._session import shared


def pytest_collection_modifyitems(items):
    if not torch.cuda.device_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="module", autouse=True)
def _freeze_libraries():
    """Otherwise each full garbage collection would go through all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


class Main:
    """Stands where a script's or a notebook's `__main__` would."""

    def __init__(self, module):
        self.variables = vars(module)

    def __call__(self, source):
        exec(source, self.variables)

    def __getitem__(self, expression):
        return eval(expression, self.variables)


@pytest.fixture
def main(monkeypatch):
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    run = Main(module)
    run("import numpy as np, torch\nfrom torch import nn\nfrom torch.nn.parallel import DistributedDataParallel as DDP")
    return run


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request):
    """As world options. The worlds of a test that uses this get them. NCCL ranks share GPUs where there are too few."""
    return {"device": "cuda" if request.param == "nccl" else "cpu", "backend": request.param}


@pytest.fixture
def make_world(main, request):
    made = []
    usual = request.getfixturevalue("backend") if "backend" in request.fixturenames else {"device": "cpu"}

    def make(n=2, **options):
        made.append(nbdist.World(n, **usual | options))
        return made[-1]

    yield make
    for world in made + shared.all_open():
        world.close()


@pytest.fixture
def world(make_world):
    return make_world(2)


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.run("import torch._dynamo\n%load_ext nbdist")
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """A real ipykernel with the extension loaded, no world, and few variables."""
    # `%reset` collects garbage, which would take half a second if the libraries' objects were not frozen.
    shared_kernel.run("%reset -f\n__import__('gc').freeze()\nimport torch\nfrom torch import nn\ntorch.seed();")
    yield shared_kernel
    shared_kernel.run(
        "%distributed auto off\n%reset -f\n__import__('nbdist._session.everywhere', fromlist='*').cells.clear()\n%distributed stop --all\n%config Distributed.view = 'auto'\n%config Distributed.show = 'all'"
    )


@pytest.fixture
def new_kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        yield kernel


@pytest.fixture
def gate(tmp_path):
    """A named pipe. A rank that reads it waits until the test writes to it."""
    os.mkfifo(path := tmp_path / "gate")
    return path
