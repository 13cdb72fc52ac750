"""Keeps a rank out of NCCL's connecting until its peers are known to be coming.

NCCL connects ranks inside the first call that needs the link, and blocks the host there until the other side calls too.
No signal ends that wait, and an abort during it is unsafe. So the ranks first meet in the group's store, where the
notebook can see them wait, and where an interrupt or a cut frees them.

The links for collectives are all made with the group. That leaves those from one rank to another, which would take too
much GPU memory if they were made for every pair in advance.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._compat import rank_dispatch, rank_groups
from .._protocol.traffic import Lane, Wait
from . import rank_nccl
from .rank_counter import CollectiveCounter

_BY_PAIRS = ("send", "recv", "gather", "scatter", "all_to_all")  # NCCL makes the last three of sends and receives.
_POLL_PERIOD = 0.005  # seconds


class Connector:
    """Each meeting is the only operation on a lane of its own, so `deadlocks` judges it as it does any collective."""

    def __init__(self, rank: int, counter: CollectiveCounter) -> None:
        self._rank = rank
        self._counter = counter
        self._met: set[Lane] = set()

    def guard_first_uses(self) -> None:
        rank_dispatch.add_if_possible(self._meet_and_issue, _BY_PAIRS)
        issue_batch = dist.batch_isend_irecv

        def batch_isend_irecv(p2p_op_list: Any) -> Any:
            self._meet_for_batch(p2p_op_list)
            return issue_batch(p2p_op_list)

        rank_groups.replace_function(issue_batch, batch_isend_irecv)

    def connect(self, group: Any, creation: Lane) -> None:
        """Connect a new group now, if it has NCCL."""
        backend = rank_groups.backends(group).get("nccl")
        if backend is not None:
            # A repair makes each group again under its old name.
            self._met = {lane for lane in self._met if lane.group != creation.group}
            self._meet(group, {creation: "new_group"})
            backend.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))

    def _meet_and_issue(self, operation: rank_dispatch.Operation, issue: Callable[[Any], Any]) -> Any:
        group = operation.group
        given = operation.arguments
        if self._needs_meeting(group, operation.tensors):
            if operation.name == "send":
                self._meet(group, {self._link(group, group.rank(), given["dst"]): "send"})
            elif operation.name != "recv":
                self._meet(group, {self._pattern(group, operation.name, given.get("root_rank")): operation.name})
            elif "src" in given:  # NCCL itself refuses a receive from any rank.
                self._meet(group, {self._link(group, given["src"], group.rank()): "recv"})
        return issue(operation)

    def _meet_for_batch(self, transfers: list[Any]) -> None:
        """NCCL connects a batch's links all at once. One by one, a ring of ranks that each send first would be stuck.

        This must come before the batch begins, since an error inside it would leave NCCL's batch open for good.
        """
        if not transfers or not self._needs_meeting(transfers[0].group, [transfers[0].tensor]):
            return
        group = transfers[0].group
        links = {}
        for transfer in transfers:
            if transfer.op is dist.isend:
                links[self._link(group, group.rank(), transfer.group_peer)] = "send"
            else:
                links[self._link(group, transfer.group_peer, group.rank())] = "recv"
        self._meet(group, links)

    def _needs_meeting(self, group: Any, tensors: list[Any]) -> bool:
        if group.group_name not in self._counter.members or rank_groups.is_batching(group):
            return False
        return bool(tensors) and rank_nccl.carries(group, tensors[0])

    def _link(self, group: Any, source: int, target: int) -> Lane:
        """Return the lane for the link between two ranks, which are counted within the group."""
        members = self._counter.members[group.group_name]
        ends = sorted({members[source], members[target]})
        return Lane(group.group_name, tuple(ends), f"link {source} to {target}")

    def _pattern(self, group: Any, name: str, root: int | None) -> Lane:
        """Return the lane for all the links that this collective needs."""
        return Lane(group.group_name, self._counter.members[group.group_name], f"links for {name} at {root}")

    def _meet(self, group: Any, names: dict[Lane, str]) -> None:
        """Wait until all members of these lanes have come. Each lane has the name of the operation that needs it."""
        lanes = [lane for lane in names if lane not in self._met]
        store = rank_groups.store_of(group)
        severed = self._counter.severed
        for lane in lanes:
            self._counter.note_arrival(lane)
            store.set(_key(lane, self._rank), "")
        for lane in lanes:
            with self._counter.waiting_in(Wait(names[lane], lane, 1)):
                while not store.check([_key(lane, member) for member in lane.members]):
                    if severed.wait(_POLL_PERIOD):
                        raise RuntimeError(f"not all ranks came to this {names[lane]} (Connection closed by peer)")
            self._met.add(lane)


def _key(lane: Lane, rank: int) -> str:
    return f"nbdist/{lane.kind}/{rank}"
