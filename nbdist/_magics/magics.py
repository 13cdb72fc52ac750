"""`%%distributed` and `%distributed`."""

import argparse
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from traitlets import Enum, Int, List, TraitError, Unicode, Union, observe, validate

from .._compat import ipython
from .._output import views
from .._session import requests
from .._variables.ordinary_cells import Tracker
from . import arguments, cells, verbs
from .auto_splitting import AUTOMATIC
from .completion import Completion
from .routing import Router
from .usage import usage_errors

_CELL = arguments.cell_parser()
_LINE = arguments.line_parser()


def _magic(kind: Any, parser: arguments.Parser) -> Callable[[Any], Any]:
    def decorate(method: Any) -> Any:
        method.__doc__ = parser.format_help()
        return kind("distributed")(no_var_expand(method))

    return decorate


_local: Callable[[Any], Any] = cell_magic("local")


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
        ipython.number_cells(shell)
        self.tracker = Tracker(shell)
        self.router = Router(shell)
        self.editor = Completion(shell, self.router.runs_on_ranks)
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
        views.defaults.view = str(self.view)
        views.defaults.show = _shown(self.show)

    def _words(self, line: str) -> list[str]:
        # The comment goes first, since one bad `{x}` in it would stop all expansion.
        assert self.shell is not None
        return arguments.split(self.shell.var_expand(arguments.uncommented(line), depth=4))

    @_magic(cell_magic, _CELL)
    def distributed_cell(self, line: str, cell: str) -> None:
        with usage_errors():
            code = requests.code(
                cell,
                ipython.running_cell_name(self.shell),
                display=True,
                skipped=0 if line.endswith(AUTOMATIC) else 1,
            )
            words = self._words(line)
            arguments.check_kind(words, _LINE.verbs, in_cell=True)
            cells.run(_CELL.parse_args(words), code)

    @_magic(line_magic, _LINE)
    def distributed_line(self, line: str) -> None:
        with usage_errors():
            verb, _, rest = line.strip().partition(" ")
            if verb in ("compare", "show"):  # Their argument is Python, which must not be split into words.
                verbs.look(verb, rest.strip())
            else:
                words = self._words(line) or ["status"]
                arguments.check_kind(words, _LINE.verbs, in_cell=False)
                verbs.perform(_LINE.parse_args(words), self.router, self.tracker)

    @_local
    def local(self, line: str, cell: str) -> None:
        """Run this cell in the notebook, although `%distributed auto` is on."""
        # A cell that starts with it never gets here: the router takes the line off.
        if line.strip():
            raise UsageError("%%local takes no options")
        assert self.shell is not None
        self.shell.run_cell(cell)
