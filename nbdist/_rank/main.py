"""A rank's life: set the process up, then answer the notebook's requests on the main thread."""

import gc
import logging
import os
import random
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .._base import debug_log
from .._collectives import rank_sockets
from .._compat import python
from .._compat.rank_groups import distributed_namespaces, import_compiler
from .._environment import rank_process_state, warning_filters
from .._environment.rank_device import Device
from .._faults import rank_failures
from .._output import rank_widgets
from .._protocol import messages as m
from .._protocol import pauses, safe_points, saved_files
from .._protocol import regrouping as r
from .._protocol import snapshots as s
from .._protocol.output import Writer
from .._protocol.spill import Parcel
from .._snapshots import rank_folder
from .._variables import rank_fetch
from . import patching
from .cell import Cells
from .control import ControlThread
from .interlude import Interlude
from .parts import RankParts
from .shell import RankShell

_log = logging.getLogger(__name__)

_IDLE_AFTER = 0.5  # seconds without a request


def warm() -> None:
    """Do once, before any fork, what every rank would otherwise do for itself."""
    shell = RankShell.create()
    shell.run_source("pass\n", "<warm-up>")
    # IPython imports this magic on first use, which would outdate `distributed_namespaces`.
    shell.find_line_magic("reset")  # type: ignore[no-untyped-call]
    rank_process_state.warm()
    _skip_finalizers()
    distributed_namespaces(len(sys.modules))


def warm_further() -> None:
    """Do the same for what most ranks need, but a first collective does not."""
    import_compiler()
    rank_process_state.warm()
    distributed_namespaces(len(sys.modules))
    _skip_finalizers()


def _skip_finalizers() -> None:
    """Otherwise each rank would unregister torch's operators one by one as it exits."""
    for value in gc.get_objects():
        if type(value) is weakref.finalize:
            value.atexit = False


def serve(boot: m.Boot, stack_dump: int) -> None:
    """Be a rank until told to exit. The descriptor `stack_dump` takes our stack if we die or hold the GIL."""
    patching.install_at_birth(stack_dump)
    os.environ.clear()
    os.environ.update(boot.state.environ | boot.environ)
    debug_log.configure(f"rank {boot.rank}")
    device = Device(boot)  # This comes before any thread starts, so that all inherit its NUMA binding.
    writer = Writer(boot.marker, boot.spill, boot.remote)
    patching.install_before_shell(device, boot.backend, writer)
    parts = RankParts(boot, device, writer)
    _reseed()
    patching.install_before_first_request(parts)

    control = ControlThread(parts)
    threading.Thread(target=control.serve, name="nbdist-control", daemon=True).start()
    MainThread(parts, control).answer_until_exit()
    _leave(parts.shell.user_module)


def _reseed() -> None:
    """A fork copies its parent's generators, so all ranks would draw the same numbers."""
    random.seed()
    np.random.seed()
    torch.seed()


class MainThread:
    """Answers the requests that come between cells, and those that come in a cell's pause."""

    def __init__(self, parts: RankParts, control: ControlThread) -> None:
        self._parts = parts
        self._control = control
        self._handlers = _all_handlers(parts)
        interlude = Interlude(parts)
        self._pause_handlers: dict[type, Callable[[Any], object]] = dict(
            [pauses.SetAside.answered_by(interlude.set_aside), pauses.TakeUp.answered_by(interlude.take_up)]
        )
        parts.pauses.answer = self._answer
        parts.pauses.after_pause = interlude.end

    def answer_until_exit(self) -> None:
        parts = self._parts
        link = parts.link
        link.send(0, m.Hello(pid=os.getpid(), host=socket.gethostname(), gpu=parts.device.address))
        while True:
            parts.variables.use_idle_time(link)
            if parts.device.may_hold_garbage and not link.poll(_IDLE_AFTER):
                parts.device.collect_garbage()
            number, request = link.receive()
            if isinstance(request, m.Exit):
                parts.snapshots.before(request)
                return
            if isinstance(request, m.Request):  # Anything else answers a question that was interrupted.
                self._answer(number, request)
            del request  # It may be large, and the next one may be long in coming.

    def _answer(self, number: int, request: m.Request[Any]) -> None:
        parts = self._parts
        _log.debug("The main thread handles %s #%s.", type(request).__name__, number)
        parts.snapshots.before(request)
        handler = self._pause_handlers.get(type(request))
        if handler is None:
            parts.interrupts.request = number
        shows_warnings = isinstance(request, m.Run | m.ToWidget | m.Follow)
        try:
            with nullcontext() if shows_warnings else warning_filters.muted():
                reply = (handler or self._handlers[type(request)])(request)
        except BaseException as error:
            reply = rank_failures.pack(error, parts.writer.spill)
        self._control.torch_threads = torch.get_num_threads()
        parts.link.send(number, reply)


