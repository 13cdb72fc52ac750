"""Rewrites a cell that was stopped, so that it ends by itself at the same place. `export` and `--replay` use that."""

import ast

from . import loops

_ISLICE = "from itertools import islice"
_LEFT = "iterations_left"


def as_far_as(python: str, number: int, iterations: int) -> str:
    """Return the cell, ending once the loop with this number has had so many iterations in all."""
    tree = ast.parse(python)
    site = loops.find(tree)[number]
    loop = site.node
    enclosing = [stop for stop in site.way if isinstance(stop.statement, loops.Loop)]
    outermost = enclosing[0]
    preface = []

    if isinstance(loop, ast.For):
        preface += ast.parse(_ISLICE).body
        limit = ast.Name(_LEFT) if len(enclosing) > 1 else ast.Constant(iterations)
        loop.iter = ast.Call(ast.Name("islice"), [loop.iter, limit], [])
    else:
        loop.test = ast.BoolOp(ast.And(), [ast.Name(_LEFT), loop.test])
    if isinstance(loop, ast.While) or len(enclosing) > 1:
        preface += ast.parse(f"{_LEFT} = {iterations}").body
        loop.body[:0] = ast.parse(f"{_LEFT} -= 1").body

    for stop in enclosing[1:]:
        stop.block.insert(stop.block.index(stop.statement) + 1, ast.If(_is_over(), [ast.Break()], []))
        if stop.statement.orelse:  # type: ignore[attr-defined]
            _guard_else(stop.statement)
    outermost.statement.orelse = []  # type: ignore[attr-defined]
    for stop in site.way[: site.way.index(outermost) + 1]:
        del stop.block[stop.block.index(stop.statement) + 1 :]
    outermost.block[-1:-1] = preface
    return ast.unparse(ast.fix_missing_locations(tree)) + "\n"


def _is_over() -> ast.expr:
    return ast.UnaryOp(ast.Not(), ast.Name(_LEFT))


def _guard_else(loop: ast.stmt) -> None:
    assert isinstance(loop, loops.Loop)
    loop.orelse = [ast.If(ast.Name(_LEFT), loop.orelse, [])]
