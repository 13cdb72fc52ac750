"""A fault or a stop leaves the whole training state consistent."""

import pytest
from support import in_thread, on
from training import fails, run, source, weights

import nbdist

STATE = "weights(), scheduler.last_epoch, [int(one['step']) for one in optimizer.state.values()]"
ONE_SIDED = "model(torch.randn(4, 6)).sum().backward(); rank == 0 and 1 / 0; optimizer.step(); scheduler.step()"


def test_a_one_sided_step_at_rate_zero_is_brought_in_step(world):
    run(world, source(), "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)")
    assert "On rank 0, `optimizer`, `scheduler` were brought in step with rank 1" in fails(world, ONE_SIDED)
    first, second = on(world, f"train(3); {STATE}")
    assert first == second and first[1:] == (4, [4] * 4)


def test_a_comm_hooks_state_is_brought_in_step(world):
    hook = """
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
        state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, power.powerSGD_hook)
    """
    run(world, source(), hook)
    for _ in range(3):
        fails(world, "train(1); train(1, lambda: rank == 0 and 1 / 0)")
        assert len(set(on(world, "state.iter"))) == 1
    expected = run(world, "pass", "train(2); weights()")
    assert len(set(expected)) == 1
    world.undo()
    assert on(world, "train(2); weights()") == expected


def test_shards_that_only_some_ranks_stepped_offer_undo(world):
    run(world, source("fsdp"), "train(1)")
    before = weights(world)
    assert fails(world, ONE_SIDED).endswith(
        "Only rank 1 took the last optimizer step, so the shards no longer fit together. "
        "To go back to before this cell, run `%distributed undo`."
    )
    world.undo()
    assert weights(world) == before


@pytest.mark.parametrize("wrap", ["DDP", "fully_shard", "(lambda net: net)"])
def test_only_the_unfinished_steps_gradients_go(world, wrap):
    setup = f"""
        from torch.distributed.fsdp import fully_shard
        net = nn.Linear(1, 2, bias=False); nn.init.zeros_(net.weight); model = {wrap}(net)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        one_pass = lambda: model(torch.ones(1, 1)).sum().backward()
    """
    step = "one_pass(); {}; one_pass(); optimizer.step(); optimizer.zero_grad(); net.weight"
    run(world, setup)
    for culprit in ("1 / rank", "1 / 0"):
        assert "gradients of the unfinished step were cleared" in fails(world, step.format(culprit))
    assert on(world, step.format("pass"))[0].tolist() == [[-2], [-2]]
    run(world, "one_pass()")
    assert "gradients" not in fails(world, "1 / rank; dist.barrier()")
    fails(world, step.format("1 / rank"))
    assert on(world, step.format("pass"))[0].tolist() == [[-5], [-5]]


def test_the_result_of_a_cut_functional_collective_cannot_be_read(world):
    on(world, "import torch.distributed._functional_collectives as functional")
    fails(world, "1 / rank; total = functional.all_reduce(torch.ones(2), 'sum', dist.group.WORLD)")
    for _ in range(2):
        with pytest.raises(nbdist.RankError, match="a fault cut short"):
            on(world, "total.tolist()", ranks=1)


def test_a_pipeline_in_mid_step_offers_undo(world):
    setup = """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        net = nn.Linear(2, 2); trouble = []
        net.register_forward_hook(lambda *_: trouble.pop() / 0 if trouble and rank else None)
        schedule = ScheduleGPipe(PipelineStage(net, rank, 2, device), 2, nn.functional.mse_loss)
        def step(): schedule.step(target=torch.ones(4, 2)) if rank else schedule.step(torch.ones(4, 2))
        step()
    """
    run(world, setup)
    expected = run(world, "step(); net.weight.grad.tolist()")
    world.undo()
    assert "A pipeline schedule was left in the middle of a step" in fails(world, "trouble.append(1); step()")
    world.undo()
    assert on(world, "step(); net.weight.grad.tolist()") == expected


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_all_ranks_stop_after_the_same_step(make_world, gate, kind):
    run(world := make_world(3), source(kind))
    for _ in range(5):
        running = in_thread(on, world, f"train(3); rank or open({str(gate)!r}, 'w').close(); train(10**9)")
        gate.read_text()
        world.interrupt()
        assert type(error := running.exception()) is KeyboardInterrupt and "undo" not in str(error), error
        states = on(world, STATE)
        assert states == states[:1] * 3 and set(states[0][2]) == {states[0][1]}


def test_an_interrupt_waits_for_the_end_of_an_optimizers_step(world, gate):
    setup = f"""
        import time
        class Slow(torch.optim.SGD):
            def step(self):
                halves.append(1)
                rank or open({str(gate)!r}, "w").close()
                while not is_stopping(): time.sleep(0.01)
                halves.append(2)
        def is_stopping():
            return __import__("signal").getsignal(2).__self__.deferring
        halves, optimizer = [], Slow([torch.zeros(1)])
    """
    on(world, setup)
    running = in_thread(on, world, "dist.barrier(); optimizer.step(); time.sleep(600)", ranks=[0, 1])
    gate.read_text()
    world.interrupt()
    assert type(running.exception()) is KeyboardInterrupt
    assert on(world, "halves")[0] == [1, 2]
