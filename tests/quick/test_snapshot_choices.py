"""What to restore, from whom, and what fits another size. No process is needed."""

import pytest

from nbdist._faults.replicas import Damage
from nbdist._protocol import snapshots as s
from nbdist._protocol.snapshots import Tie, Use
from nbdist._protocol.stored_bytes import Cutout
from nbdist._snapshots import evidence, graph, heal_plan, in_step, made_from_rank, pairing, resizing, tensor_file, undo
from nbdist._snapshots.evidence import Evidence, Sharing
from nbdist._snapshots.graph import StoredObject
from nbdist._snapshots.points import Point, Step
from nbdist._snapshots.resizing import Fate, Spread


def record(name, needs=(), tie=None, weight=None, **attributes):
    """A variable with these attributes and, if `weight` is a number, a parameter with that content."""
    digests = {(name, f".{key}"): value for key, value in attributes.items()} | {(name, graph.FRAME): 0}
    regions = {} if weight is None else {f"{name}.w": s.Region(64, (weight,))}
    ties = {} if tie is None else {(path, s.EVERY_STEP): (tie, (0, 1)) for path in regions or [name]}
    stored = s.Region(1, (hash(tuple(digests.items())),))
    return s.VariableRecord(
        stored, regions, frozenset(needs), frozenset(), {}, {}, 0, digests, ties, {Use.WEIGHT: frozenset(regions)}
    )


@pytest.mark.parametrize(
    ("tie", "in_step", "ever", "last", "expected"),
    [
        (Tie.EQUAL, False, True, True, Sharing.REPLICA),
        (Tie.SHARED, False, True, True, Sharing.REPLICA),
        (Tie.FOLLOWS, False, True, False, Sharing.REPLICA),
        (Tie.FOLLOWS, False, True, True, Sharing.OWN),
        (Tie.MAY_FOLLOW, False, False, False, Sharing.PRESUMED),
        (Tie.MAY_FOLLOW, True, False, False, Sharing.REPLICA),
        (None, True, False, False, Sharing.REPLICA),
        (None, False, True, False, Sharing.OWN),
        (None, False, False, False, Sharing.UNKNOWN),
    ],
)
def test_the_rule_for_replicas(tie, in_step, ever, last, expected):
    assert evidence.verdict(tie, moved_in_step=in_step, ever_differed=ever, last_differed=last) is expected


def learnt(*snapshots, assigned=()):
    """Each snapshot has every rank's value of `x.n`."""
    known, before = Evidence(), [{}] * len(snapshots[0])
    for values in snapshots:
        after = [{"x": record("x", n=value)} for value in values]
        known.learn(before, after, assigned)
        before = after
    return known


@pytest.mark.parametrize(
    ("snapshots", "expected"),
    [
        ([(0, 0)], Sharing.UNKNOWN),
        ([(0, 0), (0, 0)], Sharing.UNKNOWN),
        ([(0, 0), (1, 1)], Sharing.REPLICA),
        ([(0, 0), (1, 1), (1, 1)], Sharing.REPLICA),
        ([(0, 0), (1, 1), (2, 3)], Sharing.OWN),
        ([(0, 0), (1, 2), (0, 0), (5, 5)], Sharing.OWN),
        ([(0,), (1,)], Sharing.UNKNOWN),
    ],
)
def test_what_snapshots_show(snapshots, expected):
    assert learnt(*snapshots).judge("x", [("x", ".n")], record("x"), 0, {}) == {("x", ".n"): expected}


def test_a_new_object_under_an_old_name_has_no_past():
    known = learnt((0, 1), (5, 5), (6, 6), assigned=["x"])
    assert known.judge("x", [("x", ".n")], record("x"), 0, {}) == {("x", ".n"): Sharing.REPLICA}


def heal(then, now, known=None, **more):
    """Rank 1 has died, and rank 0 has gone from `then` to `now`."""
    situation = heal_plan.Situation(1, then, {0: then, 1: then}, {0: now}, wanted={*then, *now}, **more)
    plan = heal_plan.plan(situation, known or Evidence())
    taken = {graph.label(*part) for parts in plan.parts.values() for part in parts}
    return plan.kept, taken, plan.whole, {graph.label(*part) for part in plan.stale}


def ddp(weight, **attributes):
    return record("m", tie=Tie.EQUAL, weight=weight, **attributes)


HOLDER = record("box", needs=["m"])


