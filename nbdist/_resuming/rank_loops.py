"""Follows the loops of the running cell. The code that `loops.rewrite` adds to a cell calls the methods here.

Saved folders name `LoopPosition`.
"""

import ast
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from .._compat import rank_bars, rank_loaders
from .._faults.rank_steps import Steps
from .._output import rank_capture
from .._protocol import messages as m
from .._protocol.course import PositionSummary
from .._protocol.safe_points import POSITION, FindPosition, FoundPosition
from .._variables.blocks import ATOMS
from . import loops, rank_iterators, rank_lost_graphs, rank_replay
from .rank_replay import Randomness, RecordedGenerator, ReplayRecord, Unrepeatable

_IDLE_ENTRIES = 3  # An inner loop that has run so often without training is left alone, and runs at full speed.


@dataclass
class LoopPosition:
    summary: PositionSummary
    iterators: dict[int, Any]  # by number, those of the loops that are under way; a ReplayRecord for a generator
    iterations: dict[int, int]  # by number, how many each loop has begun since the start of the cell
    randomness: Randomness
    reports: int  # how often the cell has called `nbdist.report`
    moments: dict[str, int]  # how many steps and reports it has come to, for `--now`


@dataclass(slots=True)
class _ActiveLoop:
    number: int
    iterator: Iterator[Any]
    steps_before: int  # the cell's optimizer steps when the loop was entered
    iterations: int  # as in `LoopPosition`


