"""Where a cell may pause, whether the ranks' places fit together, and how a stopped cell is written out."""

import ast
from textwrap import dedent

import pytest

from nbdist._protocol.traffic import Lane, Route, Traffic
from nbdist._resuming import lining_up, loops, stopped_source

RANKS = (0, 1, 2)
WORLD = Lane("0", RANKS, "gloo")
PAIR = Lane("1", (0, 1), "gloo")


def route(source, target):
    return Route("0", RANKS, source, target, 0)


@pytest.mark.parametrize(
    ("traffic", "behind"),
    [
        ([Traffic(issued={WORLD: 3})] * 3, set()),
        ([Traffic(issued={WORLD: 3}), Traffic(issued={WORLD: 2}), Traffic()], {1, 2}),
        ([Traffic(issued={PAIR: 3}), Traffic(issued={PAIR: 3}), Traffic()], set()),
        ([Traffic(sent={route(0, 1): 2}), Traffic(received={route(0, 1): 2}), Traffic()], set()),
        ([Traffic(sent={route(0, 1): 2}), Traffic(received={route(0, 1): 1}), Traffic()], {1}),
        ([Traffic(), Traffic(received={route(0, 1): 1}), Traffic()], {0}),
        ([Traffic(sent={route(0, 1): 1}), Traffic(received={route(None, 1): 1}), Traffic()], set()),
        ([Traffic(), Traffic(received={route(None, 1): 1}), Traffic()], {0, 2}),
    ],
)
def test_a_rank_is_behind_until_it_has_matched_what_the_others_issued(traffic, behind):
    assert lining_up.behind(dict(enumerate(traffic))) == behind


@pytest.mark.parametrize(
    ("cell", "lines"),
    [
        ("for a in b:\n while c:\n  pass", [1, 2]),
        ("if a:\n pass\nelse:\n for b in c:\n  pass", [4]),
        ("try:\n for a in b:\n  pass\nexcept E:\n for a in b:\n  pass", [2]),
        ("with a:\n for b in c:\n  pass", []),
        ("def f():\n for a in b:\n  pass\n[a for a in b]", []),
        ("while a:\n pass\nelse:\n pass", []),
    ],
)
def test_the_loops_that_have_safe_points(cell, lines):
    assert [site.node.lineno for site in loops.find(ast.parse(cell))] == lines


NESTED = """
    for outer in range(5):
        seen.append("start")
        for inner in range(2):
            seen.append((outer, inner))
        else:
            seen.append("else")
        seen.append("end")
    seen.append("after")
"""


@pytest.mark.parametrize(
    ("cell", "loop", "iterations", "seen"),
    [
        ("for a in 'xyz':\n seen.append(a)\nelse:\n seen.append(0)\nseen.append(1)", 0, 2, ["x", "y"]),
        ("while True:\n seen.append(0)\n continue", 0, 3, [0, 0, 0]),
        ("if True:\n for a in 'xyz':\n  seen.append(a)\n seen.append(0)\nseen.append(1)", 0, 1, ["x"]),
        (NESTED, 0, 1, ["start", (0, 0), (0, 1), "else", "end"]),
        (NESTED, 1, 3, ["start", (0, 0), (0, 1), "else", "end", "start", (1, 0)]),
        (NESTED, 1, 2, ["start", (0, 0), (0, 1)]),
    ],
)
def test_a_stopped_cell_is_written_to_end_where_it_was_stopped(cell, loop, iterations, seen):
    variables = {"seen": []}
    exec(stopped_source.as_far_as(dedent(cell), loop, iterations), variables)
    assert variables["seen"] == seen
