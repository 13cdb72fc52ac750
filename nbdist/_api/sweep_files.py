"""A sweep's folder: a zip file for each config. docs/sweeps.md describes the format, which later releases must read."""

import dataclasses
import enum
import hashlib
import json
import os
import pickle
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from .._base import text
from .._base.errors import BadOption
from .results import Output, Results

VERSION = 2


class Damaged(Exception):
    """A record's file cannot be read, so its config must run again."""


def canonical(value: Any, version: int = VERSION, where: str = "config") -> Any:
    """Return the value as JSON that is the same in every process. `version` is that of the format."""
    content = _content(value, version, where)
    if version > 1 and _class_matters(value):
        return {"$class": _full_name(type(value)), "$content": content}
    return content


def _class_matters(value: object) -> bool:
    """Whether another class with the same contents means something else, as `SGD(0.1)` does beside `Adam(0.1)`."""
    kind = type(value)
    if isinstance(value, enum.Enum) or dataclasses.is_dataclass(kind):
        return True
    if isinstance(value, Mapping | list | tuple):
        return kind.__module__ not in ("builtins", "collections")
    return False


def _full_name(definition: FunctionType | type) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _content(value: Any, version: int, where: str) -> Any:
    if isinstance(value, enum.Enum):
        return {"$enum": f"{type(value).__qualname__}.{value.name}"}
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {_key(key): canonical(item, version, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item, version, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, FunctionType | type) and "<" not in value.__qualname__:
        return {"$name": _full_name(value)}
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: canonical(getattr(value, name), version, f"{where}.{name}") for name in names}
    if isinstance(value, os.PathLike) or repr(type(value)) in ("<class 'torch.dtype'>", "<class 'torch.device'>"):
        return str(value)
    raise BadOption(f"{where} is a {type(value).__name__}, which cannot identify a record; use a name for it instead")


def _key(key: object) -> str:
    return key if isinstance(key, str) else f"${key!r}"


def path_of(folder: Path, config: Any, world: Any, version: int = VERSION) -> Path:
    """Name a record by the hash of its canonical `config` and `world`. Each format has names of its own."""
    name = hashlib.sha256(json.dumps([config, world], sort_keys=True).encode()).hexdigest()[:20]
    if version == 1:
        return folder / f"{name}.zip"
    return folder / f"{name}-{version}.zip"


def owner_of(old_record: Path) -> str | None:
    """Return the name that a record of format 1 would have today, if a sweep has settled that."""
    try:
        return old_record.with_suffix(".owner").read_text().strip()
    except FileNotFoundError:
        return None


def set_owner(old_record: Path, name: str) -> None:
    # A folder that can only be read still opens.
    with suppress(OSError):
        old_record.with_suffix(".owner").write_text(f"{name}\n")


def write(path: Path, facts: dict[str, Any], results: Results | None, trace: dict[str, Any] | None) -> None:
    """Write a record under a temporary name and then rename it, so that an interruption leaves no half of one."""
    members = {"record.json": json.dumps({"version": VERSION, **facts}, indent=1).encode()}
    if results is not None:
        ranks = {
            rank: {**dataclasses.asdict(output), "metrics": results.metrics[rank]}
            for rank, output in results.outputs.items()
        }
        members["ranks.json"] = json.dumps(ranks, default=repr).encode()
        values = dict(zip(results.outputs, results, strict=True))
        try:
            members["values.pickle"] = pickle.dumps(values, 5)
        except (pickle.PicklingError, AttributeError):  # A value's class was defined on the ranks.
            members["values.pickle"] = cloudpickle.dumps(values, 5)
    if trace is not None:
        members["trace.json"] = json.dumps(trace).encode()
    partial = path.with_name(f".{path.stem}-{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in members.items():
                    compression = zipfile.ZIP_DEFLATED if name.endswith("json") else zipfile.ZIP_STORED
                    archive.writestr(name, content, compression)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], Results | None]:
    """Return a record's facts, and its results unless it failed.

    Raise Damaged, or BadOption for a sound record that cannot be opened here and must be kept.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            bad = archive.testzip()
            if bad is not None:
                raise ValueError(f"{bad} fails its checksum")
            facts = json.loads(archive.read("record.json"))
            if facts["version"] > VERSION:
                raise BadOption(f"{path} has format version {facts['version']}, and needs a newer nbdist")
            if facts["error"] is not None:
                return facts, None
            ranks = json.loads(archive.read("ranks.json"))
            pickled = archive.read("values.pickle")
    except (BadOption, PermissionError):
        raise
    except Exception as error:
        raise Damaged(text.summary(error)) from None
    try:
        results = Results(pickle.loads(pickled))
    except Exception as error:
        raise BadOption(
            f"the results in {path} cannot be loaded ({text.summary(error)}). "
            "Define what they need, or delete the file."
        ) from None
    for rank, kept in ranks.items():
        results.outputs[int(rank)] = Output(kept["stdout"], kept["stderr"], tuple(kept["displays"]))
        results.metrics[int(rank)] = kept["metrics"]
    return facts, results
