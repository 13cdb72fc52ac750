"""Says so when a class is defined again while the ranks hold trained instances of the old one."""

import ast
import os
from collections.abc import Callable, Iterable

from .._base import text
from .._pool.pool import Pool
from .._protocol.observations import ModelsTrained
from .._snapshots import folder as folders


class TrainedModels:
    def __init__(self, pool: Pool, is_held: Callable[[str], bool]) -> None:
        self._is_held = is_held
        self._classes: dict[str, frozenset[str]] = {}
        self._optimizers: dict[str, tuple[str, ...]] = {}
        self._latest: ModelsTrained | None = None  # of the cell that is running
        pool.listen(ModelsTrained, self._note_trained)

    def _note_trained(self, _rank: int, _number: int, trained: ModelsTrained) -> None:
        self._latest = trained

    def after_cell(self, python: str, bound: Iterable[str]) -> list[str]:
        """Call this for each cell on the ranks, with the names that it assigned. Return the notes."""
        self.forget(bound)
        notes = self.on_definitions(python)
        if self._latest is not None:
            self._classes = self._classes | self._latest.classes
            self._optimizers = self._optimizers | self._latest.optimizers
        self._latest = None
        return notes

    def forget(self, names: Iterable[str]) -> None:
        gone = set(names)
        self._classes = {name: classes for name, classes in self._classes.items() if name not in gone}

    def on_definitions(self, python: str) -> list[str]:
        """Return the note for a cell, if it needs one. The notebook's own thread calls this too."""
        if not self._classes or "class" not in python:
            return []
        defined = {statement.name for statement in ast.parse(python).body if isinstance(statement, ast.ClassDef)}
        affected = {}
        for name, own in self._classes.items():
            if own & defined and self._is_held(name):
                affected[name] = own & defined
        if not affected:
            return []
        self.forget(affected)
        classes = text.names(set().union(*affected.values()))
        targets = dict.fromkeys([*affected, *(optimizer for name in affected for optimizer in self._optimizers[name])])
        folder = os.path.basename(folders.free_name(os.path.abspath("trained")))
        return [
            f"The old code of {classes} stays in the ranks' trained {text.names(affected)}. To carry the weights over, "
            f"run `%distributed save {folder}`, build the model again, and run "
            f"`%distributed load {folder} --into {','.join(targets)}`."
        ]
