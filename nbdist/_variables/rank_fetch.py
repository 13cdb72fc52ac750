"""Packs values for their way to the notebook."""

from collections.abc import Mapping
from typing import Any

from .._base import text
from .._base.errors import TransferError
from .._protocol import messages as m
from .._protocol.spill import Parcel, Spill
from .._serialize import pickling, shards, unpicklable
from . import parts


def pack(values: Mapping[str, Any], spill: Spill, *, shards_only: bool = False) -> m.Value:
    """Pickle the values, and apart from them this rank's shards of any DTensors in them."""
    dumper = pickling.Dumper(homeward=True)
    try:
        dumper.dump(dict(values))
    except Exception as error:
        explorer = unpicklable.Explorer(values.items(), homeward=True)
        found = unpicklable.locate(explorer.labels, explorer.try_dump)
        return m.Value(error=unpicklable.explain(found, text.summary(error), verb="pickled", to="the notebook"))
    pieces = None
    try:
        if dumper.sharded:
            pieces = pickling.dumps(shards.split(dumper.sharded, values), spill, homeward=True)
        parcel = None if shards_only else dumper.pack(spill)
        return m.Value(parcel=parcel, pieces=pieces)
    except TransferError as error:
        return m.Value(pieces=pieces, error=str(error))


def fetch(request: m.Fetch, namespace: dict[str, Any], spill: Spill) -> m.Value:
    values = {}
    for part in request.names:
        name, _ = parts.split(part)
        if name in namespace:
            values[part] = parts.get(part, namespace)
        elif not request.shards_only:
            return m.Value(missing=(name,))
    return pack(values, spill, shards_only=request.shards_only)


def list_parts(request: m.ListParts, namespace: dict[str, Any]) -> list[str]:
    return _explorer(request.names, namespace).labels(request.path)


def fetch_parts(request: m.FetchParts, namespace: dict[str, Any], spill: Spill) -> Parcel:
    return _explorer(request.names, namespace).dump(request.path, *request.span).pack(spill)


def _explorer(names: tuple[str, ...], namespace: dict[str, Any]) -> unpicklable.Explorer:
    return unpicklable.Explorer([(name, parts.get(name, namespace)) for name in names], homeward=True)
