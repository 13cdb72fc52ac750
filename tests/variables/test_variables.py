import os
import sys
import weakref

import pytest
import torch
from support import on

import nbdist

COUNTED = """
class Counted:
    def __init__(self): self.payload = [1]
    def __setstate__(self, state):
        import builtins
        builtins.arrivals = getattr(builtins, "arrivals", 0) + 1
        self.__dict__.update(state)
"""


def test_only_what_is_read_travels(main, world):
    main("import threading; lock = threading.Lock(); used = 1; unused = 2")
    assert on(world, "used, 'unused' in globals(), 'lock' in globals()") == [(1, False, False)] * 2


def test_a_proxy_with_nothing_behind_it_is_named(main, world):
    main(making := "import weakref; box = [1, weakref.proxy(set())]")
    with pytest.raises(nbdist.TransferError, match=r"`box\[1\]` cannot be pickled \(ReferenceError"):
        on(world, "box")
    on(world, making)
    with pytest.raises(nbdist.TransferError, match=r"`box\[1\]` cannot be pickled \(ReferenceError"):
        world.pull("box", 0)


def test_a_name_assigned_before_a_helper_reads_it_is_not_sent(main, world):
    main("import threading; model = threading.Lock()\ndef show(): return model")
    assert on(world, "model = rank\nshow()") == [0, 1]


def test_globals_of_functions_and_classes_travel(main, world):
    main("a, b = 1, 10\ndef f(): return a\nclass C:\n  @property\n  def p(self): return f() + b\nbox = {'c': C()}")
    assert on(world, "box['c'].p") == [11, 11]


def test_an_object_made_on_the_ranks_sees_new_globals(main, world):
    main("scale = 2\nclass Net:\n  def __call__(self): return scale")
    on(world, "net = Net()\ndef own(): return offset")
    main("scale = 3; offset = 7")
    assert on(world, "net(), own()") == [(3, 7)] * 2


def test_functions_use_the_ranks_namespace(main, world):
    main("count = 0\ndef bump():\n  global count\n  count += rank + 1")
    on(world, "bump(); bump()")
    assert on(world, "count") == [2, 4]
    assert main["count"] == 0


def test_submodules_follow_their_package(main, world):
    main("import xml.dom.minidom")
    assert on(world, "xml.dom.minidom.__name__") == ["xml.dom.minidom"] * 2


def test_the_last_assignment_wins_and_replacing_is_announced(main, world, capsys):
    main("x = [1]")
    on(world, "x = x + [rank]")
    assert on(world, "x") == [[1, 0], [1, 1]]
    assert "replaced" not in capsys.readouterr().err
    main("x = [2]")
    assert on(world, "x") == [[2], [2]]
    assert "The notebook's `x` replaced what ranks 0-1 had written" in capsys.readouterr().err


def test_a_ranks_assignment_beats_an_earlier_unsent_one(main, world):
    main("x = 1")
    on(world, "x")
    main("x = 2")
    on(world, "if rank == 0: x = 1")
    assert on(world, "x") == [1, 2]


def test_deleting_in_the_notebook_spares_the_ranks_own(main, world):
    main("sent = [1]; rebound = [1]")
    on(world, "sent; rebound = 5")
    main("del sent, rebound")
    assert on(world, "rebound") == [5, 5]
    with pytest.raises(nbdist.RankError, match="name 'sent' is not defined"):
        on(world, "sent")


def test_eval_never_finds_an_outdated_value(main, world):
    main("x = [1]")
    on(world, "x")
    main("x = [2]")
    with pytest.raises(nbdist.RankError, match="--push x"):
        on(world, "eval('x')")


