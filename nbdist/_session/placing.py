"""Finds out where a world with these options would run, and refuses those that cannot be met."""

import importlib.util
import os
from dataclasses import replace

from .._base import text
from .._base.errors import BadOption
from .._environment import gpu_isolation, numa, placement
from .._environment.option_checks import whole_number
from .._environment.options import MAX_RANKS, Options
from .._launch import warm_supervisors


def place(options: Options) -> placement.Placement:
    return replace(_place(options), name=options.name)


def _place(options: Options) -> placement.Placement:
    if options.launcher != "local":
        return _ask_of_cluster(options)
    hardware = warm_supervisors.get(options.env).ready()
    where = placement.place(options, hardware, placement.visible_gpus(os.environ))
    if where.numa is not None:
        numa.library()  # raises if it is missing
        if where.numa != "auto" and where.numa not in numa.nodes():
            raise BadOption(
                f"NUMA node {where.numa} has no CPU that may be used; these have: {text.spans(numa.nodes())}"
            )
    check_fit(options, where)
    return where


def _ask_of_cluster(options: Options) -> placement.Placement:
    if options.launcher == "ray" and importlib.util.find_spec("ray") is None:
        raise BadOption("the ray launcher needs Ray: install it, or nbdist's ray extra")
    placement.check_launcher(options, options.n or 0)
    size = options.n
    nodes = len(options.hosts) if options.hosts else options.nodes
    if options.launcher == "slurm":
        from .._launch import slurm

        size, nodes = slurm.shape(options)
    if not size:
        ranks_on_a_node = _gpus_on_a_node(options) or 2
        node_count = nodes or 1
        size = ranks_on_a_node * node_count
    where = placement.ask_of_cluster(options, whole_number("the number of ranks", size, 1, MAX_RANKS), nodes)
    check_fit(replace(options, nodes=nodes), where)
    return where


def _gpus_on_a_node(options: Options) -> int:
    from .._launch import ssh

    if options.device == "cpu" or options.gpus or options.launcher == "slurm":
        return len(options.gpus or ())
    if options.hosts:
        return ssh.count_gpus(options.hosts[0], options.python)
    return warm_supervisors.get(options.env).ready().gpus  # as if each node were like this machine


def check_fit(options: Options, where: placement.Placement) -> None:
    """Raise BadOption if the options do not fit a world in this place, which may be running already."""
    placement.check_launcher(options, where.size)
    if options.isolation != "off":
        if where.device != "cuda":
            raise BadOption("isolation watches GPUs, and these ranks use none")
        gpu_isolation.lister()  # raises if the GPUs' processes cannot be listed
