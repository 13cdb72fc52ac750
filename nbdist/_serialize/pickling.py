"""cloudpickle, taught about tensors, notebook definitions and objects that the receiver already has."""

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import xxhash

from .._compat import hugging_face, torch_values
from .._protocol.spill import Parcel, Spill
from . import arrays, definitions, mapped_files, memory, remaking, tensors


@dataclass(frozen=True)
class Later:
    """Stands for what `compute` returns when the pickler gets here."""

    compute: Callable[[], object]


def same(value: object) -> object:
    return value


# A Loader puts its own methods in the place of these two.
def _array(index: int) -> Any: ...
def _shard(index: int) -> Any: ...


class Dumper(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value. `homeward` is true on a rank, where wrappers are taken off and shards are set aside."""

    def __init__(self, *, homeward: bool = False) -> None:
        mapped_files.refresh()
        self._stream = io.BytesIO()
        self._homeward = homeward
        self._pickles = 1  # how many the stream holds
        self._reducer = definitions.Reducer(homeward)
        self._ordinary: set[type] = set()  # the classes whose instances all need nothing from `reducer_override`
        self._arrays: list[Any] = []
        self._raw: list[pickle.PickleBuffer] = []
        self.definitions = self._reducer.met
        self.sharded: list[Any] = []
        super().__init__(self._stream, protocol=5, buffer_callback=self._raw.append)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._ordinary:
            return NotImplemented
        if kind is Later:
            return same, (value.compute(),)
        if self._homeward and "torch" in sys.modules:
            if (inner := torch_values.unwrap(value)) is not value:
                return same, (inner,)
            if torch_values.is_dtensor(value):
                self.sharded.append(value)
                extras = torch_values.extras(value) or None
                return _shard, (len(self.sharded) - 1,), extras, None, None, torch_values.set_extras
            if (plain := torch_values.unsharded_module(value)) is not None:
                cls, attributes = plain
                return object.__new__, (cls,), attributes
        if memory.is_array(value):
            self._arrays.append(tensors.resolved(value))
            return tensors.reduce_array(value, _Index(len(self._arrays) - 1))
        if kind is _Index:
            return _array, (value.index,)
        if tensors.is_sparse(value):
            return tensors.reduce_sparse(value)
        reduced = remaking.recipe(value, self._homeward) or self._reducer.reduce(value, super().reducer_override)
        if reduced is NotImplemented and remaking.is_ordinary(kind):
            self._ordinary.add(kind)
        return reduced

    def dump_first(self, plain: object) -> None:
        """Write ahead some lists, dicts, tuples and atoms that the value holds, for `dump` to refer to.

        A plain pickler, which calls none of our hooks, writes them in a third of the time.
        """
        quick = pickle.Pickler(self._stream, protocol=5)
        quick.dump(plain)
        self.memo = quick.memo
        self._pickles = 2

    def digest(self) -> int:
        """Hash what `dump` wrote. Shards do not count, since they differ between ranks that hold the same DTensor."""
        hasher = xxhash.xxh3_64(self._stream.getbuffer())
        for buffer in self._raw:
            hasher.update(buffer.raw())
        return hash((hasher.intdigest(), *map(memory.checksum, self._arrays)))

    def pack(self, spill: Spill, earlier: Mapping[int, Any] | None = None) -> Parcel:
        """Finish after `dump`. `earlier` holds, by token, the arrays of which the receiver has copies."""
        table, blocks, _alive = arrays.lay_out(self._arrays, earlier or {})
        head = memoryview(pickle.dumps((table, self._pickles), 5))
        return spill.pack([head, self._stream.getbuffer(), *blocks, *(buffer.raw() for buffer in self._raw)])


@dataclass(frozen=True)
class _Index:
    """Unpickles as the array with this index in the parcel's table."""

    index: int


class Loader(pickle.Unpickler):
    """Unpickles a parcel. Tensors that were on an accelerator land on `device`."""

    def __init__(
        self,
        parcel: Parcel,
        *,
        device: str = "cpu",
        resolve: Callable[[int], Any] = lambda token: None,
        shard: Callable[[int], Any] = _shard,
    ) -> None:
        head, body, *buffers = parcel.open()
        table, self._pickles = pickle.loads(head)
        self.unpacker = arrays.Unpacker(table, buffers, device, resolve)
        self._resolve = resolve
        self._hooks = {"_array": self.unpacker.array, "_shard": shard}
        super().__init__(io.BytesIO(body), buffers=buffers[len(table.blocks) :])

    def load(self) -> Any:
        for _ in range(self._pickles):  # they share a memo
            value = super().load()
        hugging_face.register_model_classes()
        return value

    def persistent_load(self, token: int) -> Any:
        return self._resolve(token)

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._hooks:
            return self._hooks[name]
        return super().find_class(module, name)


def dumps(value: object, spill: Spill, *, homeward: bool = False) -> Parcel:
    dumper = Dumper(homeward=homeward)
    dumper.dump(value)
    if dumper.sharded:
        raise pickle.PicklingError("a DTensor cannot be put together here")
    return dumper.pack(spill)


def digest(value: object) -> int:
    dumper = Dumper(homeward=True)
    dumper.dump(value)
    return dumper.digest()


def take(parcel: Parcel, **options: Any) -> Any:
    """Load a parcel that has no other reader, and remove its file."""
    try:
        return Loader(parcel, **options).load()
    finally:
        parcel.discard()