@pytest.mark.parametrize(
    ("made", "changed", "probe", "expected"),
    [
        ("{'lr': 1, 'old': 0}", "v['lr'] = 2; del v['old']", "h", {"lr": 2}),
        ("[1, [2]]", "v[1].append(3)", "h", [1, [2, 3]]),
        ("{1}", "v.add(2)", "h", {1, 2}),
        ("__import__('collections').Counter('a')", "v['a'] += 1", "dict(h)", {"a": 2}),
        ("__import__('argparse').Namespace(a=1, b=2)", "v.a = 5; del v.b", "vars(h)", {"a": 5}),
        ("torch.zeros(2)", "v += 1", "h.tolist()", [1, 1]),
        ("torch.zeros(2)", "v.numpy()[0] = 4", "h.tolist()", [4, 0]),
        ("torch.zeros(2)", "v.data = torch.ones(3)", "h.tolist()", [1, 1, 1]),
        ("torch.zeros(1 << 20)", "v.data[777] = 4", "h.sum().item()", 4),
        ("np.zeros(2)", "v[1] = 3", "h.tolist()", [0, 3]),
        ("nn.Linear(1, 1)", "v.eval(); v.bias.data.fill_(2)", "h.training, h.bias.item()", (False, 2)),
        ("{'rng': np.random.RandomState(0)}", "v['rng'].seed(1)", "h['rng'].randint(100)", 37),
        ("__import__('pandas').DataFrame({'a': [1]})", "v['b'] = 2; v.loc[0, 'a'] = 7", "h.sum().sum()", 9),
        ("type('C', (), {'k': 1})", "v.k = 2", "h.k", 2),
    ],
)
def test_a_change_in_place_reaches_whoever_holds_the_object(main, world, made, changed, probe, expected):
    main(f"v = {made}")
    on(world, "h = v")
    main(changed)
    assert on(world, probe) == [expected] * 2
    assert on(world, "h is v") == [True, True]


@pytest.mark.parametrize(
    ("before", "after", "seed", "noted"),
    [
        ("box = [g]", "box[0]", 1, True),
        ("box = [g]", "g; box[0]", 1, True),
        ("box = [g]", "g", 2, True),
        ("box = [g]", "box = [g]; box[0]", 2, False),
        ("box = []; g; None", "g", 2, False),
    ],
)
def test_holders_of_what_cannot_change_in_place_get_a_note(main, world, capsys, before, after, seed, noted):
    main("g = torch.Generator().manual_seed(1)")
    on(world, before)
    main("g.manual_seed(2)")
    assert on(world, f"{after}.initial_seed()") == [seed] * 2
    assert ("`g` changed in the notebook, but cannot be updated in place" in capsys.readouterr().err) == noted


def test_a_slice_made_on_the_ranks_sees_a_change(main, world):
    main("data = torch.zeros(4)")
    on(world, "shard = data[rank::2]")
    main("data += torch.arange(4)")
    assert on(world, "shard.tolist()") == [[0, 2], [1, 3]]


def test_a_part_that_setstate_copies_still_follows(main, world):
    main("class C:\n  def __setstate__(self, state): self.items = list(state['items'])\nc = C(); c.items = [1]")
    on(world, "c; None")
    main("c.items.append(2)")
    assert on(world, "c.items") == [[1, 2]] * 2


def test_a_change_that_cannot_be_applied_fails_and_is_not_forgotten(main, world):
    main(
        """
class Once:
    def __setstate__(self, state):
        used = __import__("builtins").__dict__.setdefault("used", [])
        assert self not in used, "twice"
        used.append(self); vars(self).update(state)
once = Once(); once.x = 1
"""
    )
    on(world, "once.x")
    main("once.x = 2")
    with pytest.raises(nbdist.RankError, match="twice"):
        on(world, "once.x")
    assert on(world, "once.x") == [2, 2]


def test_cached_functions_and_properties_travel(main, world):
    main("import functools\nk = 1\n@functools.cache\ndef fib(n): return k if n < 2 else fib(n - 1) + fib(n - 2)")
    main("class C:\n  @functools.cached_property\n  def p(self): return [fib(10)]")
    assert on(world, "c = C(); c.p, c.p is c.p") == [([89], True)] * 2
    assert on(world, "fib.cache_info().currsize") == [11, 11]


def test_closures_keep_sharing_their_variables(main, world):
    main("def make():\n  n = 0\n  def up():\n    nonlocal n; n += 1\n  return up, lambda: n\nup, get = make()")
    on(world, "up()")
    assert on(world, "get()") == [1, 1]


