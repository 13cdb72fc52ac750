"""Puts a world back in working order after a fault, and says what that cost.

A repair cuts the process groups, asks the survivors what they have, starts new ranks in the place of the dead, has all
make the groups again, and resets the models. A world's first start takes the same road, with every rank new.

| What goes wrong in a repair                    | Raised inside   | Outcome                                        |
| ---------------------------------------------- | --------------- | ---------------------------------------------- |
| No group can be made: a node or a link is gone | `_NoGroup`      | The survivors are kept, `apart`, with no group |
| A rank raises, hangs or keeps dying            | `_BeyondRepair` | All ranks are replaced, if that loses little.  |
|                                                |                 | Otherwise they are kept, `apart`, until `undo` |
"""

import logging
import os
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

from .._base import sources, text
from .._base.errors import RankCrashed
from .._collectives.groups import Groups, merge_groups
from .._environment import network
from .._environment.hardware import Node
from .._pool.pool import Pool, successes
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import regrouping as r
from .._protocol import spill
from .._protocol.traffic import GroupSpec
from .._variables import places
from .._variables.ledger import Ledger
from . import crashes, replicas

_log = logging.getLogger(__name__)

START_TIMEOUT = 300.0
STEP_TIMEOUT = 120.0
_REJOIN_ATTEMPTS = 3  # Ranks that fail together do not die at the same instant.


AtStake = Callable[[list[int]], bool]  # whether these ranks have work that must not be given up unasked


class _BeyondRepair(Exception):
    """The ranks that are left cannot be mended."""


class _NoGroup(Exception):
    """No process group can be made for now, though the ranks that are left are well."""


class Fault(NamedTuple):
    rebuild: bool  # The process groups must be made again.
    serial: int = -1  # of the cell that failed
    out_of_memory: bool = False
    raised: frozenset[int] = frozenset()  # the ranks whose own error ended their cell


class Mended(NamedTuple):
    lines: list[str]  # These end the error's message.
    new: tuple[int, ...] = ()  # the ranks that were replaced, and have no variables yet
    why_all: str = ""  # the reason, if all ranks had to be replaced
    unverified: frozenset[int] = frozenset()  # the ranks whose GPUs have computed with the result of a cut collective
    rebuilt: bool = False  # The process groups were made again.
    damage: replicas.Damage | None = None  # of the ranks that were not replaced


