"""DTensors on their way home: each rank sends its piece, and the notebook puts the pieces together."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._base import text
from .._base.errors import TransferError
from .._compat import torch_values
from . import unpicklable


class Piece(NamedTuple):
    where: str  # the expression that gives the DTensor: pieces are matched by this
    whole: tuple[Any, ...]  # shape, dtype, mesh and placements, on which all pieces agree
    holders: tuple[int, ...]
    coordinate: tuple[int, ...] | None  # None on a rank outside the mesh
    rows: dict[int, Any]  # for each sharded dimension, the indices that this piece holds
    local: Any
    parameter: bool
    requires_grad: bool


def split(dtensors: Sequence[Any], values: Mapping[str, Any]) -> list[Piece]:
    """This rank's pieces of `dtensors`, which lie somewhere in `values`."""
    import torch

    paths, pieces = unpicklable.paths(values), []
    for index, tensor in enumerate(dtensors):
        mesh, where = tensor.device_mesh, paths.get(id(tensor), f"DTensor number {index}")
        placements = tuple(torch_values.describe_placement(placement) for placement in tensor.placements)
        coordinate = mesh.get_coordinate()
        local = tensor.detach().to_local()
        rows = {} if coordinate is None else torch_values.shard_rows(tensor, coordinate)
        expected = tuple(len(rows[dim]) if dim in rows else length for dim, length in enumerate(tensor.shape))
        if coordinate is not None and tuple(local.shape) != expected and (local.numel() or 0 not in expected):
            raise TransferError(f"`{where}` has a shard of shape {tuple(local.shape)} where {expected} belongs.")
        whole = (tuple(tensor.shape), tensor.dtype, tuple(mesh.shape), placements)
        holders, flags = (
            tuple(mesh.mesh.flatten().tolist()),
            (isinstance(tensor, torch.nn.Parameter), tensor.requires_grad),
        )
        pieces.append(Piece(where, whole, holders, coordinate and tuple(coordinate), rows, local, *flags))
    return pieces


class Assembly:
    """Builds each DTensor once, from the pieces that all ranks sent."""

    def __init__(self, pieces: Mapping[int, Sequence[Piece]]) -> None:
        self._pieces = pieces
        self._found: dict[object, dict[int, Piece]] = {}
        self._built: dict[object, Any] = {}
        for rank, own in pieces.items():
            for piece in own:
                self._found.setdefault((piece.where, piece.holders), {})[rank] = piece

    def tensor(self, rank: int, index: int) -> Any:
        piece = self._pieces[rank][index]
        key = (piece.where, piece.holders)
        if piece.whole[3].count(("replicate",)) == len(piece.whole[3]) and piece.coordinate is not None:
            return _assemble(piece, {rank: piece})  # each rank answers for its own replica
        if key not in self._built:
            self._built[key] = _assemble(piece, self._found[key])
        return self._built[key]


def _assemble(asked: Piece, found: Mapping[int, Piece]) -> Any:
    import torch

    shape, dtype, mesh_shape, placements = asked.whole
    if differing := [rank for rank, piece in found.items() if piece.whole != asked.whole]:
        raise TransferError(f"`{asked.where}` is a different DTensor on {text.who(differing)}.")
    by_place = {
        tuple(0 if kind[0] == "replicate" else at for at, kind in zip(piece.coordinate, placements, strict=True)): piece
        for piece in found.values()
        if piece.coordinate is not None
    }

    def build(at: tuple[int, ...], into: Any) -> Any:
        if len(at) == len(placements):
            if at not in by_place:
                raise TransferError(
                    f"`{asked.where}` is sharded, and its shards on {text.who(set(asked.holders) - set(found))} are "
                    "missing. Every rank that holds a shard must return it, or keep it under the name that is pulled."
                )
            return _place(by_place[at], into)
        kind, count = placements[len(at)], mesh_shape[len(at)]
        if kind[0] != "partial":
            for position in range(1 if kind[0] == "replicate" else count):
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


def _place(piece: Piece, into: Any) -> Any:
    import torch

    if not piece.rows:
        return into.copy_(piece.local)
    if piece.local.numel():
        axes = [piece.rows.get(dim, torch.arange(length, device="cpu")) for dim, length in enumerate(into.shape)]
        into[torch.meshgrid(*axes, indexing="ij")] = piece.local
    return into
