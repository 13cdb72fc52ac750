"""The steps of an exported script, and what the source of each says that it may do."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from .._serialize import global_names
from .._variables.random_use import GENERATORS, NUMPY, PYTHON, TORCH
from .._variables.trail import NameUse

Imports = Mapping[str, str]  # from a name to the dotted path that was imported under it

_ONLY_LOOK = {"print", "display", "len", "repr", "type", "help", "id", "isinstance"}
# These libraries plot what they are given, or work on copies of it.
_LEAVE_ALONE = ("matplotlib.", "seaborn.", "plotly.", "IPython.", "nbdist.")
_ACTING = (ast.AugAssign, ast.For, ast.comprehension, ast.Starred, ast.Await)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# Calls into a library that change how later code behaves.
_SETTING = re.compile(r"(^|\.)(set_?\w+|use_\w+|enable_\w+|register\w*|chdir|update|insert|append|pop|seterr)$")
_ONLY_COMPUTE = ("numpy.append", "numpy.insert", "numpy.setdiff1d")
_CHANGES_THE_PROCESS = re.compile(r"run_line_magic\('(env|set_env|cd|run|store)'|import \*")
_ASSIGNS_UNSEEN = re.compile(r"exec|(globals|locals|vars)\(\)\.(update|setdefault|pop)")
_SEEDS = {
    "torch.manual_seed": {TORCH},
    "torch.random.manual_seed": {TORCH},
    "numpy.random.seed": {NUMPY},
    "random.seed": {PYTHON},
}
_LIKELY_DRAWS = {
    TORCH: re.compile(
        r"^torch\.(rand|normal|bernoulli|multinomial|nn\.[A-Z]|nn\.init)|(random_split|normal_|uniform_)$"
    ),
    NUMPY: re.compile(r"^numpy\.random\.(?!default_rng)[a-z]"),
    PYTHON: re.compile(r"^random\.[a-z]"),
}
_OWN_GENERATORS = {"numpy.random.default_rng", "numpy.random.RandomState", "random.Random"}


@dataclass(eq=False)
class ScriptStep:
    """A distributed cell, or one top-level statement of an ordinary cell."""

    label: str
    line: int  # where it starts in its cell
    source: str
    time: float
    ranks: tuple[int, ...] | None = None  # None for the notebook
    uses: Mapping[int, NameUse] = field(default_factory=dict)  # by rank; empty for a cell that ran on both sides
    pulls: frozenset[str] = frozenset()  # what it gave the notebook
    pushed: frozenset[str] = frozenset()
    trouble: str = ""  # why it cannot be exported
    draws: Mapping[str, bool] = field(default_factory=dict)  # whether its cell moved each generator, if that is known

    @property
    def place(self) -> str:
        return f"{self.label}, line {self.line}"

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.source)

    @cached_property
    def cell(self) -> global_names.Cell:
        return global_names.of_cell(self.source)

    @cached_property
    def running_nodes(self) -> list[ast.AST]:
        """The syntax nodes that run with the step, which are those outside any function."""
        return list(_outside_functions(self.tree))

    @cached_property
    def defines_functions(self) -> bool:
        return any(isinstance(node, _FUNCTIONS) for node in self.running_nodes)

    @cached_property
    def functions_globals(self) -> set[str]:
        """What its functions read, whenever they are called."""
        code = compile(self.tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        return {name for inner in global_names.nested(code) for name in global_names.of_code(inner).names}

    def use_on(self, rank: int) -> NameUse:
        """A rank that a resize has added does as the first one did."""
        return self.uses.get(rank) or next(iter(self.uses.values()))


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if isinstance(node, _FUNCTIONS):
        children: Iterable[ast.AST] = [*getattr(node, "decorator_list", ()), node.args]
    else:
        children = ast.iter_child_nodes(node)
    for child in children:
        yield from _outside_functions(child)


def imports_in(nodes: Iterable[ast.AST]) -> dict[str, str]:
    """Map each name that these nodes import to its dotted path."""
    found = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                found[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            found.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
    return found


class Behaviour:
    """Guesses from some syntax nodes what running them may do, given what is imported."""

    def __init__(self, nodes: list[ast.AST], imports: Imports) -> None:
        self._nodes = nodes
        self._imports = {**imports, **imports_in(nodes)}
        self._calls = [(self._path(node.func), node) for node in nodes if isinstance(node, ast.Call)]

    def _path(self, node: ast.expr) -> str:
        """Return the full dotted path, such as `numpy.random.seed` for `np.random.seed`."""
        written = ast.unparse(node)
        root = global_names.root_name(node)
        return self._imports.get(root, root) + written.removeprefix(root)

    def _is_imported(self, node: ast.expr) -> bool:
        """Whether it is reached from an import through attributes and keys alone."""
        is_result = any(isinstance(part, ast.Call) for part in ast.walk(node))
        return global_names.root_name(node) in self._imports and not is_result

    def _stores(self) -> list[ast.expr]:
        parts = (node for node in self._nodes if isinstance(node, ast.Attribute | ast.Subscript))
        return [part.value for part in parts if not isinstance(part.ctx, ast.Load)]

    def stored_into(self) -> set[str]:
        """The names in whose values it assigns or deletes a part."""
        owners = self._stores()
        for path, call in self._calls:
            if path in ("setattr", "delattr") and call.args:
                owners.append(call.args[0])
        return set(map(global_names.root_name, owners))

    def calls_nbdist(self) -> bool:
        return any(path.startswith("nbdist.") for path, _ in self._calls)

    def _real_calls(self) -> list[tuple[str, ast.Call]]:
        """Return the calls that may have an effect, which leaves out printing, plotting and the like."""
        calls = []
        for path, call in self._calls:
            if path not in _ONLY_LOOK and not path.startswith(_LEAVE_ALONE):
                calls.append((path, call))
        return calls

    def may_change_values(self) -> bool:
        """Whether it may change a value in place. Even a loop or an unpacking may use up an iterator."""
        for node in self._nodes:
            is_unpacking = isinstance(node, ast.Tuple | ast.List) and isinstance(node.ctx, ast.Store)
            if is_unpacking or isinstance(node, _ACTING) or getattr(node, "decorator_list", None):
                return True
        return bool(self._stores() or self._real_calls())

    def changes_the_process(self, source: str) -> bool:
        """Whether it patches or sets up a library, or assigns names that the source does not show."""
        if _CHANGES_THE_PROCESS.search(source) or any(map(self._is_imported, self._stores())):
            return True
        if any(ast.unparse(owner) in ("globals()", "locals()", "vars()") for owner in self._stores()):
            return True
        for path, call in self._real_calls():
            if _ASSIGNS_UNSEEN.fullmatch(path):
                return True
            if path in ("setattr", "delattr") and any(map(self._is_imported, call.args[:1])):
                return True
            is_setting = _SETTING.search(path) and not path.endswith(_ONLY_COMPUTE)
            if is_setting and self._is_imported(call.func):
                return True
        return False

    def assigned_globals(self) -> set[str]:
        names: set[str] = set()
        for node in self._nodes:
            if isinstance(node, ast.Global):
                names.update(node.names)
        return names

    def seeds(self) -> set[str]:
        found: set[str] = set()
        for path, call in self._calls:
            if path in _SEEDS and _has_arguments(call):
                found |= _SEEDS[path]
            elif re.search(r"set_\w*seeds?$|seed_(everything|all)$", path):
                found.update(GENERATORS)
        return found

    def draws(self, observed: Mapping[str, bool]) -> set[str]:
        """Return the random generators that it may advance.

        `observed` tells whether the whole cell advanced each. For a generator that it lacks, the calls' names decide.
        """
        paths = [path for path, _ in self._real_calls() if path not in _SEEDS]
        runs_code = bool(paths) or any(isinstance(node, _ACTING) for node in self._nodes)
        found = set()
        for generator, pattern in _LIKELY_DRAWS.items():
            if generator in observed:
                may_draw = observed[generator] and runs_code
            else:
                may_draw = any(map(pattern.search, paths))
            if may_draw:
                found.add(generator)
        return found

    def makes_unseeded_generator(self) -> bool:
        return any(path in _OWN_GENERATORS and not _has_arguments(call) for path, call in self._calls)


def _has_arguments(call: ast.Call) -> bool:
    return bool(call.args or call.keywords)
