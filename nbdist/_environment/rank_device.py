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
        self._activity, self._process = 0, psutil.Process()
        if self.torch.type == "cuda":
            torch.cuda.set_device(self.torch)
            torch.cuda.synchronize()  # makes the context, by which the rank shows among the GPU's processes
            gpu: Any = torch.cuda.get_device_properties(self.torch)
            self.address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        if boot.numa is not None:
            place, count = int(boot.environ["LOCAL_RANK"]), int(boot.environ["LOCAL_WORLD_SIZE"])
            automatic = numa.choose(list(numa.nodes()), place, count, self.address)
            numa.bind(automatic if boot.numa == "auto" else int(boot.numa))

    def synchronize(self) -> None:
        """Raises the error of a kernel that has failed."""
        if self.torch.type == "cuda":
            torch.cuda.synchronize(self.torch)

    def is_broken(self) -> bool:
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False

    def resident(self) -> int:
        with suppress(OSError):  # no descriptor is left
            return self._process.memory_info().rss
        return 0

    def reserved(self) -> int | None:
        if self.torch.type == "mps":
            return torch.mps.driver_allocated_memory()
        return torch.cuda.memory_reserved(self.torch) if self.torch.type == "cuda" else None

    def tidy(self) -> None:
        """After a cell that allocated or freed GPU memory."""
        if self.torch.type == "cpu" or self._activity == self._count():
            return
        gc.collect()
        (torch.cuda if self.torch.type == "cuda" else torch.mps).empty_cache()
        self._activity = self._count()

    def _count(self) -> int:
        if self.torch.type == "mps":
            return torch.mps.driver_allocated_memory() + torch.mps.current_allocated_memory()
        stats = torch.cuda.memory_stats(self.torch)
        return int(stats.get("allocation.all.allocated", 0) + stats.get("allocation.all.freed", 0))
