"""The parts of IPython that are private, or that differ between its versions."""

import asyncio
import io
import tokenize
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import IPython
from IPython.core import async_helpers, completer
from IPython.core.getipython import get_ipython

_HAS_MATCHER_API = IPython.version_info >= (8, 6)
_UNSEEN = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT, tokenize.DEDENT)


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
    shell: Any = get_ipython()
    if hasattr(compiler := getattr(shell, "compile", None), "format_code_name"):
        return " ".join(shell.compile.format_code_name(filename) or ()) or None
    named = getattr(compiler, "_nbdist_numbers", {})
    return f"Cell In[{named[filename]}]" if filename in named else None


def number_cells(shell: Any) -> None:
    """IPython 7 forgets which cell a file name stands for."""
    if hasattr(compiler := shell.compile, "format_code_name") or hasattr(compiler, "_nbdist_numbers"):
        return
    compiler._nbdist_numbers, remember = {}, compiler.cache

    def cache_and_number(code: str, number: int = 0, *args: Any, **kwargs: Any) -> Any:
        compiler._nbdist_numbers[name := remember(code, number, *args, **kwargs)] = number
        return name

    compiler.cache = cache_and_number


def running_cell_name(shell: Any) -> str:
    """In IPython 9, `execution_count` has already moved on."""
    return f"Cell In[{len(shell.history_manager.input_hist_raw) - 1}]"


def failed_cells(shell: Any) -> set[int]:
    """Their numbers. IPython 8 keeps none."""
    return set(getattr(shell.history_manager, "exceptions", ()))


def event_loop() -> Any:
    return getattr(async_helpers, "get_asyncio_loop", _own_loop)()


@cache
def _own_loop() -> Any:
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop


def ends_with_semicolon(python: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(python).readline)
    return [token.string for token in tokens if token.type not in _UNSEEN][-1:] == [";"]


def add_completer(shell: Any, complete: Callable[[str, str], tuple[str, list[str]]]) -> Callable[[], None]:
    """`complete(cell, line up to the cursor)` gives the fragment and its completions. Return what removes it."""
    if not _HAS_MATCHER_API:
        shell.Completer._complete = partial(_complete_too, shell.Completer._complete, complete)
        return partial(delattr, shell.Completer, "_complete")

    def match(context: Any) -> Any:
        fragment, found = complete(context.full_text, context.text_until_cursor)
        matches = {"completions": list(map(completer.SimpleCompletion, found))}
        return matches | ({"matched_fragment": fragment} if found else {})

    shell.Completer.custom_matchers.append(matcher := completer.context_matcher(identifier="nbdist")(match))
    return partial(shell.Completer.custom_matchers.remove, matcher)


def _complete_too(usual: Any, complete: Callable[[str, str], tuple[str, list[str]]], **where: Any) -> Any:
    word, matches, origins, jedi = usual(**where)
    cell = where.get("full_text") or where.get("line_buffer") or ""
    fragment, found = complete(cell, cell.split("\n")[where["cursor_line"] or 0][: where["cursor_pos"]])
    ours = [word.removesuffix(fragment) + name for name in found]
    return word, [*ours, *matches], [*["nbdist"] * len(ours), *origins], jedi


def cell_publisher() -> Callable[[str, dict[str, Any]], object] | None:
    """Sends a message for the cell that runs now, from any thread and at any time. None if its output is captured."""
    publisher = getattr(get_ipython(), "display_pub", None)
    if publisher is None or getattr(publisher, "session", None) is None:
        return None
    return partial(publisher.session.send, publisher.pub_socket, parent=publisher.parent_header, ident=publisher.topic)


def running_cell_id(shell: Any) -> str | None:
    """The front end's name for the cell, which outlasts an edit."""
    metadata = (getattr(shell, "parent_header", None) or {}).get("metadata") or {}
    return metadata.get("cellId") or (metadata.get("colab") or {}).get("cell_id") or None
