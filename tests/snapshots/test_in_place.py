"""Old state is written back into the objects that live, and what cannot be stored costs only itself."""

import pytest
from support import on
from training import MODEL, crash, fails, run, source, weights

import nbdist

OWN_OPTIMIZER = """
class Signs(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["mean"] = 0.9 * self.state[p].get("mean", 0) + p.grad
            p -= self.param_groups[0]["lr"] * self.state[p]["mean"].sign()

optimizer = Signs(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
"""
STEP = "net(torch.ones(2)).sum().backward(); {0}.step(); {0}.zero_grad(); net.weight.tolist()"


def test_an_optimizer_on_the_notebooks_model_moves_it_after_a_load(world, main, make_world, tmp_path):
    main("net = nn.Linear(2, 2)")
    on(world, "opt = torch.optim.SGD(net.parameters(), 1)")
    world.save(tmp_path)
    stepped = on(world, STEP.format("opt"))
    assert stepped[0] != main["net.weight.tolist()"]
    on(world, "second = torch.optim.SGD(net.parameters(), 1)")
    for name in ("opt", "second"):
        world.load(tmp_path)
        assert on(world, STEP.format(name)) == stepped
    (other := make_world(2)).load(tmp_path)
    assert on(other, STEP.format("opt")) == stepped


def test_an_optimizer_of_ones_own_goes_on_bit_for_bit(world, make_world, tmp_path):
    run(world, source(), OWN_OPTIMIZER, "train(2)")
    world.save(tmp_path)
    expected = on(world, "train(3); weights()")
    world.undo()
    assert "lost" not in crash(world, "die(1)")
    assert on(world, "train(3); weights()") == expected
    (other := make_world(2)).load(tmp_path)
    assert on(other, "train(3); weights()") == expected
    assert type(world.pull("optimizer")[0]).__name__ == "Signs"


def test_every_holder_sees_an_undo(world):
    setup = """
        import types, json, collections
        net = nn.Linear(2, 2); rows = [[1], {"a": [2]}]; queue = collections.deque([1], 3)
        box = types.SimpleNamespace(net=net, it=iter(torch.utils.data.DataLoader(range(9))))
        def hold(*held):
            while True: yield held
        outside = hold(net, net.weight, rows[1]["a"], queue); before = net.weight.tolist()
    """
    change = (
        "net.weight.data = torch.zeros(5); net.extra = 1; rows.pop()['a'].append(3); queue.append(2); net = DDP(net)"
    )
    run(world, setup, change)
    world.undo()
    check = """
        held = next(outside)
        box.net is net is held[0], held[1] is net.weight, net.weight.tolist() == before, hasattr(net, "extra"), rows, list(held[3])
    """
    assert on(world, check) == [(True, True, True, False, [[1], {"a": [2]}], [1])] * 2


def test_a_deleted_model_is_freed_at_once_and_comes_back(world):
    run(world, source(), "train(2)")
    expected = on(world, "train(2); weights()")
    world.undo()
    freed = """
        import gc, weakref
        memory = weakref.ref(model.module.up.weight.untyped_storage())
        del model, optimizer, scheduler; gc.collect()
        memory() is None
    """
    assert on(world, freed) == [True] * 2
    world.undo()
    assert on(world, "train(2); weights()") == expected


def test_a_sharded_model_can_still_be_converted(world):
    """torch refuses to swap a tensor that anything refers to weakly."""
    run(world, source("fsdp"), "model.to(torch.float64)")
    assert on(world, "model.up.weight.dtype == torch.float64") == [True] * 2
    world.undo()
    assert on(world, "train(); model.up.weight.dtype == torch.float32") == [True] * 2


def test_an_open_file_never_costs_the_model_that_holds_it(world, tmp_path, capsys):
    parts = "import threading; model.log = open(os.devnull, 'w'); model.module.lock = threading.Lock(); train(2)"
    run(world, source(), parts)
    before = weights(world)
    on(world, "train(1)")
    world.undo()
    assert on(world, "model.log.write('still open'), weights()") == [(10, before)] * 2
    world.save(tmp_path)
    assert "That leaves out `model.log` (an open file)." in capsys.readouterr().out
    world.resize(3)
    assert "Assign `model.log` (an open file) again" in capsys.readouterr().out
    assert on(world, "model.module.lock.acquire(), weights()") == [(True, before)] * 3
    assert "`model.log` could not be stored (an open file)" in fails(world, "model.log.write('x')")
    on(world, "train(1)")
    world.load(tmp_path)
    assert weights(world) == before


