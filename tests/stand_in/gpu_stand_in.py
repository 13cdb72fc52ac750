"""A GPU's stream, on the CPU: work is queued and runs in order, and the host blocks only when it needs a result.

Every tensor counts as the GPU's, except what `.cpu()` returns. While the stream is busy, an operation that works in
place is queued, as a kernel would be. Any other blocks the host, as a full launch queue would.
"""

import signal
import threading
import time
from functools import partial, wraps
from queue import SimpleQueue

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def start_thread(work):
    """The name keeps nbdist from taking it for one of the user's."""
    threading.Thread(target=work, name="nbdist-stand-in", daemon=True).start()


def block(arrange):
    """Wait as the CUDA driver does: deaf to signals, and spinning. `arrange` gets the function that ends the wait."""
    over = threading.Event()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGWINCH])
    try:
        arrange(over.set)
        while not over.wait(0.008):  # It spins only part of the time, to leave the few cores to the other ranks.
            until = time.thread_time() + 0.001
            while time.thread_time() < until:
                pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Stream:
    def __init__(self):
        self._jobs = SimpleQueue()
        self._last = threading.Event()  # set once the latest job is done
        self._last.set()
        self._thread = None

    def start(self):
        start_thread(self._run)

    def queue(self, job):
        """Return an event that is set once the job is done."""
        done = threading.Event()
        self._jobs.put((job, done))
        self._last = done
        return done

    def mark(self):
        return self._last

    def is_idle(self):
        return self._last.is_set()

    def synchronize(self):
        if not self.is_idle() and threading.current_thread() is not self._thread:
            block(lambda release: self._jobs.put((release, threading.Event())))

    def _run(self):
        self._thread = threading.current_thread()
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            while True:
                job, done = self._jobs.get()
                job()
                done.set()
                del job


stream = Stream()


class Event:
    def record(self):
        self._done = stream.mark()

    def query(self):
        return self._done.is_set()


class OnTheStream(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):  # These come back unwrapped.
            return NotImplemented
        if stream.is_idle() or not _is_kernel(operator, args):
            return operator(*args, **kwargs)
        if _works_in_place(operator):
            stream.queue(partial(operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, args), **kwargs))
            return args[0]
        stream.synchronize()
        return operator(*args, **kwargs)


def _is_kernel(operator, args):
    if operator.is_view or operator.namespace in ("c10d", "profiler"):
        return False
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(args))


def _works_in_place(operator):
    if operator is torch.ops.aten.copy_.default:
        return True
    return torch.Tag.pointwise in operator.tags and operator.overloadpacket.__name__.endswith("_")


def is_on_gpu(tensor):
    return tensor.is_sparse or not hasattr(tensor.untyped_storage(), "on_the_host")


def _to_host(tensor):
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_sparse or not is_on_gpu(tensor):
        return tensor
    copy = tensor.clone()
    copy.untyped_storage().on_the_host = True
    return copy


def _synchronizing(function):
    @wraps(function)
    def synchronized(*args, **kwargs):
        stream.synchronize()
        return function(*args, **kwargs)

    return synchronized


def install():
    stream.start()
    torch.Tensor.cpu = _synchronizing(_to_host)
    torch.Tensor.tolist = _synchronizing(torch.Tensor.tolist)
    torch.Tensor.numpy = _synchronizing(torch.Tensor.numpy)
    torch.UntypedStorage.resize_ = _synchronizing(torch.UntypedStorage.resize_)
    torch.cuda.Event = Event
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
