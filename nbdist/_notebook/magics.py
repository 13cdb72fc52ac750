"""`%%distributed` and `%distributed`."""

from __future__ import annotations

import argparse
import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from traitlets import Enum, Int, List, TraitError, Unicode, Union, observe, validate

from .._api import world as api
from .._api import worlds
from .._control import objects
from .._control.options import rank_list, seconds
from .._launchers import warm
from .._view import views
from .._wire import output
from .._wire.errors import BadOption
from . import arguments, verbs
from .tracking import Tracker

_CELL, _LINE = arguments.cell_parser(), arguments.line_parser()


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        if output.emit is not None:
            raise BadOption("this code is already running on a rank")
        yield
    except BadOption as error:
        raise UsageError(str(error)) from None


def _magic(kind: Any, parser: arguments.Parser) -> Callable[[Any], Any]:
    def decorate(method: Any) -> Any:
        method.__doc__ = parser.format_help()
        return kind("distributed")(no_var_expand(method))

    return decorate


def _check_syntax(lines: list[str]) -> list[str]:
    """Raised before the cell runs, a syntax error shows as in any cell: once, and with no stack."""
    if len(lines) == 1 and lines[0].startswith("get_ipython().run_cell_magic('distributed', "):
        _, _, body = ast.literal_eval(lines[0].removeprefix("get_ipython().run_cell_magic"))
        api.code(body, "the cell", display=True, skipped=1)
    return lines


def _shown(value: Any) -> tuple[int, ...] | None:
    parsed = arguments.shown_ranks(value if isinstance(value, str) else str(value))
    return None if isinstance(parsed, str) else parsed


@magics_class
class Distributed(Magics):
    view = Enum(views.MODES, "auto", help="How the ranks' output is shown.").tag(config=True)
    show = Union(
        [Unicode(), Int(), List(Int())], default_value="all", help="Whose output is shown: 'all', 0 or '0,2-3'."
    ).tag(config=True)

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.tracker = Tracker(shell)
        self._publish_defaults()

    @validate("show")
    def _check_show(self, proposal: Any) -> Any:
        try:
            _shown(proposal.value)
        except argparse.ArgumentTypeError as error:
            raise TraitError(str(error)) from None
        return proposal.value

    @observe("view", "show")
    def _publish_defaults(self, _: object = None) -> None:
        views.defaults.view, views.defaults.show = str(self.view), _shown(self.show)

    def _count(self) -> int:
        """The number of the running cell. In IPython 9, `execution_count` has already moved on."""
        history = self.shell and self.shell.history_manager
        return len(history.input_hist_raw) - 1 if history else 0

    def _words(self, line: str) -> list[str]:
        # The comment goes first, since one bad `{x}` in it would stop all expansion.
        assert self.shell is not None
        return arguments.split(self.shell.var_expand(arguments.uncommented(line), depth=4))

    @_magic(cell_magic, _CELL)
    def distributed_cell(self, line: str, cell: str) -> None:
        with _usage_errors():
            self._run(_CELL.parse_args(self._words(line)), cell)

    @_magic(line_magic, _LINE)
    def distributed_line(self, line: str) -> None:
        with _usage_errors():
            verbs.perform(_LINE.parse_args(self._words(line) or ["status"]))

    def _run(self, given: argparse.Namespace, cell: str) -> None:
        assert self.shell is not None
        namespace = self.shell.user_ns
        api.check_names([*given.pull, *([] if given.o is None else [given.o])], sending=False)
        api.check_names(given.push, sending=True)
        if given.o in given.pull:
            raise BadOption(f"-o and --pull both name `{given.o}`")
        for name in set(given.push) - objects.Namespace.capture().values.keys() if given.push else ():
            raise BadOption(f"cannot push `{name}`: the notebook has no such variable")
        if given.timeout is not None:
            seconds("the timeout", given.timeout)
        code = api.code(cell, f"Cell In[{self._count()}]", display=True, skipped=1)
        choice = worlds.choose(arguments.world_options(given))
        ranks = rank_list(given.ranks, choice.placement.size)
        settings = replace(views.defaults, view=given.view or views.defaults.view)
        if given.show is not None:
            settings.show = None if given.show == "all" else rank_list(given.show, choice.placement.size)
        if given.fresh:
            world, notes = api.World._unstarted(choice.options, choice.placement), list[str]()
        else:
            world, notes = worlds.obtain(choice, make_current=True)
        try:
            transfers = {
                "push": tuple(given.push),
                "pull": tuple(dict.fromkeys(given.pull)),
                "pull_from": ranks[:1],
                "binds": True,
            }
            request = world._request(
                code, ranks, given.timeout, keep=given.o is not None, check=given.check, **transfers
            )
            run = world._perform(request, settings, notes)
        finally:
            if given.fresh:
                world.close()
        for name, value in run.outcome.pulled.get(ranks[0], {}).items():
            namespace[name] = value
            objects.note_snapshot(name, value, run.outcome.source)
        if given.o is not None:
            namespace[given.o] = run.results()
            objects.note_snapshot(given.o, namespace[given.o], "-o")


def load(shell: Any) -> None:
    with _usage_errors():
        warm.get()
    shell.register_magics(Distributed(shell))
    shell.input_transformers_post.append(_check_syntax)


def unload(shell: Any) -> None:
    """The worlds stay, so that `%reload_ext` costs no variables."""
    shell.magics_manager.registry.pop("Distributed").tracker.close()
    shell.input_transformers_post.remove(_check_syntax)
    for table in shell.magics_manager.magics.values():
        table.pop("distributed", None)
