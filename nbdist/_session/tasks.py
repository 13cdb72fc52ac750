"""Turns a request's code, function or values into what the ranks are sent."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from .._protocol import messages as m
from .._protocol.spill import Parcel, Spill
from .._serialize.pickling import Dumper
from .._variables import shipment
from .requests import CellRequest, Code, Function


@dataclass
class Tasks:
    by_rank: dict[int, m.Source | m.Invoke | m.Assign] = field(default_factory=dict)
    definitions: list[Any] = field(default_factory=list)  # the notebook's functions and classes in them

    def spilled(self, spill: Spill) -> Tasks:
        """Move tasks that were pickled into memory into files. One that several ranks share is written only once."""
        moved: dict[int, m.Invoke | m.Assign] = {}  # by the id of the original
        for task in self.by_rank.values():
            if not isinstance(task, m.Source) and id(task) not in moved:
                buffers = [memoryview(buffer) for buffer in task.parcel.inline]
                moved[id(task)] = replace(task, parcel=spill.pack(buffers))
        return Tasks({rank: moved.get(id(task), task) for rank, task in self.by_rank.items()}, self.definitions)

    def discard(self) -> None:
        for task in self.by_rank.values():
            if not isinstance(task, m.Source):
                task.parcel.discard()


def named_parts(request: CellRequest, rank: int) -> list[tuple[str, Any]]:
    """The values in a task, each with a name for the user, so that an error can say which cannot be pickled."""
    task = request.task
    if isinstance(task, Code):
        return []
    if isinstance(task, Function):
        arguments = [(f"args[{index}]", value) for index, value in enumerate(task.args)]
        return [(getattr(task.function, "__name__", "fn"), task.function), *arguments, *task.kwargs.items()]
    return list(task.by_rank[rank].items())


def for_sending(request: CellRequest, spill: Spill) -> Tasks:
    """Pickle the request's task, unless that was done when it was queued."""
    if request.packed:
        packed: Tasks = request.packed
        return packed.spilled(spill)
    return pack(request, spill)


def pack(request: CellRequest, spill: Spill) -> Tasks:
    tasks = Tasks()
    task = request.task

    def parcel(value: object, parts: Iterable[tuple[str, Any]]) -> Parcel:
        dumper = Dumper()
        try:
            dumper.dump(value)
            tasks.definitions += dumper.definitions
            return dumper.pack(spill)
        except Exception as error:
            tasks.discard()
            raise shipment.cannot_pickle(parts, error) from None

    if isinstance(task, Code):
        source = m.Source(task.python, task.label, task.display, task.is_tool)
        tasks.by_rank = dict.fromkeys(request.ranks, source)
    elif isinstance(task, Function):
        call = parcel((task.function, task.args, dict(task.kwargs)), named_parts(request, 0))
        tasks.by_rank = dict.fromkeys(request.ranks, m.Invoke(call, task.mapped))
    else:
        packed: dict[int, m.Assign] = {}  # by the id of the values, which several ranks may share
        for rank, values in task.by_rank.items():
            if id(values) not in packed:
                packed[id(values)] = m.Assign(parcel(dict(values), values.items()))
            tasks.by_rank[rank] = packed[id(values)]
    return tasks
