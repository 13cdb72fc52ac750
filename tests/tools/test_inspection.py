import json
import re


def test_compare_says_where_replicas_first_differ(kernel):
    kernel.run(
        "%%distributed -n 3\nmodel = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)); opt = torch.optim.Adam(model.parameters())"
    )
    kernel.run("%%distributed\nmodel(torch.ones(2)).sum().backward(); opt.step()")
    assert "agree in 4 parts" in kernel.run("%distributed compare model").text
    agreed = kernel.run("%distributed compare opt").text
    assert "agree" in agreed and "opt.state[0]['exp_avg']" in agreed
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
