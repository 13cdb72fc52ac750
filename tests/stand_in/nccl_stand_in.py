"""A stand-in for NCCL that moves its bytes with gloo. It acts as NCCL's and torch's sources say, and is not NCCL.

- A call returns at once, and its work is queued on the stream. A barrier blocks the host.
- A first use blocks the host until the peers call too: of a send or a receive with each peer, of the collectives that
  are made of those, and of any other unless NCCL_RUNTIME_CONNECT is 0. An abort in there ends the process.
- A peer's death goes unnoticed, and so does the timeout.
- An abort fills the results with garbage, and lets what is queued behind them run. Only a later call raises.
- The flight recorder has NCCL's entries. One reads as completed until its call has returned, and is retired late.
"""

import inspect
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from functools import partial, wraps
from weakref import WeakKeyDictionary

import gpu_stand_in as gpu
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_map_only

from nbdist._base import stacks
from nbdist._collectives import rank_nccl
from nbdist._compat import rank_dispatch
from nbdist._environment.rank_device import Device
from nbdist._rank.cell import Cells

WATCHDOG_PERIOD = 0.1
wait_for_gloo = c10d.Work.wait  # without nbdist's wrapper
communicators = WeakKeyDictionary()
recorder = deque(maxlen=32)
batch = threading.local()


class Entry:
    def __init__(self, communicator, name, tensors=(), is_p2p=False):
        self.done = None  # the end event, once it has been recorded
        self.has_event = True
        self.finished_at = None
        stack = reversed(traceback.extract_stack())
        self.frames = [{"filename": frame.filename, "line": frame.lineno, "name": frame.name} for frame in stack]
        self.facts = {
            "process_group": (communicator.group_name, ""),
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": communicator.collectives,
            "is_p2p": is_p2p,
            "time_created_ns": time.time_ns(),
            "input_sizes": [list(tensor.shape) for tensor in tensors],
            "input_dtypes": [tensor.type().removeprefix("torch.").removesuffix("Tensor") for tensor in tensors],
        }
        recorder.append(self)

    def dump(self, with_frames):
        is_completed = self.has_event and (self.done is None or self.done.is_set())
        is_retired = self.finished_at is not None and time.monotonic() > self.finished_at + WATCHDOG_PERIOD
        state = {"state": "completed" if is_completed else "scheduled", "retired": is_retired}
        return self.facts | state | ({"frames": self.frames} if with_frames else {})


def dump_recorder(_with_collectives, with_frames, _only_active):
    return pickle.dumps({"entries": [entry.dump(with_frames) for entry in list(recorder)]})


class Communicator:
    """One group's ProcessGroupNCCL."""

    def __init__(self, group, store, timeout):
        self.group_name = group.group_name
        self.collectives = 0
        self._rank = group.rank()
        self._size = group.size()
        self._store = dist.PrefixStore("stand-in", store)
        self._timeout = timeout
        self._wire = None  # the gloo group that carries the bytes
        self._connected = set()
        self._is_connecting = False
        self._is_aborted = False
        self._news = threading.Condition()

    def name(self):
        return "nccl"

    def _get_sequence_number_for_group(self):
        return self.collectives

    def eager_connect_single_device(self, _device):
        gloo = c10d.ProcessGroupGloo(self._store, self._rank, self._size, self._timeout)
        self._wire = dist.ProcessGroup(self._store, self._rank, self._size)
        self._wire._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)

    def abort(self):
        if self._is_connecting:
            print("NCCL was aborted during a blocking call", file=sys.stderr)
            os.abort()
        with self._news:
            self._is_aborted = True
            self._news.notify_all()
        gpu.stream.mark().wait()

    def issue(self, calls):
        """Each call is an operation with the function that would give it to gloo. Several make a batch."""
        if self._is_aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")
        entries = [self._record(operation) for operation, _ in calls]
        is_batch = self in getattr(batch, "communicators", ())
        for entry in entries:
            entry.has_event = not is_batch
        self._connect({link for operation, _ in calls for link in self._links(operation)})
        last = Entry(self, "coalesced", is_p2p=True) if is_batch else entries[0]
        last.done = gpu.stream.queue(partial(self._run, calls, last))

    def _record(self, operation):
        given = operation.arguments
        if operation.name == "send":
            return Entry(self, f"send {self._rank}->{given['dst']}", operation.tensors, is_p2p=True)
        if operation.name == "recv":
            if "src" not in given:
                raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")
            return Entry(self, f"recv {self._rank}<-{given['src']}", operation.tensors, is_p2p=True)
        self.collectives += 1
        name = "all_reduce_barrier" if operation.name == "barrier" else operation.name
        return Entry(self, name, operation.tensors[-1:])

    def _links(self, operation):
        """Return the links that the operation uses, each as its purpose, its source and its target."""
        given = operation.arguments
        ranks = range(self._size)
        if operation.name == "send":
            pairs = [(self._rank, given["dst"])]
        elif operation.name == "recv":
            pairs = [(given["src"], self._rank)]
        elif operation.name == "gather":
            pairs = [(source, given["root_rank"]) for source in ranks]
        elif operation.name == "scatter":
            pairs = [(given["root_rank"], target) for target in ranks]
        elif operation.name == "all_to_all":
            pairs = [(source, target) for source in ranks for target in ranks]
        elif os.environ.get("NCCL_RUNTIME_CONNECT") == "0":
            return []
        else:
            return [
                ("ring", (self._rank - 1) % self._size, self._rank),
                ("ring", self._rank, (self._rank + 1) % self._size),
            ]
        return [("pair", *pair) for pair in pairs if self._rank in pair]

    def _connect(self, links):
        new = links - self._connected
        if not new:
            return
        for link in new:
            self._store.set(f"{link} {self._rank}", "")
        keys = [f"{link} {end}" for link in new for end in link[1:]]

        def poll(release):
            with suppress(RuntimeError):  # The store has been cut, which does not end NCCL's wait.
                while not self._store.check(keys):
                    time.sleep(0.002)
                self._is_connecting = False
                release()

        self._is_connecting = True
        gpu.block(lambda release: gpu.start_thread(partial(poll, release)))
        self._connected |= new

    def _run(self, calls, entry):
        """This is the kernel, on the stream. gloo works on copies, so that it can be left behind after an abort."""
        staged = [self._staged(operation) for operation, _ in calls]
        arrived = []

        def transfer():
            with suppress(RuntimeError):
                works = [issue(copy) for (_, issue), copy in zip(calls, staged, strict=True)]
                for work in works:
                    wait_for_gloo(c10d.Work.unbox(work))
                with self._news:
                    arrived.append(True)
                    self._news.notify_all()

        with self._news:
            if not self._is_aborted:
                gpu.start_thread(transfer)
            self._news.wait_for(lambda: arrived or self._is_aborted)
            has_arrived = bool(arrived)
        for (operation, _), copy in zip(calls, staged, strict=True):
            for result, copied in zip(self._results(operation), self._results(copy), strict=True):
                if has_arrived:
                    result.copy_(copied)
                else:
                    result.fill_(float("nan") if result.is_floating_point() else 1)
        entry.finished_at = time.monotonic()

    def _staged(self, operation):
        copies = tree_map_only(torch.Tensor, torch.Tensor.clone, operation.arguments)
        return operation.on_cpu(copies | {"process_group": self._wire.boxed()})

    def _results(self, operation):
        is_source = operation.name == "broadcast" and operation.arguments["root_rank"] == self._rank
        if operation.name == "send" or is_source:
            return []
        return rank_dispatch._tensors(operation.arguments, "output", "tensors")


