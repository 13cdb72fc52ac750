"""Sums a survey up for the notebook, in one record for each variable."""

import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch

from .._base import debug_log
from .._compat import rank_models, rank_partitions, rank_stored, torch_values
from .._faults import rank_families
from .._faults.rank_families import Families
from .._protocol import snapshots as s
from .._protocol.snapshots import Part, Tie, Use
from .._serialize import definitions, global_names
from .._variables import parallel
from .._variables.blocks import ATOMS
from .._variables.tokens import TokenTable
from . import graph, rank_process, rank_tensors, unstorable
from .rank_survey import ObjectSurvey

_MOST_NODES = 5_000  # in a variable without weights, beyond which its parts are not told apart
_APART = (torch.nn.Module, torch.nn.Parameter, type, FunctionType)
_STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.GradScaler)


def add_state_dicts(survey: ObjectSurvey) -> None:
    """An object that holds something unstorable, such as a generator, may know how to make that again.

    Its `state_dict` is stored too. That is never asked of a model, or of what holds shards, where it can be a
    collective.
    """
    holders = {survey.parents[path] for path in survey.unstored}
    holders |= {path for path, node in survey.nodes.items() if graph.OMITTED in node.parts}
    stateful = {_nearest_stateful(survey, holder) for holder in holders}
    for path in sorted(filter(None, stateful)):
        reached = graph.reachable(survey.nodes, [path])
        if any(rank_families.is_partitioned(survey.objects[other]) for other in reached):
            continue
        with debug_log.ignoring_errors("storing a state dict"), rank_process.generators_kept():
            survey.add_part(path, graph.STATE_DICT, survey.objects[path].state_dict())
            for other in reached & survey.unstored.keys():
                del survey.unstored[other]


def _nearest_stateful(survey: ObjectSurvey, path: str) -> str | None:
    while path in survey.objects:
        value = survey.objects[path]
        if issubclass(type(value), (torch.nn.Module, *_STEPPERS)):
            return None
        if has_state_dict(value):
            return path
        path = survey.parents[path]
    return None


