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
        """Move what was packed before there was a folder into files, so that it travels once."""
        moved = {
            id(task): replace(task, parcel=spill.pack([memoryview(one) for one in task.parcel.inline]))
            for task in {id(task): task for task in self.by_rank.values()}.values()
            if not isinstance(task, m.Source)
        }
        return Tasks({rank: moved.get(id(task), task) for rank, task in self.by_rank.items()}, self.definitions)

    def discard(self) -> None:
        for task in self.by_rank.values():
            if not isinstance(task, m.Source):
                task.parcel.discard()


def named_parts(request: CellRequest, rank: int) -> list[tuple[str, Any]]:
    task = request.task
    if isinstance(task, Code):
        return []
    if isinstance(task, Function):
        arguments = [(f"args[{index}]", value) for index, value in enumerate(task.args)]
        return [(getattr(task.function, "__name__", "fn"), task.function), *arguments, *task.kwargs.items()]
    return list(task.by_rank[rank].items())


def pack(request: CellRequest, spill: Spill) -> Tasks:
    tasks, task = Tasks(), request.task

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
        tasks.by_rank = dict.fromkeys(request.ranks, m.Source(task.python, task.label, task.display, task.is_tool))
    elif isinstance(task, Function):
        call = parcel((task.function, task.args, dict(task.kwargs)), named_parts(request, 0))
        tasks.by_rank = dict.fromkeys(request.ranks, m.Invoke(call, task.mapped))
    else:
        packed: dict[int, m.Assign] = {}
        for rank, values in task.by_rank.items():
            if id(values) not in packed:
                packed[id(values)] = m.Assign(parcel(dict(values), values.items()))
            tasks.by_rank[rank] = packed[id(values)]
    return tasks