@pytest.mark.parametrize(
    ("then", "now", "kept", "taken", "whole", "stale"),
    [
        ({"x": record("x", n=0)}, {"x": record("x", n=0)}, {"x"}, set(), set(), set()),
        ({"x": record("x", n=0)}, {"x": record("x", n=1)}, set(), set(), set(), set()),
        ({}, {"x": record("x", n=1)}, set(), set(), set(), set()),
        ({}, {"m": ddp(1)}, set(), set(), {"m"}, set()),
        ({"m": ddp(1, me=1), "box": HOLDER}, {"m": ddp(2, me=1), "box": HOLDER}, {"m", "box"}, {"m.w"}, set(), set()),
        ({"m": ddp(1, seen=0)}, {"m": ddp(2, seen=4)}, {"m"}, {"m.w"}, set(), {"m.seen"}),
        (
            {"m": record("m", weight=1), "box": HOLDER},
            {"m": record("m", weight=2), "box": HOLDER},
            set(),
            set(),
            set(),
            set(),
        ),
        ({"m": record("m", n=1), "box": HOLDER}, {"m": record("m", n=2), "box": HOLDER}, set(), set(), set(), set()),
    ],
)
def test_what_a_new_rank_gets(then, now, kept, taken, whole, stale):
    assert heal(then, now) == (kept, taken, whole, stale)


def test_evidence_and_unprotected_cells_change_what_a_new_rank_gets():
    then, now = {"x": record("x", n=1)}, {"x": record("x", n=2)}
    assert heal(then, now, learnt((0, 0), (1, 1)))[:2] == ({"x"}, {"x.n"})
    assert heal(then, then, touched={"x"})[0] == set()
    assert heal(then, now, learnt((0, 0), (1, 1)), touched={"x"})[0] == {"x"}


@pytest.mark.parametrize(
    ("steps", "raised", "unsound", "source"),
    [
        ((3, 4), (), (), 1),
        ((4, 4), (0,), (), 1),
        ((4, 4), (1,), (), 0),
        ((3, 4), (1,), (), 1),
        ((3, 4), (), (1,), 0),
        ((3, 4), (), (0, 1), None),
    ],
)
def test_which_rank_the_others_catch_up_with(steps, raised, unsound, source):
    damage = Damage(True, True, False, dict(enumerate(steps)), frozenset(unsound), frozenset(), ())
    assert in_step.choose_source((0, 1), damage, raised) == source


@pytest.mark.parametrize(
    ("spread", "old_size", "fate"),
    [
        (Spread(), 2, Fate.CARRIED),
        (Spread(has_weights=True, differs=True, is_placed=True), 2, Fate.CARRIED),
        (Spread(is_made_from_rank=True), 2, Fate.CARRIED),
        (Spread(is_made_from_rank=True), 1, Fate.STAYS),
        (Spread(differs=True), 2, Fate.STAYS),
        (Spread(on_all_ranks=False, has_weights=True), 2, Fate.STAYS),
        (Spread(differs=True, is_made_from_rank=True), 2, Fate.DROPPED),
        (Spread(is_placed=True), 1, Fate.DROPPED),
        (Spread(is_laid_out=True), 2, Fate.DROPPED),
        (Spread(has_weights=True, is_laid_out=True), 2, Fate.MISFIT),
        (Spread(has_weights=True, weights_differ=True), 2, Fate.MISFIT),
        (Spread(has_weights=True, gradients_differ=True), 2, Fate.PENDING),
    ],
)
def test_what_fits_another_size(spread, old_size, fate):
    assert resizing.fate(spread, old_size) is fate


@pytest.mark.parametrize(
    ("contents", "size", "elsewhere", "passing", "expected"),
    [
        ((1, 2, 3), 3, (), (), set()),
        ((1, 2, 3), 2, (), (), {"x"}),
        ((1, 2, 1), 2, (), (), set()),
        ((1, 2, 3), 2, (3,), (), set()),
        ((1, 2, 3), 2, (), ("x",), set()),
        ((None, None, 3), 2, (), ("x",), {"x"}),
    ],
)
def test_which_tensors_a_smaller_world_would_lose(contents, size, elsewhere, passing, expected):
    ranks = [{"x": record("x", weight=content)} if content else {} for content in contents]
    assert resizing.endangered(ranks, resizing.own_parts(ranks, ()), size, elsewhere, passing) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("a = rank == 0; b = not a; c = 1", {"a", "b"}),
        ("a = dist.get_world_size(); b = int(os.environ['RANK'])", {"a", "b"}),
        ("a, b = 1, rank", {"b"}),
        ("a = rank; a = 0", set()),
        ("a = 8; a //= world_size", {"a"}),
        ("if rank == 0: a = 'out'\nelse: a = '/dev/null'", {"a"}),
        ("if rank == 0: best = model.state_dict()\nelse: best = None", set()),
        ("for x in X[rank::2]: loss = f(x, rank)", set()),
        ("model = DDP(net.to(rank), device_ids=[rank]); mesh = init_device_mesh('cpu', (world_size,))", set()),
        ("model = Net(rank); out = model(1)", {"model"}),
        ("model.me = rank", {"model.me"}),
        ("def part(rows): return rows[rank::2]\na = part(X)", {"a"}),
        ("def train(): print(rank); return 1\na = train()", set()),
        ("def f(rank): return rank\na = f(1)", set()),
        ("class Part:\n  def __init__(self): self.me = dist.get_rank()\na = Part()", {"a"}),
        ("s = DistributedSampler(X); loader = DataLoader(X, sampler=s)", {"s", "loader"}),
    ],
)
def test_what_was_made_from_the_rank(cell, expected):
    assert made_from_rank.find([], [("Cell In[1]", cell)], models={"model"}).lines.keys() == expected


