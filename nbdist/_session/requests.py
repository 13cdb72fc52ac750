"""Checks what the caller asks for, before anything starts."""

from __future__ import annotations

import importlib.util
import keyword
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._base import text
from .._base.errors import BadOption
from .._environment import gpu_isolation, numa, placement
from .._environment.options import MAX_RANKS, Options, whole_number
from .._launch import warm_supervisors
from .._pool.job import Code, Function
from .._serialize import global_names
from .._variables.ledger import RANK_NAMES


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


def function(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Function:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}; for one argument, write args=(x,)")
    return Function(fn, tuple(args), dict(kwargs or {}))


def code(source: str, label: str, *, display: bool, skipped: int = 0) -> Code:
    """Raises SyntaxError. `skipped` lines of the cell come before `source`."""
    source = source.replace("\r\n", "\n")
    try:
        python = global_names.to_python("\n" * skipped + source)
        return Code(python, label, global_names.of_cell(python), display)
    except SyntaxError as error:
        lines = ("\n" * skipped + source).split("\n")
        error.filename, error.text = label, error.text or lines[min(error.lineno or 1, len(lines)) - 1]
        raise error.with_traceback(None) from None


def check_names(names: Iterable[str], *, sending: bool) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise BadOption(f"{name!r} is not a variable name")
        if sending and name in RANK_NAMES:
            raise BadOption(f"`{name}` is each rank's own, and cannot be sent")
