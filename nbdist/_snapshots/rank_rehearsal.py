"""Before a save, tries out the objects that the user's own code would make again, so that "Saved" can be trusted."""

import logging
from types import FunctionType
from typing import Any

import numpy as np
import torch

from .._serialize import remaking
from . import graph, rank_process
from .rank_rebuilding import Context, Rebuilder
from .rank_survey import ObjectSurvey

_log = logging.getLogger(__name__)

_OWN_WAYS = ("__reduce__", "__reduce_ex__", "__setstate__", "__new__")


def rehearse(survey: ObjectSurvey, context: Context) -> None:
    """An object that cannot be made again is stored as its bare attributes, or else gets a placeholder."""
    candidates = [path for path, value in survey.objects.items() if _has_own_way(value, survey.nodes[path])]
    if not candidates:
        return
    # The trial works on copies, so that a `__setstate__` does not touch the living objects. Tensors are not copied.
    rebuilder = Rebuilder(survey.nodes, {}, context)
    for path, value in survey.objects.items():
        if survey.nodes[path].kind in (graph.MEMORY, graph.UNSTORED) or _is_shared_with_trial(value):
            rebuilder.stand_in(path, value)
    for path in reversed(candidates):
        try:
            with rank_process.generators_kept():
                rebuilder.try_out(path)
        except Exception as error:
            _log.debug("A %s could not be made again.", type(survey.objects[path]).__name__, exc_info=True)
            rebuilder.stand_in(path, survey.objects[path])
            survey.store_otherwise(path, error)


def _has_own_way(value: Any, node: graph.StoredObject) -> bool:
    """Whether code of the user's would run to make the object again, which may fail where pickling it did not."""
    if node.kind == graph.UNSTORED or _is_shared_with_trial(value):
        return False
    if issubclass(type(value), BaseException):
        return True
    own_classes = [cls for cls in type(value).__mro__[:-1] if remaking.is_users(cls)]
    return any(name in vars(cls) for cls in own_classes for name in _OWN_WAYS)


def _is_shared_with_trial(value: Any) -> bool:
    """Whether the trial uses the living object and makes no copy. A copy's `__del__` would close what both use."""
    kind = type(value)
    return issubclass(kind, torch.Tensor | np.ndarray | FunctionType | type) or hasattr(kind, "__del__")
