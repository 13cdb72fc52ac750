"""Brings values from the ranks into the notebook."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from .._base import text
from .._base.errors import TransferError
from .._pool.pool import Died, Pool, successes
from .._protocol import messages as m
from .._protocol.spill import Parcel
from .._serialize import pickling, shards, unpicklable


class _Unloadable(Exception):
    def __init__(self, rank: int, error: Exception) -> None:
        self.rank = rank
        self.reason = text.summary(error)


class Missing(Exception):
    """A rank has no variable of this name."""

    def __init__(self, rank: int, name: str) -> None:
        self.rank = rank
        self.name = name


def results(values: Mapping[int, m.Value]) -> dict[int, Any]:
    """Unpickle the result that each rank sent with the end of its cell. An empty value stands for None."""
    with_result = []
    for rank, value in values.items():
        if value.parcel is not None or value.error:
            with_result.append(rank)
    try:
        loaded = _load(values, with_result)
        return dict.fromkeys(sorted(values)) | {rank: named["result"] for rank, named in loaded.items()}
    except _Unloadable as failure:
        raise TransferError(
            f"rank {failure.rank}'s result cannot be unpickled in the notebook ({failure.reason})."
        ) from None


def variables(pool: Pool, names: tuple[str, ...], ranks: tuple[int, ...]) -> dict[int, dict[str, Any]]:
    """Fetch these variables from these ranks. If one holds a DTensor, the other ranks are asked for their shards."""
    values: dict[int, m.Value | m.Failure] = {}
    try:
        values |= pool.ask(dict.fromkeys(ranks, m.Fetch(names)))
        if any(value.pieces for value in successes(values).values()):
            values |= pool.ask(dict.fromkeys(pool.processes.keys() - ranks, m.Fetch(names, shards_only=True)))
        if pool.dead():
            raise Died
        for rank, value in values.items():
            if isinstance(value, m.Failure):
                pool.job.check()
                raise TransferError(f"rank {rank} could not send {text.names(names)}: {value.kind}: {value.message}")
            if value.missing:
                raise Missing(rank, value.missing[0])
        return _load(successes(values), ranks)
    except _Unloadable as failure:
        found = unpicklable.locate(
            partial(_labels, pool, failure.rank, names), partial(_trial, pool, failure.rank, names)
        )
        raise TransferError(unpicklable.explain(found, failure.reason, verb="unpickled", to="the notebook")) from None
    finally:
        for value in successes(values).values():
            value.discard()


def _load(values: Mapping[int, m.Value], wanted: Iterable[int]) -> dict[int, dict[str, Any]]:
    """Unpickle the `wanted` ranks' values, whose DTensors are put together from the shards in all the `values`."""
    wanted = sorted(wanted)
    for rank in wanted:
        if values[rank].error is not None:
            raise TransferError(f"on rank {rank}, {values[rank].error}")
    assembly = shards.Assembly({rank: pickling.take(value.pieces) for rank, value in values.items() if value.pieces})
    loaded = {}
    for rank in wanted:
        parcel = values[rank].parcel
        assert parcel is not None
        try:
            loaded[rank] = pickling.take(parcel, shard=partial(assembly.tensor, rank))
        except TransferError:
            raise
        except Exception as error:
            raise _Unloadable(rank, error) from None
    return loaded


def _labels(pool: Pool, rank: int, names: tuple[str, ...], path: tuple[int, ...]) -> list[str]:
    return pool.ask_all({rank: m.ListParts(names, path)})[rank]


def _trial(pool: Pool, rank: int, names: tuple[str, ...], path: tuple[int, ...], start: int, stop: int) -> str | None:
    """Fetch some parts of a value, and return the error that unpickling them gives, if any."""
    parcel = pool.ask({rank: m.FetchParts(names, path, (start, stop))}).get(rank)
    try:
        if isinstance(parcel, Parcel):
            pickling.take(parcel)
    except Exception as error:
        return text.summary(error)
    return None
