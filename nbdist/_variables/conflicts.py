"""Finds the variables that both the notebook and a rank have changed, before an update destroys the rank's work.

There are two kinds of conflict. In both, the notebook has changed a variable in place since it was sent.

- The rank has changed an object of that variable in place too. Only the rank can tell, so it is asked.
- The rank has bound the name to a value of its own, which *shadows* the notebook's. The slot then holds a digest of the
  notebook's value at that time, so no question is needed.

An assignment in the notebook is no conflict: it simply wins. So does a variable that the user pushes.

A conflict is reported once. The notebook's changes are then withheld, so that the same cell, run again, goes on with
the ranks' values.
"""

import logging
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from .._base import text
from .._base.errors import TransferError
from .._pool.pool import Pool
from .._protocol import messages as m
from . import changes
from .ledger import Ledger
from .needs import Action, NeededValue, Needs

_log = logging.getLogger(__name__)

_NO_CHANGES = m.Compared(changed=frozenset(), reframed=frozenset(), agreed=frozenset(), dropped=[])


class DueObjects(NamedTuple):
    """The objects that one rank needs an update of."""

    tokens: set[int]
    unpatchable: frozenset[int]  # objects that cannot be updated in place, whatever the notebook did to them


class _Inquiry(NamedTuple):
    """What to ask one rank, and what is needed to judge its answer."""

    due: set[int]  # the objects that the notebook has changed
    at_risk: list[tuple[NeededValue, set[int]]]  # each value that holds any, with all its objects on the rank
    asked: set[int]


@dataclass
class _Conflict:
    """The ranks on which one variable is in conflict, and the objects in that variable."""

    ranks: set[int] = field(default_factory=set)
    tokens: set[int] = field(default_factory=set)


