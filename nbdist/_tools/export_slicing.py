"""Which of the notebook's statements the distributed cells depend on, and where a script would still differ.

In doubt, a statement is kept. What keeps the script short is the trail: a statement can have mattered in place only if
a later cell was sent something from its region.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from .._base import text
from .._variables import notebook_objects, places
from .._variables.scan import Scan
from .._variables.trail import Delivery, Trail
from .export_flow import Binding, Flow
from .export_steps import ScriptStep


def needed(steps: Sequence[ScriptStep], flow: Flow, trail: Trail) -> list[ScriptStep]:
    """Return, in order, the steps that the script needs. The last of `steps` must be a distributed cell.

    This is a backward slice: going from the last step to the first, it keeps those that affect what is kept already.
    """
    deliveries = sorted(item for item in trail.deliveries.items() if item[0] <= steps[-1].time)
    kept = []
    wanted: set[Binding] = set()
    regions: set[object] = set()  # the regions in which a change matters
    generators: set[str] = set()  # the random generators whose state matters
    for step in reversed(steps):
        while deliveries and deliveries[-1][0] >= step.time:
            regions |= _regions_delivered(*deliveries.pop(), flow)
        effects = flow.effects[step]
        read_regions = flow.regions(effects.reads.values())
        runs_on_ranks = step.ranks is not None
        assigns_wanted_value = not wanted.isdisjoint(effects.binds)
        changes_wanted_value = effects.changes_in_place and not regions.isdisjoint(read_regions)
        moves_wanted_generator = not generators.isdisjoint(effects.draws | effects.seeds)
        reasons = (
            runs_on_ranks,
            effects.changes_process,
            assigns_wanted_value,
            changes_wanted_value,
            moves_wanted_generator,
        )
        if not any(reasons):
            continue
        kept.append(step)
        if step.trouble:
            continue
        wanted.update(effects.reads.values())
        if not step.uses:
            regions |= read_regions
        generators = (generators | effects.draws) - effects.seeds
    return kept[::-1]


def _regions_delivered(time: float, deliveries: set[Delivery], flow: Flow) -> set[object]:
    """Return the regions of the values that were sent to the ranks for the cell that ran at `time`."""
    regions = set()
    for name, is_current in deliveries:
        so_far = [binding for binding in flow.bindings.get(name, ()) if binding.step.time < time]
        regions |= flow.regions(so_far[-1:] if is_current else so_far)
        if name.startswith(places.PREFIX):
            regions.add(flow.region_of_own_modules())
    return regions


def problems(kept: Sequence[ScriptStep], flow: Flow, trail: Trail, namespace: dict[str, Any]) -> Iterator[str]:
    """Yield the reasons for which a script of these steps may give other values than the notebook did."""
    edits = _Edits(trail, {step.time for step in kept if step.ranks is not None}, flow, namespace)
    defined = {"torch", "dist", "os", "nbdist"}
    seeded: set[str] = set()
    for step in kept:
        effects = flow.effects[step]
        if step.trouble:
            yield f"{step.label} {step.trouble}"
            continue
        for name in sorted((effects.undefined - defined) & namespace.keys()):
            # A function may read a name that is assigned only after its definition.
            comes_later = step.ranks is None and name in flow.bindings
            if not comes_later and not name.startswith(("__", places.PREFIX)):
                yield f"{step.place}: no cell that succeeded defines `{name}`"
                defined.add(name)
        defined |= step.cell.stores

        for name, binding in effects.reads.items():
            if binding.is_pulled:
                yield f"{step.place}: `{name}` is the notebook's copy, made by --pull or -o"
            elif step.ranks is None and edits.precede(step, binding):
                yield f"{step.place}: the notebook's `{name}` lacked the ranks' changes to it, which the script's has"
        for name in sorted(step.pushed):
            if name not in effects.reads or edits.precede(step, effects.reads[name]):
                yield f"{step.place}: --push puts the notebook's `{name}` back, which a script cannot"

        seeded |= effects.seeds
        if step.ranks is None and (effects.draws - seeded or effects.makes_unseeded_generator):
            yield f"{step.label} drew random numbers with no seed, so each rank of the script draws others"

    for time, names in trail.conflicts.items():
        if time <= kept[-1].time:
            labels = set(map(places.label, names))
            yield f"both sides changed {text.names(labels)} and only one change was kept, but the script makes both"


class _Edits:
    """What the exported cells changed in place on the ranks. The notebook's copies never had that."""

    def __init__(self, trail: Trail, cell_times: set[float], flow: Flow, namespace: dict[str, Any]) -> None:
        self._edits = [edit for edit in trail.edits.copy() if edit.time in cell_times]
        self._flow = flow
        self._namespace = namespace
        self._tokens_of = cache(self._scan)

    def _scan(self, name: str) -> set[int]:
        with notebook_objects.lock:
            scan = Scan(False)
            return scan.graph(scan.roots(self._namespace[name]))[0]

    def precede(self, step: ScriptStep, binding: Binding) -> bool:
        """Whether the ranks had changed their copy of this value before the step ran."""
        earlier = [edit for edit in self._edits if edit.time < step.time]
        if not earlier or binding.is_inert:
            return False
        if binding.is_last:
            tokens = self._tokens_of(binding.name)
            return any(edit.token in tokens for edit in earlier)
        # The value is gone, so only its region can tell.
        for time, variable in {(edit.time, edit.variable) for edit in earlier}:
            then = [old for old in self._flow.bindings.get(variable, ()) if old.step.time <= time]
            if self._flow.region(binding) in self._flow.regions(then):
                return True
        return False
