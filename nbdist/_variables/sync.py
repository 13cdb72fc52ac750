"""Brings the ranks' variables up to date for one cell, and enters what the cell wrote.

    what the cell reads (needs) -> what is out of date (changes) -> conflicts -> one pickle per order (shipment)

The ranks only stage a shipment. It takes effect with the cell itself, so a failure here changes nothing.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from .._base import text
from .._base.errors import TransferError
from .._pool.pool import Died, Pool, successes
from .._protocol import messages as m
from .._protocol.spill import Spill
from .._serialize import definitions
from . import changes, shipment
from .blocks import ATOMS
from .ledger import Ledger, Origin, Slot, Twin
from .needs import Action, NeededValue, Needs
from .shipment import PackingList

_WORTH_A_NOTE = 32 << 20


class Sync:
    def __init__(self, ledger: Ledger, pool: Pool, needs: Needs, spill: Spill) -> None:
        self._ledger, self._pool, self.needs, self._spill = ledger, pool, needs, spill
        self._ranks, self._namespace = needs.ranks, needs.namespace
        self._visible: dict[int, set[int]] = {}
        self._digests: dict[str, int | None] = {}

    def prepare(self, needed: tuple[int, ...], stores: frozenset[str], only_pulled: set[str]) -> dict[int, m.Preamble]:
        """`needed` are the tokens of definitions that the task refers to, and `stores` the names that it may assign."""
        self._unread_stores, self._only_pulled = stores - self.needs.names.keys(), only_pulled
        while (
            staged := self._stage({rank: self._order(rank, needed, *news) for rank, news in self._compare().items()})
        ) is None:
            pass  # the ranks had dropped objects that the shipment referred to
        self._refuse_to_undo(staged)
        self._announce(staged)
        return {rank: self._commit(rank, *staged[rank]) for rank in self._ranks}

    def _compare(self) -> dict[int, tuple[set[int], frozenset[int]]]:
        """For each rank, the objects that are due an update and those that it reframed. Raises on a conflict."""
        nodes, variables = self.needs.scan.nodes, self.needs.variables
        forced = set().union(*(variables[name].tokens for name in self.needs.pushed & variables.keys()))
        due, suspects = {}, {}
        for rank in self._ranks:
            twins = self._ledger.ranks[rank].twins
            values = self.needs.values(rank)
            due[rank] = changes.outdated(set().union(*(value.tokens for value in values)), nodes, twins)
            # A rank may have let go of only some members of a block, and then needs a new one for all their holders.
            due[rank] |= {token for token in self._blocks(rank) if token in twins and not twins[token].held}
            due[rank] |= self.needs.outgrown & twins.keys()
            touched = (
                [value for value in values if not (due[rank] - forced).isdisjoint(value.tokens)] if due[rank] else []
            )
            suspects[rank] = [(value, changes.as_sent(value.tokens - forced, twins) - forced) for value in touched]
        asked = {
            rank: (forced & self._ledger.ranks[rank].twins.keys()).union(*(tokens for _, tokens in suspects[rank]))
            for rank in self._ranks
        }
        ours = {rank: {token: nodes[token].fingerprint for token in due[rank]} for rank in asked}
        answers = self._pool.ask_all(
            {rank: m.Compare(frozenset(one), dict(ours[rank])) for rank, one in asked.items() if one}
        )
        conflicts: dict[str, tuple[set[int], set[int]]] = {}
        news = {}
        for rank in self._ranks:
            answer, twins = (
                answers.get(rank, m.Compared(frozenset(), frozenset(), frozenset(), [])),
                self._ledger.ranks[rank].twins,
            )
            self._note_dropped(rank, answer.dropped)
            for token in asked[rank]:
                twins[token].edited = token in answer.changed
            clashing = [
                value for value, tokens in suspects[rank] if not (answer.changed - answer.agreed).isdisjoint(tokens)
            ]
            for value in clashing + self._shadowed(rank):
                ranks, tokens = conflicts.setdefault(value.label, (set(), set()))
                ranks.add(rank)
                tokens |= value.tokens
            pushed = {token for token in forced & twins.keys() if token in answer.changed or twins[token].diverged}
            news[rank] = (due[rank] | pushed, answer.reframed | self.needs.outgrown)
        if conflicts:
            self._refuse(conflicts)
            return self._compare()
        return news

    def _blocks(self, rank: int) -> set[int]:
        values = self.needs.values(rank)
        return {token for token in self.needs.blocks() if any(token in value.tokens for value in values)}

    def _shadowed(self, rank: int) -> list[NeededValue]:
        """The variables that the rank has rebound, and that the notebook has since changed in place."""
        kept = [
            name
            for name in self.needs.names.keys() - self.needs.skipped
            if self.needs.action(rank, name) is Action.KEEP
        ]
        roots = {
            name: self.needs.scan.roots(self._namespace.values[name]) for name in kept if self._is_shadowed(rank, name)
        }
        return [NeededValue(name, own, self.needs.scan.graph(own)[0]) for name, own in roots.items()]

    def _is_shadowed(self, rank: int, name: str) -> bool:
        slot = self._ledger.ranks[rank].slots.get(name)
        if slot is None or slot.shadow is None or name not in self._namespace.values or self._ledger.is_pulled(name):
            return False
        return self._digest(name) != slot.shadow

    def _digest(self, name: str) -> int | None:
        if name not in self._digests:
            tokens, _ = self.needs.scan.graph(self.needs.scan.roots(self._namespace.values[name]))
            self._digests[name] = self.needs.scan.digest(tokens) if tokens else None
        return self._digests[name]

    def _refuse(self, conflicts: Mapping[str, tuple[set[int], set[int]]]) -> None:
        """Take the notebook's changes as seen, so that running the cell again keeps the ranks' values."""
        for rank in self._ranks:
            holdings = self._ledger.ranks[rank]
            for value in self._shadowed(rank):
                holdings.slots[value.label].shadow = self._digest(value.label)
            for _, tokens in conflicts.values():
                self._take_as_seen(rank, tokens)
                self._enter_unsent(rank, tokens)
        self._ledger.trail.note_conflict(conflicts)
        ranks = set().union(*(ranks for ranks, _ in conflicts.values()))
        what = (
            f"{text.names(conflicts)} changed in place in the notebook, and {text.who(ranks)} also changed or rebound"
        )
        what += " it." if len(conflicts) == 1 else " them."
        if not conflicts.keys() <= self._only_pulled:
            raise TransferError(
                f"{what} The cell did not run.\nTo keep the ranks' work, run the cell again. "
                f"To replace it with the notebook's, add --push {','.join(sorted(conflicts))}."
            )
        self._pool.job.note(f"{what} What is pulled is the ranks'.")

    def _take_as_seen(self, rank: int, tokens: set[int]) -> None:
        twins, nodes = self._ledger.ranks[rank].twins, self.needs.scan.nodes
        for token in changes.outdated(tokens, nodes, twins):
            twins[token].node, twins[token].synced, twins[token].diverged = nodes[token], self._ledger.now, True

    def leave_to_ranks(self, names: Iterable[str]) -> None:
        """What the ranks have under these names stands for the notebook's values as they are now."""
        for name in self._namespace.values.keys() & names:
            tokens, _ = self.needs.scan.graph(self.needs.scan.roots(self._namespace.values[name]))
            for rank in self._ranks:
                if (old := self._ledger.ranks[rank].slots.get(name)) is not None and not old.hidden:
                    shadow = None if old.inert or self._ledger.is_pulled(name) else self._digest(name)
                    self._ledger.set_slot(
                        rank, name, Slot(Origin.OWN, self._ledger.now, old.inert, shadow=shadow), self._namespace
                    )
                    self._take_as_seen(rank, tokens)

    def _note_dropped(self, rank: int, tokens: list[int]) -> None:
        for twin in filter(None, map(self._ledger.ranks[rank].twins.get, tokens)):
            twin.held = False

    def _order(self, rank: int, needed: tuple[int, ...], due: set[int], reframed: frozenset[int]) -> PackingList:
        holdings, scan = self._ledger.ranks[rank], self.needs.scan
        twins, nodes = holdings.twins, {token: scan.nodes[token] for token in self.needs.covered} if due else {}
        updates = changes.updates(due, reframed, nodes, twins)
        held = (
            frozenset(token for token in self.needs.covered if token in twins and twins[token].held) - updates.replaced
        )

        def superseded(name: str) -> bool:
            since = holdings.slots[name].since
            roots = self.needs.variables[name].roots
            return any(root in updates.replaced or (root in twins and twins[root].replaced > since) for root in roots)

        actions = {name: self.needs.action(rank, name) for name in self.needs.variables}
        names = {
            name for name, one in actions.items() if one is Action.SEND or (one is Action.REFRESH and superseded(name))
        }
        # What the ranks have is named too, so that they cannot drop it before the task is unpickled.
        return PackingList(frozenset(names), frozenset({*needed, *self._blocks(rank) - held}), updates, held)

    def _stage(self, orders: Mapping[int, PackingList]) -> dict[int, tuple[PackingList, set[int], int]] | None:
        packed: dict[PackingList, tuple[m.Stage, set[int]]] = {}
        try:
            for order in filter(None, set(orders.values())):
                self._pool.job.check()
                try:
                    packed[order] = shipment.pack(
                        order, self._namespace.values, self.needs.scan, self.needs.neighbours, self._spill
                    )
                except Exception as error:
                    raise shipment.cannot_pickle(self._contents(order), error) from None
            self._pool.job.check()
            answers = self._pool.ask({rank: packed[order][0] for rank, order in orders.items() if order})
        finally:
            for stage, _ in packed.values():
                stage.parcel.discard()
        if self._pool.job.interrupts or len(successes(answers)) < sum(map(bool, orders.values())):
            self._pool.ask(dict.fromkeys(successes(answers), m.Unstage()))
        if self._pool.dead():
            raise Died
        for rank, staged in successes(answers).items():
            self._note_dropped(rank, staged.dropped)
        self._pool.job.check()
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                reason = f"{answer.kind}: {answer.message}"
                raise shipment.cannot_unpickle(self._contents(orders[rank]), reason, self._pool, rank, self._spill)
        if not all(answer.ok for answer in successes(answers).values()):
            return None
        return {
            rank: (order, packed[order][1], sum(packed[order][0].parcel.sizes)) if order else (order, set(), 0)
            for rank, order in orders.items()
        }

    def _contents(self, order: PackingList) -> list[tuple[str, Any]]:
        due = order.updates.patched | order.unnamed
        names = [name for name, value in self.needs.variables.items() if name in order.names or due & value.tokens]
        contents = [(name, self._namespace.values[name]) for name in names]
        values = {value.label: value for rank in self._ranks for value in self.needs.values(rank) if due & value.tokens}
        unnamed = [value for label, value in values.items() if label not in names]
        return contents + [(value.label, self.needs.scan.objects[root]) for value in unnamed for root in value.roots]

    def _refuse_to_undo(self, staged: Mapping[int, tuple[PackingList, set[int], int]]) -> None:
        """Once, where a rank has changed an object and let go of it, and the notebook's older one is to arrive."""
        labels = set[str]()
        for rank, (_, arrivals, _) in staged.items():
            twins = self._ledger.ranks[rank].twins
            if undone := {token for token in arrivals & twins.keys() if twins[token].edited and not twins[token].held}:
                labels |= {value.label for value in self.needs.values(rank) if undone & value.tokens}
            for token in undone:
                twins[token].edited = False
        if labels := labels - self.needs.pushed - self._only_pulled:
            self._ledger.trail.note_conflict(labels)
            self._pool.ask_all({rank: m.Unstage() for rank, (order, _, _) in staged.items() if order})
            raise TransferError(
                f"The ranks changed an object in {text.names(labels)} and then let go of it, and the notebook's "
                "copy lacks that change. The cell did not run.\nTo use the notebook's copy, run the cell again."
            )

    def _announce(self, staged: Mapping[int, tuple[PackingList, set[int], int]]) -> None:
        overwritten: dict[int, frozenset[str]] = {}
        stranded = set[str]()
        for rank, (order, arrivals, _) in staged.items():
            slots = self._ledger.ranks[rank].slots
            written = {name for name in order.names & slots.keys() if slots[name].origin in (Origin.OWN, Origin.EDITED)}
            imports = {
                name for name in written if slots[name].inert and definitions.import_path(self._namespace.values[name])
            }
            overwritten[rank] = frozenset(written - imports)
            left = {token for token in order.updates.replaced - arrivals if self._ledger.ranks[rank].twins[token].held}
            unnamed = [value for value in self.needs.values(rank) if value.label not in self.needs.variables]
            stranded |= {value.label for value in unnamed if left.intersection(value.roots)}
        for names, ranks in text.alike(overwritten).items():
            if names:
                self._pool.job.note(f"The notebook's {text.names(names)} replaced what {text.who(ranks)} had written.")
        self._note_stranded(stranded)
        order, _, size = max(staged.values(), key=lambda one: one[2])
        if size >= _WORTH_A_NOTE:
            labels = {label for label, value in self._contents(order) if not definitions.import_path(value)}
            self._pool.job.note(f"Sent {text.names(labels)} from the notebook ({text.size(size)}).")

    def _note_stranded(self, labels: set[str]) -> None:
        if labels:
            self._pool.job.note(
                f"{text.names(labels)} changed in the notebook, but cannot be updated in place. "
                "Objects that hold it on the ranks keep the old value."
            )

    def _commit(self, rank: int, order: PackingList, arrivals: set[int], _size: int) -> m.Preamble:
        ledger, nodes = self._ledger, self.needs.scan.nodes
        holdings = ledger.ranks[rank]
        for token in arrivals | order.updates.patched | order.updates.replaced:
            old = holdings.twins.get(token)
            replaced = ledger.now if token in order.updates.replaced else old.replaced if old else 0
            holdings.twins[token] = Twin(nodes[token], ledger.now, replaced, token in arrivals or token in order.held)
        for value in self.needs.values(rank) if order else ():
            self._enter_unsent(rank, value.tokens)
            for token in value.tokens:
                if token not in ledger.labels or ledger.labels[token] not in self._namespace.values:
                    ledger.labels[token] = value.label
        if order:
            self._note_deliveries(rank, order, arrivals)
        for name in order.names:
            value = self._namespace.values[name]
            inert = type(value) in ATOMS or definitions.import_path(value) is not None
            ledger.set_slot(rank, name, Slot(Origin.COPY, ledger.now, inert), self._namespace)
        hide = ledger.take_hidden(rank, self._only_pulled)
        visible = self._visible[rank] = set().union(*(value.tokens for value in self.needs.values(rank)))
        watch = tuple(
            token for token in visible if (twin := holdings.twins.get(token)) and twin.held and not twin.edited
        )
        if not (quiet := self._namespace.quiet) or quiet != holdings.quiet:
            holdings.quiet, holdings.seen = quiet, set()
        holdings.seen |= visible
        holdings.lost -= arrivals
        contested = ledger.contested(rank)
        aside = [name for name in self._unread_stores if name in contested or self._is_shadowed(rank, name)]
        imports = self.needs.imports() - ledger.imported[rank]
        extensions = tuple(pair for pair in self._namespace.imports if pair not in ledger.imported[rank])
        ledger.imported[rank] |= {*imports, *extensions}
        slots = holdings.slots.items() if order.updates.replaced else ()
        holders = tuple(name for name, slot in slots if slot.origin in (Origin.OWN, Origin.EDITED) and not slot.inert)
        opening = (bool(order), hide, ledger.take_released(rank), tuple(sorted(imports)), extensions)
        return m.Preamble(*opening, tuple(contested), tuple(aside), watch, quiet, bool(self.needs.skipped), holders)

    def _note_deliveries(self, rank: int, order: PackingList, arrivals: set[int]) -> None:
        trail = self._ledger.trail
        for name in order.names:
            trail.note_delivery(name, is_current=True)
        news = arrivals | order.updates.patched | order.updates.replaced
        for value in self.needs.values(rank):
            if not news.isdisjoint(value.tokens):
                trail.note_delivery(value.label, is_current=value is self.needs.variables.get(value.label))

    def _enter_unsent(self, rank: int, tokens: set[int]) -> None:
        """Should the notebook change one of these, what holds it must be sent again."""
        twins = self._ledger.ranks[rank].twins
        for token in tokens - twins.keys():
            twins[token] = Twin(self.needs.scan.nodes[token], self._ledger.now, held=False)

    def record(self, rank: int, writes: m.Writes, assigned: frozenset[str] | None, finished: bool = True) -> None:
        """`assigned` is None if the cell failed on the rank."""
        ledger, holdings = self._ledger, self._ledger.ranks[rank]
        self._note_stranded({ledger.labels.get(token, "a value") for token in writes.stranded})
        for value in self.needs.values(rank):
            ledger.note_contents(rank, value.label, value.tokens, whole=value.label in self.needs.variables)
        if not writes.edits.complete:
            holdings.unchecked |= holdings.seen if self.needs.skipped else self._visible[rank]
        ledger.note_edits(rank, m.Edits(writes.edits.changed, writes.edits.complete and finished))
        for name in self.needs.names.keys() & holdings.slots.keys():
            slot = holdings.slots[name]
            slot.current = self._namespace.quiet if assigned is not None else 0
            if slot.origin in (Origin.OWN, Origin.EDITED) and not slot.inert:
                ledger.stale.used.add(name)
        for name in ledger.record(rank, writes, assigned or frozenset(), self._namespace):
            if type(self._namespace.values.get(name)) not in ATOMS and not ledger.is_pulled(name):
                holdings.slots[name].shadow = self._digest(name)
