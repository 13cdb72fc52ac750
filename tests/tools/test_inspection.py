import json
import re

import pytest


def test_compare_says_where_replicas_first_differ(kernel):
    kernel.run(
        "%%distributed -n 3\nmodel = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)); opt = torch.optim.Adam(model.parameters())"
    )
    kernel.run("%%distributed\nmodel(torch.ones(2)).sum().backward(); opt.step()")
    assert "agree in 4 parts" in kernel.run("%distributed compare model").text
    agreed = kernel.run("%distributed compare opt").text
    assert "agree" in agreed and "opt.weight.exp_avg" in agreed
    kernel.run("%%distributed\nif rank == 1: model.module.bias.data[0] = float('nan')")
    cell = kernel.run("%distributed compare {'<m>': [model], 'n': 1}  # a comment")
    assert re.search(r"differ in 1 of 5 parts, first at `.*\[0\].bias`: ranks 0, 2 against rank 1", cell.text)
    assert re.search(r"bias +1 +\(2,\) +float32 +cpu +nan +1 +differs", cell.text) and "<m>" not in cell.html
    assert kernel.fail("%distributed compare").error["ename"] == "UsageError"


def test_compare_knows_shards_from_replicas(kernel):
    kernel.run(
        """
        %%distributed -n 4
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
        d = distribute_tensor(torch.arange(8.0), init_device_mesh("cpu", (2, 2)), [Replicate(), Shard(0)])
        """
    )
    shown = kernel.run("%distributed compare d").text
    assert "replicas agree" in shown and "Replicate(), Shard(dim=0): (4,) here" in shown
    kernel.run("%%distributed --ranks 3\nd.to_local().add_(1e-3);")
    assert "rank 1 against rank 3" in kernel.run("%distributed compare d").text


LAYERS = """
    %%distributed -n 4
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "<tp>"))
    torch.manual_seed(0)
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.ModuleDict({"up": nn.Linear(4, 8), "norm": nn.LayerNorm(4)}) for _ in range(32))})
    for layer in model.layers:
        parallelize_module(layer.up, mesh["<tp>"], ColwiseParallel()); fully_shard(layer.up, mesh=mesh["dp"]); fully_shard(layer.norm, mesh=mesh["dp"])
    opt = torch.optim.Adam(model.parameters(), foreach=False)
    for one in model.parameters(): one.grad = torch.zeros_like(one)
    opt.step()
"""


def rows(cell):
    return [re.split(r"\s{2,}", line.strip()) for line in cell.text.splitlines()]


@pytest.mark.long
def test_show_and_compare_on_a_mesh_of_two_dimensions(kernel):
    kernel.run(LAYERS)
    for name in ("model", "opt"):
        cell = kernel.run(f"%distributed show {name}")
        assert len(rows(cell)) == 8 and ["layers.0-31"] in rows(cell) and "<tp>" not in cell.html
        assert [
            "up.weight",
            "8 \u00d7 4",
            "float32",
            "dim 0 split over dp (2), dim 0 split over <tp> (2)",
            "2 \u00d7 4",
        ] in rows(cell)
        assert cell.text.endswith("[ranks 0-3] 2 KiB parameters, 2 KiB gradients, 4 KiB optimizer state")
    held = [row[2] for row in rows(kernel.run("%distributed show model.layers[0].up.weight"))[2:]]
    assert held == ["[0:2, :]", "[4:6, :]", "[2:4, :]", "[6:8, :]"]
    where = "weight = model.layers[0].up.weight; (weight.full_tensor() == weight.to_local()[0]).all(1).int().argmax().item()"
    assert kernel.ranks(where) == [0, 4, 2, 6]
    uneven = kernel.run("%distributed show distribute_tensor(torch.ones(5, 1), mesh, [Shard(0), Shard(1)])")
    assert [row[2] for row in rows(uneven)[2:]] == [
        "[0:3, :]",
        "nothing",
        "[3:5, :]",
        "nothing",
    ] and "<img" in uneven.html
    partial = kernel.run("%distributed show DTensor.from_local(torch.ones(3), mesh, [Replicate(), Partial()])")
    assert "replicated over dp (2), partial, awaiting a sum over <tp> (2)" in partial.text
    assert "compare rank" in kernel.fail("%distributed show rank").error["evalue"]
    assert "summarise" not in kernel.fail("%distributed show absent").traceback

    assert "model.layers.0-31.norm.weight" in kernel.run("%distributed compare model").text
    kernel.run("%%distributed --ranks 1,3\nmodel.layers[7].norm.weight.detach().to_local().add_(1);")
    differing = kernel.run("%distributed compare model").text
    assert "first at `model.layers.7.norm.weight`" in differing and "layers.0-6,8-31.norm.weight" in differing


