"""Keeps a resumed cell from computing wrong gradients.

A loop may carry an autograd graph from one iteration into the next, as a recurrent network does. A graph cannot be
stored, so such a tensor comes back detached, and a backward pass would silently stop at it. Here it is made to raise.
"""

from itertools import islice
from typing import Any, NoReturn

import torch

from .._snapshots import rank_tensors
from .._variables import rank_references

_SEARCHED = 1_000_000  # objects, nearest to the variables first


class _LostGraph(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Any, _needs_gradient: Any) -> Any:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(
            "this backward pass reaches into an autograd graph from before the resume, which could not be stored. "
            "To run the cell again from its start, first run `%distributed undo`."
        )


def guard(namespace: dict[str, Any]) -> None:
    held = islice(rank_references.held_by(list(namespace.values())), _SEARCHED)
    for tensor in [value for value in held if type(value) is torch.Tensor]:
        if vars(tensor).pop(rank_tensors.LOST_GRAPH, False) and not tensor.requires_grad:
            with torch.enable_grad():
                _LostGraph.apply(tensor, torch.empty(0, requires_grad=True))  # type: ignore[no-untyped-call]
