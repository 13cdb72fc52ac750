"""Each function takes an option's value as people give it, and returns its clean form or raises BadOption."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

from .._base import text
from .._base.errors import BadOption
from .._compat import torchrun
from . import process_state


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
    """Take one rank or several. None stands for every rank."""
    if given is None:
        return tuple(range(size))
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    ranks: Any = given if is_several else [given]
    chosen = set()
    for rank in ranks:
        if isinstance(rank, Integral) and not 0 <= int(rank) < size:
            raise BadOption(f"there is no rank {rank}: the world has {text.count(size, 'rank')}, counted from 0")
        chosen.add(whole_number("a rank", rank, 0))
    if not chosen:
        raise BadOption("ranks must name at least one rank")
    return tuple(sorted(chosen))


def _words(value: Any) -> list[str]:
    """Take a comma-separated string, a collection, or a single item."""
    if isinstance(value, str):
        items = value.split(",")
    elif isinstance(value, Iterable):
        items = list(value)
    else:
        items = [value]
    return [str(item).strip() for item in items]


def gpus(value: Any) -> tuple[int | str, ...]:
    words = _words(value)
    are_valid = all(word.isdecimal() or word.startswith(("GPU-", "MIG-")) for word in words)
    are_distinct = len(set(words)) == len(words)
    if not (words and are_valid and are_distinct):
        raise BadOption(f"gpus must list distinct GPU numbers or UUIDs, not {value!r}")
    return tuple(int(word) if word.isdecimal() else word for word in words)


def numa(value: object) -> int | str:
    if str(value).isdecimal():
        return int(str(value))
    if value not in ("auto", "off"):
        raise BadOption(f"numa must be auto, off or a node's number, not {value!r}")
    return str(value)


def environment(value: object) -> dict[str, str]:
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


def path(name: str, value: Any) -> str:
    given = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not given or "\0" in given:
        raise BadOption(f"{name} must be a path, not {value!r}")
    return os.path.abspath(os.path.expanduser(given))


def room(value: object) -> int | str:
    """Return the bytes that snapshots may take, or "auto" or "off"."""
    if isinstance(value, str) and value.lower() in ("auto", "off"):
        return value.lower()
    written = str(value).lower().replace("_", "")
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?(?:([kmgt])(i?))?b?", written)
    if not match:
        raise BadOption(f"snapshots must be auto, off, or a size such as 500000000 or 2GiB, not {value!r}")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    unit = base ** " kmgt".index(prefix or " ")
    return int(float(number) * unit) or "off"


def host(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]+", value, re.ASCII) or value == "0.0.0.0":
        raise BadOption(f"host must be the IPv4 address or name at which the nodes reach this machine, not {value!r}")
    return value


def elastic(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise BadOption(f"elastic must map fields of torch's LaunchConfig to values, not {value!r}")
    checked = {}
    for name, item in value.items():
        if name in ("min_nodes", "max_nodes", "nproc_per_node"):
            raise BadOption(f"{name} follows from the numbers of ranks and nodes, and cannot be given")
        choice("a key of elastic", name, torchrun.FIELDS)
        if version := torchrun.first_torch_with(name):
            raise BadOption(f"{name} needs torch {version} or later")
        if isinstance(item, Mapping):
            checked[name] = ",".join(f"{key}={entry}" for key, entry in item.items())
        else:
            checked[name] = str(item)
        if name in ("max_restarts", "rdzv_timeout", "shutdown_timeout"):
            number = int(checked[name]) if checked[name].isdecimal() else item
            whole_number(name, number, least=1 if name == "rdzv_timeout" else 0)
        elif name == "monitor_interval" and not re.fullmatch(r"\d*\.?\d+", checked[name]):
            raise BadOption(f"monitor_interval must be a number of seconds, not {item!r}")
    return checked


def hosts(value: Any) -> tuple[str, ...]:
    names = tuple(_words(value))
    if not names or not all(re.fullmatch(r"[\w\[][\w.@:/%+\[\]-]*", name) for name in names):
        raise BadOption(f"hosts must list machines as ssh takes them, such as a,me@b, not {value!r}")
    return names


def python(value: Any) -> str:
    """The path is one on other machines, so it is not made absolute."""
    path("python", value)
    return os.fsdecode(value)


def slurm(value: object) -> dict[str, str]:
    """An empty value, or True, stands for an option that takes none."""
    if not isinstance(value, Mapping):
        raise BadOption(f"slurm must map sbatch's long options to values, not {value!r}")
    checked = {}
    for given, item in value.items():
        name = str(given).lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name) or "\0" in str(item):
            raise BadOption(f"{given!r} is no long option of sbatch's, such as partition or time")
        if name in ("nodes", "ntasks", "ntasks-per-node"):
            raise BadOption(f"{name} follows from the numbers of ranks and nodes; give those with -n and --nodes")
        if name in ("array", "error", "input", "output", "requeue", "test-only", "wait", "wrap"):
            raise BadOption(f"nbdist runs one job and reads its output, so sbatch's {name} cannot be given")
        if name == "jobid" and not re.fullmatch(r"\d+(_\d+)?|new", str(item)):
            raise BadOption(f"jobid must be a job's number, or new, not {item!r}")
        if item is not False and item is not None:
            checked[name] = "" if item is True else str(item)
    return checked


def world_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,39}", value, re.ASCII):
        raise BadOption(f"a world's name has up to 40 letters, digits, dots, dashes and underscores, unlike {value!r}")
    return value


def autosave(value: object) -> str | None:
    if value is False or value == "off":
        return None
    folder = path("the autosave folder", value)
    nearest = folder
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadOption(f"cannot autosave to {folder}: {nearest} is no folder that you can write to")
    return folder


def duration(what: str, value: object) -> float:
    """Take seconds, a timedelta, or words such as 90s, 10m, 1.5h, 2 hours and 1h30m."""
    if isinstance(value, timedelta):
        return seconds(what, value.total_seconds())
    if not isinstance(value, str):
        return seconds(what, value)
    term = r"\s*(\d+\.?\d*|\.\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|$)\s*"
    if not re.fullmatch(f"(?:{term})+", value.lower()):
        raise BadOption(f"{what} must be a time such as 90s, 10m or 2h, not {value!r}")
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    terms = re.findall(term, value.lower())
    if len(terms) > 1 and not terms[-1][1]:
        raise BadOption(f"{what} needs a unit after each number, as in 1h30m, unlike {value!r}")
    return seconds(what, sum(float(number) * units[unit[:1]] for number, unit in terms))
