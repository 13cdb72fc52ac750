"""Reads the trace that torch's profiler writes."""

import json
import re
from typing import Any

_NAME = re.compile(r"""("cat": "\w+",\s*"name": )"(.*)"(?=,\s*"pid": )""")


def parse(written: str) -> dict[str, Any]:
    """The profiler does not escape the names that users give to `record_function`."""
    escaped = _NAME.sub(lambda found: found[1] + json.dumps(found[2]), written)
    trace: dict[str, Any] = json.loads(escaped, strict=False)
    return trace
