"""These need a CUDA GPU. Run them with `pytest -m gpu`."""

import subprocess
import sys

import pytest
import torch
from support import on, run_script
from training import run

import nbdist

pytestmark = pytest.mark.gpu

SUM = "t = torch.ones(1, device=device) + rank; c = t.cpu(); dist.all_reduce(t); dist.all_reduce(c); t.item(), c.item()"
STEP = "net.zero_grad(); loss = net(torch.full((1, 2), rank + 1.0, device=device)).sum(); {}; loss.backward()"


def test_nccl_with_one_rank(make_world):
    world = make_world(1, device="cuda")
    assert on(world, SUM) == [(1, 1)] and "nccl" in on(world, "dist.get_backend()")[0]
    assert on(world, "torch.cuda.current_device() == local_rank") == [True]


def test_two_ranks_share_one_gpu(make_world, capsys):
    world = make_world(2, device="cuda", gpus=[0])
    assert on(world, SUM) == [(3, 3)] * 2 and "2 ranks share 1 GPU" in capsys.readouterr().err


def test_cuda_tensors_go_both_ways_after_cuda_started_in_the_notebook(main, make_world):
    main("net = nn.Linear(2, 2).cuda(); whole = torch.arange(8.0, device='cuda'); part = whole[2:4]")
    main("net(part).sum().backward()")
    world = make_world(2, device="cuda", gpus=[0])
    assert on(world, "part += 1; net.weight.device == whole.device == device, whole[2].item()") == [(True, 3)] * 2
    back = on(world, "{'deep': [DDP(net), whole]}")[1]["deep"]
    assert type(back[0]) is torch.nn.Linear and back[0].weight.is_cpu and back[1].is_cpu and back[1][2] == 3
    main("other = torch.zeros(2, device='cuda')")
    on(world, "holder = [other]")
    main("other += 5")
    assert on(world, "holder[0].tolist()") == [[5, 5]] * 2


def test_the_notebook_never_starts_cuda(tmp_path):
    script = """
        import nbdist, torch
        assert nbdist.launch(lambda: torch.ones(1, device="cuda"), n=1, device="cuda")[0].is_cpu
        assert not torch.cuda.is_initialized()
    """
    run_script(tmp_path, script, CUDA_VISIBLE_DEVICES=f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def test_running_out_of_memory_costs_a_rerun_and_memory_goes_back(make_world):
    world = make_world(1, device="cuda")
    on(world, "kept = torch.ones(1, device=device); torch.empty(1 << 30, device=device); None")
    assert world.status()[0].gpu_memory < 1 << 28
    with pytest.raises(nbdist.RankError, match="OutOfMemoryError"):
        on(world, "torch.empty(1 << 45, device=device)")
    assert on(world, "kept.item()") == [1]


def test_every_operation_works_on_a_shared_gpu_under_gloo(make_world):
    source = """
        t, whole = torch.full((2,), rank + 1.0, device=device), torch.zeros(4, device=device)
        dist.all_gather_into_tensor(whole, t); dist.reduce_scatter_tensor(t, whole); dist.all_to_all_single(whole[:2], t)
        dist.recv(t, 0) if rank else dist.send(t, 1)
        whole.tolist(), t.tolist()
    """
    assert on(make_world(2, device="cuda", gpus=[0]), source) == [([2, 4, 2, 2], [2, 2])] * 2


def test_the_doctor_passes_on_nccl():
    subprocess.run([sys.executable, "-m", "nbdist", "doctor", "--backend", "nccl"], check=True)


def test_nccl_is_rebuilt_with_one_rank(make_world):
    world = make_world(1, device="cuda")
    on(world, f"net = DDP(nn.Linear(2, 2).to(device)); {SUM}")
    with pytest.raises(nbdist.RankError, match="rebuilt"):
        on(world, "raise RuntimeError('NCCL communicator was aborted')")
    assert on(world, STEP.format("pass") + f"; {SUM}") == [(1, 1)]


def test_a_device_side_assert_costs_only_its_rank(make_world):
    world = make_world(2, device="cuda", backend="nccl")
    run(world, "kept = torch.ones(1, device=device) * rank")
    with pytest.raises(nbdist.RankError, match=r"(?s)device-side assert.*Rank 1 was replaced"):
        on(world, "rank and kept[torch.tensor([5], device=device)]; None")
    assert on(world, "kept.item()") == [0, 1] and on(world, SUM) == [(3, 3)] * 2


def test_isolation(make_world):
    pytest.importorskip("pynvml")
    world = make_world(1, device="cuda", isolation="error")
    assert on(world, SUM) == [(1, 1)]
    # The shell ends at once, so that the stranger is no descendant of ours. It ends when its input does.
    program = "import torch; torch.ones(1, device='cuda'); print(flush=True); open(3).read()"
    command = ["sh", "-c", 'exec 3<&0; "$0" -c "$1" &', sys.executable, program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        stranger.stdout.readline()
        with pytest.raises(nbdist.RankError, match="is also used by"):
            on(world, "import time; time.sleep(60)")
