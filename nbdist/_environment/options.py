"""The options of a world, checked."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from .._base import text
from .._base.errors import BadOption
from . import process_state

MAX_RANKS = 256
SHAPING = ("n", "device", "gpus", "backend", "numa", "init_method", "launcher", "nodes")


@dataclass(frozen=True)
class Options:
    """None leaves the choice to `placement`."""

    n: int | None = None
    device: str | None = None
    gpus: tuple[int | str, ...] | None = None
    backend: str | None = None
    numa: int | str = "off"
    init_method: str | None = None
    launcher: str = "local"
    nodes: int | None = None
    threads: int | None = None
    isolation: str = "off"
    collective_timeout: float = 1800
    spill_threshold: int = 1_000_000
    env: dict[str, str] = field(default_factory=dict)
    join_file: str | None = None
    host: str | None = None
    elastic: dict[str, str] = field(default_factory=dict)

    def updated(self, given: Mapping[str, Any]) -> Options:
        """These options, with those that are given and not None in their place."""
        known = [one.name for one in fields(self)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            raise BadOption(f"unknown option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        changes = {name: _CHECKS[name](value) for name, value in given.items() if value is not None}
        if not changes:
            return self
        if changes.get("device", self.device) != self.device:  # what suited the old device may not suit this one
            changes = {"gpus": None, "backend": None, "isolation": "off"} | changes
        elastic = self.elastic
        if changes.get("launcher", self.launcher) != self.launcher:
            changes = dict.fromkeys(("nodes", "join_file", "host", "init_method")) | {"isolation": "off"} | changes
            elastic = {}
        merged = {"env": self.env | changes.get("env", {}), "elastic": elastic | changes.get("elastic", {})}
        return replace(self, **changes | merged)

    def terms(self) -> tuple[object, ...]:
        """What a cluster is opened with, and so cannot change while its ranks run."""
        return self.join_file, self.host, self.elastic

    def shape(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in SHAPING)


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise BadOption(f"{name} must be a whole number {allowed}, not {value!r}")
    return int(value)


def seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1e9:
        raise BadOption(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def choice(name: str, value: object, allowed: Iterable[str]) -> str:
    if str(value) not in allowed:
        raise BadOption(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return str(value)


def rank_list(given: object, size: int) -> tuple[int, ...]:
    """None is every rank."""
    if given is None:
        return tuple(range(size))
    chosen = set()
    for rank in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if isinstance(rank, Integral) and not 0 <= int(rank) < size:
            raise BadOption(f"there is no rank {rank}: the world has {text.count(size, 'rank')}, counted from 0")
        chosen.add(whole_number("a rank", rank, 0))
    if not chosen:
        raise BadOption("ranks must name at least one rank")
    return tuple(sorted(chosen))


def _gpus(value: Any) -> tuple[int | str, ...]:
    items = value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    words = [str(item).strip() for item in items]
    if (
        not words
        or len(set(words)) < len(words)
        or not all(w.isdecimal() or w.startswith(("GPU-", "MIG-")) for w in words)
    ):
        raise BadOption(f"gpus must list distinct GPU numbers or UUIDs, not {value!r}")
    return tuple(int(word) if word.isdecimal() else word for word in words)


def _numa(value: object) -> int | str:
    if str(value).isdecimal():
        return int(str(value))
    if value not in ("auto", "off"):
        raise BadOption(f"numa must be auto, off or a node's number, not {value!r}")
    return str(value)


def _environment(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise BadOption(f"env must map names to values, not {value!r}")
    checked = {str(name): str(item) for name, item in value.items()}
    for name, item in checked.items():
        if not name or "=" in name or "\0" in name + item:
            raise BadOption(f"{name!r} cannot be set as an environment variable")
        if name in process_state.GPU_VISIBILITY:
            raise BadOption(f"choose GPUs with the gpus option, not with {name}")
        if process_state.is_ranks_own(name):
            raise BadOption(f"{name} is set by nbdist for each rank, and cannot be given")
    return checked


def _join_file(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not (path := os.fsdecode(value)) or "\0" in path:
        raise BadOption(f"the join file must be a path, not {value!r}")
    return os.path.abspath(os.path.expanduser(path))


def _host(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]+", value, re.ASCII) or value == "0.0.0.0":
        raise BadOption(f"host must be the IPv4 address or name at which the nodes reach this machine, not {value!r}")
    return value


def _elastic(value: object) -> dict[str, str]:
    from .._launch.cluster.join_file import versions
    from .._launch.torchrun import FIELDS

    if not isinstance(value, Mapping):
        raise BadOption(f"elastic must map fields of torch's LaunchConfig to values, not {value!r}")
    checked = {}
    for name, item in value.items():
        if name in ("min_nodes", "max_nodes", "nproc_per_node"):
            raise BadOption(f"{name} follows from the numbers of ranks and nodes, and cannot be given")
        choice("a key of elastic", name, FIELDS)
        if name == "shutdown_timeout" and versions()["torch"].startswith("2.11."):
            raise BadOption("shutdown_timeout needs torch 2.12 or later")
        checked[name] = ",".join(f"{k}={v}" for k, v in item.items()) if isinstance(item, Mapping) else str(item)
        if name in ("max_restarts", "rdzv_timeout", "shutdown_timeout"):
            whole_number(name, int(checked[name]) if checked[name].isdecimal() else item, int(name == "rdzv_timeout"))
        elif name == "monitor_interval" and not re.fullmatch(r"\d*\.?\d+", checked[name]):
            raise BadOption(f"monitor_interval must be a number of seconds, not {item!r}")
    return checked


_CHECKS: dict[str, Any] = {
    "n": lambda value: whole_number("the number of ranks", value, 1, MAX_RANKS),
    "device": lambda value: choice("device", value, ("cpu", "cuda", "mps")),
    "gpus": _gpus,
    "backend": lambda value: choice("backend", value, ("gloo", "nccl")),
    "numa": _numa,
    "init_method": lambda value: choice("the init method", value, ("env", "tcp", "file")),
    "isolation": lambda value: choice("isolation", value, ("off", "warn", "error", "kill")),
    "threads": lambda value: whole_number("threads", value, 1, 4096),
    "collective_timeout": lambda value: seconds("the collective timeout", value),
    "spill_threshold": lambda value: whole_number("the spill threshold", value, 0),
    "env": _environment,
    "launcher": lambda value: choice("launcher", value, ("local", "torchrun", "ray")),
    "nodes": lambda value: whole_number("the number of nodes", value, 1, MAX_RANKS),
    "join_file": _join_file,
    "host": _host,
    "elastic": _elastic,
}
