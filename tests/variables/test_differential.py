"""Random programs, run once in one process and once split between the notebook and a rank."""

import os
import random
import sys
import types

import pytest
from support import on

import nbdist
from nbdist._variables import blocks, fingerprint, patches, scan

SEEDS = int(os.environ.get("NBDIST_SEEDS", 12))
SETUP = """
import numpy as np, torch
class Box:
    def __init__(self, inner): self.inner = inner
def pick(value, *path):
    for step in path:
        parts = list(value.values()) if type(value) is dict else value if type(value) in (list, tuple) else [value.inner] if type(value) is Box else ()
        if not parts: break
        value = parts[step % len(parts)]
    return value
def edit(value, item, n):
    if type(value) is list: value.append(item) if n % 3 else value and value.pop(0)
    elif type(value) is dict: value[n % 4] = item
    elif type(value) is Box: value.inner = item
    elif torch.is_tensor(value): value.t_() if n % 4 == 0 else value.add_(n)
    elif type(value) is np.ndarray: value += n
def view(value): return value[1:] if torch.is_tensor(value) or type(value) in (np.ndarray, list) else (value,)
def show(*values):
    seen = {}
    def walk(value):
        if type(value) in (int, str): return value
        if type(value) is tuple: return tuple(map(walk, value))
        if id(value) in seen: return "again", seen[id(value)]
        seen[id(value)] = len(seen)
        if type(value) is dict: return {key: walk(item) for key, item in value.items()}
        if type(value) is Box: return "box", walk(value.inner)
        return [walk(item) for item in value] if type(value) is list else value.tolist()
    return walk(values), getattr(library, "patched", tuple)()
"""
MADE = [
    "[{{'id': i, 'tags': [i, {n}]}} for i in range(8)]",
    "{{i: Box([i]) for i in range(8)}}",
    "[(torch.full([2, 2], i), [{n}]) for i in range(7)]",
    "torch.arange({n}, {n} + 9).view(3, 3)",
    "np.arange({n}, {n} + 6)",
    "[{part}, {n}]",
    "Box({part})",
    "view({part})",
    "{part}",
]
NAMES = "abcd"


def statement(rng, n, made, on_rank):
    def part():
        return f"pick({rng.choice(made)}, *{[rng.randrange(9) for _ in range(rng.randrange(4))]})" if made else "[0]"

    if (kind := rng.random()) < 0.05 and not on_rank:
        return rng.choice([f"library.patched = lambda: {n}", "library.patched = None; del library.patched"])
    if kind < 0.45 or not made:
        name, value = rng.choice(NAMES), rng.choice(MADE).format(n=n, part=part())
        return f"{name} = {value}"
    return f"edit({part()}, {rng.choice([str(n), f'[{n}]', part()])}, {n})"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_split_program_is_equal_or_refused(main, make_world, monkeypatch, tmp_path, seed):
    """The notebook never sees the rank's work, so once the rank has written, it only rebinds and patches."""
    if seed % 2:  # so that small values make blocks
        monkeypatch.setattr(blocks, "LEAST", 5)
        monkeypatch.setattr(fingerprint, "MANY", 6)
        monkeypatch.setattr(scan, "MANY", 6)
    (tmp_path / "library.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "library", raising=False)
    monkeypatch.setattr(patches, "_places", {})
    monkeypatch.setattr(patches.notebook_code, "sources", lambda start=0: story[-40:])
    rng, world, story = random.Random(seed), make_world(1), []
    main(f"import library\n{SETUP}")
    for _ in range(4):
        alone, made = {"library": types.SimpleNamespace()}, []
        exec(SETUP, alone)
        vars(main["library"]).pop("patched", None)
        main(f"{' = '.join(NAMES)} = object()")
        for n in range(1, 45):
            on_rank = n > 30 and rng.random() < 0.8
            source = statement(rng, n, made, on_rank)
            if n > 30 and not on_rank and "pick" in source:
                continue
            story.append(source)
            exec(source, alone)
            made += {source[0]}.intersection(NAMES).difference(made) if source[1] == " " else ()
            try:
                on(world, source) if on_rank else main(source)
                if made and rng.random() < 0.5:
                    probe = f"show({', '.join(rng.sample(made, rng.randint(1, len(made))))})"
                    assert on(world, probe) == [eval(probe, alone)], "\n".join([*story, probe])
            except nbdist.TransferError:
                if n <= 30:  # the rank has changed nothing, so there is no reason to refuse
                    raise
                break