def test_what_is_made_from_a_generator_never_costs_a_load(world, tmp_path):
    run(world, "import itertools; box = [nn.Linear(2, 2), enumerate(itertools.cycle(n for n in range(3)))]")
    before = on(world, "box[0].weight.tolist()")
    world.save(tmp_path)
    world.restart()
    world.load(tmp_path)
    assert on(world, "box[0].weight.tolist()") == before
    assert "`box[1]` could not be stored (a generator)" in fails(world, "next(box[1])")


def test_a_bar_is_made_again(world, make_world, tmp_path):
    run(world, "from tqdm.auto import tqdm; box = {'bar': tqdm(total=9), 'step': 44}")
    world.save(tmp_path)
    on(world, "box['step'] = 107; box['bar'].update()")
    world.undo()
    assert on(world, "box['step'], box['bar'].n") == [(44, 1)] * 2
    (other := make_world(2)).load(tmp_path)
    assert on(other, "box['bar'].update(); box['bar'].close(); box['step']") == [44] * 2


def test_the_training_cell_is_undone_under_fsdp1(world, make_world, tmp_path, capsys):
    run(world, source("fsdp1"), "train(2)")
    world.save(tmp_path)
    expected = on(world, "train(3); weights()")
    world.undo()
    assert "Undid `train(3); weights()`" in capsys.readouterr().out
    assert on(world, "train(3); weights()") == expected
    (other := make_world(2)).load(tmp_path)
    assert on(other, "train(3); weights()") == expected


DATA = """
import os
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

class Noisy:
    def __len__(self): return 40
    def __getitem__(self, index): return index + random.random()

class Stream(IterableDataset):
    def __iter__(self):
        order = list(range(LENGTH)); random.shuffle(order)
        yield from order

class Reader:
    def __init__(self): self.load_state_dict({"at": 0})
    def state_dict(self): return {"at": self.at}
    def load_state_dict(self, state): self.at, self.rows = state["at"], (torch.tensor(n) for n in range(state["at"], LENGTH))
    def __next__(self): self.at += 1; return next(self.rows)

def take(count): return [next(it).tolist() for _ in range(count)]
sampler = DistributedSampler(range(40)); sampler.set_epoch(3)
"""
ITERATORS = {
    "shuffled": "it = iter(DataLoader(range(40), 2, shuffle=True)); torch.rand(3)",
    "own generator": "it = iter(DataLoader(range(40), 2, shuffle=True, generator=torch.Generator().manual_seed(rank)))",
    "sampler": "it = iter(DataLoader(range(40), 2, sampler=sampler)); next(it); sampler.set_epoch(4)",
    "workers": "it = iter(DataLoader(Noisy(), 2, shuffle=True, num_workers=1))",
    "stream": "it = iter(DataLoader(Stream(), 2))",
    "stateful": "from torchdata.stateful_dataloader import StatefulDataLoader\nloader = StatefulDataLoader(range(40), 2, shuffle=True); it = iter(loader)",
    "state_dict": "it = Reader()",
}


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_keeps_its_place(world, main, tmp_path, kind):
    main("import random; LENGTH = 40")
    run(world, DATA, ITERATORS[kind], "take(3)")
    world.save(tmp_path)
    expected = on(world, "take(4)")
    world.undo()
    assert on(world, "take(4)") == expected
    world.undo()
    assert "lost" not in crash(world, "rank and os._exit(1)")
    assert on(world, "take(4)") == expected
    world.restart()
    world.load(tmp_path)
    if kind == "stateful":
        assert on(world, "loader.state_dict()['_num_yielded']") == [3, 3]
    assert on(world, "take(4)") == expected


