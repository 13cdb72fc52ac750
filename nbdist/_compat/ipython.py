"""The parts of IPython that are private, or that differ between its versions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from IPython.core import async_helpers
from IPython.core.completer import SimpleCompletion, context_matcher
from IPython.core.displayhook import DisplayHook
from IPython.core.getipython import get_ipython


class Autoreload(NamedTuple):
    everything: bool
    chosen: tuple[str, ...]
    skipped: tuple[str, ...]

    def covers(self, module: str) -> bool:
        return module not in self.skipped and (self.everything or module in self.chosen)


def _reloader() -> Any:
    shell = get_ipython()
    return getattr(shell and shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)


def autoreload() -> Autoreload | None:
    """None if it is off."""
    if (reloader := _reloader()) is None or not reloader.enabled:
        return None
    return Autoreload(reloader.check_all, tuple(reloader.modules), tuple(reloader.skip_modules))


def set_autoreload(wanted: Autoreload | None) -> None:
    shell: Any = get_ipython()
    if _reloader() is None:
        shell.run_line_magic("load_ext", "autoreload")
    (reloader := _reloader()).enabled = wanted is not None
    if wanted is not None:
        reloader.check_all = wanted.everything
        reloader.modules, reloader.skip_modules = (dict.fromkeys(names, True) for names in wanted[1:])


def cell_name(filename: str) -> str | None:
    """What tracebacks call the file of an ordinary cell."""
    shell = get_ipython()
    return " ".join((shell and shell.compile.format_code_name(filename)) or ()) or None


def running_cell_name(shell: Any) -> str:
    """In IPython 9, `execution_count` has already moved on."""
    return f"Cell In[{len(shell.history_manager.input_hist_raw) - 1}]"


def failed_cells(shell: Any) -> set[int]:
    """Their numbers. IPython 8 keeps none."""
    return set(getattr(shell.history_manager, "exceptions", ()))


def event_loop() -> Any:
    return async_helpers.get_asyncio_loop()


def ends_with_semicolon(python: str) -> bool:
    return bool(DisplayHook.semicolon_at_end_of_expression(python))


def add_completer(shell: Any, complete: Callable[[str, str], tuple[str, list[str]]]) -> Callable[[], None]:
    """`complete(cell, line up to the cursor)` gives the fragment and its completions. Return what removes it."""

    def match(context: Any) -> Any:
        fragment, found = complete(context.full_text, context.text_until_cursor)
        return {"completions": list(map(SimpleCompletion, found))} | ({"matched_fragment": fragment} if found else {})

    shell.Completer.custom_matchers.append(matcher := context_matcher(identifier="nbdist")(match))
    return partial(shell.Completer.custom_matchers.remove, matcher)
