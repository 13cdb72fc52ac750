"""Loads a pushed model into its DDP or FSDP2 twin, and finds the models that nothing keeps in step."""

from collections.abc import Callable, Iterable
from typing import Any

from .._base import debug_log
from .._protocol import messages as m
from .._serialize import memory, pickling
from . import parallel, parts


class ParallelModels:
    def __init__(self, namespace: dict[str, Any], ddp_models: Callable[[], Iterable[Any]]) -> None:
        self._namespace = namespace
        self._ddp_models = ddp_models

    def _is_parallel(self, name: str) -> bool:
        in_ddp = {id(weight) for ddp in self._ddp_models() for weight in ddp.parameters()}
        return name in self._namespace and parallel.is_parallel(self._namespace[name], in_ddp)

    def _fits(self, name: str, outline: object) -> bool:
        return bool(outline) and self._is_parallel(name) and parallel.outline(self._namespace[name]) == outline

    def find(self, request: m.FindParallel) -> list[str]:
        return [name for name, outline in request.outlines.items() if self._fits(name, outline)]

    def assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if self._fits(name, parallel.outline(value)):
                parallel.load(self._namespace[name], value)
            else:
                self._namespace[name] = value

    def digest(self, request: m.Digest) -> dict[str, int]:
        found = {}
        for name in request.names:
            with debug_log.ignoring_errors("hashing a variable, which only serves a note"):
                if not request.loose_models:
                    found[name] = pickling.digest(parts.get(name, self._namespace))
                elif not self._is_parallel(name):
                    found[name] = hash(tuple(map(memory.checksum, parallel.parameters(self._namespace[name]))))
        return found
