"""The cells that run while the notebook goes on, and the failure that one of them still owes the user."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._api.world import Run, World
from .._base.errors import Explained
from .._output import views
from .._pool.job import Request
from . import waiting

_pending: list[tuple[World, Future[Run]]] = []
_failures: list[BaseException] = []


class Skipped(Explained):
    pass


def start(
    world: World, request: Request, settings: views.Settings, notes: list[str], finish: Callable[[Run | None], None]
) -> None:
    """`finish` gets the run, or None if it failed."""
    raise_failure()

    def guard(work: Callable[[], Any]) -> Any:  # on the world's thread, so no queued cell slips past a failure
        if _failures:
            raise Skipped("this cell did not run, because an earlier one failed.")
        try:
            return work()
        except (Exception, KeyboardInterrupt) as error:
            # Who interrupts a cell, or stops its ranks, knows that it failed.
            if isinstance(error, Explained):
                _failures.append(error)
            raise

    _pending[:] = [one for one in _pending if not one[1].done()]
    _pending.append((world, world._in_background(request, settings, notes, guard=guard, finish=finish)))


def wait(world: World | None = None) -> None:
    """For one world's cells, or for all."""
    for owner, future in list(_pending):
        if world in (None, owner) and not future.done():
            with waiting.passing_interrupts(owner.interrupt) as interrupts:
                waiting.wait(future, lambda: None)
            if interrupts:
                raise future.exception() or KeyboardInterrupt()
    raise_failure()


def interrupt() -> int:
    running = [world for world, future in _pending if not future.done()]
    for world in dict.fromkeys(running):
        world.interrupt()
    return len(running)


def raise_failure() -> None:
    """Only once the cells behind it have been skipped."""
    if _failures:
        for _, future in list(_pending):
            future.exception()
        error, _failures[:] = _failures[0], []
        raise error.with_traceback(None)
