"""The one list of what a rank changes in Python, torch and other libraries, each with its reason.

The patches are implemented beside the code that needs them, and installed only from here. There are three moments,
which `main.serve` reaches in this order. A patch that is given to `after_import` waits until the user imports its
library. To add one, put it in the last list unless it must come earlier, and give it a row in docs/architecture.md.

Some changes are not listed, since they do not last: `--check` adds a dispatch layer for one cell, and a few functions
of `_compat` swap one of torch's for the length of a call, or of a forward pass that the advice looks at. Its audit hook
is added by the first cell that wants advice. What `main.warm` does before the fork is explained there.
"""

import builtins
import faulthandler
import os
import signal

from .._base import after_import
from .._collectives import rank_sockets, rank_staging, rank_waking
from .._compat import (
    rank_bars,
    rank_frameworks,
    rank_functional,
    rank_loaders,
    rank_logged,
    rank_models,
    rank_partitions,
)
from .._environment.rank_device import Device
from .._faults.rank_gate import Gate
from .._output import rank_capture, rank_widgets
from .._protocol.output import Report, Writer
from .._resuming import loops
from .._serialize import pickling, rank_workers
from .._tools.rank_debugger import Console
from .._variables import import_watch
from . import reserves
from .parts import RankParts


def install_at_birth(stack_dump: int) -> None:
    """These come first, so that even a crash in setting the device up is explained."""
    # faulthandler and `os._exit`: a rank that dies, or that holds the GIL, must still tell where it is.
    _dump_stacks_to(stack_dump)

    # `sys.meta_path`: `import nbdist` began to record the user's modules, which a rank sends to nobody.
    import_watch.stop()


def install_before_shell(device: Device, backend: str, writer: Writer) -> None:
    """These come before the rank follows the notebook's settings, which may import libraries and print."""
    # The first two must also come in this order, and before the counter's wrappers, since each wraps the last.

    # torch's collective operators and `Work.get_future`, on a Mac: a cut does not end a wait in C++ there.
    if not rank_sockets.CUT_WAKES:
        rank_waking.install()

    # torch's collective operators, `send` and `recv`, for a GPU under gloo: its tensors must go by way of the CPU.
    if device.torch.type != "cpu" and backend == "gloo":
        rank_staging.install(device.torch.type)

    # `sys.stdout`, `sys.stderr` and C's `stdout`: output must reach the notebook line by line, and in order.
    rank_capture.install(writer)

    # `comm.create_comm`, ipykernel's `Comm` and ipywidgets' `Output`: widgets expect a kernel, and a rank is none.
    rank_widgets.install()


def install_before_first_request(parts: RankParts) -> None:
    """The only order that matters among these is that the hooks for NCCL come before those that count steps."""
    _patch_python(parts)
    _patch_process_groups(parts)
    if parts.boot.backend == "nccl" and parts.boot.world_size > 1:
        _patch_for_nccl(parts)
    _patch_training(parts)
    _patch_frameworks(parts)


def _patch_python(parts: RankParts) -> None:
    # SIGINT, SIGWINCH and `sys.unraisablehook`: an interrupt must land in the user's code, and must not get lost.
    parts.interrupts.install()

    # `input`, `getpass`, `breakpoint` and `pdb.set_trace`: a rank has no terminal, so they ask the notebook.
    parts.shell.console = Console(parts.caller)

    # IPython's `%reset` and `%reset_selective`: they would delete `rank`, `device` and the other preloaded names.
    parts.shell.protect_preloaded_names()

    # One more built-in name: a cell's loops report to it, so that they have safe points.
    setattr(builtins, loops.LOOPS, parts.loops)
    # `os.fork`'s hooks: a DataLoader's worker would hang if it collected one of the rank's old process groups.
    reserves.keep_garbage_from_forks()

    # multiprocessing's pickler and start-up data: a spawned worker cannot import the notebook's classes.
    rank_workers.install(parts.shell.user_module)


def _patch_process_groups(parts: RankParts) -> None:
    # A group's `send`, `recv` and `monitored_barrier`, and `Work.wait`: torch's recorder does not show these waits.
    parts.groups.counter.wrap_transfers_and_waits()

    # `init_process_group` and `destroy_process_group`: code written for torchrun calls them, but the group is ready.
    parts.groups.init_calls.install()

    # torch's helper that makes every group: a repair must know how to cut each one, and how to make it again.
    parts.groups.track_new_groups()

    # `AsyncCollectiveTensor`'s waits: the result of a cut collective would raise once, and then be garbage.
    after_import.call(rank_functional.MODULE, "guarding", rank_functional.guard)


def _patch_for_nccl(parts: RankParts) -> None:
    # The operators that NCCL makes of sends and receives, and `batch_isend_irecv`: a first use blocks beyond our reach.
    parts.groups.connector.guard_first_uses()

    # The global hooks of optimizers, `GradScaler.step` and the broadcast operator: no garbage may reach the model.
    Gate(parts.groups).install(parts.replicas.steps)


def _patch_training(parts: RankParts) -> None:
    # DDP's set-up: a repair must find every DDP model, and know it for the same one on all ranks.
    parts.replicas.families.track_new_models()

    # FSDP1's constructor: a repair must find these wrappers too, and torch keeps no list of them.
    after_import.call(rank_partitions.FSDP1_MODULE, "tracking", rank_partitions.track_fsdp1)

    # The global hooks of optimizers: an interrupt stops all ranks after the same step, and `--now` pauses at one.
    parts.replicas.steps.hook_optimizers()

    # Autograd's entry to a backward pass: the gradients of a step that fails half way must be taken back.
    parts.replicas.gradients.track_backward_passes()

    # The counter that numbers torch's hooks: a rank's hook must not take the place of one from the notebook.
    rank_models.number_hooks_apart()

    # DataLoader's iterators: they cannot be pickled, so a snapshot must know how each began and how far it has got.
    rank_loaders.track(pickling.digest, parts.observer.note_batch)
    # `torch.save`: the advice must see which file a rank writes, and whether it holds only shards.
    parts.observer.files.watch_torch_save()
    # tqdm's `__iter__`, in the header of a cell's loop: it is a generator, which a snapshot could not store.
    for module in rank_bars.MODULES:
        after_import.call(module, "tracking", rank_bars.track)


def _patch_frameworks(parts: RankParts) -> None:
    # Accelerate's states and Lightning's count of CPU devices: on the CPU, each rank would train alone. Accelerate
    # would also refuse a cell that is run again with another precision.
    joining = rank_frameworks.hooks(parts.device.torch.type, lambda: parts.replicas.families.serial)
    for module, hook in joining.items():
        after_import.call(module, "joining", hook)

    # The logging calls of the Hugging Face Trainer and of Lightning: what they log appears in the live chart.
    charting = rank_logged.hooks(lambda values: rank_capture.emit(Report(values, automatic=True)))
    for module, hook in charting.items():
        after_import.call(module, "charting", hook)


def _dump_stacks_to(descriptor: int) -> None:
    """Write the stack there on a fatal signal and on `os._exit`, and all threads' stacks on SIGURG."""
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(signal.SIGURG, descriptor, all_threads=True)
    pid = os.getpid()
    original_exit = os._exit

    def _exit(status: int) -> None:
        if os.getpid() == pid:
            faulthandler.dump_traceback(descriptor, all_threads=False)
        original_exit(status)

    os._exit = _exit  # type: ignore[assignment]
    os.register_at_fork(after_in_child=faulthandler.disable)  # A worker's crash is not the rank's.
