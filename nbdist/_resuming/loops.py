"""Finds the loops of a cell that have safe points, and rewrites the cell so that a rank can pause and resume there.

A loop counts if it stands in the cell itself, or in another loop, an `if` or the body of a `try`. One in a `with` does
not, since entering that again could do anything, such as empty a file.

    for x in items:    ->    for x in LOOPS.over(0, LOOPS.begin(0), items):
    while test:        ->    for LOOPS.item in LOOPS.forever(0):
                                 if not test: break

A resumed cell also has `LOOPS.seeking`, which is true until it has reached its position. Meanwhile it skips statements,
and enters each branch and loop on the way without evaluating its header.
"""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

LOOPS = "__nbdist_loops__"  # the name of a rank's `Loops` among the built-ins
Loop = ast.For | ast.While
N = TypeVar("N", bound=ast.AST)


class Stop(NamedTuple):
    """One statement on the way from the top of a cell down to a loop."""

    block: list[ast.stmt]
    statement: ast.stmt


class LoopSite(NamedTuple):
    """A loop in the source. Its number is its index in the result of `find`."""

    node: Loop
    parent: int | None  # the number of the loop around it
    way: tuple[Stop, ...]  # The last of these is the loop itself.

    @property
    def header_lines(self) -> range:
        last = self.node.iter if isinstance(self.node, ast.For) else self.node.test
        return range(self.node.lineno, (last.end_lineno or last.lineno) + 1)

    @property
    def is_in_try(self) -> bool:
        return any(isinstance(stop.statement, ast.Try) for stop in self.way)


def find(tree: ast.Module) -> list[LoopSite]:
    sites: list[LoopSite] = []

    def search(block: list[ast.stmt], parent: int | None, above: tuple[Stop, ...]) -> None:
        for statement in block:
            way = (*above, Stop(block, statement))
            inner_parent = parent
            if isinstance(statement, ast.While) and statement.orelse:  # As a `for`, it would skip its `else`.
                continue
            if isinstance(statement, Loop):
                inner_parent = len(sites)
                sites.append(LoopSite(statement, parent, way))
            for inner in _open_blocks(statement):
                search(inner, inner_parent, way)

    search(tree.body, None, ())
    return sites


def _open_blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """Yield the blocks that can be entered in their middle."""
    if isinstance(statement, Loop | ast.Try | ast.If):
        yield statement.body
    if isinstance(statement, ast.If):
        yield statement.orelse


def has_any(python: str) -> bool:
    return bool(find(ast.parse(python)))


def rewrite(sites: list[LoopSite], resume_in: int | None = None) -> None:
    """Change the tree that the sites lie in. With `resume_in`, the cell begins in the loop with that number."""
    way = () if resume_in is None else sites[resume_in].way
    on_the_way = {stop.statement for stop in way}
    rewritten = {}
    for number, site in enumerate(sites):
        loop = _as_for(site.node, number, is_entered=site.node in on_the_way)
        block = site.way[-1].block
        block[block.index(site.node)] = loop
        rewritten[site.node] = loop

    is_in_loop = False
    for stop, next_stop in zip(way, (*way[1:], None), strict=False):
        statement = rewritten.get(stop.statement, stop.statement)  # type: ignore[call-overload]
        _skip_before(statement, stop.block, for_good=not is_in_loop)
        is_in_loop = is_in_loop or isinstance(statement, ast.For)
        if isinstance(statement, ast.If) and next_stop is not None:
            _force_branch(statement, takes_body=next_stop.block is statement.body)


def _as_for(node: Loop, number: int, *, is_entered: bool) -> ast.For:
    """The new loop shares the list of its statements with the old one.

    What is put at the head of that list is skipped while seeking, like all that stands before the inner loop.
    """
    target: ast.expr = ast.Attribute(_expression(LOOPS, node), "item", ast.Store())
    head: list[ast.stmt] = []
    if isinstance(node, ast.While):
        items = _expression(f"{LOOPS}.forever({number})", node)
        head.append(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []))
    else:
        items = _expression(f"{LOOPS}.over({number}, {LOOPS}.begin({number}))", node)
        items.args.append(node.iter)
        if is_entered:  # The body may have changed the loop's variable, which must not be assigned again.
            head.append(ast.Assign([node.target], _expression(f"{LOOPS}.take_item()", node)))
        else:
            target = node.target
    if is_entered:
        items = ast.IfExp(_seeking(node), _expression(f"{LOOPS}.again({number})", node), items)

    node.body[:0] = [_placed(statement, node) for statement in head]
    return _placed(ast.For(target, items, node.body, node.orelse, None), node)


def _skip_before(statement: ast.stmt, block: list[ast.stmt], *, for_good: bool) -> None:
    """Inside a loop, the statements are skipped only in the first iteration."""
    index = block.index(statement)
    if for_good or not index:
        del block[:index]
    else:
        is_past = ast.UnaryOp(ast.Not(), _seeking(block[0]))
        block[:index] = [_placed(ast.If(is_past, block[:index], []), block[0])]


def _force_branch(branch: ast.If, *, takes_body: bool) -> None:
    branch.test = _placed(ast.IfExp(_seeking(branch), ast.Constant(takes_body), branch.test), branch)


def _seeking(place: ast.stmt) -> ast.expr:
    seeking: ast.expr = _expression(f"{LOOPS}.seeking", place)
    return seeking


def _expression(source: str, place: ast.stmt) -> Any:
    expression = ast.parse(source, mode="eval").body
    for node in ast.walk(expression):
        if isinstance(node, ast.expr):
            _put_at(node, place)
    return expression


def _placed(new: N, place: ast.stmt) -> N:
    _put_at(new, place)
    return ast.fix_missing_locations(new)


def _put_at(node: Any, place: ast.stmt) -> None:
    """Tracebacks and the debugger take our additions for the first line of the user's statement."""
    node.lineno = node.end_lineno = place.lineno
    node.col_offset = node.end_col_offset = place.col_offset
