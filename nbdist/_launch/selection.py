"""Where a world's ranks come from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .._environment import process_state
from .._environment.options import Effect, Options
from .._environment.placement import Placement
from .launcher import Launcher, Wakeup, readable
from .local import LocalLauncher

if TYPE_CHECKING:
    from .cluster.launcher import Cluster


class LauncherSource:
    """Makes a launcher for each set of ranks. A cluster is kept, so that a restart does not cost the allocation."""

    def __init__(self, where: Placement) -> None:
        self._where = where
        self._cluster: Cluster | None = None
        self._opened_with: object = None

    def launcher(self, options: Options, check: Callable[[], None]) -> Launcher:
        if self._where.launcher == "local":
            return LocalLauncher(options.env, self._where.size, check)
        start_options = options.those_that(Effect.AT_START)
        if self._cluster is not None and (self._opened_with != start_options or not self._cluster.expects_return()):
            self.close()
        if self._cluster is None:
            self._cluster = _open(self._where, options)
            self._opened_with = start_options
        self._cluster.prepare(process_state.changed_environment() | options.env)
        return self._cluster

    def describe(self) -> str:
        """Return what the provider says of the nodes. Any thread may call this."""
        cluster = self._cluster  # It is read once, since the world's thread may close it meanwhile.
        return cluster.provider.describe() if cluster else ""

    def wait(self, wakeup: Wakeup) -> None:
        """Wait until `wakeup` rings, or less long. Workers can join meanwhile."""
        if self._cluster is None:
            readable([wakeup.descriptor], None)
        else:
            self._cluster.poll(None, [wakeup.descriptor])
        wakeup.clear()

    def close(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster is not None:
            cluster.dismiss()


def _open(where: Placement, options: Options) -> Cluster:
    from . import on_ray, slurm, ssh, torchrun

    if where.launcher == "slurm":
        return slurm.allocate(where, options)
    if where.hosts:
        return ssh.connect(where.size, where.hosts, options.python)
    if where.launcher == "ray":
        return on_ray.reserve(where.size, where.nodes, options.threads or 1, _wants_gpus(options), options.host)
    if options.join_file is None:
        return torchrun.run_here(where.size, options.elastic)
    return torchrun.invite(where.size, where.nodes or 1, options.join_file, options.host, options.elastic)


def _wants_gpus(options: Options) -> bool | None:
    """Return None if the options leave it open."""
    if options.backend == "nccl":
        return True
    if options.device is None:
        return None
    return options.device == "cuda"
