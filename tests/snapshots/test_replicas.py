"""A healed rank keeps what was its own, and takes from a survivor what moves in step."""

import pytest
from support import on
from training import crash, fails, run, source, weights

EMA = """
import copy
class Sum(nn.Module):
    def __init__(self): super().__init__(); self.total = torch.zeros(())
    def update(self, value): self.total = self.total + value
    def compute(self): return self.total

model.module.me = rank
model.module.seen = Sum()
ema, step = copy.deepcopy(model.module.up), 0

def train(steps=1, trouble=lambda: None):
    global step
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 6)).square().mean().backward()
        trouble()
        optimizer.step()
        model.module.seen.update(rank + 1.0)
        for average, weight in zip(ema.parameters(), model.module.up.parameters()):
            average.data.lerp_(weight.data, 0.1)
        step += 1
"""
SHARED = "weights(), ema.weight.tolist(), step"
OWN = "model.module.me, model.module.seen.compute().item()"


def test_a_healed_rank_has_its_own_parts_and_the_survivors_replicas(world):
    real_metric = "import torchmetrics; model.module.seen = torchmetrics.SumMetric(sync_on_compute=False)"
    run(world, source(), EMA, real_metric, "train(2)")
    message = crash(world, "train(3); die(1)")
    assert "`ema`, `model`, `optimizer`, `scheduler`, `step` from rank 0" in message
    assert "It lost the later changes to `model.module.seen." in message
    first, second = on(world, f"train(1); {SHARED}")
    assert first == second and first[2] == 6
    assert on(world, OWN) == [(0, 6), (1, 2 * 3)]


def test_without_evidence_nothing_is_taken_for_a_replica(world):
    run(world, source(), EMA)
    message = crash(world, "train(3); die(1)")
    assert "but lost `ema`, `step`" in message
    assert "No snapshot has shown whether `ema`, `step` moved in step with rank 0's" in message
    assert on(world, OWN) == [(0, 3), (1, 0)]
    assert len(set(on(world, "weights()"))) == 1


def test_what_moved_in_step_is_brought_in_step_after_a_fault(world):
    run(world, source(), EMA, "train(2)")
    message = fails(world, "train(2, lambda: 1 / (1 - rank))")
    assert "On rank 1, `ema`, `model`, `optimizer`, `step` were brought in step with rank 0." in message
    assert "intact" not in message
    first, second = on(world, f"train(1); {SHARED}")
    assert first == second and first[2] == 4
    assert on(world, OWN) == [(0, 4), (1, 2 * 3)]


def test_what_may_have_moved_in_step_is_named_after_a_fault(world):
    run(world, source(), EMA)
    message = fails(world, "train(2, lambda: 1 / (1 - rank))")
    assert "differ in `ema`, `model`, `step`" in message and "intact" not in message


def test_outside_training_a_difference_is_named_and_left(world):
    run(world, "n = 0", "n += 1")
    assert "The ranks had the same `n`, and no longer do." in fails(world, "1 / rank; n += 1")
    assert on(world, "n") == [1, 2]


def test_rank_0s_batch_norm_does_not_go_back_in_time(world):
    setup = "import os; model = DDP(nn.BatchNorm1d(2)); step = lambda: model(torch.randn(4, 2) + rank).sum().backward()"
    run(world, setup, "step()")
    assert "lost" not in crash(world, "step(); step(); rank or os._exit(1)")
    assert on(world, "step(); model.module.num_batches_tracked.item()") == [4, 4]


def test_new_ranks_have_the_settings_of_the_old(world, tmp_path):
    change = f"""
        import os, sys, warnings, logging
        torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False); torch.set_float32_matmul_precision("high")
        os.environ["MINE"] = "1"; os.chdir({str(tmp_path)!r}); sys.path.append("/nowhere"); np.set_printoptions(precision=2)
        logging.getLogger("mine").setLevel(5)
        original = nn.Linear.forward
        nn.Linear.forward = lambda self, x: original(self, x).shape
    """
    check = """
        (str(torch.get_default_dtype()), torch.is_grad_enabled(), torch.get_float32_matmul_precision(), os.environ["MINE"],
         os.getcwd(), "/nowhere" in sys.path, np.get_printoptions()["precision"], logging.getLogger("mine").level,
         tuple(nn.Linear(1, 3)(torch.ones(1))))
    """
    expected = ("torch.float64", False, "high", "1", str(tmp_path), True, 2, 5, (3,))
    on(world, change)
    crash(world, "rank and os._exit(1)")
    assert on(world, check) == [expected] * 2
    world.resize(3)
    assert on(world, check) == [expected] * 3


def test_a_healed_rank_follows_autoreload(new_kernel):
    module = new_kernel.folder / "mine.py"
    module.write_text("def version(): return 1")
    new_kernel.run("%load_ext nbdist\n%load_ext autoreload\n%autoreload 2")
    new_kernel.run("%%distributed -n 2\nimport mine, os")
    new_kernel.fail("%%distributed\nrank and os._exit(1)")
    module.write_text("def version(): return 222")
    assert new_kernel.ranks("mine.version()") == [222, 222]


def test_messages_about_a_healed_rank_are_true(world, main, tmp_path, capsys):
    main("import json, math")
    run(world, "import json, os, threading; math.pi; early, late = [1], [2]", "del early")
    message = crash(world, "del late; guarded = [threading.Lock()]; rank and os._exit(1)")
    assert "lost `guarded`." in message and "`early`" not in message and "`late`" not in message
    assert "--pull" not in fails(world, "guarded")
    on(world, "guarded = None")
    world.save(tmp_path)
    main("del json, math")
    world.resize(3)
    world.load(tmp_path)
    assert "json" not in capsys.readouterr().out
    assert on(world, "json.dumps(math.floor(1.5))") == ["1"] * 3


@pytest.mark.parametrize("kind", ["zero", "fsdp1"])
def test_partitioned_state_is_lost_loudly_until_an_undo(world, kind):
    run(world, source(kind), "train(2)")
    expected = on(world, "train(2); weights()")
    world.undo()
    before = weights(world)
    assert "`optimizer`" in crash(world, "train(2); die(1)").partition("lost")[2]
    assert "was lost when rank 1 was replaced. Assign it again." in fails(world, "optimizer; None")
    world.undo()
    assert weights(world) == before
    assert on(world, "train(2); weights()") == expected