def test_an_iterator_that_cannot_be_made_again_raises(world):
    unseeded = "class Dice(IterableDataset):\n  def __iter__(self):\n    while True: yield int.from_bytes(os.urandom(4), 'big')"
    run(world, DATA, unseeded, "it = iter(DataLoader(Dice())); take(2)", "take(1)")
    world.undo()
    for _ in range(2):
        assert "does not give the same batches twice" in fails(world, "take(1)")


def test_a_batch_in_shared_memory_is_saved_as_its_bytes(world, tmp_path):
    shared = "torch.multiprocessing.set_sharing_strategy('file_system')"
    run(world, shared, "batch = next(iter(torch.utils.data.DataLoader(torch.arange(8.0), 4, num_workers=1)))")
    world.save(tmp_path)
    assert not any(b"/dev/shm" in file.read_bytes() for file in tmp_path.iterdir())
    world.restart()
    world.load(tmp_path)
    assert on(world, "batch.tolist()") == [[0, 1, 2, 3]] * 2


COUNTERS = """
import os
class Tally:
    count = 0
def counter():
    count = 0
    def bump(by=1):
        nonlocal count
        count += by
        return count
    return bump
bump = counter()
"""
COUNT = "Tally.count += 1; bump()"


@pytest.mark.parametrize("defined_in", ["ranks", "notebook"])
def test_class_attributes_and_closures_count(world, main, tmp_path, defined_in):
    if defined_in == "ranks":
        on(world, COUNTERS)
    else:
        main(COUNTERS)
    run(world, COUNT, COUNT, COUNT + "; Tally.new = 1")
    world.undo()
    assert on(world, "Tally.count, bump(0), hasattr(Tally, 'new')") == [(2, 2, False)] * 2
    world.save(tmp_path)
    crash(world, COUNT + "; rank and os._exit(1)")
    assert on(world, "Tally.count, bump(0)") == [(3, 3)] * 2
    world.load(tmp_path)
    assert on(world, "Tally.count, bump(0)") == [(2, 2)] * 2


def test_a_change_to_a_value_of_an_everywhere_cell_is_undone(kernel):
    kernel.run("%%distributed -n 2 --everywhere\nimport threading\ntable = {'seen': [], 'lock': threading.Lock()}")
    kernel.run("%%distributed\ntable['seen'].append(1)")
    assert "append(1)" in kernel.run("%distributed undo").text
    assert kernel.ranks("table['seen']") == [[], []]


def test_a_sparse_ddp_model_survives_a_typo(world):
    run(world, "model = DDP(nn.Embedding(9, 2, sparse=True)); opt = torch.optim.SGD(model.parameters(), 1)")
    step = "model(torch.tensor([rank])).sum().backward(); opt.step(); opt.zero_grad(); model.module.weight.tolist()"
    assert "All variables are intact" in fails(world, "rank or typo; dist.barrier()")
    expected = on(world, step)
    assert expected[0] == expected[1]
    world.undo()
    assert "All variables are intact" in fails(world, "rank or typo; " + step)
    assert on(world, step) == expected


def test_a_compiled_model_is_undone_and_healed(world):
    run(world, source(), "model = torch.compile(model, backend='eager')", "train(2)")
    expected = on(world, "train(2); weights()")
    world.undo(2)
    on(world, "train(2)")
    assert "lost" not in crash(world, "die(1)")
    assert on(world, "train(2); weights()") == expected


def test_a_new_hook_does_not_take_the_place_of_a_restored_one(world):
    add = "net.register_forward_hook(lambda module, x, y: y + {}); None"
    run(world, "import os; net = nn.Identity()", add.format(1))
    crash(world, "rank and os._exit(1)")
    assert run(world, add.format(10), "net(0)") == [11, 11]


