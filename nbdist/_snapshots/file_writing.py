"""Has the files of a saved folder written: side by side by the ranks that see it, and by the notebook for the others.

    make each file at its full size -> each shard is written to its place -> read the file back, hash it and name it

Only the notebook makes, names and removes files. So whatever happens to a rank, nothing is left behind.
"""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import xxhash

from .._pool.pool import Died, Pool
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.saved_files import FilePiece, SignFile, WritePieces
from . import file_pieces, restoring, whole_tensors
from .file_pieces import Blocks
from .folder import FolderWriter
from .whole_tensors import Whole

_log = logging.getLogger(__name__)

_BATCH = 1 << 30  # bytes that lie in the temp folder at a time, on their way through the notebook
_SIGNATURE = 16  # bytes
_ALONE = 1 << 20  # the bytes from which a tensor has a file of its own, in a folder that is kept up to date

Digests = dict[FilePiece, int]


class PlannedFile(NamedTuple):
    """A file that is to hold a head, and then these tensors without gaps."""

    stem: str
    suffix: str
    head: bytes
    wholes: Sequence[Whole]

    def offsets(self) -> list[int]:
        """Return where each tensor begins, and last where the file ends."""
        return list(accumulate((whole.size for whole in self.wholes), initial=len(self.head)))

    @property
    def content(self) -> str:
        """A hash that is the same only for files with the same bytes. It is known before they are written."""
        shards = [list(whole.shards.values()) for whole in self.wholes]
        return xxhash.xxh3_128_hexdigest(repr((self.stem, self.head, shards)).encode())


class _Relayed(NamedTuple):
    """The shards of one tensor that the notebook writes, each by the rank that sends it."""

    path: str
    offset: int
    whole: Whole
    is_assembled: bool