def test_the_profile_finds_a_planted_straggler(kernel):
    cell = kernel.run(
        """
        %%distributed -n 3 --profile
        import time
        for _ in range(3):
            x = torch.ones(300, 300) @ torch.ones(300, 300)
            rank == 1 and time.sleep(0.5)
            dist.all_reduce(x)
        """
    )
    assert "Rank 1 is the straggler" in cell.text and "aten::mm" in cell.text and cell.html.count("in collectives") == 3
    events = json.loads((kernel.folder / re.search(r"Open `(.*)` in", cell.text)[1]).read_text())["traceEvents"]
    assert {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"} == {
        r: f"rank {r}" for r in range(3)
    }
    spans = [
        sorted((e["ts"], e["ts"] + e["dur"]) for e in events if (e["name"], e["pid"]) == ("gloo:all_reduce", r))
        for r in range(3)
    ]
    # On one clock, no rank leaves a collective before every rank has entered it.
    assert len(spans[0]) == 3 and all(
        max(s for s, _ in one) <= min(e for _, e in one) for one in zip(*spans, strict=True)
    )


def test_the_profile_takes_any_name(kernel):
    names = ['say "hi"', 'a", "pid": 1, "b', "tab\there", "é"]
    cell = kernel.run(
        f"%%distributed --profile\nfor name in {names}:\n  with torch.profiler.record_function(name): pass"
    )
    path = kernel.folder / re.search(r"profile-\S*json", cell.text)[0]
    assert {event["name"] for event in json.loads(path.read_text())["traceEvents"]} >= set(names[:2])


def test_show_is_true_of_everyday_models_and_optimizers(kernel):
    kernel.run(
        """
        %%distributed -n 2
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer
        stack = nn.Sequential(*(nn.Linear(4, 4) for _ in range(32)))
        zero = ZeroRedundancyOptimizer(stack.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        stack(torch.ones(4)).sum().backward(); zero.step()
        sharded = fully_shard(nn.Sequential(nn.Linear(8, 8)))
        opt = torch.optim.SGD(sharded.parameters(), lr=0.1, momentum=0.9)
        sharded(torch.ones(8)).sum().backward(); opt.step()
        own, same = torch.full((2, 2), rank), torch.ones(2, 2)
        """
    )

    def show(name):
        return kernel.run(f"%distributed show {name}")

    assert re.findall(r"\S+weight", show("stack").text) == ["0-31.weight"]
    for name in ("stack", "zero"):
        assert "2 KiB gradients, 1 KiB optimizer state" in show(name).text
    assert "momentum_buffer" in kernel.run("%distributed compare zero").text
    before = [show(name).text for name in ("sharded", "opt")]
    assert "144 B parameters, 144 B gradients, 144 B optimizer state" in before[0]
    kernel.run("%%distributed\nwith torch.no_grad(): sharded(torch.ones(8))")
    assert [show(name).text for name in ("sharded", "opt")] == before
    assert "differ by rank" in show("own").text and "<img" not in show("own").html
    assert "differ" not in show("same").text and "<img" in show("same").html


def test_compare_says_that_batch_norm_statistics_normally_differ(kernel):
    kernel.run(
        "%%distributed -n 2\nmodel = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))\n"
        "model(torch.randn(4, 2)).sum().backward()"
    )
    assert (
        "normally differ, since each rank sees other batches. Nothing else does."
        in kernel.run("%distributed compare model").text
    )