@pytest.mark.parametrize("ranks_do", ["cfg['b'].append(rank)", "cfg = dict(cfg, b=[rank])"])
def test_a_conflict_fails_once_and_then_keeps_the_ranks_value(main, world, ranks_do):
    main("cfg = {'a': 1, 'b': []}")
    on(world, ranks_do)
    main("cfg['a'] = 2")
    with pytest.raises(nbdist.TransferError, match="--push cfg"):
        on(world, "ran = True; cfg")
    assert on(world, "'ran' in globals(), cfg") == [(False, {"a": 1, "b": [rank]}) for rank in (0, 1)]
    world.push(cfg=main["cfg"])
    assert on(world, "cfg") == [{"a": 2, "b": []}] * 2


def test_a_conflict_is_found_through_a_holder(main, world):
    main("w = torch.zeros(1)")
    on(world, "holder = [w]; dist.all_reduce(w.data.add_(1))")
    main("w += 5")
    with pytest.raises(nbdist.TransferError, match="`w` changed in place"):
        on(world, "holder")


def test_pushing_resets_in_place_so_the_optimizer_still_fits(main, world):
    main("net = nn.Linear(1, 1); net.bias.data.zero_()")
    on(world, "opt = torch.optim.SGD(net.parameters(), 1); net(torch.ones(1)).backward(); opt.step()")
    world.push(net=main["net"])
    assert on(world, "before = net.bias.item(); opt.step(); before, net.bias.item()") == [(0, -1)] * 2


def test_a_preloaded_name_comes_back_when_the_notebook_deletes_its_own(main, world):
    main("dist = 3")
    assert on(world, "torch.tensor(dist).item()") == [3, 3]
    main("del torch; dist = 4")
    assert on(world, "torch.ones(1).item()") == [1, 1]
    on(world, "import torch.distributed as dist")
    assert on(world, "dist.get_rank()") == [0, 1]


def test_an_unchanged_value_is_sent_once(main, world):
    main(COUNTED + "c = Counted(); box = {'c': c, 'n': 0}")
    on(world, "c; None")
    on(world, "box; None")
    main("box['n'] = 1; alias = c")
    assert on(world, "box['n'], box['c'] is c is alias, arrivals") == [(1, True, 1)] * 2


def test_objects_that_pickle_through_temporaries_are_not_taken_for_changed(main, world):
    main("import pandas as pd; df = pd.DataFrame({'a': [1.0], 's': ['x']}); opt = torch.optim.Adam([torch.ones(1)])")
    on(world, "df['a'] += rank; opt.param_groups[0]['lr'] = rank")
    assert on(world, "df['a'].item(), opt.param_groups[0]['lr']") == [(1, 0), (2, 1)]


def test_a_large_tensor_read_in_three_cells_is_sent_once(main, world, capsys):
    main("big = torch.ones(125_000_000)")
    addresses = [on(world, "big.data_ptr(), big[-1].item()") for _ in range(3)]
    assert addresses[0] == addresses[1] == addresses[2]
    assert capsys.readouterr().err.count("Sent `big` from the notebook (477 MiB)") == 1


def test_a_pulled_value_is_a_snapshot(main, world):
    on(world, "state = {'rank': rank}")
    main.variables["state"] = world.pull("state")[0]
    main("state['rank'] = 9")
    assert on(world, "state") == [{"rank": 0}, {"rank": 1}]
    world.push(state=main["state"])
    assert on(world, "state") == [{"rank": 9}] * 2


@pytest.mark.parametrize(("first", "second"), [("whole", "part"), ("part", "whole"), ("whole, part", "")])
def test_tensors_share_memory_across_cells(main, world, first, second):
    main("whole = torch.zeros(4, 4); part = whole[1:3, 1]")
    on(world, f"{first}; None")
    on(world, f"{second or 0}; part += 1")
    assert on(world, "whole.sum(1).tolist()") == [[0, 1, 1, 0]] * 2
    assert main["whole.sum()"] == 0


def test_a_new_view_of_a_changed_tensor_is_current(main, world):
    main("whole = torch.zeros(4)")
    on(world, "whole; None")
    main("whole += 1; part = whole[2:]; array = whole.numpy()[:1]")
    assert on(world, "array += 1; part.tolist()") == [[1, 1]] * 2
    assert on(world, "whole.tolist()") == [[2, 1, 1, 1]] * 2


