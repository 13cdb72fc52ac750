"""A rank's life: set the process up, then answer the notebook's requests on the main thread."""

import faulthandler
import gc
import os
import random
import signal
import socket
import sys
import threading
import weakref
from contextlib import nullcontext, suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import zmq

import nbdist

from .._base import after_import, debug_log
from .._collectives import rank_sockets, rank_staging, rank_waking
from .._collectives.rank_process_groups import RankGroups
from .._compat import python, rank_frameworks, rank_functional, rank_loaders, rank_logged, rank_models, rank_partitions
from .._compat.rank_groups import distributed_namespaces, import_compiler
from .._environment import rank_process_state, warning_filters
from .._environment.rank_device import Device
from .._faults import rank_failures
from .._faults.rank_replicas import Replicas
from .._output import rank_capture, rank_widgets
from .._protocol import inspections
from .._protocol import messages as m
from .._protocol import regrouping as r
from .._protocol import snapshots as s
from .._protocol.channel import Caller, Link, Peer
from .._protocol.output import Report, Writer
from .._serialize import pickling, rank_workers
from .._snapshots.rank_process import Process
from .._snapshots.rank_snapshots import Snapshots
from .._tools.rank_debugger import Console
from .._variables import import_watch, rank_fetch
from .._variables.rank_parallel import ParallelModels
from .._variables.rank_variables import Variables
from . import reserves
from .cell import Cells
from .control import Control
from .interrupts import Interrupts
from .pauses import Pauses
from .shell import RankShell


def warm() -> None:
    """Do once, before any fork, what every rank would otherwise do for itself."""
    RankShell.create().run_source("pass\n", "<warm-up>")
    rank_process_state.warm()
    _skip_finalizers()
    distributed_namespaces(len(sys.modules))


def warm_further() -> None:
    """What most ranks need, but a first collective does not."""
    import_compiler()
    rank_process_state.warm()
    distributed_namespaces(len(sys.modules))
    _skip_finalizers()


def _skip_finalizers() -> None:
    """At exit, each rank would unregister torch's operators one by one."""
    for one in gc.get_objects():
        if type(one) is weakref.finalize:
            one.atexit = False