def _all_handlers(parts: RankParts) -> dict[type, Callable[[Any], object]]:
    handlers = dict(_uninterrupted_handlers(parts))
    allow_interrupts = parts.interrupts.allowed()
    for kind, handler in _interruptible_handlers(parts):
        handlers[kind] = allow_interrupts(handler)
    return handlers


def _interruptible_handlers(parts: RankParts) -> list[m.Handler]:
    """These may take long, and can be given up at any point."""
    namespace = parts.shell.user_ns
    writer = parts.writer  # Each cell gives it a new `spill`.

    def fetch(request: m.Fetch) -> m.Value:
        return rank_fetch.fetch(request, namespace, writer.spill)

    def fetch_parts(request: m.FetchParts) -> Parcel:
        return rank_fetch.fetch_parts(request, namespace, writer.spill)

    return [
        m.Fetch.answered_by(fetch),
        m.ListParts.answered_by(partial(rank_fetch.list_parts, namespace=namespace)),
        m.FetchParts.answered_by(fetch_parts),
        s.ListVariables.answered_by(parts.snapshots.list_variables),
        m.Trace.answered_by(parts.variables.trace),
        m.Compare.answered_by(parts.variables.compare),
        m.Stage.answered_by(parts.variables.stage),
        m.FindParallel.answered_by(parts.models.find),
        m.Digest.answered_by(parts.models.digest),
        m.Try.answered_by(parts.variables.attempt),
        m.ToWidget.answered_by(rank_widgets.deliver),
        *parts.snapshots.storing_handlers(),
    ]


def _uninterrupted_handlers(parts: RankParts) -> list[m.Handler]:
    """These must not be left half done. A Run allows interrupts itself, while the user's code runs."""
    cells = Cells(parts)
    groups = parts.groups
    replicas = parts.replicas
    return [
        m.Follow.answered_by(lambda request: parts.follower.follow(request.state)),
        m.Unstage.answered_by(parts.variables.unstage),
        m.Disown.answered_by(parts.variables.disown),
        m.Run.answered_by(cells.run),
        safe_points.FindPosition.answered_by(parts.loops.find_position),
        r.HostStore.answered_by(groups.host_store),
        r.Listen.answered_by(groups.listen),
        r.TryConnect.answered_by(rank_sockets.can_reach),
        r.Join.answered_by(groups.join),
        r.Inspect.answered_by(lambda request: replicas.inventory(request, groups.specs(), groups.nccl_cut)),
        saved_files.IdentifyFiles.answered_by(rank_folder.identify),
        s.Restore.answered_by(cells.restore),
        s.RestoreVersion1.answered_by(parts.snapshots.restore_version_1),
        s.LoadStateDicts.answered_by(parts.snapshots.load_state_dicts),
        r.Plan.answered_by(replicas.plan),
        r.Reset.answered_by(replicas.reset),
    ]


def _leave(module: ModuleType) -> None:
    """Let the user's files and loggers flush, without the half second that finalizing torch takes."""
    with debug_log.ignoring_errors("exiting"):
        python.run_exit_handlers()
        vars(module).clear()
        gc.collect()
        sys.stdout.flush()
