"""`nbdist.sweep`."""

from __future__ import annotations

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython.display import DisplayHandle

from .._base import text
from .._base.errors import BadOption, RankError, TransferError
from .._environment.option_checks import seconds
from .._environment.options import Options
from .._output import tables, views
from .._session import shared
from .._session.requests import function
from .._tools import profiles
from .._variables import lasting
from . import sweep_files
from .results import Results, results_of

WORLD = "_world"


@dataclass(frozen=True)
class Record:
    config: Any
    results: Results | None  # None if it failed
    error: Exception | None
    seconds: float
    path: Path


class Sweep(tuple[Record, ...]):
    """A record for each config, in their order."""

    def to_pandas(self) -> Any:
        """A row for each config, with its keys, its result, `seconds` and `error`."""
        import pandas

        return pandas.DataFrame(self._rows())

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for record in self:
            row = dict(record.config) if isinstance(record.config, Mapping) else {"config": record.config}
            result = _typical(record.results) if record.results else {}
            extras = dict(result) if isinstance(result, Mapping) else {"result": result}
            error = record.error and text.summary(record.error).partition("\n")[0]
            for key, value in (*extras.items(), ("seconds", round(record.seconds, 3)), ("error", error)):
                row[f"{key}_" if key in row else key] = value
            rows.append(row)
        return rows

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        rows = self._rows()
        header = list(dict.fromkeys(key for row in rows for key in row))
        cells = [[_cell_text(row.get(key)) for key in header] for row in rows]
        return tables.bundle([f"{text.count(len(self), 'config')}:"], list(map(str, header)), cells)

    def __repr__(self) -> str:
        return self._repr_mimebundle_()["text/plain"]


def _cell_text(value: object) -> str:
    return "" if value is None else text.shorten(str(value), 100)


def _typical(results: Results) -> Any:
    """Return the mean over the ranks where there is one, and otherwise the first rank's value."""
    value = next(iter(results))
    with suppress(ValueError):
        value = results.aggregate("mean")

    def plain(item: Any) -> Any:
        return item.item() if getattr(item, "ndim", None) == 0 else item

    return {key: plain(item) for key, item in value.items()} if isinstance(value, Mapping) else plain(value)


def sweep(
    fn: Callable[[Any], Any],
    configs: Iterable[Any],
    *,
    folder: str | os.PathLike[str],
    n: int | None = None,
    profile: bool = False,
    timeout: float | None = None,
    **options: Any,
) -> Sweep:
    """Run `fn(config)` on the ranks for each config, and keep each record in `folder`.

    What is already done there is skipped. A config that fails is recorded, and tried again by the next call. A dict
    may hold world options for itself under the key "_world".
    """
    if isinstance(configs, Mapping | str):
        raise BadOption("configs must be a list of configs, not a single one")
    function(fn, (), None)
    limit = None if timeout is None else seconds("the timeout", timeout)
    place = Path(folder).expanduser().absolute()
    plans = [_Plan.of(config, {"n": n, **options}, place) for config in configs]
    place.mkdir(parents=True, exist_ok=True)
    fingerprints = lasting.of(fn)
    done = _load(plans, fingerprints)
    open_before = shared.all_open()
    bar = _Progress(len(plans))
    try:
        for index, plan in enumerate(plans):
            bar.show([done[other.path] for other in plans if other.path in done])
            if plan.path in done:
                continue
            choice = shared.choose(plan.options)
            remaining = [later for later in plans[index:] if later.path not in done]
            still_needed = [shared.choose(later.options).session for later in remaining]
            _close_all_but([*open_before, *still_needed])
            done[plan.path] = _run(fn, plan, choice, fingerprints, limit, profile)
        bar.show([done[plan.path] for plan in plans])
    finally:
        _close_all_but(open_before)
    return Sweep(done[plan.path] for plan in plans)


def _close_all_but(kept: Sequence[object]) -> None:
    for session in shared.all_open():
        if session not in kept:
            session.close()


