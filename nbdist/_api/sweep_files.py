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
from numbers import Integral, Real
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from .._base import text
from .._base.errors import BadOption
from .results import Output, Results

VERSION = 1


class Damaged(Exception):
    pass


def canonical(value: Any, where: str = "config") -> Any:
    """The value as JSON that is the same in every process."""
    if isinstance(value, enum.Enum):
        return {"$enum": f"{type(value).__qualname__}.{value.name}"}
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, str) else f"${key!r}": canonical(item, f"{where}[{key!r}]")
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [canonical(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, FunctionType | type) and "<" not in value.__qualname__:
        return {"$name": f"{value.__module__}.{value.__qualname__}"}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            one.name: canonical(getattr(value, one.name), f"{where}.{one.name}") for one in dataclasses.fields(value)
        }
    if isinstance(value, os.PathLike) or repr(type(value)) in ("<class 'torch.dtype'>", "<class 'torch.device'>"):
        return str(value)
    raise BadOption(f"{where} is a {type(value).__name__}, which cannot identify a record; use a name for it instead")


def path_of(folder: Path, config: Any, world: Any) -> Path:
    return folder / f"{hashlib.sha256(json.dumps([config, world], sort_keys=True).encode()).hexdigest()[:20]}.zip"


def write(path: Path, facts: dict[str, Any], results: Results | None, trace: dict[str, Any] | None) -> None:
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
        except (pickle.PicklingError, AttributeError):  # a class that was defined on the ranks
            members["values.pickle"] = cloudpickle.dumps(values, 5)
    if trace is not None:
        members["trace.json"] = json.dumps(trace).encode()
    partial = path.with_name(f".{path.stem}-{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in members.items():
                    archive.writestr(
                        name, content, zipfile.ZIP_DEFLATED if name.endswith("json") else zipfile.ZIP_STORED
                    )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], Results | None]:
    """Raises Damaged, or BadOption for a sound record that cannot be opened here, and must be kept."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (bad := archive.testzip()) is not None:
                raise ValueError(f"{bad} fails its checksum")
            facts = json.loads(archive.read("record.json"))
            if facts["version"] > VERSION:
                raise BadOption(f"{path} has format version {facts['version']}, and needs a newer nbdist")
            if facts["error"] is not None:
                return facts, None
            ranks, pickled = json.loads(archive.read("ranks.json")), archive.read("values.pickle")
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