class Loops:
    def __init__(self, namespace: dict[str, Any], steps: Steps, device: torch.device, moments: Counter[str]) -> None:
        self.at_boundary: Callable[[], None] | None = None  # It is set only while a pause is wanted.
        self._namespace = namespace
        self._steps = steps
        self._device = device
        self._moments = moments
        # The living generators of a position, by their place.
        self._recorders: dict[tuple[str, int], RecordedGenerator] = {}
        self._forget_cell()

    def _forget_cell(self) -> None:
        self.seeking = False
        self.item: Any = None
        self._run: m.Run | None = None
        self._filename = ""
        self._sites: list[loops.LoopSite] = []
        self._active: list[_ActiveLoop] = []
        self._iterations: dict[int, int] = {}
        self._idle_entries: Counter[int] = Counter()
        self._resumed: dict[int, Iterator[Any]] = {}  # the iterators that `again` has yet to hand out
        self._stopped_at: LoopPosition | None = None
        rank_bars.is_in_header = False

    # Around a cell

    def prepare(self, run: m.Run, tree: ast.Module, filename: str) -> None:
        """Rewrite the cell's tree. If the cell is resumed, this uses the position up."""
        self._run = run
        self._filename = filename
        self._sites = loops.find(tree)
        if not run.course.resumes:
            loops.rewrite(self._sites)
            return

        position: LoopPosition = self._namespace.pop(POSITION)
        for number, stored in position.iterators.items():
            is_generator = isinstance(stored, ReplayRecord)
            self._resumed[number] = self._recorders[stored.key, stored.count] if is_generator else stored
        self._recorders = {}
        self._iterations = dict(position.iterations)
        rank_lost_graphs.guard(self._namespace)
        rank_replay.set_randomness(position.randomness, self._device, {})
        rank_capture.rewind(position.reports)
        self._moments.update(position.moments)
        loops.rewrite(self._sites, resume_in=position.summary.loop)
        self.seeking = True

    def end_cell(self, *, has_failed: bool) -> PositionSummary | None:
        """Keep the position at which the cell was stopped, if there is one. Training outdates an earlier cell's."""
        position = self._stopped_at if has_failed else None
        if position is not None:
            self._namespace[POSITION] = position
        elif self._steps.total:
            self._namespace.pop(POSITION, None)
            self._recorders = {}
        self._forget_cell()
        return None if position is None else position.summary

    # What a cell calls

    def begin(self, number: int) -> Randomness | None:
        """This comes just before a loop's header. It returns the random state, or None if the loop is left alone."""
        if not self._is_followed(number):
            return None
        rank_bars.is_in_header = True
        return rank_replay.randomness(self._device, {})

    def over(self, number: int, start: Randomness | None, iterable: Iterable[Any]) -> Iterable[Any]:
        if start is None:
            return iterable
        try:
            iterator = iter(iterable)
        finally:
            rank_bars.is_in_header = False
        if rank_iterators.can_only_be_replayed(iterator, self._namespace):
            iterator = self._recording(number, iterable, iterator, start)
        return self._iterate(number, iterator)

    def forever(self, number: int) -> Iterable[Any]:
        endless = range(sys.maxsize)
        return self._iterate(number, iter(endless)) if self._is_followed(number) else endless

    def again(self, number: int) -> Iterator[Any]:
        """Go on with a loop of the position. One around the innermost is in the middle of an iteration."""
        iterator = self._resumed.pop(number)
        self.seeking = bool(self._resumed)
        return self._iterate(number, iterator, is_mid_iteration=self.seeking)

    def take_item(self) -> Any:
        item, self.item = self.item, None
        return item

    def _is_followed(self, number: int) -> bool:
        parent = self._sites[number].parent
        if parent is None:
            return True
        if self._idle_entries[number] >= _IDLE_ENTRIES:
            return False
        return bool(self._active) and self._active[-1].number == parent

    def _iterate(self, number: int, iterator: Iterator[Any], is_mid_iteration: bool = False) -> Iterator[Any]:
        """This runs for every iteration, so it does as little as it can. It holds no item, which a `del` must free."""
        active = self._active
        iterations = self._iterations
        loop = _ActiveLoop(number, iterator, self._steps.total, iterations.get(number, 0))
        active.append(loop)
        try:
            if is_mid_iteration:
                yield None
            while True:
                if self.at_boundary is not None:
                    self._call_at_boundary()
                loop.iterations += 1
                yield next(iterator)
        except StopIteration:
            loop.iterations -= 1
        finally:
            active.remove(loop)
            iterations[number] = loop.iterations
            if self._has_trained(loop):
                self._idle_entries[number] = -sys.maxsize
            else:
                self._idle_entries[number] += 1

    def _call_at_boundary(self) -> None:
        """An inner loop that takes no optimizer steps is part of a step, such as one over layers."""
        callback = self.at_boundary  # The control thread may clear it at any moment.
        if callback is not None and (len(self._active) == 1 or self._has_trained(self._active[-1])):
            callback()

    def _has_trained(self, loop: _ActiveLoop) -> bool:
        return self._steps.total > loop.steps_before

    # The position

    @property
    def is_in_loop(self) -> bool:
        return bool(self._active)

    def is_at_boundary(self, frame: FrameType) -> bool:
        """Whether this frame, which has just jumped back, is the cell's and is about to fetch the next item."""
        code = frame.f_code
        if not self._active or (code.co_filename, code.co_name) != (self._filename, "<module>"):
            return False
        return frame.f_lineno in self._sites[self._active[-1].number].header_lines

    def position(self, occasion: object) -> LoopPosition:
        """Return the present position. All ranks give the same `occasion` for positions that belong together."""
        assert self._run is not None and isinstance(self._run.task, m.Source)
        innermost = self._active[-1]
        doubts = []
        iterators = {}
        for loop in self._active:
            line = self._sites[loop.number].node.lineno
            doubts += [f"The loop in line {line} {doubt}." for doubt in rank_iterators.doubts(loop.iterator)]
            iterators[loop.number] = (
                loop.iterator.record() if isinstance(loop.iterator, RecordedGenerator) else loop.iterator
            )
        summary = PositionSummary(
            stamp=(self._run.serial, occasion),
            course=self._run.course,
            python=self._run.task.python,
            label=self._run.task.label,
            loop=innermost.number,
            iterations=innermost.iterations,
            line=self._sites[innermost.number].node.lineno,
            doubts=tuple(doubts),
            is_exact=all(rank_iterators.can_be_stored(loop.iterator) for loop in self._active),
            has_trained=bool(self._steps.total),
        )
        iterations = self._iterations | {loop.number: loop.iterations for loop in self._active}
        randomness = rank_replay.randomness(self._device, {})
        return LoopPosition(summary, iterators, iterations, randomness, rank_capture.reports, dict(self._moments))

    def keep_for_stop(self, position: LoopPosition) -> None:
        """The cell is about to be interrupted at this position. In a `try`, more of it would run after that."""
        if self._sites[position.summary.loop].is_in_try:
            return
        self._stopped_at = position
        self._recorders = {}
        for loop in self._active:
            rank_iterators.close_bars(loop.iterator)
            if isinstance(loop.iterator, RecordedGenerator):
                self._recorders[loop.iterator.place] = loop.iterator

    def find_position(self, _: FindPosition) -> FoundPosition:
        position = self._namespace.get(POSITION)
        if not isinstance(position, LoopPosition):
            return FoundPosition(None)
        return FoundPosition(position.summary, needs_replay=bool(self._unreplayed(position)))

    # Generators

    def _recording(self, number: int, iterable: Any, iterator: Iterator[Any], start: Randomness) -> RecordedGenerator:
        source = rank_bars.without_bar(iterable)
        header = self._sites[number].node
        assert isinstance(header, ast.For)
        read = {node.id for node in ast.walk(header.iter) if isinstance(node, ast.Name)} & self._namespace.keys()
        atoms = {name: self._namespace[name] for name in read if type(self._namespace[name]) in ATOMS}
        capture = self._capturing()
        record = ReplayRecord.new(None if hasattr(source, "__next__") else source, atoms, capture() | start)
        return RecordedGenerator(iterator, record, capture)

    def _capturing(self) -> Callable[[], Randomness]:
        values = list(self._namespace.items())
        generators = {name: value for name, value in values if issubclass(type(value), rank_loaders.GENERATORS)}
        return partial(rank_replay.randomness, self._device, generators)

    def _unreplayed(self, position: LoopPosition) -> dict[int, ReplayRecord]:
        records = {number: stored for number, stored in position.iterators.items() if isinstance(stored, ReplayRecord)}
        return {number: own for number, own in records.items() if (own.key, own.count) not in self._recorders}

    def replay(self) -> None:
        """Bring the position's generators to their places. That may change variables, which the notebook puts back."""
        position: LoopPosition = self._namespace[POSITION]
        sites = loops.find(ast.parse(position.summary.python))
        set_state = partial(rank_replay.set_randomness, device=self._device, namespace=self._namespace)
        for number, record in self._unreplayed(position).items():
            header = sites[number].node
            assert isinstance(header, ast.For)
            set_state(record.start)
            source = record.source
            if source is None:
                source = eval(ast.unparse(header.iter), self._namespace | record.atoms)
            iterator = iter(source)
            try:
                rank_replay.replay(iterator, record, set_state)
            except Unrepeatable as why:
                raise RuntimeError(
                    f"the generator in line {header.lineno} cannot go back to its place: {why}"
                ) from None
            self._recorders[record.key, record.count] = RecordedGenerator(iterator, record, self._capturing())