def serve(boot: m.Boot, stack_dump: int) -> None:
    """`stack_dump` is a descriptor that takes the stack of a process that dies or holds the GIL."""
    _report_deaths(stack_dump)
    import_watch.stop()
    os.environ.clear()
    os.environ.update(boot.state.environ | boot.environ)
    debug_log.configure(f"rank {boot.rank}")
    device = Device(boot)  # before any thread starts, so that all inherit its NUMA binding
    if not rank_sockets.CUT_WAKES:
        rank_waking.install()
    if device.torch.type != "cpu" and boot.backend == "gloo":
        rank_staging.install(device.torch.type)
    writer = Writer(boot.marker, boot.spill, boot.remote)
    rank_capture.install(writer)
    rank_widgets.install()
    shell = RankShell.create()
    follower = rank_process_state.StateFollower(boot.state, fixed=boot.environ.keys())
    # A fork copies its parent's generators.
    random.seed()
    np.random.seed()
    torch.seed()

    shell.preload(
        rank=boot.rank,
        local_rank=int(os.environ["LOCAL_RANK"]),
        world_size=boot.world_size,
        device=device.torch,
        torch=torch,
        dist=dist,
        nbdist=nbdist,
    )
    context: zmq.Context[Any] = zmq.Context()
    link = Link(context, boot.address, Peer(boot.rank, boot.life, m.MAIN))
    replicas = Replicas(shell.user_ns, device)
    interrupts, groups = Interrupts(replicas.steps), RankGroups(boot, lambda: follower.timeout)
    shell.console = Console(caller := Caller(link))
    variables = Variables(shell.user_ns, boot.device, follower.note)
    shell.after_reloads = variables.patches.follow_reloads
    spare = reserves.Descriptors(boot.world_size)
    models = ParallelModels(shell.user_ns, replicas.families.ddp_models)
    process = Process(shell.user_ns, device.torch, follower.own)
    snapshots = Snapshots(shell.user_ns, variables, groups, replicas.families, process, boot.spill.folder)
    snapshots.announce = partial(link.send, 0)
    s.mark = partial(snapshots.mark, caller, writer)
    inspections.reach = (pauses := Pauses(caller)).reach
    parts = (
        variables,
        follower,
        groups,
        replicas,
        interrupts,
        writer,
        caller,
        device,
        spare,
        models,
        snapshots,
        pauses,
        process,
    )
    cells = Cells(shell, *parts)
    after_import.call(rank_functional.MODULE, "guarding", rank_functional.guard)
    for module, hook in rank_frameworks.hooks(device.torch.type, lambda: replicas.families.serial).items():
        after_import.call(module, "joining", hook)
    for module, hook in rank_logged.hooks(lambda values: rank_capture.emit(Report(values, automatic=True))).items():
        after_import.call(module, "charting", hook)
    after_import.call(rank_partitions.FSDP1_MODULE, "tracking", rank_partitions.track_fsdp1)
    rank_models.number_hooks_apart()
    rank_loaders.track(pickling.digest)
    reserves.keep_garbage_from_forks()
    rank_workers.install(shell.user_module)
    control = Control(Link(context, boot.address, Peer(boot.rank, boot.life, m.CONTROL)), cells, boot.remote)
    groups.announce = Link(context, boot.address, Peer(boot.rank, boot.life, "news")).send
    threading.Thread(target=control.serve, name="nbdist-control", daemon=True).start()

    looking = [
        m.Fetch.answered_by(lambda request: rank_fetch.fetch(request, shell.user_ns, writer.spill)),
        m.ListParts.answered_by(lambda request: rank_fetch.list_parts(request, shell.user_ns)),
        m.FetchParts.answered_by(lambda request: rank_fetch.fetch_parts(request, shell.user_ns, writer.spill)),
        s.ListVariables.answered_by(snapshots.list_variables),
        inspections.Summarise.answered_by(shell.summarise_expression),
    ]
    pauses.serve = partial(rank_failures.answer, dict(looking), writer.spill)
    interruptible = [
        m.Trace.answered_by(variables.trace),
        m.Compare.answered_by(variables.compare),
        m.Stage.answered_by(variables.stage),
        m.FindParallel.answered_by(models.find),
        m.Digest.answered_by(models.digest),
        m.Try.answered_by(variables.attempt),
        m.ToWidget.answered_by(rank_widgets.deliver),
        *looking,
        s.Survey.answered_by(snapshots.survey),
        s.Write.answered_by(snapshots.write),
        s.ListTensors.answered_by(snapshots.list_tensors),
        s.Export.answered_by(snapshots.export),
    ]
    whole = [
        m.Follow.answered_by(lambda request: follower.follow(request.state)),
        m.Unstage.answered_by(variables.unstage),
        m.Run.answered_by(cells.run),
        r.HostStore.answered_by(groups.host_store),
        r.Listen.answered_by(groups.listen),
        r.TryConnect.answered_by(rank_sockets.can_reach),
        r.Join.answered_by(groups.join),
        r.Inspect.answered_by(lambda request: replicas.inventory(request, groups.specs(), groups.garbage_since)),
        s.Restore.answered_by(cells.restore),
        s.RestoreVersion1.answered_by(snapshots.restore_version_1),
        s.LoadStateDicts.answered_by(snapshots.load_state_dicts),
        r.Plan.answered_by(replicas.plan),
        r.Reset.answered_by(replicas.reset),
    ]
    handlers = dict([*whole, *((kind, interrupts.allowed()(handler)) for kind, handler in interruptible)])
    link.send(0, m.Hello(os.getpid(), socket.gethostname(), device.address))
    while True:
        variables.use_idle_time(link)
        number, request = link.receive()
        if isinstance(request, m.Verdict | m.Answer):  # to a question that was interrupted
            continue
        snapshots.before(request)
        if isinstance(request, m.Exit):
            return _leave(shell.user_module)
        interrupts.request = number
        try:
            with nullcontext() if isinstance(request, m.Run | m.ToWidget | m.Follow) else warning_filters.muted():
                reply = handlers[type(request)](request)
        except BaseException as error:
            reply = rank_failures.pack(error, writer.spill)
        control.threads = torch.get_num_threads()
        link.send(number, reply)
        del request, reply


def _report_deaths(descriptor: int) -> None:
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(signal.SIGURG, descriptor, all_threads=True)
    pid, original = os.getpid(), os._exit

    def _exit(status: int) -> None:
        if os.getpid() == pid:
            faulthandler.dump_traceback(descriptor, all_threads=False)
        original(status)

    os._exit = _exit  # type: ignore[assignment]
    os.register_at_fork(after_in_child=faulthandler.disable)  # a worker's crash is not the rank's


def _leave(module: ModuleType) -> None:
    """Let the user's files and loggers flush, without the half second that finalizing torch takes."""
    with suppress(Exception):
        python.run_exit_handlers()
        vars(module).clear()
        gc.collect()
        sys.stdout.flush()
