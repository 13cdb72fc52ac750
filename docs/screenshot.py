"""Makes the manual's pictures in a real JupyterLab: python docs/screenshot.py [Light|Dark] [RANKS] [FOLDER]"""

import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))

import lab  # noqa: E402

lab.expect.set_options(timeout=300_000)  # many ranks may share few cores

SETUP = """
    %load_ext nbdist
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    from tqdm.notebook import trange

    X, y = map(torch.tensor, load_digits(return_X_y=True))
    X = X.float() / 16

    def train_step(model, optimizer):
        batch = torch.randint(len(X) // world_size, (48,)) * world_size + rank
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(scores := model(X[batch]), y[batch])).backward()
        optimizer.step()
        return dict(loss=loss, accuracy=(scores.argmax(1) == y[batch]).float().mean())
"""
CELL = """
    %%distributed -n {} --pull model
    model = DDP(nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    print("Training on", world_size, "ranks")
    for step in trange(100):
        nbdist.report(step=step, **train_step(model, optimizer))
"""
SHARD = """
    %%distributed
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh, parallel

    mesh = init_device_mesh("cpu", (world_size // 2, 2), mesh_dim_names=("dp", "tp"))
    parts = lambda: dict(norm=nn.LayerNorm(64), up=nn.Linear(64, 256), down=nn.Linear(256, 64))
    model = nn.ModuleDict(dict(layers=nn.ModuleList(nn.ModuleDict(parts()) for _ in range(32))))
    for layer in model.layers:
        plan = dict(up=parallel.ColwiseParallel(), down=parallel.RowwiseParallel())
        fully_shard([*parallel.parallelize_module(layer, mesh["tp"], plan).values()], mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for one in model.parameters():
        one.grad = torch.zeros_like(one)
    optimizer.step()
"""
SHOW = "%distributed show model.layers[0].down.weight\n%distributed show model"


def main(theme: str = "Light", ranks: str = "4", target: str = str(DOCS)) -> None:
    with tempfile.TemporaryDirectory() as folder, lab.running(Path(folder)) as page:
        page.create("view.ipynb", SETUP, CELL.format(ranks), SHARD, SHOW, "")
        page.set_theme(theme)
        for index in range(4):
            page.run(index)
        page.start(4)  # moves the selection out of the pictures
        page.output(1).locator(".nbd-chart").first.wait_for()
        page.cell(1).screenshot(path=f"{target}/view.png")
        page.cell(3).screenshot(path=f"{target}/show.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