def has_state_dict(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def of(
    survey: ObjectSurvey, twins: TokenTable, families: Families, last: Mapping[str, s.VariableRecord]
) -> dict[str, s.VariableRecord]:
    """`last` are the records of an earlier survey, whose digests still hold where the graph is the same."""
    survey.note_kinds_of_memory()
    survey.memory.hash_all(survey.buffers())
    roles = _Roles(survey, families)
    return {
        name: _record(survey, name, paths, twins, roles, last.get(name))
        for name, paths in survey.paths_by_owner().items()
    }


def _record(
    survey: ObjectSurvey, name: str, paths: list[str], twins: TokenTable, roles: "_Roles", last: s.VariableRecord | None
) -> s.VariableRecord:
    nodes = {path: survey.nodes[path] for path in paths}
    objects = {path: survey.objects[path] for path in paths if path in survey.objects}
    regions = {path: survey.memory.region_of(objects[path]) for path in paths if nodes[path].kind == graph.MEMORY}
    stored_graph = survey.memory.describe(memoryview(graph.dumps(nodes)))
    uses = {use: frozenset(nodes.keys() & marked) for use, marked in roles.uses.items()}
    if last is not None and last.graph == stored_graph:
        digests = last.digests
    elif len(nodes) > _MOST_NODES and not uses[Use.WEIGHT]:
        digests = {(graph.variable(name), s.EVERY_STEP): hash(stored_graph.chunks)}
    else:
        digests = dict(_digests(nodes))
    unstored = {path: reason for path, reason in survey.unstored.items() if path in nodes}
    progress = 0
    if unstored:
        progress = hash(repr([unstorable.progress(objects[path]) for path in unstored]))
    twin_paths = {token: path for path in _with_tokens(objects, twins) for token in twins.tokens(objects[path])}
    kinds = {type(value) for value in objects.values()}
    return s.VariableRecord(
        graph=stored_graph,
        regions=regions,
        needs=frozenset(survey.needs[name]),
        traits=frozenset(survey.traits[name] | _traits(survey.values[name])),
        twins=twin_paths,
        unstored=unstored,
        progress=progress,
        digests=digests,
        ties=roles.ties.get(name, {}),
        uses={use: marked for use, marked in uses.items() if marked},
        reads=_read_when_restored(kinds),
    )


def _with_tokens(objects: Mapping[str, Any], twins: TokenTable) -> list[str]:
    known = twins.addresses()
    return [path for path, value in objects.items() if id(value) in known]


def _read_when_restored(kinds: Iterable[type]) -> frozenset[str]:
    """Return the global names that the methods of the user's classes read, where restoring an object runs any."""
    names: set[str] = set()
    for kind in kinds:
        own_classes = [cls for cls in kind.__mro__ if cls.__module__ == "__main__"]
        members = {name: member for cls in own_classes for name, member in vars(cls).items()}
        if members.keys() & {"__setstate__", "__reduce__", "load_state_dict"}:
            for function in (member for member in members.values() if type(member) is FunctionType):
                names |= global_names.of_code(function.__code__).names
    return frozenset(names)


def _digests(nodes: graph.Graph) -> Iterator[tuple[Part, int]]:
    for path, node in nodes.items():
        if node.kind == graph.MEMORY:
            continue
        yield (path, graph.FRAME), graph.digest(node.frame)
        for step, encoded in node.parts.items():
            # A model has a dozen empty dicts for each layer.
            if step != graph.OMITTED and (step, encoded) != (graph.PAIRS, ()):
                yield (path, step), graph.digest(encoded)


def _traits(value: object) -> set[str]:
    if definitions.is_definition(value):
        return {s.DEFINITION}
    if definitions.import_path(value):
        return {s.IMPORT}
    if type(value) in ATOMS:
        return {s.ATOM}
    if issubclass(type(value), torch.distributed.ProcessGroup):
        return {s.UNPICKLABLE}
    return set()


class _Roles:
    """What training uses each object for, and which of them DDP keeps alike on several ranks."""

    def __init__(self, survey: ObjectSurvey, families: Families) -> None:
        self._survey = survey
        self.ties: dict[str, dict[Part, tuple[Tie, tuple[int, ...]]]] = {}  # by variable
        self.uses: dict[Use, set[str]] = {use: set() for use in Use}
        self.uses[Use.PLACED] = survey.placed
        self._members: dict[int, tuple[int, ...]] = {}  # by the id of each DDP parameter
        tensors = {path: value for path, value in survey.objects.items() if issubclass(type(value), torch.Tensor)}
        for path, tensor in tensors.items():
            self._note_tensor(path, tensor)
        for ddp in families.live().values():
            self._note_ddp(ddp)
        for path, value in survey.objects.items():
            if issubclass(type(value), _STEPPERS):
                self._note_stepper(path, value)
            elif rank_partitions.is_fsdp1_part(value) or (path in tensors and rank_partitions.is_flat(value)):
                self.uses[Use.SHARD].update(self._inside([path]))

    def _memory_of(self, tensor: Any) -> list[str]:
        """The paths of the tensor, of its local part if it is a DTensor, and of its memory."""
        path = self._survey.paths.get(id(tensor))
        found = []
        while path is not None:
            found.append(path)
            parts = self._survey.nodes[path].parts
            inner = (parts.get(f".{rank_tensors.LOCAL}"), parts.get(f".{rank_tensors.VIEW}"))
            path = next(iter(graph.references(inner)), None)
        return found

    def _note_tensor(self, path: str, tensor: Any) -> None:
        if torch_values.is_dtensor(tensor) and any(not placement.is_replicate() for placement in tensor.placements):
            self.uses[Use.SHARD].update(self._memory_of(tensor)[1:])
        if path.endswith(rank_stored.UNREDUCED_GRADIENT):
            self.uses[Use.GRADIENT].update(self._memory_of(tensor))
        if isinstance(tensor, torch.nn.Parameter):
            self.uses[Use.WEIGHT].update(self._memory_of(tensor))
            if ".grad" in self._survey.nodes[path].parts:
                self.uses[Use.GRADIENT].update(self._memory_of(tensor.grad))

    def _tie(self, paths: Iterable[str], tie: Tie, members: tuple[int, ...], step: str = s.EVERY_STEP) -> None:
        for path in paths:
            self.ties.setdefault(self._survey.owners[path], {}).setdefault((path, step), (tie, members))

    def _note_ddp(self, ddp: Any) -> None:
        members = rank_families.group_members(ddp)
        for weight in rank_families.replicated(ddp).values():
            self._members[id(weight)] = members
            paths = self._memory_of(weight)
            self._tie(paths, Tie.EQUAL, members)
            if paths:
                self._tie(paths[:1], Tie.SHARED, members, ".grad")
                gradient = self._survey.nodes[paths[0]].parts.get(".grad")
                self._tie(self._inside(graph.references([gradient])), Tie.SHARED, members)
        for buffer in rank_models.synced_buffers(ddp):
            self._tie(self._memory_of(buffer), Tie.SHARED, members)
        for module in ddp.modules():
            if (path := self._survey.paths.get(id(module))) is not None:
                self._tie([path], Tie.FOLLOWS, members, ".training")
        if (path := self._survey.paths.get(id(ddp))) is not None:
            for step, encoded in self._survey.nodes[path].parts.items():
                if rank_stored.is_private_to_ddp(step.removeprefix(".")):
                    self._tie([path], Tie.SHARED, members, step)
                    self._tie(self._inside(graph.references([encoded])), Tie.FOLLOWS, members)

    def _note_stepper(self, path: str, stepper: Any) -> None:
        """An optimizer, scheduler or scaler follows DDP if all its parameters are replicated on the same ranks."""
        inside = self._inside([path])
        if isinstance(stepper, torch.optim.Optimizer):
            self.uses[Use.WEIGHT].update(other for other in inside if self._survey.nodes[other].kind == graph.MEMORY)
        if isinstance(stepper, torch.GradScaler):
            groups = set(self._members.values())
        else:
            groups = {self._members.get(id(weight), ()) for weight in _parameters(stepper)}
        if len(groups) != 1 or () in groups:
            return
        if any(rank_families.is_partitioned(self._survey.objects[other]) for other in inside):
            return
        is_torchs = type(torch_values.unwrap(stepper)).__module__.startswith("torch.")
        self._tie(inside, Tie.FOLLOWS if is_torchs else Tie.MAY_FOLLOW, groups.pop())

    def _inside(self, starts: Iterable[str]) -> list[str]:
        """These objects and what they hold, short of models, parameters and code."""
        found = list(starts)
        seen = set(found)
        for path in found:
            for child in graph.children(self._survey.nodes[path]):
                if child not in seen and not issubclass(type(self._survey.objects[child]), _APART):
                    seen.add(child)
                    found.append(child)
        return found


def _parameters(stepper: Any) -> list[Any]:
    with debug_log.ignoring_errors("listing an optimizer's parameters"):  # a user's class may lack what torch's have
        return parallel.parameters(stepper)
    return []


class Lives:
    """Which living object each path of a survey led to. It keeps none of them alive."""

    def __init__(self, survey: ObjectSurvey) -> None:
        self.addresses: dict[str, int] = {}
        self._references: dict[str, weakref.ref[Any]] = {}
        for path, value in survey.objects.items():
            if survey.nodes[path].kind == graph.MEMORY:
                self._references[path] = value.owner
            elif type(value).__weakrefoffset__ and not issubclass(type(value), torch.Tensor):
                # torch refuses to swap a tensor that has a weak reference, as `Module.to` does for DTensors.
                self._references[path] = weakref.ref(value)
            else:
                self.addresses[sys.intern(path)] = id(value)

    def alive(self, paths: Iterable[str]) -> dict[str, Any]:
        found = {path: self._references[path]() for path in paths if path in self._references}
        return {path: value for path, value in found.items() if value is not None}
