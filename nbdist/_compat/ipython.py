"""The parts of IPython that are private, or that differ between its versions."""

import asyncio
import io
import tokenize
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, cast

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
    """Return the settings of `%autoreload`, or None if it is off."""
    reloader = _reloader()
    if reloader is None or not reloader.enabled:
        return None
    return Autoreload(reloader.check_all, tuple(reloader.modules), tuple(reloader.skip_modules))


def set_autoreload(wanted: Autoreload | None) -> None:
    shell: Any = get_ipython()
    if _reloader() is None:
        shell.run_line_magic("load_ext", "autoreload")
    reloader = _reloader()
    reloader.enabled = wanted is not None
    if wanted is not None:
        reloader.check_all = wanted.everything
        reloader.modules = dict.fromkeys(wanted.chosen, True)
        reloader.skip_modules = dict.fromkeys(wanted.skipped, True)


def cell_name(filename: str) -> str | None:
    """Return what tracebacks call the file of an ordinary cell."""
    shell: Any = get_ipython()
    compiler = getattr(shell, "compile", None)
    if hasattr(compiler, "format_code_name"):
        words = shell.compile.format_code_name(filename) or ()
        return " ".join(words) or None
    numbers = getattr(compiler, "_nbdist_numbers", {})
    return f"Cell In[{numbers[filename]}]" if filename in numbers else None


def number_cells(shell: Any) -> None:
    """Note for `cell_name` which cell each file name stands for, which IPython 7 forgets."""
    compiler = shell.compile
    if hasattr(compiler, "format_code_name") or hasattr(compiler, "_nbdist_numbers"):
        return
    compiler._nbdist_numbers = {}
    original = compiler.cache

    def cache_and_number(code: str, number: int = 0, *args: Any, **kwargs: Any) -> Any:
        name = original(code, number, *args, **kwargs)
        compiler._nbdist_numbers[name] = number
        return name

    compiler.cache = cache_and_number


def running_cell_name(shell: Any) -> str:
    """The number comes from the history, since in IPython 9 `execution_count` has already moved on."""
    if IPython.version_info < (8,):  # It counts a cell that a transformer refused, but leaves it out of the history.
        return f"Cell In[{shell.execution_count}]"
    return f"Cell In[{len(shell.history_manager.input_hist_raw) - 1}]"


def failed_cells(shell: Any) -> set[int]:
    """Return the numbers of the cells that raised. IPython 8 keeps none."""
    return set(getattr(shell.history_manager, "exceptions", ()))


def event_loop() -> Any:
    return getattr(async_helpers, "get_asyncio_loop", _own_loop)()


@cache
def _own_loop() -> Any:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def ends_with_semicolon(python: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(python).readline)
    visible = [token.string for token in tokens if token.type not in _UNSEEN]
    return visible[-1:] == [";"]


def add_completer(shell: Any, complete: Callable[[str, str], tuple[str, list[str]]]) -> Callable[[], None]:
    """`complete(cell, line up to the cursor)` gives the fragment and its completions. Return what removes it."""
    if not _HAS_MATCHER_API:
        shell.Completer._complete = partial(_complete_too, shell.Completer._complete, complete)
        return partial(delattr, shell.Completer, "_complete")

    def match(context: Any) -> Any:
        fragment, found = complete(context.full_text, context.text_until_cursor)
        matches: dict[str, Any] = {"completions": list(map(completer.SimpleCompletion, found))}
        if found:
            matches["matched_fragment"] = fragment
        return matches

    matcher = completer.context_matcher(identifier="nbdist")(match)
    shell.Completer.custom_matchers.append(matcher)
    return partial(shell.Completer.custom_matchers.remove, matcher)


def _complete_too(usual: Any, complete: Callable[[str, str], tuple[str, list[str]]], **where: Any) -> Any:
    """Put our completions before the usual ones, in an IPython that has no API for that."""
    word, matches, origins, jedi = usual(**where)
    cell = where.get("full_text") or where.get("line_buffer") or ""
    line = cell.split("\n")[where["cursor_line"] or 0]
    fragment, found = complete(cell, line[: where["cursor_pos"]])
    ours = [word.removesuffix(fragment) + name for name in found]
    return word, [*ours, *matches], [*["nbdist"] * len(ours), *origins], jedi


def cell_publisher() -> Callable[[str, dict[str, Any]], object] | None:
    """Return a function that sends a message for the cell that runs now, from any thread and at any later time.

    Return None if that cell's output is captured.
    """
    publisher = getattr(get_ipython(), "display_pub", None)
    if publisher is None or getattr(publisher, "session", None) is None:
        return None
    return partial(publisher.session.send, publisher.pub_socket, parent=publisher.parent_header, ident=publisher.topic)


def running_cell_id(shell: Any) -> str | None:
    """Return the front end's name for the cell, which outlasts an edit."""
    request = getattr(shell, "parent_header", None) or {}
    metadata = request.get("metadata") or {}
    if metadata.get("cellId"):
        return cast(str, metadata["cellId"])
    colab = metadata.get("colab") or {}
    return colab.get("cell_id") or None
