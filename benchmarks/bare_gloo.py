"""The least that any tool must do to start ranks: fork them from a warm process, make a gloo group, and use it.

For each number of ranks that it reads, this prints the seconds until all have their sum, and the seconds of CPU.
"""

import gc
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist


def be_rank(rank, size, store, report, leave):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, -1), rank=rank, world_size=size)
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == size
    os.write(report, f"{time.process_time()}\n".encode())
    os.read(leave, 1)  # A rank that ended now would take CPU from those that are still at work.


def start(size, store):
    reports, report = os.pipe()
    leave, dismiss = os.pipe()
    began, cpu_before = time.perf_counter(), time.process_time()
    for rank in range(size):
        if os.fork() == 0:
            try:
                os.close(dismiss)
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo greets there.
                be_rank(rank, size, store, report, leave)
            except BaseException as error:
                os.write(report, f"{error!r}\n".encode())
            os._exit(0)
    with open(reports) as lines:
        cpu = sum(float(lines.readline()) for _ in range(size))
    measured = time.perf_counter() - began, cpu + time.process_time() - cpu_before
    for descriptor in (report, leave, dismiss):
        os.close(descriptor)
    for _ in range(size):
        os.wait()
    return measured


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gc.freeze()
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            print(*start(int(line), f"{folder}/store"), flush=True)
