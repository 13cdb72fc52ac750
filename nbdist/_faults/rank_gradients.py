"""Takes back what a failed cell's unfinished step added to the gradients, and nothing else.

Left there, half a backward pass would be added to the next step. But zeroing all gradients would lose what earlier
cells have accumulated on purpose. So those are copied before a cell's first backward pass, and put back after a fault.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._compat import rank_models, rank_partitions, rank_stored, torch_values
from .._variables import parallel
from .rank_families import Families
from .rank_steps import Steps


class _EarlierGradient(NamedTuple):
    weight: Any  # It is held so that no other parameter gets its id.
    copy: Any  # on the CPU, or None if the gradient was all zeros


class Gradients:
    def __init__(self, namespace: dict[str, Any], families: Families, steps: Steps) -> None:
        self._namespace = namespace
        self._families = families
        self._steps = steps
        self.on_backward: Callable[[Any], None] = lambda _: None  # It gets the losses.
        self.begin_cell()
        steps.on_first_step = self._forget

    def track_backward_passes(self) -> None:
        rank_models.before_backward(self._before_backward)

    def begin_cell(self) -> None:
        self.touched = False  # The cell has begun a backward pass.
        self._steps_at_last_backward = -1
        # What earlier cells left: by the parameter's id, and then by the holder's id and the attribute.
        self._earlier: dict[int, dict[tuple[int, str], _EarlierGradient]] = {}

    def _places(self) -> list[tuple[Any, Any, str]]:
        """List each parameter that is in training, with an object and an attribute that may hold its gradient."""
        named = [value for value in list(self._namespace.values()) if issubclass(type(value), torch.optim.Optimizer)]
        owners = (*self._families.ddp_models(), *named, *self._steps.counts)
        weights = {id(weight): weight for owner in owners for weight in parallel.parameters(owner)}
        weights |= {id(weight): weight for weight in rank_partitions.fsdp1_parameters()}
        ordinary = [(weight, weight, "grad") for weight in weights.values()]
        return ordinary + rank_models.fsdp_gradient_places()

    @property
    def await_step(self) -> bool:
        """Whether no optimizer has stepped since the cell's last backward pass began."""
        return self._steps_at_last_backward == self._steps.total

    def _before_backward(self, losses: Any) -> None:
        self.on_backward(losses)
        self._steps_at_last_backward = self._steps.total
        if self.touched:
            return
        self.touched = True
        for weight, holder, attribute in self._places():
            gradient = getattr(holder, attribute)
            if gradient is None:
                continue
            local = _local(gradient)
            copy = None
            if local.is_sparse or local.any():
                copy = local.to("cpu", copy=True)
            self._earlier.setdefault(id(weight), {})[id(holder), attribute] = _EarlierGradient(weight, copy)

    def _forget(self, optimizer: Any) -> None:
        """A step has used the earlier gradients up, so they must not come back."""
        if not self._earlier:
            return
        for weight in parallel.parameters(optimizer):
            self._earlier.pop(id(weight), None)

    def rewind(self) -> bool:
        """Put the gradients back as they were before the cell. Return whether there was anything to take back."""
        changed = False
        if self.touched:
            for weight, holder, attribute in self._places():
                earlier = self._earlier.get(id(weight), {}).get((id(holder), attribute))
                changed |= _put_back(holder, attribute, earlier)
        self.begin_cell()
        return changed


def _put_back(holder: Any, attribute: str, earlier: _EarlierGradient | None) -> bool:
    """Return whether that changed the gradient. A dense one is written in place, as it may be a view of a bucket."""
    gradient = getattr(holder, attribute)
    if gradient is None:
        return False
    local = _local(gradient)
    if earlier is None:
        setattr(holder, attribute, None)
        return True
    if local.is_sparse:
        setattr(holder, attribute, None if earlier.copy is None else earlier.copy.to(local.device))
        return True
    if earlier.copy is None:
        had_values = bool(local.any())
        local.zero_()
        return had_values
    if torch.equal(local.cpu(), earlier.copy):
        return False
    local.copy_(earlier.copy)
    return True


def _local(gradient: Any) -> Any:
    if torch_values.is_dtensor(gradient):
        return rank_stored.local_part(gradient).detach()
    return gradient.detach()
