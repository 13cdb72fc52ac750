"""Puts a world back in working order after a fault, and says what that cost."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from .._base import text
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
from .._variables.ledger import Ledger
from . import crashes, replicas

START_TIMEOUT = 300.0
STEP_TIMEOUT = 120.0


class _Failed(Exception):
    """The ranks that are left cannot be mended."""


class _Apart(Exception):
    """No process group can be made for now, though the ranks that are left are well."""


class Fault(NamedTuple):
    rebuild: bool  # the process groups
    serial: int = -1  # of the cell that failed
    out_of_memory: bool = False
    raised: frozenset[int] = frozenset()  # the ranks whose own error ended their cell


class Mended(NamedTuple):
    lines: list[str]  # that end the error's message
    new: tuple[int, ...] = ()  # the ranks that were replaced, and have no variables yet
    why_all: str = ""  # if all had to be
    unverified: frozenset[int] = frozenset()  # their GPUs have computed with the result of a cut collective
    rebuilt: bool = False  # the process groups
    damage: replicas.Damage | None = None  # of the ranks that were not replaced


class Repairer:
    def __init__(self, pool: Pool, groups: Groups, ledger: Ledger, startup: Startup) -> None:
        self._pool, self._groups, self._ledger, self._startup = pool, groups, ledger, startup
        self._init_method, self._epochs = startup.placement.init_method, count()
        self._stores: list[str] = []  # the files of the groups in use
        self._new: set[int] = set()
        self.apart = False  # the ranks have no working process group

    def start(self, groups: tuple[GroupSpec, ...] = (), names_used: int = 1) -> None:
        """Raises RankCrashed, or KeyboardInterrupt."""
        try:
            self._start(range(len(self._ledger.ranks)), self._pool.job.check)
            self._join(merge_groups(self._startup.default_group(), [groups]), names_used)
        except (_Failed, _Apart) as failure:
            raise RankCrashed(f"the ranks did not start: {failure}", next(iter(self._pool.dead()), 0)) from None

    def mend(self, fault: Fault, groups: tuple[GroupSpec, ...] = (), names_used: int = 1) -> Mended:
        """`groups` are made too, if any are. Raises RankCrashed if no world is left."""
        rebuild = fault.rebuild or self.apart
        try:
            mended = self._mend(fault._replace(rebuild=rebuild or bool(self._pool.dead())), groups, names_used)
        except _Apart as obstacle:
            return Mended(self._carry_on(str(obstacle)))
        except _Failed as failure:
            self._pool.kill_all("to restart it", STEP_TIMEOUT)
            for rank in self._pool.processes:
                self._ledger.lose(rank)
            self._pool.job.forget_interrupts()
            self.start(groups, names_used)
            self._new.clear()
            return Mended([], tuple(self._pool.processes), f"The ranks could not be repaired: {failure}")
        new, self._new = tuple(sorted(self._new)), set()
        return mended._replace(new=new)

    def add_groups(self, groups: tuple[GroupSpec, ...]) -> None:
        """To a world that is well."""
        try:
            self._mend(Fault(rebuild=True), groups, 1)
        except (_Failed, _Apart) as failure:
            self.apart = True
            raise RankCrashed(f"the saved process groups could not be made: {failure}") from None

    def reset_models(self) -> None:
        """Once some are new, so that all ranks' next iterations fit together."""
        with suppress(_Failed):
            replicas.reset(self._ask(self._pool.alive(), r.Inspect()), self._ask, rebuilt=True)

    def _carry_on(self, obstacle: str) -> list[str]:
        pool, self.apart = self._pool, True
        lost = {rank: frozenset(name for name in self._ledger.lost_names(rank) if name[0] != "_") for rank in self._new}
        lines = [
            f"{text.who(ranks).capitalize()} lost {text.names(names)}."
            for names, ranks in text.alike(lost).items()
            if names
        ]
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

    def _mend(self, fault: Fault, more_groups: tuple[GroupSpec, ...], names_used: int) -> Mended:
        pool = self._pool
        if fault.rebuild:
            self._cut()
        inventories = self._ask(pool.alive(), r.Inspect(fault.serial, fault.rebuild, fault.out_of_memory))
        for rank in (broken := [rank for rank, one in inventories.items() if one.broken]):
            pool.kill(rank, crashes.BROKEN_DEVICE)
        pool.wait(lambda: pool.dead(broken) == broken, STEP_TIMEOUT)
        doubts = self._settle_edits(pool.dead())
        if rebuild := fault.rebuild or bool(pool.dead()):
            known = [one.groups for one in inventories.values()]
            groups = merge_groups(self._startup.default_group(), [more_groups, *known])
            for attempts_left in (2, 1, 0):  # ranks that fail together do not die at the same instant
                for rank in pool.dead(pool.processes):
                    self._ledger.lose(rank)
                    self._new.add(rank)
                try:
                    pool.mark_down()
                    self._start(sorted(pool.down), lambda: None)
                    self._cut()
                    self._join(groups, max([names_used, *(one.names_used for one in inventories.values())]))
                    break
                except _Failed:
                    if not attempts_left or not pool.dead():
                        raise
            pool.launcher.remove_strays()
        kept = {rank: one for rank, one in inventories.items() if rank not in self._new}
        advice = replicas.reset(kept, self._ask, rebuild, fault.serial)
        self._require_all_alive()
        if unverified := frozenset(rank for rank, one in kept.items() if one.cut_on_gpu):
            doubts.append(
                f"On {text.who(unverified)}, the GPU went on from the cut collective, so whatever the cell computed "
                "there after it is garbage."
            )
        return Mended(doubts + advice, unverified=unverified, rebuilt=rebuild, damage=replicas.assess(kept))

    def _settle_edits(self, dead: list[int]) -> list[str]:
        """What the dead had no time to check counts as changed if the survivors changed it."""
        unchecked = frozenset[int]().union(*(self._ledger.ranks[rank].unchecked for rank in dead))
        for answer in self._ask(self._pool.alive(), m.Compare(unchecked)).values() if unchecked else ():
            for rank in dead:
                self._ledger.note_edits(rank, m.Edits(answer.changed, complete=False))
        if names := set[str]().union(*map(self._ledger.in_doubt, dead)):
            return [
                f"The notebook will send {text.names(names)} again, without any edit that only {text.who(dead)} made."
            ]
        return []

    def _cut(self) -> None:
        self._pool.consult_all(self._groups.cut(), 5)

    def _require_all_alive(self) -> None:
        if self._pool.dead():
            raise _Failed(self._first_death())

    def _start(self, ranks: Iterable[int], check: Callable[[], None]) -> None:
        pool = self._pool
        if not (ranks := list(ranks)):
            return
        if absent := pool.launcher.absent():
            raise _Apart(f"There is no node for {text.who(absent)}.")
        self._startup.launch(ranks)

        def late() -> list[int]:
            check()
            if pool.dead(ranks):
                raise _Failed(self._first_death())
            return [rank for rank in ranks if not pool.processes[rank].ready]

        if not pool.wait(lambda: not late(), START_TIMEOUT):
            raise _Failed(f"{text.who(late())} did not answer within {START_TIMEOUT:.0f} s.")

    def _join(self, groups: tuple[GroupSpec, ...], names_used: int) -> None:
        pool, folder, epoch = self._pool, self._pool.launcher.folder, next(self._epochs)
        if self._init_method == "file" and (obstacle := spill.lack_of_room("the process group's store", folder)):
            raise _Apart(f"nbdist {obstacle}")
        rendezvous = os.path.join(folder, f"store-{epoch}") if self._init_method == "file" else self._host_store()
        self._groups.forget_listeners()
        self._require_all_alive()
        answers = self._ask(pool.processes, r.Join(self._init_method, rendezvous, groups, names_used))
        self._require_all_alive()
        for rank, joined in answers.items():
            self._groups.note_traffic(rank, joined.traffic)
            pool.job.note(*joined.notes)
        self.apart = False
        while self._stores:
            spill.remove_all([folder], self._stores.pop())
        self._stores += [f"store-{epoch}", f"store-{epoch}.*"]

    def _host_store(self) -> str:
        """A rank that cannot reach the store, or another rank, would wait for minutes and then have to be killed."""
        nodes = self._pool.launcher.nodes()
        host = nodes[0].address if len(nodes) > 1 else network.LOOPBACK
        port = self._open_port(0, r.HostStore(host))
        for index, node in enumerate(nodes[:-1]):
            own = self._open_port(node.ranks[0], r.Listen(node.address)) if index else port
            self._check_links(node, own, nodes[index + 1 :])
        return f"{host}:{port}"

    def _open_port(self, rank: int, request: r.HostStore | r.Listen) -> int:
        if (port := self._ask([rank], request).get(rank)) is None:
            raise _Failed(self._first_death())
        return port

    def _check_links(self, target: Node, port: int, others: list[Node]) -> None:
        answers = self._ask([node.ranks[0] for node in others], r.TryConnect(target.address, port))
        if cut_off := [node for node in others if answers.get(node.ranks[0]) is False]:
            hosts = " and ".join(f"{node.host} ({text.who(node.ranks)})" for node in cut_off)
            raise _Apart(
                f"The link from {hosts} to {target.host} at {target.address} is down, or a firewall blocks it."
            )

    def _ask(self, ranks: Iterable[int], request: m.Request[m.R]) -> dict[int, m.R]:
        """Ask for a step that must not hang, even if it is a collective and a rank fails in it."""
        pool, requests = self._pool, dict.fromkeys(ranks, request)
        deadline = time.monotonic() + STEP_TIMEOUT + len(requests)

        def tick(late: list[int], others_failed: bool) -> None:
            nonlocal deadline
            if others_failed and isinstance(request, r.Join):
                deadline = min(deadline, time.monotonic() + 5)
                for rank in late:
                    pool.tell(rank, self._groups.cut())
            for rank in late if time.monotonic() > deadline else ():
                pool.kill(rank, "because it was stuck in the repair")

        answers = pool.ask(requests, tick)
        failures = {rank: answer for rank, answer in answers.items() if isinstance(answer, m.Failure)}
        if failures:
            rank = min(failures, key=lambda rank: failures[rank].time)
            own = f"rank {rank} raised {failures[rank].kind}: {text.shorten(failures[rank].message, 2000)}"
            raise _Failed(self._first_death() if any(not pool.processes[one].killed for one in pool.dead()) else own)
        return successes(answers)

    def _first_death(self) -> str:
        rank = min(self._pool.dead(), key=lambda rank: self._pool.processes[rank].died or 0)
        process = self._pool.processes[rank]
        return "\n".join([f"{crashes.headline(rank, process)}.", *crashes.last_output(process, 30)])
