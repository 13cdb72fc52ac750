"""No stale or partial value in silence, and no push that strips the parallelism."""

import pytest
from support import on

import nbdist

MODEL = "torch.manual_seed(0); model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))"
STEP = "opt.zero_grad(); model(torch.full([4], rank + 1.0)).square().sum().backward(); opt.step(); plan.step()"
WEIGHTS = "[getattr(p, 'full_tensor', lambda: p)().tolist() for p in model.parameters()], plan.get_last_lr()"
WRAPS = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model)",
    "fsdp": "from torch.distributed.fsdp import fully_shard; [fully_shard(one) for one in (*model, model)]",
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_pull_then_push_goes_on_as_if_nothing_had_happened(kernel, wrap):
    kernel.run(MODEL)
    optimise = "opt = torch.optim.Adam(model.parameters(), 0.1); plan = torch.optim.lr_scheduler.StepLR(opt, 1, 0.9)"
    kernel.run(f"%%distributed --pull model,opt,plan\n{WRAPS[wrap]}\n{optimise}\n{STEP}; kind = type(model)")
    expected = kernel.ranks(f"{STEP}; {WEIGHTS}")
    kernel.run(f"%%distributed\n{STEP}")
    assert kernel.ranks(f"{STEP}; {WEIGHTS}", "--push model,opt,plan") == expected == [expected[0]] * 2
    kernel.run(f"{MODEL}; model[0].bias.data.fill_(3)")
    assert kernel.ranks(f"type(model) is kind, ({WEIGHTS})[0][1]", "--push model") == [(True, [3] * 4)] * 2
    assert kernel.ranks(f"{STEP}; ({WEIGHTS})[0][1] != [3] * 4") == [True, True]


def test_the_api_loads_into_a_wrapped_model_too_and_another_model_replaces_it(main, world):
    on(world, "model = DDP(nn.Linear(1, 1))")
    (other := world.pull("model", 0)[0]).bias.data.fill_(5)
    world.push(model=other)
    assert on(world, "model.module.bias.item()") == [5, 5]
    world.push(model=main["nn.Linear(2, 2)"])
    assert on(world, "type(model).__name__") == ["Linear"] * 2


@pytest.mark.parametrize(
    ("train", "noted"),
    [("model", True), ("wrapped", False), ("lambda x: model(x * 0 + 1)", False)],
)
def test_copies_that_train_apart_get_one_note(main, world, capsys, train, noted):
    main("model = nn.Linear(1, 1)")
    on(world, "opt = torch.optim.SGD(model.parameters(), 1)" + "; wrapped = DDP(model)" * (train == "wrapped"))
    for _ in range(2):
        on(world, f"({train})(torch.full([1], rank + 1.0)).backward(); opt.step()")
    assert capsys.readouterr().err.count("nothing keeps them in step") == noted


@pytest.mark.parametrize("train", ["model[0].bias.data += 1", WRAPS["ddp"]])
def test_reading_the_notebooks_stale_model_gets_one_note(kernel, train):
    kernel.run(f"{MODEL}; data = [1]\ndef score(): return model[0].bias")
    kernel.run(f"%%distributed\n{train}; len(data)")
    assert kernel.run("len(data);").text == ""
    assert "%%distributed --pull model" in kernel.run("score();").text and kernel.run("model;").text == ""
    kernel.run("%%distributed --pull model\nmodel.train();")
    assert kernel.run("model;").text == ""
    kernel.run("%%distributed\nmodel.eval();")
    assert "--pull model" in kernel.run("model;").text


def test_a_pull_says_when_it_took_one_ranks_value(kernel):
    shown = kernel.run("%%distributed --pull own,same\nown, same = torch.full([3], rank), {'a': torch.ones(2)}").text
    assert "`own` differs by rank, and rank 0's was pulled" in shown and "same" not in shown


@pytest.mark.parametrize("notebook_does", ["cfg['a'] = 2", "cfg = {}"])
def test_a_pull_is_never_refused_and_destroys_nothing(kernel, notebook_does):
    kernel.run("cfg = {'a': 1, 'b': []}")
    kernel.run("%%distributed\ncfg['b'].append(7)")
    kernel.run(notebook_does)
    kernel.run("%%distributed --pull cfg")
    assert kernel.value("cfg") == {"a": 1, "b": [7]}


def test_a_pull_renames_and_takes_parts(kernel):
    kernel.run(f"{MODEL}; original = model")
    parts = "best=model, w=model[1].weight,last=log['loss'][-1],corner=grid[0,1:]"
    kernel.run(f"%%distributed --pull {parts}\n{WRAPS['ddp']}; log = {{'loss': [3, 2]}}; grid = torch.eye(3)")
    found = "model is original, type(best).__name__, w is best[1].weight, last, corner.tolist()"
    kernel.run(f"found = {found}")
    assert kernel.value("found") == (True, "Sequential", True, 2, [0, 0])
    assert kernel.ranks("type(model).__name__, type(best).__name__") == [("DistributedDataParallel", "Sequential")] * 2
    assert "--pull part=log.x" in kernel.fail("%%distributed --pull log.x").text
    assert "no attribute 'nope'" in kernel.fail("%%distributed --pull x=log.nope").traceback


def test_two_sides_that_agree_are_no_conflict(main, world):
    main("from tokenizers import Tokenizer, models; words = Tokenizer(models.WordLevel({'a': 0}, 'a')); tags = {}")
    on(world, change := "words.enable_padding(); tags['seen'] = True")
    main(change)
    assert on(world, "words.padding['pad_id'], tags") == [(0, {"seen": True})] * 2


def test_no_first_advice_destroys_the_ranks_work(main, make_world):
    world = make_world(2, snapshots="off")
    main("cfg = [1]")
    on(world, "cfg.append(2)")
    main("cfg.append(3)")
    with pytest.raises(nbdist.TransferError, match=r"run the cell again.*--push cfg"):
        on(world, "cfg")
    with pytest.raises(nbdist.RankCrashed):
        on(world, "import os; rank and os.abort()")
    with pytest.raises(nbdist.RankError, match=r"--ranks 0 --pull cfg` first.*--push cfg"):
        on(world, "cfg")


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_cell_that_wraps_the_pushed_model_again_gets_the_plain_one(kernel, wrap):
    kernel.run(MODEL)
    kernel.run(f"%%distributed --pull model\n{WRAPS[wrap]}")
    assert kernel.ranks(f"was = type(model).__name__; {WRAPS[wrap]}; was", "--push model") == ["Sequential"] * 2
