"""Collects the ranks' observations of a cell, and turns them into notes. Each slip is named once for each line."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._base import text
from .._pool.pool import Pool
from .._protocol import observations as o
from . import slips
from .slips import Slip

_STEPS_IN_A_ROW = 3  # that must show the same batches. A warm-up may give all ranks one dummy batch.
_STEPS_AWAITED = 7  # The latest of those that are looked at may still come from the other ranks.
# Ranks that average their models now and then look like ranks that never do. So that note waits for one of these.
_LOOSE_AFTER_STEPS = 64
_LOOSE_AFTER_SECONDS = 10.0
_Training = tuple[int, tuple[int, ...]]  # an optimizer's number, and the ranks that train together


@dataclass
class _ObservedCell:
    serial: int = 0
    ranks: tuple[int, ...] = ()
    steps: dict[tuple[int, int], dict[int, o.StepSeen]] = field(default_factory=lambda: defaultdict(dict))
    samples: Counter[_Training] = field(default_factory=Counter)
    same_batches: dict[_Training, list[Slip]] = field(default_factory=lambda: defaultdict(list))
    loose: dict[_Training, Slip | None] = field(default_factory=dict)  # None once any step has spoken against it
    has_exchanged: bool = False
    began_training: float = 0.0
    datasets: dict[str, dict[int, o.DatasetSeen]] = field(default_factory=lambda: defaultdict(dict))  # by line
    files: dict[tuple[str, str], dict[int, o.FileWritten]] = field(default_factory=lambda: defaultdict(dict))


class Adviser:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._cell = _ObservedCell()
        self._said: set[tuple[str, str]] = set()
        pool.listen(o.StepSeen, self._hear)
        pool.listen(o.Exchanged, self._hear)
        pool.listen(o.DatasetSeen, self._hear)
        pool.listen(o.OrderRepeated, self._hear)
        pool.listen(o.FileWritten, self._hear)
        pool.listen(o.StepsTaken, self._hear)

    @property
    def has_seen_steps(self) -> bool:
        """Whether the last cell's training was looked at."""
        return bool(self._cell.began_training)

    def begin_cell(self, serial: int, ranks: tuple[int, ...]) -> None:
        self._cell = _ObservedCell(serial, ranks)

    def end_cell(self, *, has_succeeded: bool) -> None:
        """A cell that failed may have been about to average its models, or to save the other shards."""
        cell = self._cell
        while cell.steps:
            self._judge(cell.steps.pop(min(cell.steps)))
        if not has_succeeded:
            return
        for training, found in cell.same_batches.items():
            if len(found) == cell.samples[training] > 1 and not self._is_loose(training):
                self._say(found[0])
        for training in cell.loose:
            self._say_if_loose(training)
        self._judge_shards()

    def say(self, kind: str, subject: str, words: str) -> None:
        if (kind, subject) in self._said:
            return
        if not self._said:
            words += " `--advice off` turns such notes off."
        self._said.add((kind, subject))
        self._pool.job.note(words)

    def _say(self, slip: Slip | None) -> None:
        if slip is None:
            return
        location, _, source = slip.place.partition(":  ")
        heading = f"{location[:1].upper()}{location[1:]}, `{source}`: " if source else ""
        self.say(slip.kind, source, heading + slip.words)

    def _hear(self, rank: int, _number: int, seen: o.Observation) -> None:
        cell = self._cell
        if seen.serial != cell.serial:
            return
        if isinstance(seen, o.StepSeen):
            self._note_step(rank, seen)
        elif isinstance(seen, o.DatasetSeen):
            self._note_dataset(rank, seen)
        elif isinstance(seen, o.FileWritten):
            self._note_file(rank, seen)
        elif isinstance(seen, o.Exchanged):
            cell.has_exchanged = True
        elif isinstance(seen, o.StepsTaken):
            self._judge_shards()
        else:
            words = (
                "The DistributedSampler gave the same order in two epochs. Call `sampler.set_epoch(epoch)` before each."
            )
            self._say(Slip("order", seen.place, words))

    # Steps

    def _note_step(self, rank: int, seen: o.StepSeen) -> None:
        """If only some ranks train, their steps are judged once they have gone on, or the cell ends."""
        cell = self._cell
        cell.began_training = cell.began_training or time.monotonic()
        key = (seen.optimizer, seen.step)
        cell.steps[key][rank] = seen
        so_far = sorted(other for other in cell.steps if (seen.optimizer, 0) <= other <= key)
        if len(cell.steps[key]) == len(cell.ranks):
            due = so_far
        else:
            due = so_far[:-_STEPS_AWAITED]
        for step in due:
            self._judge(cell.steps.pop(step))

    def _judge(self, step: dict[int, o.StepSeen]) -> None:
        step = dict(sorted(step.items()))
        self._say(slips.unequal_batches(step))
        for copies in text.alike({rank: seen.copies for rank, seen in step.items()}).values():
            self._say(slips.drift({rank: step[rank] for rank in copies}))
        for members in text.alike({rank: seen.members for rank, seen in step.items()}).values():
            together = {rank: step[rank] for rank in members}
            first = together[members[0]]
            if len(members) > 1 and (first.wrapper == "none" or len(members) == len(first.members)):
                self._judge_replicas((first.optimizer, first.members), together, first.step)

    def _judge_replicas(self, training: _Training, step: slips.Step, number: int) -> None:
        cell = self._cell
        cell.samples[training] += 1

        loose = slips.loose_model(step)
        if training not in cell.loose or loose is None:
            cell.loose[training] = loose
        if number >= _LOOSE_AFTER_STEPS or time.monotonic() - cell.began_training > _LOOSE_AFTER_SECONDS:
            self._say_if_loose(training)

        same = slips.same_batches(step)
        in_a_row = cell.same_batches[training]
        if same is None:
            in_a_row.clear()
        else:
            in_a_row.append(same)
        if len(in_a_row) >= _STEPS_IN_A_ROW and not self._is_loose(training):
            self._say(same)

    def _is_loose(self, training: _Training) -> bool:
        return self._cell.loose.get(training) is not None and not self._cell.has_exchanged

    def _say_if_loose(self, training: _Training) -> None:
        if self._is_loose(training):
            self._say(self._cell.loose[training])

    # Data and files

    def _note_dataset(self, rank: int, seen: o.DatasetSeen) -> None:
        by_rank = self._cell.datasets[seen.place]
        by_rank.setdefault(rank, seen)
        if len(by_rank) < len(self._cell.ranks):
            return
        if len({own.digest for own in by_rank.values()}) > 1:
            words = (
                "The dataset that the DistributedSampler divides differs between the ranks. So some items are used "
                "twice and others never, and one rank may train on another's test items. Seed the split or the "
                "shuffle alike, as with `random_split(..., generator=torch.Generator().manual_seed(0))`."
            )
            self._say(Slip("datasets", seen.place, words))
        elif len({own.seed for own in by_rank.values()}) > 1:
            words = (
                "The DistributedSampler's `seed` differs between the ranks, so their shares overlap. Give all the same."
            )
            self._say(Slip("datasets", seen.place, words))

    def _note_file(self, rank: int, seen: o.FileWritten) -> None:
        writers = self._cell.files[seen.host, seen.path]
        writers[rank] = seen
        if len(writers) > 1 and not seen.shard_holders:
            words = (
                f"Several ranks write {_shown(seen.path)}, each over the other. Put that under `if rank == 0:`, or "
                "give each rank a file of its own."
            )
            self._say(Slip("file", seen.place, words))

    def _judge_shards(self) -> None:
        """It is right for each rank to save its shards in a file of its own."""
        files = [next(iter(writers.values())) for writers in self._cell.files.values()]
        last_writers = {max(writers) for writers in self._cell.files.values() if _any_shards(writers.values())}
        for seen in files:
            if seen.shard_holders > len(last_writers):
                words = (
                    f"{_shown(seen.path)} has only one rank's shards, and not the whole model. On all ranks, call "
                    "`get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))`, "
                    "from torch.distributed.checkpoint.state_dict, and save its result on rank 0. Or run "
                    "`%distributed save DIR`."
                )
                self._say(Slip("shards", seen.place, words))


def _any_shards(written: Iterable[o.FileWritten]) -> bool:
    return any(seen.shard_holders for seen in written)


def _shown(path: str) -> str:
    return f"`{path.removeprefix(os.path.realpath('.') + os.sep)}`"
