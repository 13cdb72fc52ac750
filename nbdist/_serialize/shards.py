"""Puts the ranks' shards of a tensor together, as for a pull or a save, and cuts a whole tensor into shards."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from .._base import text
from .._base.errors import TransferError
from .._compat import torch_values
from .._compat.torch_values import Held
from . import unpicklable


class ShardPiece(NamedTuple):
    """One rank's shard of a DTensor, with all that is needed to put the whole together."""

    where: str  # the expression that gives the DTensor: pieces are matched by this
    whole: tuple[Any, ...]  # shape, dtype, mesh and placements, on which all pieces agree
    holders: tuple[int, ...]
    coordinate: tuple[int, ...] | None  # None on a rank outside the mesh
    held: Held
    local: Any
    parameter: bool
    requires_grad: bool


def split(dtensors: Sequence[Any], values: Mapping[str, Any]) -> list[ShardPiece]:
    """Return this rank's pieces of `dtensors`, which lie somewhere in `values`."""
    paths = unpicklable.paths(values)
    return [_piece(tensor, paths.get(id(tensor), f"DTensor number {index}")) for index, tensor in enumerate(dtensors)]


def _piece(tensor: Any, where: str) -> ShardPiece:
    import torch

    mesh = tensor.device_mesh
    placements = tuple(torch_values.describe_placement(placement) for placement in tensor.placements)
    coordinate = mesh.get_coordinate()
    local = tensor.detach().to_local()
    held = torch_values.shard_stretches(mesh, tensor.placements, tensor.shape) or ()
    expected = local_shape(held)
    is_rightly_empty = 0 in expected and not local.numel()  # An empty shard may have any shape.
    if coordinate is not None and tuple(local.shape) != expected and not is_rightly_empty:
        raise TransferError(f"`{where}` has a shard of shape {tuple(local.shape)} where {expected} belongs.")
    return ShardPiece(
        where=where,
        whole=(tuple(tensor.shape), tensor.dtype, tuple(mesh.shape), placements),
        holders=tuple(mesh.mesh.flatten().tolist()),
        coordinate=coordinate and tuple(coordinate),
        held=held,
        local=local,
        parameter=isinstance(tensor, torch.nn.Parameter),
        requires_grad=tensor.requires_grad,
    )


class Assembly:
    """Builds each DTensor once, from the pieces that all ranks sent."""

    def __init__(self, pieces: Mapping[int, Sequence[ShardPiece]]) -> None:
        self._pieces = pieces
        self._found: dict[object, dict[int, ShardPiece]] = {}
        self._built: dict[object, Any] = {}
        for rank, own in pieces.items():
            for piece in own:
                self._found.setdefault((piece.where, piece.holders), {})[rank] = piece

    def tensor(self, rank: int, index: int) -> Any:
        piece = self._pieces[rank][index]
        key = (piece.where, piece.holders)
        *_, placements = piece.whole
        is_replicated = all(placement == ("replicate",) for placement in placements)
        if is_replicated and piece.coordinate is not None:
            return _assemble(piece, {rank: piece})  # each rank answers for its own replica
        if key not in self._built:
            self._built[key] = _assemble(piece, self._found[key])
        return self._built[key]


def _assemble(asked: ShardPiece, found: Mapping[int, ShardPiece]) -> Any:
    """Build the whole tensor from the ranks' pieces, one dimension of the mesh at a time.

    Along a sharded dimension every piece is copied to its place. Along a replicated one, a single piece is enough.
    Along a partial one, the pieces are terms, which are reduced here.
    """
    import torch

    shape, dtype, mesh_shape, placements = asked.whole
    differing = [rank for rank, piece in found.items() if piece.whole != asked.whole]
    if differing:
        raise TransferError(f"`{asked.where}` is a different DTensor on {text.who(differing)}.")
    by_place = {}
    for piece in found.values():
        if piece.coordinate is not None:
            # Any replica can stand in for the first.
            along_mesh = zip(piece.coordinate, placements, strict=True)
            by_place[tuple(0 if kind[0] == "replicate" else at for at, kind in along_mesh)] = piece

    def build(at: tuple[int, ...], into: Any) -> Any:
        """Put in the pieces whose coordinates begin with `at`."""
        if len(at) == len(placements):
            if at not in by_place:
                raise TransferError(
                    f"`{asked.where}` is sharded, and its shards on {text.who(set(asked.holders) - set(found))} are "
                    "missing. Every rank that holds a shard must return it, or keep it under the name that is pulled."
                )
            place(by_place[at].local, by_place[at].held, into)
            return into
        kind = placements[len(at)]
        count = 1 if kind[0] == "replicate" else mesh_shape[len(at)]
        if kind[0] != "partial":
            for position in range(count):
                build((*at, position), into)
            return into
        reductions = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}
        if kind[1] not in reductions:
            raise TransferError(f"`{asked.where}` awaits a reduction ({kind[1]}). Call its full_tensor() on the ranks.")
        terms = [build((*at, position), torch.zeros_like(into)) for position in range(count)]
        return into.add_(reductions[kind[1]](torch.stack(terms), 0).to(dtype))  # type: ignore[operator]

    whole = build((), torch.zeros(shape, dtype=dtype, device="cpu"))
    if asked.parameter:
        return torch.nn.Parameter(whole, asked.requires_grad)
    return whole.requires_grad_(asked.requires_grad)


def place(local: Any, held: Held, whole: Any) -> None:
    """Copy a shard to where it belongs. Both are tensors, or both are NumPy arrays."""
    for in_whole, in_local in _blocks(held):
        whole[in_whole] = local[in_local]


def cut(whole: Any, held: Held, local: Any) -> None:
    """Fill a shard from the whole. This is the reverse of `place`."""
    for in_whole, in_local in _blocks(held):
        local[in_local] = whole[in_whole]


def local_shape(held: Held) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in stretches) for stretches in held)


def _blocks(held: Held) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Each solid block of a shard, as an index into the whole and an index into the shard."""
    by_dimension = []
    for stretches in held:
        slices = []
        filled = 0
        for start, stop in stretches:
            slices.append((slice(start, stop), slice(filled, filled + stop - start)))
            filled += stop - start
        by_dimension.append(slices)
    for block in product(*by_dimension):
        yield (*(pair[0] for pair in block), ...), (*(pair[1] for pair in block), ...)
