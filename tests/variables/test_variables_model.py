"""Random notebooks against a model of the variable rules that is too simple to be wrong."""

import os
import random
from dataclasses import dataclass, field

import pytest
from support import on

import nbdist

NAMES = "abc"
SEEDS = int(os.environ.get("NBDIST_SEEDS", 6))


@dataclass
class Rank:
    names: dict = field(default_factory=dict)
    own: dict = field(default_factory=dict)  # name: the notebook's list at that time, as it then read
    since: dict = field(default_factory=dict)
    twins: dict = field(default_factory=dict)  # id of the notebook's list: [it, the rank's, each as last synced]


class Model:
    """Every value is a flat list, and every name's assignments have a time."""

    def __init__(self):
        self.names, self.assigned, self.changed, self.snapshots = {}, {}, {}, set()
        self.ranks, self.clock = [Rank(), Rank()], 0

    def tick(self):
        self.clock += 1
        return self.clock

    def bind(self, name, value):
        if value is not self.names.get(name):
            self.names[name] = value
            self.assigned[name] = self.changed[name] = self.tick()
            self.snapshots.discard(name)

    def delete(self, name):
        del self.names[name]
        self.changed[name] = self.tick()
        self.snapshots.discard(name)

    def pulled(self, name, value):
        self.names[name] = value
        self.snapshots.add(name)
        for rank in self.ranks:
            self.forget_outdated(rank)
            rank.own[name], rank.since[name] = None, self.tick()

    def is_notebooks(self, rank, name):
        newer = self.assigned.get(name, 0) > rank.since.get(name, -1)
        return name in self.names and (name not in rank.own or newer)

    def forget_outdated(self, rank):
        for name in [name for name in rank.names if name not in rank.own and self.changed[name] > rank.since[name]]:
            del rank.names[name]

    def twin_in_use(self, rank, name):
        if self.is_notebooks(rank, name):
            return rank.twins.get(id(self.names[name]))
        return next((twin for twin in rank.twins.values() if twin[1] is rank.names.get(name)), None)

    def conflicts(self, ranks, name):
        """The notebook's lists that both sides have changed."""
        twins = filter(None, (self.twin_in_use(rank, name) for rank in ranks))
        found = [twin[0] for twin in twins if twin[0] != twin[2] and twin[1] != twin[3]]
        return found + [self.names[name] for rank in ranks if self.is_shadowed(rank, name)]

    def is_shadowed(self, rank, name):
        kept = name in self.names and not self.is_notebooks(rank, name)
        return kept and rank.own[name] not in (None, self.names[name])

    def accept(self, ranks, name):
        for value in self.conflicts(ranks, name):
            for twin in filter(None, (rank.twins.get(id(value)) for rank in ranks)):
                twin[2] = list(value)
        for rank in ranks:
            if self.is_shadowed(rank, name):
                rank.own[name] = list(self.names[name])

    def read(self, rank, name, push):
        if push or self.is_notebooks(rank, name):
            value = self.names[name]
            rank.twins.setdefault(id(value), [value, list(value), list(value), list(value)])
            rank.own.pop(name, None)
            rank.names[name], rank.since[name] = rank.twins[id(value)][1], self.tick()
        twin = self.twin_in_use(rank, name)
        if twin is not None and (push or twin[0] != twin[2]):
            twin[1][:], twin[2], twin[3] = twin[0], list(twin[0]), list(twin[0])

    def write(self, rank, name, value):
        shadowed = name in self.names and name not in self.snapshots
        rank.own[name], rank.since[name] = list(self.names[name]) if shadowed else None, self.tick()
        rank.names[name] = value


def notebook_step(rng, main, model, number):
    name, other = rng.sample(NAMES, 2)
    action = rng.choice(["bind", "mutate", "mutate", "alias", "delete"]) if name in model.names else "bind"
    if action == "bind":
        model.bind(name, [number])
        main(source := f"{name} = [{number}]; keep.append({name})")
    elif action == "mutate":
        model.names[name].append(number)
        main(source := f"{name}.append({number})")
    elif action == "alias" and name not in model.snapshots and other not in model.snapshots:
        model.bind(other, model.names[name])
        main(source := f"{other} = {name}")
    else:
        model.delete(name)
        main(source := f"del {name}")
    return source


def rank_step(rng, main, world, model, number):
    name, other = rng.sample(NAMES, 2)
    chosen = rng.choice([(0, 1), (0, 1), (0,), (1,)])
    ranks = [model.ranks[rank] for rank in chosen]
    action = rng.choice(["read", "helper", "mutate", "mutate", "bind", "alias", "pull", "push"])
    if action == "push":
        if name in model.names and name not in model.snapshots:
            for rank in model.ranks:
                model.read(rank, name, push=True)
            world.push(**{name: main[name]})
            on(world, f"held.append({name})")
        return f"push {name}"
    if action == "bind":
        on(world, f"{name} = [{number}, rank]", ranks=chosen)
        for index in chosen:
            model.write(model.ranks[index], name, [number, index])
        return f"{chosen}: bind {name}"
    # `held` keeps the ranks from dropping their copies, which the model does not follow.
    read = f"get_{name}()" if action == "helper" else name
    source = f"held.append({read}); " + {"mutate": f"{name}.append({number}); ", "alias": f"{other} = {name}; "}.get(
        action, ""
    )
    if model.conflicts(ranks, name):
        with pytest.raises(nbdist.TransferError, match="changed in place"):
            on(world, source, ranks=chosen)
        model.accept(ranks, name)
        return f"{chosen}: conflict on {name}"
    for rank in ranks:
        model.forget_outdated(rank)
        model.read(rank, name, push=False)
    source = f"try:\n  {source}got = {read}\nexcept NameError:\n  got = None\ngot"
    found = on(world, source, ranks=chosen)
    for rank in [rank for rank in ranks if name in rank.names]:
        if action == "mutate":
            rank.names[name].append(number)
        elif action == "alias" and rank.names.get(other) is not rank.names[name]:
            model.write(rank, other, rank.names[name])
    assert found == [rank.names.get(name) for rank in ranks], source
    if action == "pull" and found[0] is not None:
        main.variables[name] = world.pull(name, chosen[0])[chosen[0]]
        model.pulled(name, list(found[0]))
        on(world, "pass")
    return f"{chosen}: {action} {name} ({other})"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_notebooks_follow_the_rules(main, world, seed):
    rng, model, story = random.Random(seed), Model(), []
    main("keep = []\n" + "\n".join(f"def get_{name}(): return {name}" for name in NAMES))
    on(world, "import types; held = types.ModuleType('held'); held.append = [].append")
    try:
        for number in range(150):
            if rng.random() < 0.4:
                story.append(notebook_step(rng, main, model, number))
                on(world, "pass")  # a script's assignments are seen when it next runs something on the ranks
                for rank in model.ranks:
                    model.forget_outdated(rank)
            else:
                story.append(rank_step(rng, main, world, model, number))
    except BaseException:
        print("\n".join(story))
        raise
