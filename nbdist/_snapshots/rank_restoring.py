"""Carries out a Restore: the one way in which stored state gets into a rank, for undo, healing, catching up and load.

read the records' graphs -> merge in what is borrowed -> find living partners (`pairing`) -> `rank_rebuilding`
"""

import logging
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from .._base import text
from .._compat import torch_values
from .._protocol import snapshots as s
from . import graph, pairing, rank_tensors, unstorable
from . import rank_memory_kinds as kinds
from .graph import Graph, StoredObject
from .rank_rebuilding import Context, Rebuilder
from .rank_records import Lives
from .rank_survey import ObjectSurvey

_log = logging.getLogger(__name__)

_LOCAL = f".{rank_tensors.LOCAL}"
_VIEW = f".{rank_tensors.VIEW}"


class Restoration:
    def __init__(
        self,
        request: s.Restore,
        living: ObjectSurvey,
        surveyed: Mapping[str, s.VariableRecord],
        lives: Lives | None,
        context: Context,
    ) -> None:
        """`surveyed` are the records of `living`."""
        self._surveyed = surveyed
        self.values: dict[str, Any] = {}
        self.outcome = s.Restored()
        self._request = request
        self._living = living
        self._reader = context.reader
        self._stored: Graph = {}
        self._owners: dict[str, str] = {}
        self._regions: dict[str, s.Region] = {}
        self._misplaced: dict[str, str] = {}
        self._living_paths = living.paths_by_owner()
        self._read_records()
        self._borrow()
        self._rebuilder = Rebuilder(self._stored, self._regions, context)
        if request.survey is None:
            self._pairs = self._pair_by_place()
        else:
            self._pairs = self._pair_by_identity(lives)
        if request.recut is not None:
            self._fit_to_size(request.recut)
        self._use_partners()

    def restore(self, name: str) -> None:
        try:
            with torch.inference_mode(False):
                self.values[name] = self._rebuilder.value_of(name)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _log.debug("The variable %s could not be restored.", name, exc_info=True)
            self.outcome.failed[name] = text.shorten(text.summary(error), 200)

    def conclude(self) -> list[tuple[int, Any]]:
        """Complete the outcome. Return the notebook's objects among those that were restored, with their tokens."""
        objects = self._rebuilder.objects
        twins = []
        self.outcome.missing = {path: reason for path, reason in self._misplaced.items() if path in objects}
        for name, record in (self._request.borrowed | self._request.records).items():
            if name in self._request.standing or name in self.outcome.failed:
                continue
            twins += [(token, objects[path]) for token, path in record.twins.items() if path in objects]
            for path, reason in record.unstored.items():
                if type(objects.get(path)) is unstorable.Placeholder:
                    self.outcome.missing[path] = reason
        if self._request.from_folder:
            self.outcome.stranded = self._stranded()
        return twins

    # The graph to restore

    def _graph_of(self, name: str, record: s.VariableRecord) -> Graph:
        living = self._living
        if name in living.needs and name in self._surveyed and self._surveyed[name].graph == record.graph:
            return {path: living.nodes[path] for path in self._living_paths[name]}
        return graph.loads(self._reader.read(record.graph))

    def _read_records(self) -> None:
        for name, record in self._request.records.items():
            nodes = self._graph_of(name, record)
            self._stored |= nodes
            self._owners |= dict.fromkeys(nodes, name)
            self._regions |= record.regions

    def _borrow(self) -> None:
        """Merge the parts that come from another rank into the stored graph."""
        request = self._request
        other: Graph = {}
        owners: dict[str, str] = {}
        for name, record in request.borrowed.items():
            nodes = self._graph_of(name, record)
            other |= nodes
            owners |= dict.fromkeys(nodes, name)
        parts = request.borrowed_parts | {
            (path, graph.FRAME) for path in other if owners[path] in request.borrowed_whole
        }
        on_other_gpus = {path: self._stored[path] for path in self._regions if _is_on_other_gpu(self._stored[path])}
        for path in graph.merge(self._stored, other, parts):
            self._owners[path] = owners[path]
            if other[path].kind == graph.MEMORY:
                self._regions[path] = request.borrowed[owners[path]].regions[path]
            if path in on_other_gpus and _is_on_other_gpu(other[path]):  # Each rank keeps to its own second GPU.
                self._stored[path] = on_other_gpus[path]

    def _fit_to_size(self, recut: Mapping[str, str]) -> None:
        """Cut each DTensor anew, and put a placeholder for what was made for another number of ranks."""
        for path, name in recut.items():
            if path in self._stored:
                node = self._stored[path]
                arguments = ([graph.CONTEXT], name, self._kind_of_shard(node), *node.frame[1][:3])
                local = [graph.CALL, _constant(_cut_anew), arguments]
                self._stored[path] = node._replace(parts=node.parts | {_LOCAL: local})
        for record in self._request.records.values():
            for path in record.paths(s.Use.PLACED):
                if path in self._pairs:
                    self._rebuilder.stand_in(path, self._living.objects[self._pairs[path]])
                    continue
                reason = "it was made for another number of ranks"
                frame = (_constant(unstorable.Placeholder), (graph.label(path), reason), None)
                self._stored[path] = StoredObject(graph.UNSTORED, frame, {})
                self._misplaced[path] = reason

    def _kind_of_shard(self, dtensor: StoredObject) -> str:
        for local in graph.references([dtensor.parts[_LOCAL]]):
            for buffer in graph.references([self._stored[local].parts.get(_VIEW)]):
                return kinds.stored_in(self._stored[buffer])
        return kinds.UNNAMED

    # Living partners

    def _pair_by_place(self) -> pairing.Pairs:
        """Only the objects of the variables that are restored may be overwritten, and not what those merely hold."""
        living = self._living
        standing = self._request.standing
        overwritten = set(self._request.records) | set(self._request.borrowed)

        def may_pair(old: str, new: str) -> bool:
            if self._owners[old] in standing:
                return True
            return living.owners[new] in overwritten and living.owners[new] not in standing

        roots = [graph.variable(name) for name in (*standing, *self._request.records, *self._request.borrowed)]
        seeds = [(root, root) for root in roots if root in living.nodes]
        if self._request.borrowed_parts:  # the records may be of this very survey
            seeds += [(path, path) for path in self._stored if living.nodes.get(path) == self._stored[path]]
        return pairing.by_place(self._stored, living.nodes, seeds, may_pair)

    def _pair_by_identity(self, lives: Lives | None) -> pairing.Pairs:
        """Standing records are equal to the living ones, path for path."""
        living = self._living
        same = {path: path for path in living.nodes if living.owners[path] in self._request.standing}
        self._stored |= {path: living.nodes[path] for path in same}
        self._owners |= {path: living.owners[path] for path in same}
        if lives is None:  # the records are from before this rank was healed
            return same
        alive = lives.alive(self._stored.keys() - same.keys())
        for path, value in alive.items():
            if self._stored[path].kind == graph.MEMORY:
                alive[path] = living.memory.buffer_of(value)
        living.add_objects(alive.values())
        certain = same | {path: living.paths[id(value)] for path, value in alive.items() if id(value) in living.paths}
        del alive
        return pairing.by_identity(self._stored, living.nodes, certain, lives.addresses, living.paths)

    def _use_partners(self) -> None:
        """Tell the rebuilder which living objects to leave as they are, and which to refill. It makes the rest anew."""
        request = self._request
        living = self._living
        temporaries = living.temporaries()
        lasting = living.objects.keys() - temporaries
        pairs = {old: new for old, new in self._pairs.items() if new in lasting}
        standing = {path for path in pairs if self._owners[path] in request.standing}
        for path in list(pairs):
            if self._stored[path].kind == graph.MEMORY and path not in standing and not self._can_hold(path):
                del pairs[path]
        for path, step in request.spared:
            if path in pairs and step == s.BYTES:
                standing.add(path)
            elif path in pairs:
                self._spare(path, step, pairs)
        if request.from_folder:
            self.outcome.differing = frozenset(filter(self._differs, request.standing & request.records.keys()))
        self._pairs = pairing.reusable(self._stored, living.nodes, pairs, standing, request.groups)
        for old, new in self._pairs.items():
            if old in standing:
                self._rebuilder.stand_in(old, living.objects[new])
            else:
                unchanged = pairing.is_unchanged(self._stored[old], living.nodes[new], self._pairs, request.groups)
                self._rebuilder.reuse(old, living.objects[new], unchanged=unchanged)

    def _can_hold(self, path: str) -> bool:
        partner = self._pairs[path]
        if self._living.nodes[partner].kind != graph.MEMORY:
            return False
        buffer = self._living.objects[partner]
        kind = kinds.stored_in(self._stored[path])
        is_same_memory = self._request.survey is not None
        if not is_same_memory and kind not in (kinds.UNNAMED, buffer.kind(self._living.device)):
            return False
        self._living.memory.region_of(buffer)
        return bool(buffer.can_hold(self._regions[path], may_resize=is_same_memory))

    def _spare(self, path: str, step: str, pairs: pairing.Pairs) -> None:
        """Keep the living object's value of a part, if that is a plain one such as its rank."""
        own = self._living.nodes[pairs[path]].parts
        if step in own and not graph.references([own[step]]):
            node = self._stored[path]
            self._stored[path] = node._replace(parts=node.parts | {step: own[step]})

    # What to tell the user after a load

    def _differs(self, name: str) -> bool:
        """Whether the value that stands for a record has other contents. Code does not count."""
        record = self._request.records[name]
        if record.traits & {s.DEFINITION, s.IMPORT}:
            return False
        return not all(self._is_like_partner(path) for path, owner in self._owners.items() if owner == name)

    def _is_like_partner(self, path: str) -> bool:
        if path not in self._pairs:
            return False
        old = self._stored[path]
        new = self._living.nodes[self._pairs[path]]
        if old.kind == new.kind == graph.MEMORY:
            region = self._living.memory.region_of(self._living.objects[self._pairs[path]])
            return region.chunks == self._regions[path].chunks
        if old.kind == graph.UNSTORED or ".__code__" in old.parts:
            return True
        return pairing.is_unchanged(old, new, self._pairs, self._request.groups)

    def _stranded(self) -> frozenset[str]:
        """The other variables that hold a parameter which the restored ones had, and have no longer."""
        living = self._living
        in_use = set(map(id, self._rebuilder.objects.values()))
        replaced = set()
        for path, value in living.objects.items():
            if _is_parameter(value) and living.owners[path] in self.values and id(value) not in in_use:
                replaced.add(path)
        if not replaced:
            return frozenset()
        others = living.needs.keys() & living.values.keys() - self.values.keys()
        reached = {name: graph.reachable(living.nodes, [graph.variable(name)]) for name in others}
        return frozenset(name for name, paths in reached.items() if not replaced.isdisjoint(paths))


def _is_on_other_gpu(node: StoredObject) -> bool:
    return kinds.is_other_gpu(kinds.stored_in(node))


def _is_parameter(value: object) -> bool:
    return issubclass(type(value), torch.Tensor) and isinstance(value, torch.nn.Parameter)


def _constant(value: object) -> list[Any]:
    return [graph.PICKLED, pickle.dumps(value)]


def _cut_anew(
    context: Context, name: str, kind: str, whole: tuple[Any, ...], _dtype: torch.dtype, device: torch.device
) -> Any:
    mesh, placements, shape, _ = whole
    held = torch_values.shard_stretches(mesh, placements, shape)
    assert held is not None
    shard = context.reader.shard(name, held)
    if not kinds.is_special(kind):
        return shard.to(device)
    return kinds.copied(shard, kind, name)
