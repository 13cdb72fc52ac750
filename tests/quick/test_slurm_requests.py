"""What a new job asks Slurm for."""

import pytest

from nbdist._environment.options import Options
from nbdist._launch import slurm_request
from nbdist._launch.slurm_queue import GpuNode, Partition, count_gpus

LARGE = Partition((GpuNode(8, 128, 2_000_000),), memory_per_cpu=2000)
MIXED = LARGE._replace(nodes=(*LARGE.nodes, GpuNode(4, 16, 100_000), GpuNode(1, 2, 4000)))


def requests(partition, environ=None, **chosen):
    options = Options().updated({"launcher": "slurm"} | chosen)
    given = slurm_request.users_flags(options, environ or {})
    found = slurm_request.requests(options, given, partition, nodes=2, ranks=2)
    return [" ".join(slurm_request.written(flags)) for flags in found]


@pytest.mark.parametrize(
    ("partition", "chosen", "first"),
    [
        (Partition(), {}, "--cpus-per-task=2"),
        (Partition(), {"device": "cuda"}, "--gres=gpu:2 --cpus-per-task=16"),
        (LARGE, {"device": "cpu", "threads": 3}, "--cpus-per-task=6"),
        (LARGE, {"threads": 12}, "--gres=gpu:2 --cpus-per-task=24 --mem=128G"),
        (MIXED, {}, "--gres=gpu:2 --cpus-per-task=8 --mem=43G"),
        (LARGE._replace(memory_per_cpu=0), {}, "--gres=gpu:2 --cpus-per-task=16"),
        (LARGE._replace(memory_per_gpu=100_000, cpus_per_gpu=12), {}, "--gres=gpu:2 --cpus-per-task=24"),
        (LARGE._replace(most_cpus=6, most_memory_per_cpu=4096), {}, "--gres=gpu:2 --cpus-per-task=6 --mem=24G"),
        (LARGE, {"slurm": {"gres": "gpu:a100:4"}}, "--cpus-per-task=32 --mem=256G"),
        (LARGE, {"slurm": {"gres": "scratch:9"}}, "--gres=scratch:9,gpu:2 --cpus-per-task=16 --mem=128G"),
        (LARGE, {"slurm": {"gres": "none"}}, "--cpus-per-task=2"),
        (LARGE, {"slurm": {"gpus": 4, "mem": "1G"}}, "--gpus-per-node=2 --cpus-per-task=16"),
        (LARGE, {"slurm": {"tres-per-task": "cpu=4,gres/gpu=1"}}, "--mem=64G"),
        (LARGE, {"slurm": {"cpus-per-task": 100}}, "--gres=gpu:2"),
        (LARGE, {"slurm": {"exclusive": True}}, "--gres=gpu:2 --cpus-per-task=16"),
        (LARGE, {"environ": {"SBATCH_GRES": "gpu", "SBATCH_CPUS_PER_GPU": "2", "SBATCH_MEM_PER_CPU": "1G"}}, ""),
    ],
)
def test_only_what_the_user_and_the_site_leave_short_is_added(partition, chosen, first):
    assert requests(partition, **chosen)[0] == first


def test_memory_is_given_up_last():
    assert requests(LARGE) == [
        "--gres=gpu:2 --cpus-per-task=16 --mem=128G",
        "--gres=gpu:2 --cpus-per-task=2 --mem=128G",
        "--gres=gpu:2 --cpus-per-task=16",
        "--gres=gpu:2 --cpus-per-task=2",
    ]


def test_gpus_are_counted_however_slurm_writes_them():
    written = {"N/A": 0, "gres:gpu": 1, "gres/gpu:a100": 1, "cpu=4,gres/gpu=2": 2, "gpu:1g.5gb:7(S:0-1),shard:8": 7}
    written["gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3)"] = 3
    assert {text: count_gpus(text) for text in written} == written