class ConflictCheck:
    """Compares the notebook's values with the ranks', for one cell."""

    def __init__(self, ledger: Ledger, pool: Pool, needs: Needs) -> None:
        self._ledger = ledger
        self._pool = pool
        self._needs = needs
        self._digests: dict[str, int | None] = {}

    def find_due(self, only_pulled: Set[str]) -> dict[int, DueObjects]:
        """Return what each rank needs an update of, or raise TransferError on a conflict.

        A conflict in a variable that the cell only pulls gets a mere note, since the user wants the ranks' value.
        """
        pushed = self._pushed_tokens()
        while True:
            inquiries = {rank: self._inquiry(rank, pushed) for rank in self._needs.ranks}
            answers = self._ask(inquiries)
            conflicts: dict[str, _Conflict] = {}
            due = {}
            for rank, inquiry in inquiries.items():
                answer = answers.get(rank, _NO_CHANGES)
                self._ledger.note_dropped(rank, answer.dropped)
                self._ledger.note_compared(rank, inquiry.asked, answer.changed)
                for value in _changed_on_both_sides(inquiry, answer) + self._shadowed_values(rank):
                    conflict = conflicts.setdefault(value.label, _Conflict())
                    conflict.ranks.add(rank)
                    conflict.tokens |= value.tokens
                due[rank] = DueObjects(
                    tokens=inquiry.due | self._to_overwrite(rank, pushed, answer),
                    unpatchable=answer.reframed | self._needs.outgrown,
                )
            if not conflicts:
                return due
            self._side_with_ranks(conflicts)
            self._report(conflicts, only_pulled)

    def has_changed_under_shadow(self, rank: int, name: str) -> bool:
        """Whether the notebook has changed its value in place since the rank bound the name to one of its own."""
        slot = self._ledger.ranks[rank].slots.get(name)
        if slot is None or slot.shadow is None:
            return False
        if name not in self._needs.namespace.values or self._ledger.is_pulled(name):
            return False
        return self.digest(name) != slot.shadow

    def digest(self, name: str) -> int | None:
        """Hash all the objects in one of the notebook's variables. Return None if none of them can change."""
        if name not in self._digests:
            tokens = self._needs.scan.tokens_in(self._needs.namespace.values[name])
            self._digests[name] = self._needs.scan.digest(tokens) if tokens else None
        return self._digests[name]

    def withhold_changes(self, rank: int, tokens: set[int]) -> None:
        """Keep from the rank whatever the notebook has changed in these objects so far."""
        nodes = self._needs.scan.nodes
        outdated = changes.outdated(tokens, nodes, self._ledger.ranks[rank].twins)
        self._ledger.withhold_changes(rank, outdated, nodes)

    def _pushed_tokens(self) -> set[int]:
        variables = self._needs.variables
        return set().union(*(variables[name].tokens for name in self._needs.pushed & variables.keys()))

    def _inquiry(self, rank: int, pushed: set[int]) -> _Inquiry:
        """Choose the objects to ask a rank about.

        Conflicts are judged by variable. If the notebook changed one layer of a model and the rank another, merging
        the two would give a model that neither side made. So the question covers every object of a changed variable.
        """
        twins = self._ledger.ranks[rank].twins
        due = changes.outdated(self._needs.visible_tokens(rank), self._needs.scan.nodes, twins)
        # A rank may have let go of only some members of a block, and then needs a new one for all their holders.
        due |= {token for token in self._needs.blocks(rank) & twins.keys() if not twins[token].held}
        due |= self._needs.outgrown & twins.keys()

        at_risk = []
        asked = pushed & twins.keys()
        unpushed = due - pushed
        for value in self._needs.values(rank):
            if not unpushed.isdisjoint(value.tokens):
                on_rank = changes.as_sent(value.tokens - pushed, twins) - pushed
                at_risk.append((value, on_rank))
                asked |= on_rank
        return _Inquiry(due, at_risk, asked)

    def _ask(self, inquiries: Mapping[int, _Inquiry]) -> dict[int, m.Compared]:
        nodes = self._needs.scan.nodes
        requests = {}
        for rank, inquiry in inquiries.items():
            if inquiry.asked:
                fingerprints: dict[int, tuple[int, int]] = {token: nodes[token].fingerprint for token in inquiry.due}
                requests[rank] = m.Compare(tokens=frozenset(inquiry.asked), notebooks=fingerprints)
        return self._pool.ask_all(requests)

    def _to_overwrite(self, rank: int, pushed: set[int], answer: m.Compared) -> set[int]:
        """The pushed objects that differ on the rank, even if the notebook has not touched them."""
        twins = self._ledger.ranks[rank].twins
        diverged = {token for token in pushed & twins.keys() if twins[token].diverged}
        return diverged | (pushed & twins.keys() & answer.changed)

    def _shadowed_values(self, rank: int) -> list[NeededValue]:
        """The variables that the cell reads, the rank has rebound, and the notebook has since changed in place."""
        needs = self._needs
        values = []
        for name in needs.names.keys() - needs.skipped:
            if needs.action(rank, name) is Action.KEEP and self.has_changed_under_shadow(rank, name):
                roots = needs.scan.roots(needs.namespace.values[name])
                tokens, _ = needs.scan.graph(roots)
                values.append(NeededValue(name, roots, tokens))
        return values

    def _side_with_ranks(self, conflicts: Mapping[str, _Conflict]) -> None:
        """Settle the conflicts on every rank, even those without one, so that the ranks stay alike."""
        for rank in self._needs.ranks:
            for value in self._shadowed_values(rank):
                self._ledger.set_shadow(rank, value.label, self.digest(value.label))
            for conflict in conflicts.values():
                self.withhold_changes(rank, conflict.tokens)
                self._ledger.note_unsent(rank, conflict.tokens, self._needs.scan.nodes)
        self._ledger.trail.note_conflict(conflicts)

    def _report(self, conflicts: Mapping[str, _Conflict], only_pulled: Set[str]) -> None:
        ranks = set().union(*(conflict.ranks for conflict in conflicts.values()))
        _log.debug("Both the notebook and ranks %s have changed %s.", sorted(ranks), sorted(conflicts))
        pronoun = "it" if len(conflicts) == 1 else "them"
        what = (
            f"{text.names(conflicts)} changed in place in the notebook, "
            f"and {text.who(ranks)} also changed or rebound {pronoun}."
        )
        if not conflicts.keys() <= only_pulled:
            raise TransferError(
                f"{what} The cell did not run.\nTo keep the ranks' work, run the cell again. "
                f"To replace it with the notebook's, add --push {','.join(sorted(conflicts))}."
            )
        self._pool.job.note(f"{what} What is pulled is the ranks'.")


def _changed_on_both_sides(inquiry: _Inquiry, answer: m.Compared) -> list[NeededValue]:
    """A rank that made the very same change as the notebook is not in conflict with it."""
    differing = answer.changed - answer.agreed
    return [value for value, tokens in inquiry.at_risk if not differing.isdisjoint(tokens)]
