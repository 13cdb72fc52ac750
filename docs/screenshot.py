"""Makes docs/view.png from a real JupyterLab: python docs/screenshot.py [Light|Dark] [RANKS] [FILE]"""

import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))

import lab  # noqa: E402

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


def main(theme: str = "Light", ranks: str = "4", file: str = str(DOCS / "view.png")) -> None:
    with tempfile.TemporaryDirectory() as folder, lab.running(Path(folder)) as page:
        page.create("view.ipynb", SETUP, CELL.format(ranks), "", "")
        page.set_theme(theme)
        page.run(0)
        page.run(1)
        page.start(3)  # moves the selection out of the picture
        page.output(1).locator(".nbd-chart").wait_for()
        page.cell(1).screenshot(path=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
