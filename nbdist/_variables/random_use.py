"""Tells which of the process's random generators a cell has drawn from."""

import random
import sys

TORCH, NUMPY, PYTHON = GENERATORS = ("torch", "numpy", "random")
_MODULES = "modules"


def states() -> dict[str, int]:
    """For `since`: a hash for each generator that is imported."""
    found = {_MODULES: len(sys.modules), PYTHON: hash(random.getstate()[1])}
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state") and torch is not None:
        found[TORCH] = hash(torch.get_rng_state().numpy().tobytes())
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        state = numpy_random.get_state(legacy=False)["state"]
        found[NUMPY] = hash((state["key"].tobytes(), state["pos"])) if "key" in state else hash(str(state))
    return found


def since(before: dict[str, int]) -> dict[str, bool]:
    """Whether each has been drawn from. One of which that cannot be told is left out."""
    now = states()
    moved = {generator: now.get(generator) != state for generator, state in before.items()}
    # Some libraries draw from Python's generator as they load.
    if moved.pop(_MODULES, False) and moved[PYTHON]:
        del moved[PYTHON]
    return moved
