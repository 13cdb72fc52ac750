"""Follows the notebook's values through its history: which step made each, and which may share an object."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._base import libraries
from .._serialize import memory
from .._variables.blocks import ATOMS
from .export_steps import Behaviour, ScriptStep, imports_in


@dataclass(eq=False)
class Binding:
    """One value that a name had in the notebook."""

    name: str
    step: ScriptStep
    imported: str = ""  # its dotted path, if an import made it
    is_pulled: bool = False
    is_world: bool = False  # nbdist made it, so its methods may run things on the ranks
    is_last: bool = False  # the notebook still has it
    is_inert: bool = False  # an atom, a library or a plain definition, through which no object is shared
    code: set[ScriptStep] = field(default_factory=set)  # the steps whose functions may run when it is used
    earlier: "Binding | None" = None  # the value that the name may still have, if the step assigns it only sometimes


@dataclass
class Effects:
    """What one step does to the notebook's values."""

    reads: dict[str, Binding]
    undefined: set[str]  # names that it reads, and that no earlier step assigned in the notebook
    binds: list[Binding] = field(default_factory=list)
    changes_in_place: bool = False  # whether it may mutate any of the values that it reads
    changes_process: bool = False
    seeds: set[str] = field(default_factory=set)
    draws: set[str] = field(default_factory=set)
    makes_unseeded_generator: bool = False


class Flow:
    """Works out the `effects` of each step, and the `bindings` that each name went through.

    The source does not tell which values share an object, so a change in place to one may be a change to another.
    Values that might share one are put in the same region. The regions are the sets of a union-find structure, whose
    members are the bindings, and this object itself as a stand-in for the user's own modules.
    """

    def __init__(self, steps: Sequence[ScriptStep], namespace: dict[str, Any]) -> None:
        self.effects: dict[ScriptStep, Effects] = {}
        self.bindings: dict[str, list[Binding]] = {}
        self._current: dict[str, Binding] = {}
        self._parents: dict[object, object] = {}
        self._own_packages = {name.partition(".")[0] for name in libraries.own_modules()}
        self._namespace = namespace
        self._last_steps = {name: step for step in steps for name in _bound_in_notebook(step)}
        for step in steps:
            self.effects[step] = self._of_ranks(step) if step.uses else self._of_notebook(step)
            for name in step.pulls:
                self._bind(Binding(name, step, is_pulled=True, is_inert=True))

    def region(self, value: object) -> object:
        """Return the member that represents the value's region."""
        root = value
        while root in self._parents:
            root = self._parents[root]
        if root is not value:
            self._parents[value] = root
        return root

    def regions(self, bindings: Iterable[Binding]) -> set[object]:
        return {self.region(binding) for binding in bindings if not binding.is_inert}

    def region_of_own_modules(self) -> object:
        return self.region(self)

    def _join(self, values: Sequence[object]) -> None:
        for other in values[1:]:
            root = self.region(other)
            if root is not self.region(values[0]):
                self._parents[root] = self.region(values[0])

    def _bind(self, binding: Binding) -> None:
        binding.is_last = self._last_steps.get(binding.name) is binding.step and binding.name in self._namespace
        self._current[binding.name] = binding
        self.bindings.setdefault(binding.name, []).append(binding)

    def _look_up(self, names: set[str]) -> Effects:
        known = {name: self._current[name] for name in sorted(names & self._current.keys())}
        for binding in known.values():
            self._count_earlier_as_read(binding)
        return Effects(known, names - known.keys())

    def _count_earlier_as_read(self, binding: Binding) -> None:
        """Make a step that assigns a name only sometimes depend on the value that the name had before.

        This waits until the name is read. Otherwise every loop over `i` would depend on the loop before it.
        """
        while binding.earlier is not None:
            earlier = binding.earlier
            binding.earlier = None
            self.effects[binding.step].reads[binding.name] = earlier
            if not binding.is_inert and not earlier.is_inert:
                self._join([binding, earlier])
            binding = earlier

    def _of_ranks(self, step: ScriptStep) -> Effects:
        return self._look_up({name for use in step.uses.values() for name in use.from_notebook})

    def _reach(self, step: ScriptStep) -> tuple[set[str], set[ScriptStep]]:
        """Return the names that the step reads, also through functions that it may call, and those functions' steps."""
        names = list(step.cell.reads)
        code: set[ScriptStep] = set()
        for name in names:  # The list grows as functions are found.
            if name in self._current:
                for definition in self._current[name].code - code:
                    code.add(definition)
                    names += definition.functions_globals.difference(names)
        return set(names), code

    def _of_notebook(self, step: ScriptStep) -> Effects:
        """Work out what a step that ran in the notebook reads, changes and assigns, and record its bindings."""
        names, code = self._reach(step)
        imports = {name: binding.imported for name, binding in self._current.items() if binding.imported}
        imports |= {name: "nbdist.World" for name, binding in self._current.items() if binding.is_world}
        own_behaviour = Behaviour(step.running_nodes, imports)
        changes_in_place = own_behaviour.may_change_values()
        nodes = list(step.running_nodes)
        if changes_in_place:
            nodes += [node for definition in code for node in _in_functions(definition)]
        behaviour = Behaviour(nodes, imports)
        # A definition that is given an attribute has state from then on.
        changed_names = behaviour.stored_into()
        if own_behaviour.stored_into():
            changed_names.update(step.cell.reads)
        for name in changed_names:
            if name in self._current and _is_definition(self._current[name].step):
                self._current[name].is_inert = False

        # After `if x: y = 1`, or `import a.b`, the earlier value may still be there.
        stores = step.cell.stores | behaviour.assigned_globals()
        perhaps_kept = (stores - step.cell.assigned) | _packages_of_submodules(step)
        effects = self._look_up(names)
        effects.changes_in_place = changes_in_place
        effects.changes_process = behaviour.changes_the_process(step.source)
        effects.seeds = behaviour.seeds()
        effects.draws = behaviour.draws(step.draws)
        effects.makes_unseeded_generator = behaviour.makes_unseeded_generator()

        if step.defines_functions:
            code.add(step)
        new_imports = imports_in(step.running_nodes)
        for name in sorted(stores):
            earlier = self._current.get(name)
            binding = self._new_binding(name, step, new_imports.get(name, ""))
            if name in perhaps_kept and earlier is not None:
                is_repeated = binding.imported and earlier.step.source == step.source
                if is_repeated:
                    binding.earlier = earlier.earlier or self.effects[earlier.step].reads.get(name)
                else:
                    binding.earlier = earlier
                binding.code |= earlier.code
            binding.is_world = own_behaviour.calls_nbdist() and _is_world(self._namespace.get(name))
            effects.binds.append(binding)
            # One of the user's own modules may register things as it loads.
            if binding.imported and not binding.is_inert:
                effects.changes_process = True

        self._record_sharing(step, effects, code)
        return effects

    def _record_sharing(self, step: ScriptStep, effects: Effects, code: set[ScriptStep]) -> None:
        """Note that the values which a step touches may now hold each other, and the functions made by `code`."""
        if _is_definition(step):
            for binding in effects.binds:
                binding.code |= code
        sharing = [binding for binding in (*effects.reads.values(), *effects.binds) if not binding.is_inert]
        if effects.changes_in_place or any(not binding.is_inert for binding in effects.binds):
            self._join(sharing)
        for binding in sharing:
            may_take_code = binding.step is step or (effects.changes_in_place and not _is_definition(binding.step))
            if may_take_code and not (binding.is_last and memory.is_array(self._namespace[binding.name])):
                binding.code |= code

    def _reads_state(self, step: ScriptStep) -> bool:
        """Whether the step reads a mutable value, as a definition can through a default argument or a base class."""
        return any(
            not self._current[name].is_inert
            for name in step.cell.reads.keys() & self._current.keys() - step.cell.stores
        )

    def _new_binding(self, name: str, step: ScriptStep, imported: str) -> Binding:
        binding = Binding(name, step, imported)
        self._bind(binding)
        if imported.partition(".")[0] in self._own_packages:
            self._join([self, binding])
        elif imported or (_has_no_state(step) and not self._reads_state(step)):
            binding.is_inert = True
        elif binding.is_last:
            binding.is_inert = type(self._namespace[name]) in ATOMS
        return binding


