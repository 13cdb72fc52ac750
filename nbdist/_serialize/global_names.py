"""Which global names a piece of code reads, found from its syntax tree and its compiled scopes."""

import ast
import dis
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter

_LOADS = {"LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_STORES = {"STORE_NAME", "STORE_GLOBAL"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_SHELL_CALLS = {"system", "getoutput", "run_line_magic", "run_cell_magic"}
# The magics whose argument or body is Python.
CODE_MAGICS = {"time", "timeit", "prun", "debug", "capture", "memit", "mprun", "lprun", "config"}
CODE_MAGICS |= {"pinfo", "pinfo2", "psource", "pdef", "pdoc", "pfile", "page", "xdel"}


class Scope(NamedTuple):
    names: frozenset[str]  # the globals that the code reads
    attributes: frozenset[str]  # every name in it that may be an attribute's


@lru_cache(maxsize=4096)
def of_code(code: CodeType) -> Scope:
    """What a function reads, nested scopes included."""
    loads, _ = _own_names(code)
    names = set(loads)
    attributes = set(code.co_names)
    for inner in map(of_code, nested(code)):
        names |= inner.names
        attributes |= inner.attributes
    if "get_ipython" in names and _SHELL_CALLS.intersection(code.co_names):
        # No tree is left to say which constant is which magic's argument, so all are tried.
        strings = [constant for constant in code.co_consts if isinstance(constant, str)]
        magic = next(iter(CODE_MAGICS.intersection(strings)), "")
        for string in set(strings) - CODE_MAGICS:
            for tree in _magic_code(magic, string, ""):
                names |= _analyse(tree).reads.keys() - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return Scope(frozenset(names), frozenset(attributes))


def _own_names(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals that this very scope loads, and the names that it stores before its first branch."""
    loads = []
    stored = set()
    branched = False
    for instruction in dis.get_instructions(code):
        branched |= instruction.opcode in _JUMPS
        if instruction.opname == "STORE_NAME" and not branched:
            stored.add(instruction.argval)
        elif instruction.opname in _LOADS and instruction.argval not in stored:
            loads.append(instruction.argval)
    return loads, stored


@dataclass
class Cell:
    """What a cell does with global names."""

    # Each name that may be read before the cell assigns it, with the names that are surely assigned by then.
    # A function reached through that name finds those in place.
    reads: dict[str, frozenset[str]] = field(default_factory=dict)
    assigned: frozenset[str] = frozenset()  # the names that it surely assigns, if it runs to its end
    stores: frozenset[str] = frozenset()  # the names that it may assign
    attributes: set[str] = field(default_factory=set)


@lru_cache(maxsize=32)
def to_python(source: str) -> str:
    """Rewrite IPython's syntax. Leading blank lines stay, so that line numbers do."""
    lines = source.splitlines()
    blank = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return "\n" * blank + str(TransformerManager().transform_cell(source))


@lru_cache(maxsize=256)
def of_cell(python: str) -> Cell:
    """Analyse a cell. Raise SyntaxError where compiling it would."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the ranks warn when they compile it
        tree = ast.parse(python)
        instructions = dis.get_instructions(_compile(tree))
        stores = [instruction.argval for instruction in instructions if instruction.opname in _STORES]
        return replace(_analyse(tree), stores=frozenset(stores))


def surely_assigned(statements: Iterable[ast.stmt]) -> frozenset[str]:
    return _AssignmentFlow().block(statements, frozenset())


def _compile(tree: ast.Module) -> CodeType:
    code: CodeType = compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code


def _analyse(tree: ast.Module) -> Cell:
    flow = _AssignmentFlow()
    flow.cell.assigned = flow.block(tree.body, frozenset())
    return flow.cell


class _AssignmentFlow:
    """Walks a cell's top-level statements, to find which names are read before they are assigned.

    A cell that begins with `x = 0` does not need the notebook's `x`, but one that assigns `x` only under an `if` may.
    Each method takes the names that are `known`, meaning surely assigned, before its node, and returns those after it.
    """

    def __init__(self) -> None:
        self.cell = Cell()
        self._deferred: dict[str, set[str]] = {}  # what the cell's own functions read, once they are used
        self._loops = 0

    def block(self, statements: Iterable[ast.stmt], known: frozenset[str]) -> frozenset[str]:
        for statement in statements:
            known = self._statement(statement, known)
        return known

    def _statement(self, node: ast.stmt, known: frozenset[str]) -> frozenset[str]:
        if isinstance(node, ast.If):
            known = self._expression(node.test, known)
            return self.block(node.body, known) & self.block(node.orelse, known)
        if isinstance(node, ast.For | ast.AsyncFor | ast.While):
            known = self._expression(node.test if isinstance(node, ast.While) else node.iter, known)
            self._loops += 1
            in_body = known if isinstance(node, ast.While) else self._target(node.target, known)
            self.block(node.body, in_body)  # It may not run at all, so what it assigns is not known afterwards.
            self._loops -= 1
            self.block(node.orelse, known)
            return known
        if isinstance(node, ast.With | ast.AsyncWith):
            for item in node.items:
                known = self._expression(item.context_expr, known)
                if item.optional_vars:
                    known = self._target(item.optional_vars, known)
            self.block(node.body, known)  # the manager may swallow an error half way
            return known
        if isinstance(node, ast.Try):
            after = self.block([*node.body, *node.orelse], known)
            for handler in node.handlers:
                caught = {handler.name} if handler.name else set()
                after &= self.block(handler.body, self._expression(handler.type, known) | caught) - caught
            return after | self.block(node.finalbody, known)
        if isinstance(node, ast.Match):
            known = self._expression(node.subject, known)
            for case in node.cases:
                alone = ast.match_case(case.pattern, case.guard, [ast.Pass()])
                captured = {getattr(part, "name", None) or getattr(part, "rest", "") for part in ast.walk(case.pattern)}
                self._leaf(ast.Match(ast.Constant(None), [alone]), known | captured)
                self.block(case.body, known | captured)
            return known
        return self._leaf(node, known)

    def _expression(self, node: ast.expr | None, known: frozenset[str]) -> frozenset[str]:
        return self._leaf(ast.Expr(node), known) if node else known

    def _target(self, node: ast.expr, known: frozenset[str]) -> frozenset[str]:
        return self._leaf(ast.Assign([node], ast.Constant(None)), known)

    def _leaf(self, node: ast.stmt, known: frozenset[str]) -> frozenset[str]:
        """Handle a statement that is not taken apart. It is compiled, so that Python's own scoping rules decide."""
        if isinstance(node, ast.Break | ast.Continue):
            return known
        code = _compile_alone(node)
        loads, stored = _own_names(code)
        self.cell.attributes.update(code.co_names)
        inner_reads: set[str] = set()
        for inner in nested(code):
            scope = of_code(inner)
            self.cell.attributes |= scope.attributes
            inner_reads |= scope.names
            if isinstance(node, ast.ClassDef) and not inner.co_flags & inspect.CO_OPTIMIZED:
                loads += _read_by_class_body(inner)

        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            stored.add(node.name)
            # A decorator may call the function at once, and in a loop, a call may stand above the definition.
            if node.decorator_list or self._loops:
                loads += inner_reads - {node.name}
            else:
                self._deferred.setdefault(node.name, set()).update(inner_reads)
        else:
            loads += inner_reads
            self._read_in_magics(node, known)
        self._read(loads, known)

        if isinstance(node, ast.Delete):
            return known - _names_in(node.targets, ast.Del)
        if isinstance(node, ast.Assign):
            stored |= _names_in(node.targets, ast.Store)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value:
            stored |= _names_in([node.target], ast.Store)
        return known | stored

    def _read_in_magics(self, node: ast.stmt, known: frozenset[str]) -> None:
        for tree in _magics(node):
            inside = _analyse(tree)
            self.cell.attributes |= inside.attributes
            for name, before in inside.reads.items():
                self._read([name], known | before)

    def _read(self, names: Iterable[str], known: frozenset[str]) -> None:
        """Note that these names are read here, along with all that the cell's functions of these names read."""
        pending = list(names)
        seen = set()
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            pending += self._deferred.get(name, ())
            if name not in known:
                self.cell.reads[name] = self.cell.reads.get(name, known) & known


def _compile_alone(statement: ast.stmt) -> CodeType:
    if hasattr(statement, "handlers"):
        # A `try ... except*` is not taken apart, and may hold a `break`, which compiles only inside a loop.
        statement = ast.While(ast.Constant(True), [statement], [])
    return _compile(ast.fix_missing_locations(ast.Module([statement], [])))


def _read_by_class_body(body: CodeType) -> list[str]:
    """Return the globals that are read as the class is defined. Its comprehensions run then, but not its methods."""
    loads, _ = _own_names(body)
    for inner in nested(body):
        if inner.co_name.startswith("<"):
            loads += of_code(inner).names
    return loads


def root_name(node: ast.expr) -> str:
    """The `a` of `a.b[0].c()`, or "" if the expression starts with no name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _names_in(targets: Iterable[ast.expr], context: type) -> set[str]:
    found: set[str] = set()
    for target in targets:
        if isinstance(target, ast.Name) and isinstance(target.ctx, context):
            found.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            found |= _names_in(target.elts, context)
        elif isinstance(target, ast.Starred):
            found |= _names_in([target.value], context)
    return found


def _magics(statement: ast.stmt) -> Iterator[ast.Module]:
    """The Python inside the magics and shell commands of a statement."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), args) if method in _SHELL_CALLS:
                constants = [arg.value for arg in args if isinstance(arg, ast.Constant)]
                texts = [constant for constant in constants if isinstance(constant, str)]
                if not method.startswith("run_"):
                    texts.insert(0, "")  # A shell command has no magic's name.
                magic, line, body, *_ = [*texts, "", "", ""]
                yield from _magic_code(magic, line, body)


def _magic_code(magic: str, line: str, body: str) -> Iterator[ast.Module]:
    """Yield the Python in one magic: its `{expressions}` and `$names`, and the code that the likes of `%time` run."""
    expanded = f"{line}\n{body}" if magic in ("sx", "!") else line
    with suppress(ValueError):  # IPython also leaves unbalanced braces alone.
        for _, expression, spec, _ in DollarFormatter().parse(expanded):
            if not expression:
                continue
            # The formatter takes the colon of `{items[1:]}` for the start of a format.
            if tree := _parse(expression.strip()) or _parse(f"{expression}:{spec}"):
                yield tree
    if magic not in CODE_MAGICS:
        return
    if tree := _parse(to_python(body)):
        yield tree
    while line and magic != "capture":  # drop options and their values until code is left
        if not line.startswith("-") and (tree := _parse(to_python(line))):
            yield tree
            break
        line = line.partition(" ")[2].lstrip()


def _parse(python: str) -> ast.Module | None:
    try:
        tree = ast.parse(python)
        _compile(tree)
    except (SyntaxError, ValueError):
        return None
    return tree
