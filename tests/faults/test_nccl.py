"""What only NCCL does. These need a GPU here, and `test_stand_in.py` runs them without one."""

import pytest
from support import fails, on, sums_rightly
from training import run

import nbdist

pytestmark = pytest.mark.gpu


@pytest.fixture
def backend():
    return {"device": "cuda", "backend": "nccl"}


def pids(world):
    return [status.pid for status in world.status()]


def test_a_first_use_that_a_peer_never_makes_costs_nothing(world, backend):
    before = pids(world)
    for call, name in [
        ("dist.all_reduce(t); t.tolist()", "all_reduce"),
        ("dist.recv(t, 1)", "recv"),
        ("dist.gather(t, [t.clone(), t.clone()])", "gather"),
        ("dist.all_to_all_single(t, t.clone())", "all_to_all"),
        ("dist.batch_isend_irecv([dist.P2POp(dist.isend, t, 1), dist.P2POp(dist.irecv, t.clone(), 1)])", "send"),
    ]:
        error = fails(world, nbdist.RankError, f"rank and typo\n{call}")
        assert f"That stopped rank 0, waiting in {name}." in str(error)
    assert pids(world) == before


def test_first_uses_that_match_go_through(make_world, backend):
    source = """
        own, got = torch.full([3], float(rank), device=device), torch.zeros(3, device=device)
        ring = [dist.P2POp(dist.isend, own, (rank + 1) % 3), dist.P2POp(dist.irecv, got, (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(ring): work.wait()
        neighbour = got[0].item()
        dist.scatter(got, [own + 1, own + 2, own + 3] if rank == 1 else None, 1); scattered = got[0].item()
        dist.all_to_all_single(got, own)
        neighbour, scattered, got.tolist()
    """
    assert on(make_world(3), source) == [((rank - 1) % 3, rank + 2, [0, 1, 2]) for rank in range(3)]


def test_a_link_that_is_in_use_waits_on_the_gpu_and_names_its_line(world, backend):
    on(world, "x = torch.ones(1, device=device); dist.recv(x, 0) if rank else dist.send(x, 1)")
    error = fails(world, nbdist.Deadlock, "if rank:\n  dist.recv(t, 0)\nlater = 1")
    assert "rank 1 waits in recv for rank 0" in str(error) and "line 2:  dist.recv(t, 0)" in str(error)


TRAINING = """
import copy, os
torch.manual_seed(0)
blank = nn.Sequential({layers}).to(device)

class Run:
    def __init__(self):
        self.model = DDP(copy.deepcopy(blank))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.scaler = torch.GradScaler(device.type, enabled={scaled})

    def loss(self):
        self.optimizer.zero_grad()
        loss = self.model(torch.arange(8.0, device=device).view(4, 2) + rank).square().mean()
        self.scaler.scale(loss).backward()

    def train(self, steps):
        for _ in range(steps):
            {step}

    def state(self):
        return [weight.tolist() for weight in self.model.parameters()], self.scaler.get_scale()

twin, hurt = Run(), Run()
twin.train(5); hurt.train(2)
"""
PLAIN = {"layers": "nn.Linear(2, 2)", "scaled": False, "step": "self.loss(); self.optimizer.step()"}
KILL = "hurt.train(3); rank or os.kill(os.getpid(), 9); hurt.train(1)"


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"step": "self.optimizer.step(self.loss)"},
        {"step": "self.loss(); self.scaler.step(self.optimizer); self.scaler.update()", "scaled": True},
        {"layers": "nn.Linear(2, 2), nn.BatchNorm1d(2)"},
    ],
    ids=["plain", "closure", "scaler", "buffers"],
)
def test_a_killed_ddp_rank_costs_no_step_of_its_cell(world, backend, kind):
    run(world, TRAINING.format(**PLAIN | kind))
    with pytest.raises(nbdist.RankCrashed, match="Rank 0 was replaced, and got") as caught:
        on(world, KILL)
    assert "No optimizer step ran on them." in str(caught.value) and "half done" not in str(caught.value)
    assert on(world, "hurt.state() == twin.state()") == [True, True]
    assert on(world, "all(buffer.isfinite().all() for buffer in hurt.model.buffers())") == [True, True]
    assert sums_rightly(world)


def test_without_the_wait_the_error_warns_of_the_weights(world, backend):
    run(world, TRAINING.format(**PLAIN), "os.environ['NBDIST_STEP_WAIT'] = 'off'")
    before = on(world, "hurt.state()")
    with pytest.raises(nbdist.RankCrashed, match=r"(?s)NBDIST_STEP_WAIT is off.*%distributed undo"):
        on(world, KILL)
    assert on(world, "hurt.state() == twin.state()", ranks=1) == [False]
    world.undo()
    assert on(world, "hurt.state()") == before


def test_a_cut_collective_inside_a_step_leaves_it_half_done(world, backend):
    source = """
        class Averaging(torch.optim.Optimizer):
            def step(self):
                rank and typo
                dist.all_reduce(weight.data)
        weight = nn.Parameter(torch.ones(2, device=device))
        Averaging([weight], {}).step()
    """
    with pytest.raises(nbdist.RankError, match="On ranks 0-1, an optimizer step was left half done"):
        on(world, source)


@pytest.mark.parametrize("limits", [({}, 1), ({"collective_timeout": 2}, None)], ids=["cell", "collective"])
def test_a_timeout_frees_a_rank_that_waits_on_its_gpu(make_world, backend, limits):
    world = make_world(2, **limits[0])
    on(world, "import time; kept = rank; t = torch.ones(1, device=device)")
    with pytest.raises(nbdist.RankError, match=r"timeout|still running"):
        on(world, "time.sleep(rank * 4)\ndist.all_reduce(t); t.item()", timeout=limits[1])
    assert on(world, "kept") == [0, 1] and sums_rightly(world)