class Repairer:
    def __init__(self, pool: Pool, groups: Groups, ledger: Ledger, startup: Startup) -> None:
        self._pool = pool
        self._groups = groups
        self._ledger = ledger
        self._startup = startup
        self._init_method = startup.placement.init_method
        self._epochs = count(sources.first_serial())  # Each attempt to make the groups gets a store of its own.
        self._stores: list[str] = []  # patterns for the store files of the groups in use
        self._new: set[int] = set()  # the ranks that were replaced since the last repair that succeeded
        self.apart = False  # The ranks have no working process group.
        self.is_beyond_repair = False  # They are apart because their repair failed, and replacing them would lose work.

    def start(self, groups: tuple[GroupSpec, ...] = (), names_used: int = 1) -> None:
        """Start all ranks, and make the default group and `groups`. Raises RankCrashed, or KeyboardInterrupt."""
        try:
            self._start(range(len(self._ledger.ranks)), self._pool.job.check)
            self._join(merge_groups(self._startup.default_group(), [groups]), names_used)
        except (_BeyondRepair, _NoGroup) as failure:
            raise RankCrashed(f"the ranks did not start: {failure}", next(iter(self._pool.dead()), 0)) from None

    def mend(self, fault: Fault, groups: tuple[GroupSpec, ...], names_used: int, at_stake: AtStake) -> Mended:
        """Repair the world. If its groups are made again, so are `groups`. Raises RankCrashed if no world is left."""
        dead = self._pool.dead()
        if self.apart or dead:
            fault = fault._replace(rebuild=True)
        _log.debug("A repair begins after %s. The dead ranks are %s.", fault, dead)
        try:
            mended = self._mend(fault, groups, names_used)
        except _NoGroup as obstacle:
            _log.debug("The repair leaves the ranks without a process group: %s", obstacle)
            return Mended(self._carry_on_apart(str(obstacle)))
        except _BeyondRepair as failure:
            why = f"The ranks could not be repaired: {failure}"
            survivors = [rank for rank in self._pool.alive() if rank not in self._new]
            if survivors and (self.is_beyond_repair or at_stake(survivors)):
                _log.debug("The repair has failed, and the ranks are kept as they are.")
                return Mended(self._keep_unrepaired(why, survivors))
            _log.debug("The repair has failed, so all ranks are replaced.")
            self._replace_all(groups, names_used)
            return Mended(lines=[], new=tuple(self._pool.processes), why_all=why)
        self.is_beyond_repair = False
        new = tuple(sorted(self._new))
        self._new.clear()
        _log.debug("The repair is done. New ranks: %s. Groups made again: %s.", new, mended.rebuilt)
        return mended._replace(new=new)

    def _replace_all(self, groups: tuple[GroupSpec, ...], names_used: int) -> None:
        self._pool.kill_all("to restart it", STEP_TIMEOUT)
        for rank in self._pool.processes:
            self._ledger.lose(rank)
        self._pool.job.forget_interrupts()
        self.start(groups, names_used)
        self._new.clear()
        self.is_beyond_repair = False

    def _keep_unrepaired(self, why: str, survivors: list[int]) -> list[str]:
        self.apart = True
        self.is_beyond_repair = True
        self._note_deaths()
        if len(survivors) == len(self._pool.processes):
            rescue = "Cells without collectives still run, and `%distributed save FOLDER` keeps the state."
        else:
            rescue = f"A cell with --ranks {text.spans(survivors).replace(' ', '')} can save or pull variables."
        return [
            why,
            f"Replacing them all would lose work that no snapshot holds, so the variables on {text.who(survivors)} "
            f"stay as they are, with no process group. {rescue}",
            "To replace the ranks and go back to a snapshot, run `%distributed undo`.",
        ]

    def _note_deaths(self) -> None:
        for rank in self._pool.dead(self._pool.processes):
            self._ledger.lose(rank)
            self._new.add(rank)
        self._pool.mark_down()

    def add_groups(self, groups: tuple[GroupSpec, ...]) -> None:
        """Give a healthy world the groups of a saved one."""
        try:
            self._mend(Fault(rebuild=True), groups, 1)
        except (_BeyondRepair, _NoGroup) as failure:
            self.apart = True
            raise RankCrashed(f"the saved process groups could not be made: {failure}") from None

    def reset_models(self) -> None:
        """Call this once some models have been replaced, so that all ranks' next iterations fit together."""
        try:
            replicas.reset(self._ask(self._pool.alive(), r.Inspect()), self._ask, rebuilt=True)
        except _BeyondRepair:
            _log.debug("The models could not be reset.", exc_info=True)

    def _carry_on_apart(self, obstacle: str) -> list[str]:
        """Keep the survivors although they have no group, since their variables can still be saved. Say so."""
        pool = self._pool
        self.apart = True
        lines = self._describe_losses()
        if not pool.alive() and not pool.launcher.expects_return():
            raise RankCrashed(" ".join([obstacle, *lines]))
        if pool.alive():
            some = text.spans(pool.alive()).replace(" ", "") if pool.down else "0"
            lines.append(
                f"The variables on {text.who(pool.alive())} are intact, and a cell with --ranks {some} "
                "can save or pull them, though there is no process group."
            )
        if not pool.down:
            then = "The next cell tries again."
        elif pool.launcher.expects_return():
            then = "The next cell waits for torchrun to restart its workers."
        else:
            then = "`%distributed restart` starts over."
        return [obstacle, *lines, then]

    def _describe_losses(self) -> list[str]:
        lost = {}
        for rank in self._new:
            lost[rank] = frozenset(name for name in self._ledger.lost_names(rank) if name[0] != "_")
        lines = []
        for names, ranks in text.alike(lost).items():
            if names:
                lines.append(f"{text.who(ranks).capitalize()} lost {text.names(names)}.")
        return lines

    def _mend(self, fault: Fault, more_groups: tuple[GroupSpec, ...], names_used: int) -> Mended:
        pool = self._pool
        if fault.rebuild:
            self._cut()
        inspect = r.Inspect(serial=fault.serial, cut=fault.rebuild, free_activations=fault.out_of_memory)
        inventories = self._ask(pool.alive(), inspect)
        self._kill_broken(inventories)
        warnings = self._settle_edits(pool.dead())
        rebuild = fault.rebuild or bool(pool.dead())
        if rebuild:
            known = [inventory.groups for inventory in inventories.values()]
            groups = merge_groups(self._startup.default_group(), [more_groups, *known])
            most_names_used = max([names_used, *(inventory.names_used for inventory in inventories.values())])
            self._replace_dead_and_join(groups, most_names_used)
            pool.launcher.remove_strays()
        kept = {rank: inventory for rank, inventory in inventories.items() if rank not in self._new}
        advice = replicas.reset(kept, self._ask, rebuild, fault.serial)
        self._require_all_alive()
        unverified = frozenset(rank for rank, inventory in kept.items() if inventory.cut_on_gpu)
        warnings += replicas.warn_of_garbage(kept)
        return Mended(warnings + advice, unverified=unverified, rebuilt=rebuild, damage=replicas.assess(kept))

    def _kill_broken(self, inventories: dict[int, r.Inventory]) -> None:
        """After a sticky CUDA error, only a new process can use the device."""
        broken = [rank for rank, inventory in inventories.items() if inventory.broken]
        for rank in broken:
            self._pool.kill(rank, crashes.BROKEN_DEVICE)
        self._pool.wait(lambda: self._pool.dead(broken) == broken, STEP_TIMEOUT)

    def _replace_dead_and_join(self, groups: tuple[GroupSpec, ...], names_used: int) -> None:
        pool = self._pool
        for attempt in range(1, _REJOIN_ATTEMPTS + 1):
            self._note_deaths()
            try:
                self._start(sorted(pool.down), check_interrupts=lambda: None)
                self._cut()
                self._join(groups, names_used)
                return
            except _BeyondRepair:
                if attempt == _REJOIN_ATTEMPTS or not pool.dead():
                    raise
                _log.debug("Ranks %s died during attempt %s to make the groups.", pool.dead(), attempt)

    def _settle_edits(self, dead: list[int]) -> list[str]:
        """Work out which of the notebook's objects the dead ranks had changed in place. Return a warning, if any.

        A rank checks for such changes while it is idle, and the dead may not have got to all. An object that they left
        unchecked counts as changed if the survivors changed it.
        """
        unchecked = frozenset[int]().union(*(self._ledger.ranks[rank].unchecked for rank in dead))
        if unchecked:
            for answer in self._ask(self._pool.alive(), m.Compare(unchecked)).values():
                for rank in dead:
                    self._ledger.note_edits(rank, m.Edits(answer.changed, complete=False))
        names = set[str]().union(*map(self._ledger.in_doubt, dead))
        if not names:
            return []
        labels = text.names(set(map(places.label, names)))
        return [f"The notebook will send {labels} again, without any edit that only {text.who(dead)} made."]

    def _cut(self) -> None:
        self._pool.consult_all(self._groups.cut(), 5)

    def _require_all_alive(self) -> None:
        if self._pool.dead():
            raise _BeyondRepair(self._first_death())

    def _start(self, ranks: Iterable[int], check_interrupts: Callable[[], None]) -> None:
        """Launch these ranks, and wait until they have connected."""
        pool = self._pool
        ranks = list(ranks)
        if not ranks:
            return
        absent = pool.launcher.absent()
        if absent:
            raise _NoGroup(f"There is no node for {text.who(absent)}.")
        self._startup.launch(ranks)

        def late() -> list[int]:
            check_interrupts()
            if pool.dead(ranks):
                raise _BeyondRepair(self._first_death())
            return [rank for rank in ranks if not pool.processes[rank].ready]

        if not pool.wait(lambda: not late(), START_TIMEOUT):
            raise _BeyondRepair(f"{text.who(late())} did not answer within {START_TIMEOUT:.0f} s.")

    def _join(self, groups: tuple[GroupSpec, ...], names_used: int) -> None:
        """Have all ranks leave their groups, and make these in a new store."""
        pool = self._pool
        folder = pool.launcher.folder
        epoch = next(self._epochs)
        if self._init_method == "file":
            obstacle = spill.lack_of_room("the process group's store", folder)
            if obstacle:
                raise _NoGroup(f"nbdist {obstacle}")
            rendezvous = os.path.join(folder, f"store-{epoch}")
        else:
            rendezvous = self._host_store()
        self._groups.forget_listeners()
        self._require_all_alive()
        join = r.Join(init_method=self._init_method, rendezvous=rendezvous, groups=groups, names_used=names_used)
        answers = self._ask(pool.processes, join)
        self._require_all_alive()
        for rank, joined in answers.items():
            self._groups.note_traffic(rank, joined.traffic)
            pool.job.note(*joined.notes)
        self.apart = False
        while self._stores:
            spill.remove_all([folder], self._stores.pop())
        self._stores += [f"store-{epoch}", f"store-{epoch}.*"]

    def _host_store(self) -> str:
        """Have rank 0 serve a TCP store, and return its address.

        The links between all nodes are tried first. A rank that cannot reach the store, or another rank, would wait
        for minutes and then have to be killed.
        """
        nodes = self._pool.launcher.nodes()
        host = nodes[0].address if len(nodes) > 1 else network.LOOPBACK
        port = self._open_port(0, r.HostStore(host))
        for index, node in enumerate(nodes[:-1]):
            if index == 0:
                open_port = port
            else:
                open_port = self._open_port(node.ranks[0], r.Listen(node.address))
            self._check_links(node, open_port, nodes[index + 1 :])
        return f"{host}:{port}"

    def _open_port(self, rank: int, request: r.HostStore | r.Listen) -> int:
        port = self._ask([rank], request).get(rank)
        if port is None:
            raise _BeyondRepair(self._first_death())
        return port

    def _check_links(self, target: Node, port: int, others: list[Node]) -> None:
        answers = self._ask([node.ranks[0] for node in others], r.TryConnect(target.address, port))
        cut_off = [node for node in others if answers.get(node.ranks[0]) is False]
        if cut_off:
            hosts = " and ".join(f"{node.host} ({text.who(node.ranks)})" for node in cut_off)
            raise _NoGroup(
                f"The link from {hosts} to {target.host} at {target.address} is down, or a firewall blocks it."
            )

    def _ask(self, ranks: Iterable[int], request: m.Request[m.R]) -> dict[int, m.R]:
        """Ask for a step that must not hang, even if it is a collective and a rank fails in it."""
        pool = self._pool
        requests = dict.fromkeys(ranks, request)
        deadline = time.monotonic() + STEP_TIMEOUT + len(requests)

        def tick(late: list[int], others_failed: bool) -> None:
            nonlocal deadline
            if others_failed and isinstance(request, r.Join):  # The late ones wait for a member that will not come.
                deadline = min(deadline, time.monotonic() + 5)
                for rank in late:
                    pool.tell(rank, self._groups.cut())
            if time.monotonic() > deadline:
                for rank in late:
                    pool.kill(rank, "because it was stuck in the repair")

        answers = pool.ask(requests, tick)
        failures = {rank: answer for rank, answer in answers.items() if isinstance(answer, m.Failure)}
        if not failures:
            return successes(answers)
        if any(not pool.processes[rank].killed for rank in pool.dead()):  # The errors follow from that death.
            raise _BeyondRepair(self._first_death())
        first = min(failures, key=lambda rank: failures[rank].time)
        raise _BeyondRepair(
            f"rank {first} raised {failures[first].kind}: {text.shorten(failures[first].message, 2000)}"
        )

    def _first_death(self) -> str:
        rank = min(self._pool.dead(), key=lambda rank: self._pool.processes[rank].died or 0)
        process = self._pool.processes[rank]
        return "\n".join([f"{crashes.headline(rank, process)}.", *crashes.last_output(process, 30)])
