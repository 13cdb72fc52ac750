"""The objects that last as long as a rank, and how they are joined to each other."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import zmq

import nbdist

from .._advice.rank_observer import Observer
from .._collectives.rank_process_groups import RankGroups
from .._environment.rank_device import Device
from .._environment.rank_process_state import StateFollower
from .._faults.rank_replicas import Replicas
from .._protocol import messages as m
from .._protocol import pauses
from .._protocol import snapshots as s
from .._protocol.channel import Caller, Link, Peer
from .._protocol.output import Writer
from .._resuming.rank_loops import Loops
from .._resuming.rank_pausing import Pausing
from .._snapshots.rank_process import Process
from .._snapshots.rank_snapshots import Snapshots
from .._variables.rank_parallel import ParallelModels
from .._variables.rank_variables import Variables
from .interrupts import Interrupts
from .pauses import Pauses
from .reserves import Descriptors
from .shell import RankShell


class RankParts:
    """Making these patches nothing. That is left to `patching`."""

    def __init__(self, boot: m.Boot, device: Device, writer: Writer) -> None:
        self.boot = boot
        self.device = device
        self.writer = writer
        self.shell = RankShell.create()
        self.follower = StateFollower(boot.state, fixed=boot.environ.keys())
        self.shell.preload(
            rank=boot.rank,
            local_rank=int(os.environ["LOCAL_RANK"]),
            world_size=boot.world_size,
            device=device.torch,
            torch=torch,
            dist=dist,
            nbdist=nbdist,
        )
        namespace = self.shell.user_ns

        self._context: zmq.Context[Any] = zmq.Context()
        self.link = self.connect(m.MAIN)
        self.caller = Caller(self.link)

        self.replicas = Replicas(namespace, device)
        self.interrupts = Interrupts(self.replicas.steps)
        self.groups = RankGroups(boot, timeout=lambda: self.follower.timeout)
        self.variables = Variables(namespace, boot.device, self.follower.note)
        self.spare_descriptors = Descriptors(boot.world_size)
        self.models = ParallelModels(namespace, self.replicas.families.ddp_models)
        self.process = Process(namespace, device.torch, self.follower.own)
        self.snapshots = Snapshots(
            namespace, self.variables, self.groups, self.replicas.families, self.process, boot.spill.folder
        )
        self.observer = Observer(
            namespace, self.replicas, self.groups.counter, device.torch, partial(self.link.send, 0)
        )
        self.pauses = Pauses(self.caller, self.groups, self.replicas.steps)
        self.loops = Loops(namespace, self.replicas.steps, device.torch, self.pauses.counts)
        serving = partial(self.snapshots.serving, writer)
        self.pausing = Pausing(namespace, self.loops, self.replicas, self.groups, self.caller, serving)

        self.shell.after_reloads = self.variables.patches.follow_reloads
        self.snapshots.announce = partial(self.link.send, 0)
        # Any thread may make a group, at any time, so that news has a socket of its own.
        self.groups.announce = self.connect("news").send
        # The user's code reaches the rank through these two.
        s.mark = partial(self.snapshots.mark, self.caller, writer)
        pauses.reach = self.pauses.reach

    def connect(self, role: str) -> Link:
        return Link(self._context, self.boot.address, Peer(self.boot.rank, self.boot.life, role))
