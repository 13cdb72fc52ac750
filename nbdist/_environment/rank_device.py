"""Sets up the rank's device, and gives its memory back."""

import gc
from contextlib import suppress
from typing import Any

import psutil
import torch

from .._protocol.messages import Boot
from . import numa


class Device:
    def __init__(self, boot: Boot) -> None:
        self.torch = torch.device(boot.device)
        self.address: str | None = None  # a GPU's, on the PCI bus
        self._activity = 0  # what `_count` gave when the cache was last given back
        self.may_hold_garbage = False  # The GPU has been used since the last collection.
        self._process = psutil.Process()
        if self.torch.type == "cuda":
            torch.cuda.set_device(self.torch)
            torch.cuda.synchronize()  # This makes the context, by which the rank shows among the GPU's processes.
            gpu: Any = torch.cuda.get_device_properties(self.torch)
            self.address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        if boot.numa is not None:
            local_rank = int(boot.environ["LOCAL_RANK"])
            local_size = int(boot.environ["LOCAL_WORLD_SIZE"])
            automatic = numa.choose(list(numa.nodes()), local_rank, local_size, self.address)
            numa.bind(automatic if boot.numa == "auto" else int(boot.numa))

    def synchronize(self) -> None:
        """Wait for the GPU, which raises the error of any kernel that has failed."""
        if self.torch.type == "cuda":
            torch.cuda.synchronize(self.torch)

    def is_broken(self) -> bool:
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False

    def resident(self) -> int:
        with suppress(OSError):  # The user's code may have used up the file descriptors.
            return self._process.memory_info().rss
        return 0

    def reserved(self) -> int | None:
        if self.torch.type == "mps":
            return torch.mps.driver_allocated_memory()
        return torch.cuda.memory_reserved(self.torch) if self.torch.type == "cuda" else None

    def give_back_cache(self) -> None:
        """Give cached GPU memory back, if any was allocated or freed since the last time."""
        if self._activity == self._count():
            return
        self.may_hold_garbage = True
        with suppress(RuntimeError):  # A sticky CUDA error is the repair's to find.
            if self.torch.type == "cuda":
                torch.cuda.empty_cache()
            elif self.torch.type == "mps":
                torch.mps.empty_cache()
        self._activity = self._count()

    def collect_garbage(self) -> None:
        """Free the tensors that only cycles hold. That takes a tenth of a second or more, so no cell waits for it."""
        gc.collect()
        self.give_back_cache()
        self.may_hold_garbage = False

    def _count(self) -> int:
        """Return a number that changes when GPU memory is allocated or freed."""
        if self.torch.type == "cpu":
            return 0
        if self.torch.type == "mps":
            return torch.mps.driver_allocated_memory() + torch.mps.current_allocated_memory()
        stats = torch.cuda.memory_stats(self.torch)
        return int(stats.get("allocation.all.allocated", 0) + stats.get("allocation.all.freed", 0))
