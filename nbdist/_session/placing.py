"""Finds out where a world with these options would run, and refuses those that cannot be met."""

import importlib.util
import os

from .._base import text
from .._base.errors import BadOption
from .._environment import gpu_isolation, numa, placement
from .._environment.option_checks import whole_number
from .._environment.options import MAX_RANKS, Options
from .._launch import warm_supervisors


def place(options: Options) -> placement.Placement:
    if options.launcher != "local":
        return _ask_of_cluster(options)
    where = placement.place(options, warm_supervisors.get(options.env).ready(), placement.visible_gpus(os.environ))
    if where.numa is not None:
        numa.library()
        if where.numa != "auto" and where.numa not in numa.nodes():
            raise BadOption(
                f"NUMA node {where.numa} has no CPU that may be used; these have: {text.spans(numa.nodes())}"
            )
    check_fit(options, where)
    return where


def _ask_of_cluster(options: Options) -> placement.Placement:
    if options.launcher == "ray" and importlib.util.find_spec("ray") is None:
        raise BadOption("the ray launcher needs Ray: install it, or nbdist's ray extra")
    size = options.n
    if size is None:  # as if each node were like this machine
        gpus = (
            0 if options.device == "cpu" else len(options.gpus or ()) or warm_supervisors.get(options.env).ready().gpus
        )
        size = whole_number("the number of ranks", (gpus or 2) * (options.nodes or 1), 1, MAX_RANKS)
    check_fit(options, where := placement.ask_of_cluster(options, size))
    return where


def check_fit(options: Options, where: placement.Placement) -> None:
    """Of the options that adjust a world."""
    placement.check_launcher(options, where.size)
    if options.isolation != "off":
        if where.device != "cuda":
            raise BadOption("isolation watches GPUs, and these ranks use none")
        gpu_isolation.lister()