def _bound_in_notebook(step: ScriptStep) -> frozenset[str]:
    return step.pulls if step.uses else step.cell.stores


def _in_functions(step: ScriptStep) -> list[ast.AST]:
    running = set(map(id, step.running_nodes))
    return [node for node in ast.walk(step.tree) if id(node) not in running]


def _packages_of_submodules(step: ScriptStep) -> set[str]:
    """Return the names that the step binds with a plain `import`, such as `a` for `import a.b`."""
    packages: set[str] = set()
    for node in step.running_nodes:
        if isinstance(node, ast.Import):
            packages.update(alias.name.partition(".")[0] for alias in node.names if alias.asname is None)
    return packages


def _is_definition(step: ScriptStep) -> bool:
    return all(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in step.tree.body)


def _is_world(value: object) -> bool:
    return type(value).__module__ == "nbdist._api.world"


def _has_no_state(step: ScriptStep) -> bool:
    """Whether it assigns a constant, or defines what holds nothing but code and constants."""
    match step.tree.body:
        case [ast.Assign(value=ast.Constant())]:
            return True
        case [ast.FunctionDef() | ast.ClassDef() as definition] if not definition.decorator_list:
            holders = (ast.Assign, ast.AnnAssign, ast.Call, ast.List, ast.Dict, ast.Set)
            return not any(isinstance(node, holders) for node in step.running_nodes)
    return False
