"""The options of a world. Each is declared here, once: its flag, keyword, help and check all follow from that."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from .._base.errors import BadOption
from . import option_checks as checks

MAX_RANKS = 256
# Another shape is another world, which must not inherit the name or the autosave folder of the current one.
_SHAPE = ("n", "device", "gpus", "backend", "numa", "init_method", "launcher", "nodes", "hosts", "name")


class Effect(Enum):
    CHOOSES = "options that choose a world (another shape is another world, kept beside the first)"
    ADJUSTS = "options that adjust the world, and stay in force"
    AT_START = "options for a cluster, which take effect as its world starts"


class OptionType(NamedTuple):
    """The values that an option takes."""

    shown: str  # how the help writes the value
    check: Callable[[Any], object]
    typed: type = str  # how a magic reads its text. A dict is given as KEY=VALUE, and adds to what is there.


class Option(NamedTuple):
    effect: Effect
    kind: OptionType
    help: str
    tied_to: tuple[str, ...]  # A change to one of these options puts this one back to its default.


def _option(effect: Effect, kind: OptionType, help: str, default: object = None, tied_to: tuple[str, ...] = ()) -> Any:
    make = dict if kind.typed is dict else lambda: default
    return field(default_factory=make, metadata={"option": Option(effect, kind, help, tied_to)})


def _one_of(name: str, shown: str) -> OptionType:
    return OptionType(shown, partial(checks.choice, name, allowed=shown.split("|")))


def _whole(name: str, shown: str, *limits: int) -> OptionType:
    return OptionType(shown, lambda value: checks.whole_number(name, value, *limits), int)


_chooses = partial(_option, Effect.CHOOSES)
_adjusts = partial(_option, Effect.ADJUSTS)
_at_start = partial(_option, Effect.AT_START, tied_to=("launcher",))


@dataclass(frozen=True)
class Options:
    """An option that is None leaves the choice to `placement`."""

    n: int | None = _chooses(
        _whole("the number of ranks", "N", 1, MAX_RANKS),
        "how many ranks (default: the current world's; else one per GPU, or 2)",
    )
    device: str | None = _chooses(
        _one_of("device", "cpu|cuda|mps"), "where tensors go (default: cuda if there is a GPU, else cpu)"
    )
    gpus: tuple[int | str, ...] | None = _chooses(
        OptionType("0,2", checks.gpus),
        "which visible GPUs to use, by number or UUID (default: all)",
        tied_to=("device",),
    )
    backend: str | None = _chooses(
        _one_of("backend", "gloo|nccl"),
        "the process group's backend (default: nccl with a GPU per rank)",
        tied_to=("device",),
    )
    numa: int | str = _chooses(
        OptionType("auto|NODE|off", checks.numa),
        "bind each rank's CPUs and memory to a node; auto takes its GPU's",
        "off",
    )
    init_method: str | None = _chooses(
        _one_of("the init method", "env|tcp|file"),
        "how the ranks find each other (default: file; env on a cluster)",
        tied_to=("launcher",),
    )
    launcher: str = _chooses(
        _one_of("launcher", "local|slurm|ssh|torchrun|ray"), "what starts the ranks (default: local)", "local"
    )
    nodes: int | None = _chooses(
        _whole("the number of nodes", "K", 1, MAX_RANKS),
        "spread the ranks evenly over K machines",
        tied_to=("launcher",),
    )
    hosts: tuple[str, ...] | None = _chooses(
        OptionType("a,b", checks.hosts), "the machines, as ssh knows them", tied_to=("launcher",)
    )
    name: str | None = _chooses(
        OptionType("NAME", checks.world_name),
        "the world outlives the kernel, and `attach NAME` takes it up again",
        tied_to=_SHAPE,
    )
    threads: int | None = _adjusts(
        _whole("threads", "N", 1, 4096), "threads per rank (default: the allowed CPUs divided by the ranks)"
    )
    isolation: str = _adjusts(
        _one_of("isolation", "off|warn|error|kill"),
        "what to do when another's process uses our GPUs",
        "off",
        tied_to=("device", "launcher"),
    )
    collective_timeout: float = _adjusts(
        OptionType("S", partial(checks.seconds, "the collective timeout"), float),
        "how long a collective may take (default: 1800)",
        1800,
    )
    spill_threshold: int = _adjusts(
        _whole("the spill threshold", "BYTES", 0), "larger values go through a temp file (default: 1000000)", 1_000_000
    )
    snapshots: int | str = _adjusts(
        OptionType("auto|off|BYTES", checks.room),
        "the room that snapshots may take on each machine (default: auto)",
        "auto",
    )
    autosave: str | None = _adjusts(
        OptionType("DIR|off", checks.autosave), "keep a saved folder up to date", tied_to=_SHAPE
    )
    autosave_every: float = _adjusts(
        OptionType("10m", partial(checks.duration, "the autosave's period")),
        "how often a running cell is autosaved (default: 10m)",
        600.0,
    )
    linger: float = _adjusts(
        OptionType("1h", partial(checks.duration, "the time to linger")),
        "how long a named world may idle with nobody attached (default: 1h)",
        3600.0,
    )
    advice: str = _adjusts(_one_of("advice", "on|off"), "name the usual slips of parallel training (default: on)", "on")
    env: dict[str, str] = _adjusts(
        OptionType("KEY=VALUE", checks.environment, dict), "set an environment variable on the ranks"
    )
    join_file: str | None = _at_start(
        OptionType("PATH", partial(checks.path, "the join file")),
        "write the keys here, and wait for torchrun on the nodes",
    )
    host: str | None = _at_start(OptionType("ADDRESS", checks.host), "where the nodes reach this machine")
    elastic: dict[str, str] = _at_start(
        OptionType("KEY=VALUE", checks.elastic, dict), "a field of torch's LaunchConfig"
    )
    slurm: dict[str, str] = _at_start(
        OptionType("KEY=VALUE", checks.slurm, dict), "a long option of sbatch, or jobid=N"
    )
    python: str | None = _at_start(
        OptionType("PATH", checks.python), "the nodes' interpreter (default: the notebook's path)"
    )

    @property
    def outlives_notebook(self) -> bool:
        """Whether a snapshot may be needed when the notebook and its values are gone."""
        return bool(self.name or self.autosave)

    def updated(self, given: Mapping[str, Any]) -> Options:
        """Return these options, with those that are given and not None in their place."""
        for name in given.keys() - DECLARED:
            close = difflib.get_close_matches(name, DECLARED, 1)
            raise BadOption(f"unknown option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        new: dict[str, Any] = {
            name: DECLARED[name].kind.check(value) for name, value in given.items() if value is not None
        }
        if not new:
            return self
        changed = {name for name, value in new.items() if value != getattr(self, name)}
        tied = [name for name, option in DECLARED.items() if changed.intersection(option.tied_to)]
        base = replace(self, **{name: getattr(Options(), name) for name in tied})
        merged = {name: getattr(base, name) | value for name, value in new.items() if isinstance(value, dict)}
        return replace(base, **(new | merged))

    def for_same_world(self, given: Mapping[str, Any]) -> Options:
        """Like `updated`, where the world stays the one that it is, and so keeps its name and its autosave."""
        chosen = {name: value for name, value in given.items() if value is not None}
        kept = {name: getattr(self, name) for name in ("name", "autosave") if name not in chosen}
        return replace(self.updated(chosen), **kept)

    def for_passing_world(self) -> Options:
        """Return these options for ranks that end after one use."""
        return replace(self, name=None, autosave=None)

    def those_that(self, effect: Effect) -> list[object]:
        """Return the values of the options that have this effect."""
        return [getattr(self, name) for name, option in DECLARED.items() if option.effect is effect]


DECLARED: dict[str, Option] = {declared.name: declared.metadata["option"] for declared in fields(Options)}
