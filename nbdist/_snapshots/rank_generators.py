"""The state of a rank's process that is in no variable: its random generators, and what it has imported."""

import pickle
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from .._serialize import definitions


def capture(device: torch.device, imports: list[str]) -> bytes:
    """As bytes, so that no variable can share a part of it."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state().numpy()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return pickle.dumps(({kind: pickle.dumps(state, 4) for kind, state in states.items()}, imports), 4)


def restore(captured: bytes, others: bytes | None, device: torch.device) -> None:
    """A new rank is given the first and the last old rank's states, and is seeded anew where those differ."""
    states, imports = pickle.loads(captured)
    theirs = states if others is None else pickle.loads(others)[0]
    definitions.import_all(imports)
    module: Any = torch.get_device_module(device)
    setters: dict[str, Any] = {
        device.type: (
            lambda state: module.set_rng_state(torch.from_numpy(state), device),
            lambda seed: module.manual_seed(seed),
        ),
        "cpu": (lambda state: torch.set_rng_state(torch.from_numpy(state)), torch.default_generator.manual_seed),
        "python": (random.setstate, random.seed),
        "numpy": (np.random.set_state, np.random.seed),
    }
    for kind, (set_state, seed) in setters.items():
        state = states.get(kind, states["cpu"])
        if kind in states and theirs.get(kind) == state:
            set_state(pickle.loads(state))
        else:
            seed(xxhash.xxh32_intdigest(state, dist.get_rank()))