class FileWriting:
    def __init__(self, pool: Pool, writer: FolderWriter, regions: Sequence[Collection[s.Region]]) -> None:
        """`regions` are those of each rank's last survey."""
        self.folder = writer.folder
        self._pool = pool
        self._writer = writer
        self._writers: dict[s.Region, list[int]] = {}  # the ranks that have each region, and see the folder
        sharing = self._ranks_that_share_the_folder(len(regions))
        _log.debug("These ranks write to the folder themselves: %s.", sharing)
        for rank in sharing:
            for region in regions[rank]:
                self._writers.setdefault(region, []).append(rank)

    def _ranks_that_share_the_folder(self, size: int) -> list[int]:
        """Have all ranks sign one new file, and return those whose signatures can be read here.

        To find the file would not be proof enough. A rank may be unable to write to it, or may write to a copy.
        """
        path = self._writer.new_file(b"", size * _SIGNATURE)
        requests = {rank: SignFile(path, rank * _SIGNATURE, os.urandom(_SIGNATURE)) for rank in range(size)}
        self._pool.ask_all(requests)
        with open(path, "rb") as file:
            signatures = [file.read(_SIGNATURE) for _ in requests]
        os.unlink(path)
        return [rank for rank, request in requests.items() if signatures[rank] == request.signature]

    def divide(self, wholes: Sequence[Whole]) -> list[Sequence[Whole]]:
        """Say which of these tensors share a file."""
        divided: list[Sequence[Whole]] = [wholes]
        if self._writer.known is not None:
            divided = [[whole] for whole in wholes if whole.size >= _ALONE]
            divided.append([whole for whole in wholes if whole.size < _ALONE])
        return list(filter(None, divided))

    def write(self, files: Sequence[PlannedFile]) -> list[str]:
        """Return the files' names. Raises OSError."""
        if self._writer.known is None:
            return self._write_all(files)
        contents = [file.content for file in files]
        names = {content: self._writer.reuse(content) for content in contents}
        lacking = {content: file for content, file in zip(contents, files, strict=True) if not names[content]}
        for content, name in zip(lacking, self._write_all(list(lacking.values())), strict=True):
            names[content] = self._writer.known[content] = name
        return [names[content] for content in contents]

    def _write_all(self, files: Sequence[PlannedFile]) -> list[str]:
        """Write these files, and return their names.

        Some shared file systems lose data when several machines write to one file. Then the notebook writes it alone.
        """
        paths = [self._writer.new_file(file.head, file.offsets()[-1]) for file in files]
        digests = self._fill(files, paths)
        names = []
        for file, path in zip(files, paths, strict=True):
            own = {piece: digest for piece, digest in digests.items() if piece.path == path}
            digest = file_pieces.read_back(path, file.head, own, self._pool.job.check)
            if digest is not None:
                names.append(self._writer.keep(path, file.stem, file.suffix, digest))
            elif self._writers:
                _log.debug("What the ranks wrote did not all arrive, so it goes by way of the notebook.")
                self._writers = {}
                return names + self._write_again(files[len(names) :], paths[len(names) :])
            else:
                raise OSError(0, "a file there does not hold what was written to it")
        return names

    def _write_again(self, files: Sequence[PlannedFile], spoilt: Sequence[str]) -> list[str]:
        for path in spoilt:
            os.unlink(path)
        return self._write_all(files)

    def _fill(self, files: Sequence[PlannedFile], paths: Sequence[str]) -> Digests:
        """Give each shard to the rank with the least to write, of those that have its bytes and see the folder."""
        pieces: dict[int, list[FilePiece]] = {}
        loads: Counter[int] = Counter()
        relayed = []
        for file, path in zip(files, paths, strict=True):
            for whole, offset in zip(file.wholes, file.offsets(), strict=False):
                shards = {rank: shard for rank, shard in whole.shards.items() if file_pieces.size(shard)}
                is_assembled = any(map(file_pieces.is_scattered, shards.values()))
                left = {}
                for holder, shard in shards.items():
                    able = self._writers.get(shard.region)
                    if is_assembled or not able:
                        left[holder] = shard
                        continue
                    rank = min(able, key=loads.__getitem__)
                    loads[rank] += file_pieces.size(shard)
                    pieces.setdefault(rank, []).append(FilePiece(path, offset, shard))
                if left:
                    relayed.append(_Relayed(path, offset, Whole(whole.name, left), is_assembled))
        digests = self._write_on_ranks(pieces)
        for batch in _batches(relayed):
            self._pool.job.check()
            digests |= self._write_here(batch)
        return digests

    def _write_on_ranks(self, pieces: Mapping[int, list[FilePiece]]) -> Digests:
        answers = self._pool.ask({rank: WritePieces(own) for rank, own in pieces.items()})
        if len(answers) < len(pieces):
            raise Died
        self._pool.job.check()
        digests: Digests = {}
        for rank, answer in answers.items():
            if isinstance(answer, OSError):
                raise answer
            if isinstance(answer, m.Failure):
                raise OSError(0, f"rank {rank} could not write its state ({answer.message})")
            digests.update(zip(pieces[rank], answer, strict=True))
        return digests

    def _write_here(self, batch: Sequence[_Relayed]) -> Digests:
        regions: dict[int, list[s.Region]] = {}
        for relayed in batch:
            for rank, shard in relayed.whole.shards.items():
                regions.setdefault(rank, []).append(shard.region)
        with restoring.exported_regions(self._pool, regions) as data:
            pieces = [pair for relayed in batch for pair in _pieces_of(relayed, data)]
            digests = file_pieces.write(pieces)
        return {piece: digest for (piece, _), digest in zip(pieces, digests, strict=True)}


def _pieces_of(relayed: _Relayed, data: Mapping[s.Region, memoryview]) -> Iterator[tuple[FilePiece, Blocks]]:
    path, offset, whole, is_assembled = relayed
    if is_assembled:
        shard = file_pieces.as_bytes(s.Region(whole.size, ()))
        yield FilePiece(path, offset, shard), _assembled(whole, data)
        return
    for shard in whole.shards.values():
        yield FilePiece(path, offset, shard), file_pieces.in_logical_order(shard, partial(_read, data))


def _assembled(whole: Whole, data: Mapping[s.Region, memoryview]) -> Blocks:
    """This is a generator so that only one tensor at a time is in memory."""
    yield whole_tensors.assemble([(shard, data[shard.region]) for shard in whole.shards.values()])


def _read(data: Mapping[s.Region, memoryview], region: s.Region, start: int, stop: int) -> Blocks:
    yield data[region][start:stop]


def _batches(relayed: Sequence[_Relayed]) -> Iterator[list[_Relayed]]:
    batch = []
    size = 0
    for tensor in relayed:
        batch.append(tensor)
        size += sum(map(file_pieces.size, tensor.whole.shards.values()))
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