def test_classes_stay_the_same_class_both_ways(main, world):
    main("k = 1\nclass A:\n  def get(self): return k\nmethod = A.get\ndef f(): pass")
    on(world, "a = A()\nclass B(A): pass\nb = B()")
    (a, b, f), (_, other, _) = on(world, "a, b, f")
    main("k = 2")
    assert type(a) is main["A"] and a.get() == 2 and main["A.get is method"] and f is main["f"]
    assert type(b) is type(other) and isinstance(b, main["A"])
    world.push(back=b)
    assert on(world, "type(back) is B") == [True, True]


def test_a_function_made_on_the_ranks_comes_home_with_its_globals(world):
    on(world, "import math; k = rank\ndef f(): return math.sqrt(4) + k")
    assert [f() for f in world.pull("f")] == [2, 3]


def test_enums_dataclasses_and_named_tuples(main, world):
    main(
        "import dataclasses, enum, typing\nclass E(enum.Enum):\n  A = 1\n"
        "@dataclasses.dataclass(slots=True)\nclass D:\n  e: E = E.A\n  xs: list = dataclasses.field(default_factory=list)\n"
        "class N(typing.NamedTuple):\n  d: D\nn = N(D())"
    )
    assert on(world, "n, N(D()) == n")[1] == (main["n"], True)
    main("n.d.xs = [1]")
    assert on(world, "dataclasses.asdict(n.d)")[1] == {"e": main["E.A"], "xs": [1]}


def test_the_ranks_own_names_are_never_sent_and_noted_once(main, world, capsys):
    main("rank, world_size, device = 7, 2, torch.device('cpu')")
    assert on(world, "rank, world_size, str(device)") == on(world, "rank, 2, 'cpu'") == [(0, 2, "cpu"), (1, 2, "cpu")]
    assert capsys.readouterr().err.count("is not sent") == 1


def test_random_state_does_not_travel(world, capsys):
    torch.manual_seed(0)
    try:
        draws = on(world, "import numpy, random\ntorch.rand(1).item(), numpy.random.rand(), random.random()")
        on(world, "1")
    finally:
        torch.seed()
    assert len(set(draws[0] + draws[1])) == 6
    assert capsys.readouterr().err.count("torch seed does not reach the ranks") == 1


def test_the_ranks_follow_the_process_without_losing_their_own_changes(world, monkeypatch, tmp_path):
    on(
        world,
        "import os, sys; os.environ['MINE'] = '1'; sys.path.append('/mine'); torch.backends.cudnn.benchmark = True",
    )
    (tmp_path / "late_module.py").write_text("x = 5")
    monkeypatch.setenv("THEIRS", "2")
    monkeypatch.setenv("RANK", "9")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True)
    try:
        state = on(
            world,
            """
            import late_module
            (os.environ['MINE'], os.environ['THEIRS'], os.environ['RANK'], late_module.x, sys.path[-1], os.getcwd(),
             torch.ones(1).dtype, torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
             torch.backends.cudnn.benchmark)
            """,
        )
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert state[1] == ("1", "2", "1", 5, "/mine", str(tmp_path), torch.float64, "high", True, True)
    monkeypatch.delenv("THEIRS")
    assert on(world, "'THEIRS' in os.environ, torch.ones(1).dtype") == [(False, torch.float32)] * 2


def test_a_changed_source_file_gets_one_note(world, monkeypatch, tmp_path, capsys):
    (source := tmp_path / "edited_module.py").write_text("x = 1")
    monkeypatch.syspath_prepend(tmp_path)
    on(world, "import edited_module")
    source.write_text("x = 22")
    os.utime(source, (1, 1))
    assert on(world, "edited_module.x") == on(world, "edited_module.x") == [1, 1]
    assert capsys.readouterr().err.count("edited_module.py has changed") == 1
    assert "edited_module" not in sys.modules


def test_neither_side_keeps_what_the_user_dropped(main, world):
    main("box = {'t': torch.ones(3)}")
    on(world, "import weakref; watch = weakref.ref(box['t']); box = None")
    assert on(world, "watch() is None") == [True, True]
    watch = weakref.ref(main["box['t']"])
    main("del box")
    on(world, "1")
    assert watch() is None
