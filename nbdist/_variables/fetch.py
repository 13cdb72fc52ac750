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
        self.rank, self.reason = rank, text.summary(error)


class Missing(Exception):
    def __init__(self, rank: int, name: str) -> None:
        self.rank, self.name = rank, name


def results(values: Mapping[int, m.Value]) -> dict[int, Any]:
    """Each rank's result, from what came with the end of its cell. An empty value stands for None."""
    try:
        loaded = _load(values, [rank for rank, one in values.items() if one.parcel is not None or one.error])
        return dict.fromkeys(sorted(values)) | {rank: one["result"] for rank, one in loaded.items()}
    except _Unloadable as failure:
        raise TransferError(
            f"rank {failure.rank}'s result cannot be unpickled in the notebook ({failure.reason})."
        ) from None


def variables(pool: Pool, names: tuple[str, ...], ranks: tuple[int, ...]) -> dict[int, dict[str, Any]]:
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
    for rank in (wanted := sorted(wanted)):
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
    parcel = pool.ask({rank: m.FetchParts(names, path, (start, stop))}).get(rank)
    try:
        if isinstance(parcel, Parcel):
            pickling.take(parcel)
    except Exception as error:
        return text.summary(error)
    return None
