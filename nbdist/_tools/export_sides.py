"""Keeps apart, in a script's one namespace, what the notebook and the ranks held under one name.

After `lr = lr * world_size` on the ranks, the notebook still has the old `lr`. So the script puts that value aside
when it is made, and brings it back for the next statement of the notebook's that reads it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._variables.ledger import RANK_NAMES
from .export_flow import Flow
from .export_steps import ScriptStep, imports_in


class _Value(NamedTuple):
    name: str
    step: ScriptStep | None  # the step that made it, or None for the script's opening
    imported: str = ""

    def is_same(self, other: "_Value") -> bool:
        return self.step is other.step or (bool(self.imported) and self.imported == other.imported)


class Sides:
    """Gives the lines that go before and after each step."""

    def __init__(self, steps: Sequence[ScriptStep], flow: Flow, size: int) -> None:
        self._all_ranks = range(size)
        self._taken = {name for step in steps for name in (*step.cell.stores, *step.cell.reads)}
        opening = {name: _Value(name, None) for name in RANK_NAMES}
        self._in_script = [dict(opening) for _ in self._all_ranks]
        self._on_rank = [dict(opening) for _ in self._all_ranks]
        self._spare_names: dict[_Value, str] = {}
        self._before: dict[ScriptStep, dict[str, set[int]]] = defaultdict(dict)
        self._after: dict[ScriptStep | None, dict[str, set[int]]] = defaultdict(dict)
        for step in steps:
            self._enter(step, flow)

    def before(self, step: ScriptStep) -> list[str]:
        return self._lines(self._before[step])

    def after(self, step: ScriptStep | None) -> list[str]:
        return self._lines(self._after[step])

    def _lines(self, assignments: dict[str, set[int]]) -> list[str]:
        """Write out assignments for their ranks. Those for all ranks come first, since one may restore `rank`."""
        everywhere = [line for line, ranks in assignments.items() if len(ranks) == len(self._all_ranks)]
        others = [line for line in assignments if line not in everywhere]
        return everywhere + [f"if rank in {sorted(assignments[line])}:\n    {line}" for line in others]

    def _enter(self, step: ScriptStep, flow: Flow) -> None:
        """Play the step through for each rank, and restore first whatever the script holds another value of."""
        effects = flow.effects[step]
        in_notebook = {}
        for name, binding in effects.reads.items():
            # A value that was pulled, or made by a cell that failed, is reported as a problem instead.
            if not binding.is_pulled and not binding.step.trouble:
                in_notebook[name] = _Value(name, binding.step, binding.imported)
        imports = imports_in(step.running_nodes)
        for rank in self._all_ranks:
            on_rank = self._on_rank[rank]
            if step.ranks is not None:
                self._bring_back(step, rank, [on_rank[name] for name in sorted(RANK_NAMES)])
            if step.ranks is not None and rank not in step.ranks:
                continue

            if step.uses:
                use = step.use_on(rank)
                on_rank.update({name: in_notebook[name] for name in use.from_notebook & in_notebook.keys()})
                read = sorted((use.from_notebook | use.own) & on_rank.keys())
                self._bring_back(step, rank, [on_rank[name] for name in read])
                written: Iterable[str] = use.written
            else:
                names = in_notebook.keys() if step.ranks is None else in_notebook.keys() - RANK_NAMES
                self._bring_back(step, rank, [in_notebook[name] for name in sorted(names)])
                written = [binding.name for binding in effects.binds]

            made = {name: _Value(name, step, imports.get(name, "")) for name in written}
            self._in_script[rank].update(made)
            if step.ranks is not None:
                on_rank.update(made)

    def _bring_back(self, step: ScriptStep, rank: int, values: Iterable[_Value]) -> None:
        """Save each overwritten value under a spare name where it was made, and assign it back before `step`."""
        for value in values:
            if self._in_script[rank].get(value.name, value).is_same(value):
                continue
            spare = self._spare_name(value)
            # Only among the ranks is `rank` sure to be the rank's number.
            is_from_ranks = value.step is not None and bool(value.step.uses)
            saving_ranks = [rank] if is_from_ranks else self._all_ranks
            self._after[value.step].setdefault(f"{spare} = {value.name}", set()).update(saving_ranks)
            ranks = self._all_ranks if step.ranks is None else [rank]
            self._before[step].setdefault(f"{value.name} = {spare}", set()).update(ranks)
            self._in_script[rank][value.name] = value

    def _spare_name(self, value: _Value) -> str:
        if value not in self._spare_names:
            side = "ranks" if value.step is None or value.step.uses else "notebook"
            name = f"{side}_{value.name}"
            number = 1
            while name in self._taken:
                number += 1
                name = f"{side}_{value.name}_{number}"
            self._taken.add(name)
            self._spare_names[value] = name
        return self._spare_names[value]
