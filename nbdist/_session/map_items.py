"""The items of a map, whatever holds them: a list, an array, a DataFrame or a Hugging Face dataset."""

import sys
from collections.abc import Iterable
from typing import Any

from .._serialize import memory
from .._serialize.pickling import Dumper
from .._variables import shipment
from .._variables.blocks import ATOMS


def _is(value: object, module: str, *kinds: str) -> bool:
    """Like `isinstance`, for classes of a library that need not be installed or imported."""
    if module not in sys.modules:
        return False
    return isinstance(value, tuple(getattr(sys.modules[module], kind) for kind in kinds))


def rows(batch: Any) -> Iterable[Any]:
    """Iterate over a batch. A DataFrame is made of objects first, or pandas would give a row's values one type."""
    if _is(batch, "pandas", "DataFrame"):
        return (row for _, row in batch.astype(object).iterrows())
    return batch  # type: ignore[no-any-return]


class Items:
    def __init__(self, items: Iterable[Any]) -> None:
        self._is_pandas = _is(items, "pandas", "DataFrame", "Series")
        self._is_dataset = _is(items, "datasets", "Dataset")
        can_be_sliced = self._is_pandas or self._is_dataset or memory.is_array(items)
        self._all: Any = items if can_be_sliced else list(items)

    def __len__(self) -> int:
        return len(self._all)

    def batch(self, start: int, stop: int) -> Any:
        by_position = self._all.iloc if self._is_pandas else self._all
        part = by_position[start:stop]
        # A view is copied, or it would be sent with whatever lies between its rows.
        if memory.is_tensor(part):
            return part.clone()
        if memory.is_array(part):
            return part.copy()
        return part

    def singles(self, start: int, stop: int) -> list[Any]:
        if self._is_dataset:
            return [self._all[index] for index in range(start, stop)]
        return list(rows(self.batch(start, stop)))

    def definitions(self) -> list[Any]:
        """Return the notebook's functions and classes that the items hold, which the ranks need beforehand."""
        if not isinstance(self._all, list) or set(map(type, self._all)) <= set(ATOMS):
            return []
        dumper = Dumper()
        try:
            dumper.dump(self._all)
        except Exception as error:
            raise shipment.cannot_pickle([("items", self._all)], error) from None
        return list(dumper.definitions)
