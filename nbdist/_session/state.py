"""Undo, save, load and who, as work for a world's thread."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from .._serialize import global_names
from .._snapshots import inventory, saving, undo
from .._snapshots.points import Step
from .._variables.notebook_objects import Namespace
from . import requests
from .cell_runner import CellRunner, serials
from .requests import CellRequest

T = TypeVar("T")
_NO_CODE = requests.Code("", "<state>", global_names.Cell(), display=False)


def _request(runner: CellRunner, namespace: Namespace) -> CellRequest:
    return CellRequest(_NO_CODE, tuple(runner.pool.processes), namespace)


def _on_all_ranks(runner: CellRunner, namespace: Namespace, work: Callable[[], T]) -> T:
    return runner.with_ready_ranks(_request(runner, namespace), work)


def take_back(runner: CellRunner, namespace: Namespace, count: int) -> list[str]:
    def work() -> list[str]:
        undone = undo.undo(runner.pool, runner.ledger, runner.keeper, count, namespace)
        runner.undone += undone.steps
        runner.repairer.reset_models()
        return undone.lines

    return _on_all_ranks(runner, namespace, work)


def save(runner: CellRunner, namespace: Namespace, folder: str, for_size: int | None = None) -> saving.Written:
    default = runner.startup.default_group()
    return _on_all_ranks(runner, namespace, lambda: saving.save(runner.pool, runner.ledger, default, folder, for_size))


def load(runner: CellRunner, namespace: Namespace, loading: saving.Loading, label: str | None) -> list[str]:
    """Without a label, it cannot be undone."""

    def work() -> list[str]:
        # The notebook's classes and functions go first, to stand in for the saved ones.
        reads = dict.fromkeys(loading.definitions & namespace.values.keys(), frozenset[str]())
        request = replace(_request(runner, namespace), task=replace(_NO_CODE, cell=global_names.Cell(reads)))
        runner.execute(replace(request, setup=-1))
        runner.keeper.settle(math.inf)
        runner.pool.job.check()
        choices = loading.choose(runner.ledger, namespace)
        if groups := loading.groups(runner.startup.placement.torch_backend):
            runner.repairer.add_groups(groups)
        bound = frozenset(name for choice in choices.values() for name in choice.bind)
        runner.keeper.note_change(
            Step(next(serials), label, "", time.monotonic(), request.ranks, bound=bound) if label else None
        )
        lines = loading.restore(runner.pool, runner.ledger, choices, namespace)
        runner.keeper.settle(math.inf)
        return lines

    return _on_all_ranks(runner, namespace, work)


def who(runner: CellRunner, namespace: Namespace) -> tuple[list[str], list[list[object]]]:
    def work() -> tuple[list[str], list[list[object]]]:
        runner.keeper.settle(math.inf)
        runner.keeper.take_notes()  # the table says it all
        return inventory.take(runner.pool, runner.ledger, runner.keeper)

    return _on_all_ranks(runner, namespace, work)
