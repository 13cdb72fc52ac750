"""A set of ranks that keep their variables between runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from .._base.errors import BadOption
from .._environment import option_checks
from .._environment.options import Options
from .._output import html_page, tables
from .._session import background, resize, saved_state, status
from .._session import now as at_once
from .._session.mapping import Mapper
from .._session.placing import place
from .._session.requests import Code, Function, Values, check_names, code, function
from .._session.session import FinishedRun, Ranks, Session
from .._snapshots import folder as folders
from .._variables import notebook_objects, parts
from .results import Results, results_of


class World:
    """`n` ranks with a ready process group. Use it in a `with` block, or call `close`.

    The options are those of `%%distributed`, with underscores for hyphens. Code on the ranks sees the variables
    of the caller's `__main__` that it reads.
    """

    __module__ = "nbdist"
    _submitted: Future[Results] | None = None  # the latest call of `submit`

    def __init__(self, n: int | None = None, **options: Any) -> None:
        checked = Options().updated({"n": n, **options})
        self._session = Session(checked, place(checked))
        self._session.start_or_close()

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        ranks: Ranks = None,
        timeout: float | None = None,
        retry: int = 0,
    ) -> Results:
        """Call `fn(*args, **kwargs)` on the ranks. The arguments are copies. After a crash, `retry` calls it again."""
        return results_of(self._perform(function(fn, args, kwargs), ranks, timeout, keep=True, retry=retry))

    def submit(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        ranks: Ranks = None,
        timeout: float | None = None,
        retry: int = 0,
    ) -> Future[Results]:
        """Like `run`, but return a future. Calls run one after another."""
        request = self._session.request(function(fn, args, kwargs), ranks, timeout, keep=True, retry=retry)
        self._submitted = background.submit(self._session, request, lambda run: results_of(run()))
        return self._submitted

    def map(self, fn: Callable[[Any], Any], items: Iterable[Any], *, batch_size: int | None = None) -> list[Any]:
        """`fn(item)` for each item, in order. With `batch_size`, `fn` takes a slice, and gives one result for each."""
        return Mapper(fn, items, batch_size).run(self._session)

    def execute(
        self, source: str, *, ranks: Ranks = None, timeout: float | None = None, retry: int = 0, now: bool = False
    ) -> Results:
        """Run `source` as an IPython cell on the ranks, and return its last expression.

        With `now`, it runs in a pause of the cell or call that is running, which then goes on.
        """
        if now and retry:
            raise BadOption("a cell that runs now is part of the one that pauses for it, so it takes no retry")
        task = code(source, "<execute>", display=False)
        request = self._session.request(task, ranks, timeout, keep=True, retry=retry)
        return results_of(at_once.perform(self._session, request) if now else self._session.perform(request))

    def resume(self) -> Results:
        """Go on with the cell that a stop, a fault or a crash has cut short, and return as `execute` would have."""
        (request, lines), backlog = self._session.prepare_resume()
        if request is None:
            tables.say(lines)
            return Results({})
        flags = replace(request.flags, keep=True, profile=False)
        request = replace(request, flags=flags, transfers=replace(request.transfers, pull=(), gives=()))
        return results_of(self._session.perform(request, None, lines, backlog))

    def push(self, /, **values: Any) -> None:
        """Assign these values to these names on every rank."""
        check_names(values, sending=True)
        notebook = notebook_objects.visible()
        # The notebook's own variable stays linked to it, as with --push.
        linked = tuple(name for name, value in values.items() if _is_variable(notebook, name, value))
        copies = {name: value for name, value in values.items() if name not in linked}
        self._perform(Values(dict.fromkeys(range(self._session.size), copies)), None, None, push=linked)

    def scatter(self, name: str, values: Iterable[Any]) -> None:
        """Assign the r-th of `values` to `name` on rank r."""
        check_names([name], sending=True)
        values = list(values)
        if len(values) != self._session.size:
            raise BadOption(f"scatter needs one value for each of the {self._session.size} ranks, not {len(values)}")
        self._perform(Values({rank: {name: value} for rank, value in enumerate(values)}), None, None)

    def pull(self, name: str, ranks: Ranks = None) -> Results:
        """Return copies of a variable of the ranks'. Nothing in the notebook is assigned."""
        check_names([name], sending=False)
        request = self._session.request(code("", "<pull>", display=False), ranks, None, pull=(name,))
        from_each_rank = replace(request.transfers, pull_from=request.ranks)
        outcome = at_once.look(self._session, replace(request, transfers=from_each_rank)).outcome
        results = Results({rank: values[name] for rank, values in outcome.pulled.items()})
        for value in (results, *results):
            notebook_objects.note_pulled(name, value, outcome.source, atoms=False)
        return results

    def undo(self, steps: int = 1) -> None:
        """Take all ranks back to before the last `steps` runs that changed their variables."""
        tables.say(self._session.undo(steps))

    def redo(self) -> None:
        """Take back the last `undo`, unless a run has changed a variable since."""
        tables.say(self._session.redo())

    def save(self, folder: str | os.PathLike[str], force: bool = False) -> None:
        """Store the ranks' variables and random state. `force` replaces what an earlier save left there.

        A running cell is saved between two iterations. A call of `submit` comes first, as it does for any call.
        """
        in_turn = self._submitted is not None and not self._submitted.done()
        tables.say(saved_state.save(self._session, folder, force, in_turn=in_turn))

    def load(self, folder: str | os.PathLike[str], into: str | Iterable[str] | None = None) -> None:
        """Bring back what `save` stored, from any number of ranks. The folder holds pickles, so it must be trusted.

        With `into`, only these variables get their saved state, as the ranks have them now.
        """
        path = option_checks.path("the folder", folder)
        targets = () if into is None else parts.listed(into)
        tables.say(saved_state.load(self._session, path, folders.read(path), targets))

    def resize(self, n: int) -> None:
        """Go on with `n` new ranks, which get the trained state."""
        tables.say(resize.resize(self._session, n))

    def interrupt(self) -> None:
        """Stop what is running, from another thread. If that is ignored, a second call kills the rank."""
        self._session.interrupt()

    def restart(self) -> None:
        """Replace the ranks with new ones, which have no variables."""
        self._session.restart()

    def close(self) -> None:
        """End the ranks, and remove their temp files."""
        self._session.close()

    def detach(self) -> None:
        """Leave a world that has a name running, for `nbdist.attach` to take up again."""
        self._session.detach()

    def status(self) -> tuple[status.RankStatus, ...]:
        """Each rank's state, pid, host, device, threads, CPU use and memory. It answers while they are busy."""
        return self._session.status()

    def __enter__(self) -> World:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a World stays in the process that made it")

    def __repr__(self) -> str:
        return f"<World: {self._session.describe()}>"

    def _repr_html_(self) -> str:
        rows = html_page.table(*status.table(self.status())) if self._session.running else ""
        return html_page.standalone(html_page.note(self._session.describe()) + rows)

    def _perform(self, task: Code | Function | Values, ranks: Ranks, timeout: float | None, **more: Any) -> FinishedRun:
        return self._session.perform(self._session.request(task, ranks, timeout, **more))


def _is_variable(namespace: Mapping[str, Any], name: str, value: object) -> bool:
    return name in namespace and namespace[name] is value


def world_of(session: Session) -> World:
    world = World.__new__(World)
    world._session = session
    return world