def test_the_trainer_is_undone_and_loaded_in_mid_run(world, make_world, tmp_path):
    setup = f"""
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0))
        rows = [{{"input_ids": ids, "labels": ids}} for ids in torch.arange(256).view(64, 4) % 16]
        class Stop(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == stop_at: raise KeyboardInterrupt
        arguments = TrainingArguments({str(tmp_path / "out")!r}, max_steps=4, use_cpu=True, save_strategy="no", report_to=[])
        trainer, stop_at = Trainer(model, arguments, train_dataset=rows, callbacks=[Stop()]), 2
    """
    on(world, setup)
    with pytest.raises((KeyboardInterrupt, nbdist.RankError)):
        on(world, "trainer.train()")
    world.save(tmp_path / "state")
    train = "stop_at = -1; trainer.train(); model.lm_head.weight.sum().item(), trainer.model is model"
    expected = on(world, train)
    world.undo()
    assert on(world, "trainer.state.global_step") == [2, 2]
    assert on(world, train) == expected
    (other := make_world(2)).load(tmp_path / "state")
    assert on(other, train) == expected


def test_objects_of_many_kinds_come_back(world, tmp_path):
    setup = """
        import abc, collections, dataclasses, datetime, enum, functools, io, itertools, logging, pathlib, re, weakref
        import pandas as pd, random
        class Colour(enum.Enum): RED = 1; BLUE = 2
        @dataclasses.dataclass
        class Config: lr: float = 1.0; tags: list = dataclasses.field(default_factory=list); colour: Colour = Colour.RED
        class Slotted(abc.ABC): __slots__ = ("n",)
        class Proxy:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        class Picky(Exception):
            def __init__(self, a, b): super().__init__(a)
        Pair = collections.namedtuple("Pair", "a b")
        slotted = Slotted(); slotted.n = 0
        v = dict(
            config=Config(), slotted=slotted, proxy=Proxy([0]), pair=Pair([0], 1), counts=collections.Counter(a=1),
            frame=pd.DataFrame({"a": [1]}), array=np.arange(6.0).reshape(2, 3).T, objects=np.array([[0], None], dtype=object),
            rng=np.random.default_rng(0), py=random.Random(0), gen=torch.Generator().manual_seed(0), text=io.StringIO("a"),
            sparse=torch.eye(2).to_sparse(), place=iter([1, 2, 3]),
            partial=functools.partial(max, 0), path=pathlib.Path("a"), day=datetime.date(2000, 1, 1), pattern=re.compile("a"),
            log=logging.getLogger("mine"), frozen=frozenset({1}), scaler=torch.amp.GradScaler("cpu"), chain=None,
            half=torch.ones(2, dtype=torch.bfloat16), count=itertools.count(),
        )
        error = Picky(1, 2)
        for _ in range(3000): v["chain"] = [v["chain"]]
        def move():
            v["config"].tags.append(v["config"].colour.name); v["config"].colour = Colour.BLUE; slotted.n += 1
            v["proxy"].append(1); v["pair"].a.append(1); v["counts"]["a"] += 1; v["frame"].loc[0, "a"] += 1
            v["array"] += 1; v["objects"][0].append(1); v["text"].write("b"); v["half"] += 1
            v["sparse"].values().add_(1); v["scaler"].scale(torch.ones(1)); v["scaler"].update(v["scaler"].get_scale() / 2)
            drawn = v["rng"].random(), v["py"].random(), torch.rand(1, generator=v["gen"]).item(), next(v["place"]), next(v["count"])
            shown = "config pair counts frame array objects sparse half path day pattern log frozen".split()
            return drawn, [repr(v[key]) for key in shown], slotted.n, v["proxy"].inner[:], v["text"].getvalue(), v["scaler"].get_scale()
    """
    run(world, setup, "move()")
    world.save(tmp_path)
    expected = on(world, "move()")
    world.undo()
    assert on(world, "move()") == expected
    world.load(tmp_path)
    assert on(world, "move()") == expected
    world.restart()
    world.load(tmp_path)
    assert on(world, "move()") == expected


def test_undo_takes_back_a_setting_and_a_patch(world):
    run(
        world, MODEL, "torch.set_default_dtype(torch.float64); os.environ['MINE'] = '1'; nn.ReLU.forward = lambda *_: 7"
    )
    world.undo()
    check = (
        "str(torch.get_default_dtype()), 'MINE' in os.environ, nn.ReLU()(torch.ones(())).item(), 'model' in globals()"
    )
    assert on(world, check) == [("torch.float32", False, 1, True)] * 2
