"""What `list`, `status` and `log` print. They only ask the host, and so do not disturb whoever is attached."""

import json
import math
import sys
import time
from typing import Any

from .._base import text
from .._base.errors import BadOption
from .._environment.option_checks import rank_list
from .._launch.named import link, registry, wire
from .._output import html_page
from .._pool.logs import LogReader

_FOLLOW_PERIOD = 0.2  # seconds


def print_json(value: object) -> None:
    print(json.dumps(_without_nan(value), indent=2))


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, and a loss may be either."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nan, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def _describe(name: str, report: wire.WorldReport) -> dict[str, Any]:
    if report.is_running:
        state = "running"
    else:
        state = "idle" if report.ranks else "starting"
    cell = None
    if report.cell is not None:
        cell = {
            "label": report.cell,
            "running": report.is_running,
            "seconds": round(report.seconds, 1),
            "error": report.error,
            "notes": report.notes,
            "last_report": report.last_report,
        }
    ranks = [rank._asdict() for rank in report.ranks]
    return {"name": name, "state": state, "attached": report.attached, "cell": cell, "ranks": ranks}


def list_worlds(*, as_json: bool) -> None:
    worlds = []
    for name, facts in registry.running().items():
        try:
            worlds.append(_describe(name, link.inquire(name)) | {"directory": facts["directory"]})
        except BadOption as error:
            worlds.append({"name": name, "state": "unreachable", "message": f"{error}", "ranks": []})
    for name, last_words in registry.ended().items():
        worlds.append({"name": name, "state": "ended", "message": f"the world {name} {last_words}", "ranks": []})
    if as_json:
        print_json(worlds)
        return

    rows = []
    for world in worlds:
        if "message" not in world:
            attached = world["attached"] or "nobody"
            rows.append([world["name"], world["state"], len(world["ranks"]), attached, world["directory"]])
    print(html_page.text_table(["name", "state", "ranks", "attached", "directory"], rows) if rows else "No world runs.")
    for world in worlds:
        if "message" in world:
            print(world["message"][0].upper() + world["message"][1:])


def status(name: str, *, as_json: bool) -> None:
    report = link.inquire(name, asks_provider=True)
    described = _describe(name, report)
    if as_json:
        print_json(described)
        return
    print(f"{name} is {described['state']}. Attached: {report.attached or 'nobody'}. {report.provider}".strip())
    print(html_page.text_table(["rank", "state", "pid", "host", "device"], report.ranks))
    if report.cell is None:
        return
    verb = "has run for" if report.is_running else "ended after"
    print(f"{report.cell} {verb} {text.duration(report.seconds)}.")
    if report.last_report:
        print("Last report:", ", ".join(f"{key}={value}" for key, value in report.last_report.items()))
    for note in report.notes:
        print(note)
    if report.error:
        print(report.error)


def log(name: str, rank: int | None, *, follows: bool) -> None:
    """With `follows`, go on until the world's ranks end."""
    report = link.inquire(name)
    if report.folder is None:
        raise BadOption(f"the ranks of {name} have not started yet")
    readers = {own: LogReader(report.folder, own) for own in rank_list(rank, len(report.ranks))}
    while True:
        is_last = not follows or name not in registry.running()
        for own, reader in readers.items():
            lines = reader.new_lines(is_last=is_last)
            if lines:
                sys.stdout.write("\n".join(html_page.labelled([own], lines)) + "\n")
        sys.stdout.flush()
        if is_last:
            return
        time.sleep(_FOLLOW_PERIOD)