@dataclass(frozen=True)
class _Plan:
    """How one config runs, and where its record lies."""

    config: Any
    argument: Any  # the config without its world options
    options: dict[str, Any]
    identity: dict[str, Any]  # the canonical config and world, which name the record
    path: Path
    old_path: Path  # of its record in format 1
    has_classes: bool  # Classes are part of its identity, which format 1 did not record.

    @classmethod
    def of(cls, config: Any, options: dict[str, Any], folder: Path) -> _Plan:
        argument = config
        if isinstance(config, Mapping) and WORLD in config:
            if not isinstance(config[WORLD], Mapping):
                raise BadOption(f'"{WORLD}" must be a dict of world options, not {config[WORLD]!r}')
            argument = {key: item for key, item in config.items() if key != WORLD}
            options = options | dict(config[WORLD])
        checked = Options().updated(options)
        # A result belongs to the number of ranks that made it, even where that was left to the default.
        options = options | {"n": shared.choose(options).placement.size}
        given = {name: getattr(checked, name) for name, value in options.items() if value is not None}
        given["n"] = options["n"]
        world = sweep_files.canonical(given)
        named = sweep_files.canonical(argument)
        unnamed = sweep_files.canonical(argument, version=1)
        return cls(
            config,
            argument,
            options,
            identity={"config": named, "world": world},
            path=sweep_files.path_of(folder, named, world),
            old_path=sweep_files.path_of(folder, unnamed, sweep_files.canonical(given, version=1), version=1),
            has_classes=json.dumps(named) != json.dumps(unnamed),
        )


def _stored_record(plan: _Plan, plans: list[_Plan]) -> Path | None:
    """Return the file with the config's record, if there is one.

    Format 1 left classes out, so one of its records serves a config only if it cannot be another's.
    """
    if plan.path.exists():
        return plan.path
    if not plan.old_path.exists():
        return None
    owner = sweep_files.owner_of(plan.old_path)
    if owner is not None:
        return plan.old_path if owner == plan.path.name else None

    unnamed = f"{plan.old_path} comes from an earlier nbdist, which did not record a config's classes"
    if any(other.old_path == plan.old_path and other.path != plan.path for other in plans):
        warnings.warn(f"{unnamed}. It fits several configs, so {plan.config!r} runs again.", stacklevel=4)
        return None
    if plan.has_classes:
        sweep_files.set_owner(plan.old_path, plan.path.name)
        advice = "If other classes made it, use another folder."
        warnings.warn(f"{unnamed}. It is taken for {plan.config!r}. {advice}", stacklevel=4)
    return plan.old_path


def _load(plans: list[_Plan], fingerprints: lasting.Lasting) -> dict[Path, Record]:
    """Return the records that succeeded earlier, by their plans' paths. Warn if the code has changed since."""
    done = {}
    changed = set()
    for plan in plans:
        path = _stored_record(plan, plans)
        if path is None:
            continue
        try:
            facts, results = sweep_files.read(path)
        except sweep_files.Damaged as damage:
            warnings.warn(f"{path} is damaged ({damage}), so {plan.config!r} runs again", stacklevel=3)
            continue
        if results is not None:
            done[plan.path] = Record(plan.config, results, None, facts["seconds"], path)
            changed |= fingerprints.differing(facts)
    if changed:
        message = f"{text.names(changed)} changed since some records were made, and those are kept."
        warnings.warn(f"{message} To run them again, use another folder.", stacklevel=3)
    return done


def _run(
    fn: Callable[[Any], Any],
    plan: _Plan,
    choice: shared.Choice,
    fingerprints: lasting.Lasting,
    limit: float | None,
    profile: bool,
) -> Record:
    """Run one config, and write its record whether it succeeds or fails."""
    results = error = trace = None
    facts: dict[str, Any] = plan.identity | {"prints": fingerprints.prints, "layouts": fingerprints.layouts}
    with shared.borrowed(choice) as session:
        began = time.monotonic()
        try:
            session.start()
            began = time.monotonic()
            task = function(fn, (plan.argument,), None)
            run = session.perform(session.request(task, None, limit, keep=True, profile=profile))
        except (RankError, TransferError) as failure:
            error = failure.with_traceback(None)
        else:
            results = results_of(run)
            facts["rank_seconds"] = {rank: pane.seconds for rank, pane in run.transcript.panes.items()}
            trace = profiles.merge(run.outcome.profiles) if run.outcome.profiles else None
    facts |= {"seconds": time.monotonic() - began, "error": error and text.summary(error)}
    sweep_files.write(plan.path, facts, results, trace)
    return Record(plan.config, results, error, facts["seconds"], plan.path)


class _Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._handle: Any = DisplayHandle()
        self._last: dict[str, str] | None = None

    def show(self, finished: list[Record]) -> None:
        bundle = tables.progress(len(finished), self._total, sum(record.error is not None for record in finished))
        if bundle == self._last:
            return
        if not views.in_notebook():
            print(bundle["text/plain"], file=sys.stderr)
        elif self._last:
            self._handle.update(bundle, raw=True)
        else:
            self._handle.display(bundle, raw=True)
        self._last = bundle
