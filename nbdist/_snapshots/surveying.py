"""Has the ranks survey their variables, and makes a point of their answers."""

import logging
from collections.abc import Mapping
from typing import Any

from .._base import sources
from .._collectives.groups import merge_groups
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._variables.ledger import Ledger
from . import restoring
from .archive import samples_by_store
from .exchanges import Exchange, require_success
from .points import Point, RankState, Step, Timeline, survey_of

_log = logging.getLogger(__name__)


class Surveyor:
    def __init__(self, ledger: Ledger, startup: Startup, timeline: Timeline) -> None:
        self._ledger = ledger
        self._startup = startup
        self._timeline = timeline
        self._number = sources.first_serial()  # of the latest survey
        self._unstored: tuple[Point, Point] | None = None  # the last point, and a later survey that was not written

    def weigh(self, atoms: frozenset[str], inside: Step | None) -> Exchange[dict[int, s.Weight]]:
        """Have the ranks take their variables apart. If only these atoms were assigned, nothing else is looked at.

        `inside` is the running cell, if there is one. Raises NotKept.
        """
        self._number += 1
        _log.debug("Snapshot %s begins, of %s variables.", self._number, len(atoms) or "all")
        remembered = frozenset(state.survey for point in self._timeline.all_points() for state in point.ranks.values())
        requests: dict[int, m.Request[Any]] = {}
        for rank, holdings in enumerate(self._ledger.ranks):
            if atoms:
                survey = s.Survey(atoms, whole=False)
            else:
                in_cell = inside is not None and rank in inside.ranks
                survey = survey_of(holdings, in_cell=in_cell, number=self._number, remembered=remembered)
                if self._startup.options.outlives_notebook:
                    survey.names = frozenset(name for name, slot in holdings.slots.items() if not slot.hidden)
            requests[rank] = s.Weigh(survey)
        answers = yield requests
        require_success(answers, "taken")
        return dict(sorted(answers.items()))

    def finish(self, weights: Mapping[int, s.Weight], atoms: frozenset[str], inside: Step | None) -> Exchange[Point]:
        """Have the ranks hash what they have weighed. The point is not in the timeline yet. Raises NotKept."""
        answers = yield {rank: s.FinishSurvey() for rank, weight in weights.items() if weight.manifest is None}
        require_success(answers, "taken")
        manifests = {rank: weight.manifest or answers[rank] for rank, weight in weights.items()}
        last = self._timeline.last
        states = self._states_of(manifests, atoms, inside)
        groups = merge_groups(self._startup.default_group(), [manifest.groups for manifest in manifests.values()])
        names_used = max(manifest.names_used for manifest in manifests.values())
        point = Point(ranks=states, groups=groups, names_used=names_used, inside=inside)
        if atoms:
            point.atoms = last.atoms | atoms
            point.whole_files = last.whole_files if last.atoms else last.files
            point.samples = last.samples
        else:
            point.samples = {name: frozenset(own) for name, own in samples_by_store(weights.values()).items()}
            self._drop_steps_without_effect(states, inside)
        return point

    def note_kept(self, point: Point, assigned: set[str]) -> None:
        """Call this just before the point joins the timeline. Cells before it have `assigned` these names."""
        self._unstored = None
        self._tell_what_changed(self._timeline.last, point, assigned)

    def _drop_steps_without_effect(self, states: dict[int, RankState], inside: Step | None) -> None:
        """If this survey equals the last one that was not stored, the cells in between changed nothing.

        They are taken off the last point's steps, so that `undo` does not count them.
        """
        last = self._timeline.last
        if inside is not None:
            self._unstored = None
            return
        if self._unstored is not None:
            after, then = self._unstored
            if after is last and then.has_variables_of(states):
                last.steps[:] = [step for step in last.steps if step in then.steps]
        self._unstored = last, Point(states, steps=list(last.steps))

    def _states_of(
        self, manifests: Mapping[int, s.Manifest], atoms: frozenset[str], inside: Step | None
    ) -> dict[int, RankState]:
        """Turn the ranks' answers into states. A survey of atoms is completed with the last point's other records."""
        states = restoring.states_of(manifests, self._ledger, in_cell=inside is not None)
        for rank, state in states.items():
            if atoms:
                old = self._timeline.last.ranks[rank]
                records = {name: record for name, record in old.records.items() if name not in atoms} | state.records
                copies = {name: record for name, record in old.copies.items() if name not in atoms}
                states[rank] = state._replace(records=records, twins=old.twins, survey=old.survey, copies=copies)
            else:
                state = state._replace(records=self._sharing_tables(state.records, rank), survey=self._number)
                states[rank] = _with_copies_apart(state) if self._startup.options.outlives_notebook else state
        return states

    def _sharing_tables(self, records: dict[str, s.VariableRecord], rank: int) -> dict[str, s.VariableRecord]:
        """A model's tables of parts are large and seldom change, so the points share them."""
        earlier = self._timeline.last.records().get(rank, {})
        shared = {}
        for name, record in records.items():
            old = earlier.get(name)
            if old is not None and old.graph == record.graph and (old.ties, old.uses) == (record.ties, record.uses):
                record = record._replace(digests=old.digests, ties=old.ties, uses=old.uses)
            shared[name] = record
        return shared

    def _tell_what_changed(self, last: Point, point: Point, assigned: set[str]) -> None:
        """The ledger knows of assignments. Only snapshots show whether a rank changed its own object in place."""
        stored: set[str] = set()
        changed: set[str] = set()
        earlier = last.records()
        for rank, records in point.records().items():
            for name, record in records.items():
                old = earlier.get(rank, {}).get(name)
                if old is not None:
                    stored.add(name)
                    if old.content != record.content:
                        changed.add(name)
        ledger = self._ledger
        # An assignment counts by itself, unless the notebook has pulled the value since. A later cell that only read
        # the variable is in `stale.used`, and may have changed it again.
        changed_by_cells = (changed - assigned) | (changed & ledger.stale.used)
        if last.steps:
            ledger.stale.note_snapshot(set(filter(ledger.is_ranks_work, changed_by_cells)), stored)


def _with_copies_apart(state: RankState) -> RankState:
    """While the notebook is there, a restore has no use for the values that it can send again."""
    own = [name for name in state.records if name not in state.slots or state.is_written(name)]
    held = restoring.with_needs(own, state.records)
    records = {name: record for name, record in state.records.items() if name in held}
    copies = {name: record for name, record in state.records.items() if name not in held}
    return state._replace(records=records, copies=copies)
