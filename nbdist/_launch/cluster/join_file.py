"""What a node needs to join a notebook, and the join file that carries it."""

import json
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import xxhash
from zmq.utils import z85

from ..._base.errors import BadOption
from ..._compat import torchrun

FORMAT = "nbdist join file"
VERSION = 1
_LARGEST = 4096  # bytes


@dataclass(frozen=True)
class JoinInfo:
    host: str
    port: int
    notebook_key: str = field(repr=False)
    public_key: str = field(repr=False)
    secret_key: str = field(repr=False)

    def write(self, path: str) -> None:
        """Write the join file, so that no other user can ever read it and no reader finds half of it."""
        try:
            if os.path.lexists(path):
                try:
                    _fields(path)
                except BadOption:
                    raise BadOption(f"{path} exists and is no join file, so it is left alone") from None
            descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".nbdist-")
            with open(descriptor, "w") as file:
                json.dump({"format": FORMAT, "version": VERSION, **asdict(self)}, file, indent=1)
            os.replace(draft, path)
        except OSError as error:
            raise BadOption(f"cannot write the join file {path}: {error.strerror}") from None

    def withdraw(self, path: str) -> None:
        """Remove the join file, unless another world has written its own there since."""
        with suppress(BadOption, OSError):
            if read(path) == self:
                os.unlink(path)


def _fields(path: str) -> dict[str, object]:
    try:
        with open(path, "rb") as file:
            found = json.loads(file.read(_LARGEST))
    except OSError as error:
        raise BadOption(
            f"cannot read the join file {path}: {error.strerror}. "
            "It exists only while its notebook's world does, and must be copied to a node that does not share it."
        ) from None
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise BadOption(f"{path} is not a join file of nbdist's, or is cut short")
    return found


def read(path: str) -> JoinInfo:
    found = _fields(path)
    if found.get("version") != VERSION:
        raise BadOption(
            f"{path} has version {found.get('version')!r}, and this nbdist reads version {VERSION}. "
            "Install the notebook's nbdist on this node."
        )
    host = found.get("host")
    if not _is_host(host):
        raise BadOption(f"{path} is damaged: its host is no address")
    port = found.get("port")
    if type(port) is not int or not 0 < port < 65536:
        raise BadOption(f"{path} is damaged: its port is no port number")
    keys = [str(found.get(name)) for name in ("notebook_key", "public_key", "secret_key")]
    if not all(len(key) == 40 and set(key.encode(errors="replace")) <= set(z85.Z85CHARS) for key in keys):
        raise BadOption(f"{path} is damaged: a key is missing or malformed")
    return JoinInfo(str(host), port, *keys)


def _is_host(value: object) -> bool:
    if not isinstance(value, str) or not value:
        return False
    return value.isascii() and value.isprintable()


@cache
def versions() -> dict[str, str]:
    """Return what must be the same in the notebook and on a node, since they exchange pickles.

    nbdist is known by a hash of its source, because all installs from git have the same version number.
    """
    package = Path(__file__).parents[2]
    digest = xxhash.xxh3_64()
    for path in sorted(package.rglob("[!.]*.py")):
        if ".ipynb_checkpoints" not in path.parts:
            digest.update(path.read_bytes())
    torch = torchrun.torch_version()
    return {"Python": "{}.{}".format(*sys.version_info), "torch": torch, "nbdist": f"build {digest.hexdigest()[:8]}"}
