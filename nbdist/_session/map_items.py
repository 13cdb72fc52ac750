"""What a map runs over, by position."""

import sys
from collections.abc import Iterable
from typing import Any

from .._serialize import memory
from .._serialize.pickling import Dumper
from .._variables import shipment
from .._variables.blocks import ATOMS


def _is(value: object, module: str, *kinds: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], kind) for kind in kinds))


def rows(batch: Any) -> Iterable[Any]:
    """A DataFrame's rows keep each column's type."""
    return (row for _, row in batch.astype(object).iterrows()) if _is(batch, "pandas", "DataFrame") else batch


class Items:
    def __init__(self, items: Iterable[Any]) -> None:
        self._is_pandas, self._is_dataset = (
            _is(items, "pandas", "DataFrame", "Series"),
            _is(items, "datasets", "Dataset"),
        )
        self._all: Any = items if self._is_pandas or self._is_dataset or memory.is_array(items) else list(items)

    def __len__(self) -> int:
        return len(self._all)

    def batch(self, start: int, stop: int) -> Any:
        part = (self._all.iloc if self._is_pandas else self._all)[start:stop]
        # A view would take with it whatever lies between its rows.
        return part.clone() if memory.is_tensor(part) else part.copy() if memory.is_array(part) else part

    def singles(self, start: int, stop: int) -> list[Any]:
        if self._is_dataset:
            return [self._all[index] for index in range(start, stop)]
        return list(rows(self.batch(start, stop)))

    def definitions(self) -> list[Any]:
        """The notebook's functions and classes among them."""
        if not isinstance(self._all, list) or set(map(type, self._all)) <= set(ATOMS):
            return []
        try:
            (dumper := Dumper()).dump(self._all)
        except Exception as error:
            raise shipment.cannot_pickle([("items", self._all)], error) from None
        return list(dumper.definitions)