@pytest.mark.parametrize(
    ("gaps", "count", "expected"),
    [
        ([1, 1, 0], 1, 1),
        ([1, 1, 0], 2, 0),
        ([1, 2, 0], 2, 1),
        ([1, 2, 0], 1, "run %distributed undo 2"),
        ([2, 1], 2, "run %distributed undo 3"),
        ([1, 0], 2, "at most %distributed undo 1 works"),
        ([0], 1, "nothing to undo"),
    ],
)
def test_where_an_undo_goes(gaps, count, expected):
    """`gaps` has the number of cells after each point."""
    points = [
        Point({}, steps=[Step(10 * at + n, "a cell", "", 0, ()) for n in range(gap)]) for at, gap in enumerate(gaps)
    ]
    if isinstance(expected, int):
        assert undo.target(points, count) is points[expected]
    else:
        with pytest.raises(ValueError, match=expected):
            undo.target(points, count)


def node(frame="Box", **parts):
    """A part that starts with "@" refers to a path."""
    encoded = {
        f".{key}": [graph.REFERENCE, item[1:]] if str(item).startswith("@") else item for key, item in parts.items()
    }
    return StoredObject(graph.MUTABLE, (frame,), encoded)


def test_partners_by_place_follow_the_steps_and_not_the_paths():
    stored = {"a": node(x="@a.x", y="@a.y"), "a.x": node(), "a.y": node()}
    living = {"a": node(x="@other", y="@other"), "other": node()}
    assert pairing.by_place(stored, living, [("a", "a")], lambda old, new: True) == {"a": "a", "a.x": "other"}
    assert pairing.by_place(stored, living, [("a", "a")], lambda old, new: new != "other") == {"a": "a"}


@pytest.mark.parametrize(
    ("living_at", "expected"),
    [({7: "b.moved"}, "b.moved"), ({7: "stranger"}, None), ({8: "b.moved"}, None)],
)
def test_an_address_counts_only_under_the_same_holder(living_at, expected):
    stored = {"a": node(x="@a.x"), "a.x": node()}
    living = {"b": node(moved="@b.moved"), "b.moved": node(), "stranger": node()}
    assert pairing.by_identity(stored, living, {"a": "b"}, {"a.x": 7}, living_at).get("a.x") == expected


def test_an_object_is_made_anew_if_its_frame_holds_a_new_one():
    stored = {"view": node([graph.REFERENCE, "base"]), "base": node("Old"), "holder": node(x="@base")}
    living = stored | {"base": node("New")}
    assert pairing.reusable(stored, living, {path: path for path in stored}, (), {}) == {"holder": "holder"}


def test_a_merge_takes_parts_and_what_only_they_hold():
    own = {"a": node(me=1, step=0, gone=1, kept="@k"), "k": node(n=1)}
    other = {"a": node(me=0, step=5, new="@n", kept="@k"), "k": node(n=0), "n": node(back="@k")}
    assert graph.merge(own, other, [("a", ".step"), ("a", ".new"), ("a", ".gone")]) == {"n"}
    assert own == {"a": node(me=1, step=5, new="@n", kept="@k"), "k": node(n=1), "n": node(back="@k")}


def shard(content, start=0, stop=4, holders=()):
    return s.Shard("float32", 4, (4,), holders, s.Region(16, (content,)), Cutout((((start, stop),),), False, 0, (1,)))


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ([shard(1), shard(1)], {"w": [0]}),
        ([shard(1), shard(2)], {"w": [0], "w@rank1": [1]}),
        ([shard(1, 0, 2, (0, 1)), shard(2, 2, 4, (0, 1))], {"w": [0, 1]}),
        ([shard(1, 0, 4, (0, 1)), shard(1, 0, 4, (0, 1))], {"w": [0]}),
        ([shard(1, 0, 2, (0, 1))], {}),
    ],
)
def test_which_tensors_a_folder_holds(shards, expected):
    wholes, _ = tensor_file.gather([{"w": own} for own in shards])
    assert {whole.name: list(whole.shards) for whole in wholes} == expected
