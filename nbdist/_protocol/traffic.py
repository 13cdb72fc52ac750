"""What a rank reports about its collectives and its whereabouts. Ranks are global unless a name says otherwise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .._base.stacks import Stack


class Lane(NamedTuple):
    """A sequence of operations that all members must issue in the same order.

    A group has one for each backend, one for its own creation, and one for monitored barriers.
    """

    group: str
    members: tuple[int, ...]
    kind: str


class Call(NamedTuple):
    """A collective. Members must agree on `name`, and on each detail that both sides know."""

    name: str
    details: tuple[tuple[str, str], ...] = ()
    stack: Stack = ()

    def differs_from(self, other: Call) -> bool:
        theirs = dict(other.details)
        return self.name != other.name or any(theirs.get(key, value) != value for key, value in self.details)

    def __str__(self) -> str:
        if not self.details:
            return self.name
        details = ", ".join(f"{key}={value}" for key, value in self.details)
        return f"{self.name}({details})"


class Mismatch(NamedTuple):
    """Operations that should be one and the same. None stands for a rank that issued none."""

    calls: Mapping[int, Call | None]
    ran: bool = True  # It is false if `--check` refused them.

    @property
    def calls_made(self) -> dict[int, Call]:
        return {rank: call for rank, call in self.calls.items() if call is not None}


class Route(NamedTuple):
    """The sends from one rank to another under one tag. The n-th of them pairs with the n-th receive."""

    group: str
    members: tuple[int, ...]
    source: int | None  # None receives from any member
    target: int
    tag: int


class Wait(NamedTuple):
    """The `ordinal`-th operation, counting from 1, on a lane or a route."""

    name: str
    on: Lane | Route
    ordinal: int
    on_gpu: bool = False  # NCCL's, which holds up the device and not the caller
    stack: Stack = ()  # where one on the GPU was issued, if the probe asked for traces


@dataclass(frozen=True)
class Traffic:
    """How many operations a rank has issued on each lane and route."""

    issued: dict[Lane, int] = field(default_factory=dict)
    recent: dict[Lane, dict[int, Call]] = field(default_factory=dict)  # the latest collectives, by ordinal
    sent: dict[Route, int] = field(default_factory=dict)  # since the tally began
    received: dict[Route, int] = field(default_factory=dict)
    names_used: int = 0  # torch's count of the groups made so far, by which it names the next
    tally: int = 0  # Sends and receives are counted from zero again whenever all are matched. This numbers the counts.
    threads: tuple[Wait | None, ...] = ()  # what the user's other threads wait for; None is one that may yet act
    background: bool = False  # another thread uses torch.distributed, so counts may still move


@dataclass(frozen=True)
class Activity:
    """A rank's answer to a probe: what its main thread is doing at this moment."""

    request: int  # the last one that the main thread took up
    stack: Stack
    traffic: Traffic
    pending: tuple[Wait, ...]  # unfinished operations; a blocked rank waits for at least one of them
    blocked: bool  # known to be waiting
    in_torch: bool  # inside torch's native code, which may be waiting or computing
    parked: bool  # waiting for another thread, with no timeout
    thread_failed: bool  # in this cell, another thread's operation has raised
    cpu: float  # seconds used so far, without our own threads
    clock: float
    memory: int = 0
    deferring: bool = False  # an interrupt waits for the end of an optimizer's step
    received: int = 0  # bytes over TCP, counted only on a cluster


class GroupSpec(NamedTuple):
    name: str
    members: tuple[int, ...]
    backend: str
    timeout: float | None


class Replica(NamedTuple):
    """One rank's view of a DDP model."""

    key: object  # the same on every rank
    mid_backward: bool
    syncs_buffers: bool  # in its next forward pass
