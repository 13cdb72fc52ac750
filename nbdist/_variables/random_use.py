"""Tells which of the process's random generators a cell has drawn from."""

import random
import sys

TORCH, NUMPY, PYTHON = GENERATORS = ("torch", "numpy", "random")
_MODULES = "modules"


def states() -> dict[str, int]:
    """Return a hash of the state of each generator that is imported, for `since`."""
    found = {_MODULES: len(sys.modules), PYTHON: hash(random.getstate()[1])}
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "get_rng_state"):
        found[TORCH] = hash(torch.get_rng_state().numpy().tobytes())
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        state = numpy_random.get_state(legacy=False)["state"]
        found[NUMPY] = hash((state["key"].tobytes(), state["pos"])) if "key" in state else hash(str(state))
    return found


def since(before: dict[str, int]) -> dict[str, bool]:
    """Return whether each generator has been drawn from. Where that cannot be told, the generator is left out."""
    now = states()
    moved = {generator: now.get(generator) != state for generator, state in before.items()}
    # Some libraries draw from Python's generator as they load.
    if moved.pop(_MODULES, False) and moved[PYTHON]:
        del moved[PYTHON]
    return moved
