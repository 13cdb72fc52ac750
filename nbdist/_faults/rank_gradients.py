"""Takes back what a failed cell's unfinished step added to the gradients, and nothing else."""

from typing import Any

import torch

from .._compat import rank_models, rank_partitions, rank_stored, torch_values
from .._variables import parallel
from .rank_families import Families
from .rank_steps import Steps


class Gradients:
    def __init__(self, namespace: dict[str, Any], families: Families, steps: Steps) -> None:
        self._namespace, self._families, self._steps = namespace, families, steps
        self.begin_cell()
        steps.on_first_step = self._forget
        rank_models.before_backward(self._note)

    def begin_cell(self) -> None:
        self.touched = False  # the cell has begun a backward pass
        self._steps_before = -1  # its latest one
        # What earlier cells left, by the parameter's id and the place: the parameter, and a copy unless all is zero.
        self._before: dict[int, dict[tuple[int, str], tuple[Any, Any]]] = {}

    def _places(self) -> list[tuple[Any, Any, str]]:
        """Each parameter that is in training, with an object and an attribute that may hold its gradient."""
        named = [one for one in list(self._namespace.values()) if issubclass(type(one), torch.optim.Optimizer)]
        owners = (*self._families.ddp_models(), *named, *self._steps.counts)
        weights = {id(weight): weight for owner in owners for weight in parallel.parameters(owner)}
        weights |= {id(weight): weight for weight in rank_partitions.fsdp1_parameters()}
        return [*((weight, weight, "grad") for weight in weights.values()), *rank_models.fsdp_gradient_places()]

    @property
    def await_step(self) -> bool:
        return self._steps_before == self._steps.total

    def _note(self) -> None:
        self._steps_before = self._steps.total
        if self.touched:
            return
        self.touched = True
        for weight, holder, attribute in self._places():
            if (gradient := getattr(holder, attribute)) is not None:
                local = _local(gradient)
                copy = local.to("cpu", copy=True) if local.is_sparse or local.any() else None
                self._before.setdefault(id(weight), {})[id(holder), attribute] = weight, copy

    def _forget(self, optimizer: Any) -> None:
        for weight in parallel.parameters(optimizer) if self._before else ():
            self._before.pop(id(weight), None)

    def rewind(self) -> bool:
        """Return whether there was anything to take back."""
        changed = False
        for weight, holder, attribute in self._places() if self.touched else ():
            if (gradient := getattr(holder, attribute)) is None:
                continue
            local, before = _local(gradient), self._before.get(id(weight), {}).get((id(holder), attribute))
            if before is None or local.is_sparse:
                kept = None if before is None or before[1] is None else before[1].to(local.device)
                setattr(holder, attribute, kept)
                changed = True
            elif before[1] is None:
                changed |= bool(local.any())
                local.zero_()
            elif not torch.equal(local.cpu(), before[1]):
                changed = True
                local.copy_(before[1])
        self.begin_cell()
        return changed


def _local(gradient: Any) -> Any:
    return (rank_stored.local_part(gradient) if torch_values.is_dtensor(gradient) else gradient).detach()