def route(operation, issue):
    """This is the innermost dispatch layer. It gives a GPU's tensors to the stand-in, and the host's to gloo."""
    communicator = communicators.get(operation.group)
    if communicator is None or not all(map(gpu.is_on_gpu, operation.tensors)):
        return issue(operation)
    if communicator in getattr(batch, "communicators", ()):
        batch.calls.append((operation, issue))
    else:
        communicator.issue([(operation, issue)])
    if operation.name == "barrier" or threading.current_thread() is not threading.main_thread():
        gpu.stream.synchronize()
    return rank_dispatch.finished(operation)


def batching(issue_each):
    @wraps(issue_each)
    def batch_isend_irecv(p2p_op_list):
        group = p2p_op_list[0].group
        batch.communicators = [communicators[group]]
        batch.calls = []
        c10d._world.pg_coalesce_state[group] = []
        try:
            works = issue_each(p2p_op_list)
            communicators[group].issue(batch.calls)
        finally:
            del c10d._world.pg_coalesce_state[group]
            vars(batch).clear()
        return works[-1:]

    return batch_isend_irecv


def with_communicator(make_group):
    @wraps(make_group)
    def make(*args, **kwargs):
        given = inspect.signature(make_group).bind(*args, **kwargs).arguments
        group, store = make_group(**given | {"backend": dist.Backend("gloo")})
        if "nccl" in given["backend"] and store is not None:
            communicators[group] = Communicator(group, store, given["timeout"])
            c10d._world.pg_map[group] = (given["backend"], store)
        return group, store

    return make


def install():
    gpu.install()
    get_backend = dist.ProcessGroup._get_backend
    abort = dist.ProcessGroup.abort
    perform = Cells._perform

    def get_backend_or_communicator(group, device):
        if device.type == "cuda" and group in communicators:
            return communicators[group]
        return get_backend(group, device)

    def abort_both(group):
        if group in communicators:
            communicators[group].abort()
        abort(group)

    def perform_on_the_stream(cells, run):
        with gpu.OnTheStream():
            return perform(cells, run)

    dist.ProcessGroup._get_backend = get_backend_or_communicator
    dist.ProcessGroup.abort = abort_both
    dist.batch_isend_irecv = c10d.batch_isend_irecv = batching(c10d.batch_isend_irecv)
    c10d._new_process_group_helper = with_communicator(c10d._new_process_group_helper)
    torch._C._distributed_c10d._dump_nccl_trace = dump_recorder
    torch.cuda.nccl.version = lambda: ("stand-in",)
    rank_dispatch.add(route)

    # These are the places where nbdist would tell by a device's type that it is a GPU.
    Cells._perform = perform_on_the_stream
    Device.synchronize = lambda _: gpu.stream.synchronize()
    rank_nccl._is_on_gpu = gpu.is_on_gpu
    # On a GPU, all of this is native code, and has no frames.
    stacks._HIDDEN += (
        os.path.dirname(__file__),
        torch._ops.__file__,
        threading.__file__,
        signal.__file__,
        traceback.__file__,
    )
