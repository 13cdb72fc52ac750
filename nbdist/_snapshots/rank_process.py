"""The state of a rank's process that is in no variable: its random generators, imports, settings and patches."""

import pickle
import random
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from .._compat import rank_models
from .._environment import rank_own_settings
from .._environment.rank_own_settings import OwnSettings
from .._protocol import snapshots as s
from .._serialize import definitions
from .._variables.places import PREFIX
from .._variables.rank_patches import OwnPatches

IMPORTS = "imports"
_HOOKS = "hooks"


class Process:
    """Captures that state as two dicts, which are stored like variables."""

    def __init__(self, namespace: dict[str, Any], device: torch.device, settings: OwnSettings) -> None:
        self.device = device
        self.settings = settings
        self.patches = OwnPatches()
        self._namespace = namespace
        self._modules_at_start = set(sys.modules)
        self._imported: list[str] = []
        self._module_count = 0  # when those were listed

    def capture(self) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key, pickled in self.settings.capture().items():
            mark = "" if rank_own_settings.is_undoable(key) else s.INCIDENTAL
            own[mark + "\t".join(key)] = pickled
        of_process = capture(self.device, self._imports()) | {_HOOKS: rank_models.hooks_numbered()}
        return {s.PROCESS: of_process, s.SETTINGS: own | self.patches.capture()}

    def _imports(self) -> list[str]:
        """The submodules that cells have imported, which no variable need hold."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            self._imported = sorted(sys.modules.keys() - self._modules_at_start)
        packages = tuple(f"{value.__name__}." for value in self._namespace.values() if type(value) is type(sys))
        return [name for name in self._imported if name.startswith(packages)]

    def restore_generators(self, captured: dict[str, Any], reseed: Collection[str]) -> None:
        restore(captured, self.device, reseed)
        rank_models.number_hooks_from(captured[_HOOKS])

    def restore_settings(self, captured: dict[str, Any], *, is_undo: bool) -> None:
        patches = {name: value for name, value in captured.items() if name.startswith(PREFIX)}
        own = {}
        for name in (name for name in captured if name not in patches):
            group, _, setting = name.removeprefix(s.INCIDENTAL).partition("\t")
            own[group, setting] = captured[name]
        self.settings.restore(own, only_undoable=is_undo)
        self.patches.restore(patches)


def capture(device: torch.device, imports: Collection[str] = ()) -> dict[str, Any]:
    """Each generator's state is bytes, so that it is one part and no variable can share any of it."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state().numpy()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return {kind: pickle.dumps(state, 4) for kind, state in states.items()} | {IMPORTS: tuple(imports)}


def restore(captured: dict[str, Any], device: torch.device, reseed: Collection[str] = ()) -> None:
    """The generators in `reseed` get a seed that follows from their stored state and the rank."""
    definitions.import_all(captured[IMPORTS])
    module: Any = torch.get_device_module(device)

    def set_device_state(state: Any) -> None:
        module.set_rng_state(torch.from_numpy(state), device)

    # For each generator, the functions that set its state and its seed. On the CPU, the first entry is overwritten.
    setters: dict[str, Any] = {
        device.type: (set_device_state, lambda seed: module.manual_seed(seed)),
        "cpu": (lambda state: torch.set_rng_state(torch.from_numpy(state)), torch.default_generator.manual_seed),
        "python": (random.setstate, random.seed),
        "numpy": (np.random.set_state, np.random.seed),
    }
    for kind, (set_state, seed) in setters.items():
        if kind in captured and kind not in reseed:
            set_state(pickle.loads(captured[kind]))
        else:
            seed(xxhash.xxh32_intdigest(captured.get(kind, captured["cpu"]), dist.get_rank()))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Around code of the user's that we call unasked, and that may draw random numbers."""
    cpu = torch.device("cpu")
    before = capture(cpu)
    try:
        yield
    finally:
        restore(before, cpu)
