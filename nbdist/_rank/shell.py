"""The IPython shell of a rank. It runs cells and sends what they display to the notebook."""

from __future__ import annotations

import ast
import base64
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from traitlets import Type
from traitlets.config import Config

from .._base import sources
from .._compat import ipython
from .._output import rank_capture
from .._protocol.output import Clear, Display
from .._tools import compare, spread
from .._variables import places


def _encoded(data: dict[str, Any]) -> dict[str, Any]:
    """Jupyter expects binary data, such as a PNG, in base64."""
    return {kind: base64.b64encode(item).decode() if isinstance(item, bytes) else item for kind, item in data.items()}


class _Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *_: Any, transient: Any = None, **options: Any) -> None:
        display_id = (transient or {}).get("display_id")
        rank_capture.emit(Display(_encoded(data), metadata or {}, display_id, bool(options.get("update"))))

    def clear_output(self, wait: bool = False) -> None:
        rank_capture.emit(Clear(wait))


class RankShell(InteractiveShell):
    display_pub_class = Type(_Publisher)

    console: Any = None
    after_reloads: Callable[[], None] | None = None  # called once `%autoreload` has had its turn

    @classmethod
    def create(cls) -> RankShell:
        if not cls.initialized():
            config = Config()
            config.HistoryManager.enabled = False
            config.InteractiveShell.cache_size = 0  # `Out` would pin every result's tensors
            config.InteractiveShell.display_page = True  # `x?` has no pager
            cls.instance(config=config)
            del sys.ps1  # Lightning takes it for a session in which DDP cannot run
        return cls.instance()

    def preload(self, **values: object) -> None:
        """Give cells these variables."""
        self.user_ns.update(values)
        self._preloaded = dict(self.user_ns)

    def protect_preloaded_names(self) -> None:
        """Have `%reset` put the preloaded variables back, and leave the notebook's patches alone."""

        def reset(magic: Callable[[str], object], line: str) -> None:
            patches = {name: value for name, value in self.user_ns.items() if name.startswith(places.PREFIX)}
            magic(line)
            self.user_ns.update(self._preloaded | patches)

        shell: Any = self
        for name in ("reset", "reset_selective"):
            shell.magics_manager.magics["line"][name] = partial(reset, shell.find_line_magic(name))

    def init_virtualenv(self) -> None:
        """Do nothing, since a rank takes its `sys.path` from the notebook."""

    def enable_gui(self, gui: str | None = None) -> None:
        """A rank has no window, but `%matplotlib inline` asks for this."""

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        """Magics such as `%run` and `%%time` show an error instead of raising it. It must still fail the cell."""
        error = (exc_tuple or sys.exc_info())[1]
        if error is not None:
            raise error

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    def debugger(self, force: bool = False) -> None:
        self.console.post_mortem()

    def summarise(self, verb: str, value: object, name: str) -> object:
        if verb == "compare":
            return compare.of(value, name, self.user_ns)
        return spread.of(value, name, self.user_ns)

    def run_source(
        self,
        python: str,
        filename: str,
        label: str = "",
        display: bool = False,
        rewrite: Callable[[ast.Module, str], None] | None = None,
    ) -> Any:
        """Run a cell whose magics are already rewritten. Return its last expression, or raise its error."""
        sources.remember(filename, label, python)
        with self.cell(python):
            tree = self.transform_ast(self.compile.ast_parse(python, filename))  # type: ignore[no-untyped-call]
            if rewrite is not None:
                rewrite(tree, filename)
            result = self._evaluate(tree, filename)
            if display and result is not None and not ipython.ends_with_semicolon(python):
                self._show(result)
        return result

    @contextmanager
    def cell(self, source: str = "") -> Iterator[None]:
        """Fire the events that autoreload and inline plots listen to."""
        info = ExecutionInfo(source, False, False, True, None)
        self.last_execution_result = ExecutionResult(info)  # `%xdel` looks at it.
        self.events.trigger("pre_execute")
        self.events.trigger("pre_run_cell", info)
        if self.after_reloads is not None:
            self.after_reloads()
        try:
            with self.builtin_trap, self.display_trap:
                yield
        finally:
            self.events.trigger("post_execute")
            self.events.trigger("post_run_cell", ExecutionResult(info))

    def _evaluate(self, tree: ast.Module, filename: str) -> Any:
        """Run the statements, and return the value of the last one if it is an expression."""
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            self._execute(tree, filename, "exec")
            return None
        tree.body.pop()
        self._execute(tree, filename, "exec")
        return self._execute(ast.Expression(last.value), filename, "eval")

    def _execute(self, tree: ast.AST, filename: str, mode: str) -> Any:
        """Compile and run the tree. With a top-level `await` it gives a coroutine, which is run to its end."""
        with self.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            code = self.compile(tree, filename, mode)  # type: ignore[arg-type]
        outcome = eval(code, self.user_ns)
        if not code.co_flags & inspect.CO_COROUTINE:
            return outcome
        loop = ipython.event_loop()
        task = loop.create_task(outcome)
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()  # Otherwise an interrupted cell would resume during a later one.

    def _show(self, value: object) -> None:
        assert self.display_formatter is not None
        data, metadata = self.display_formatter.format(value)
        if data:
            rank_capture.emit(Display(_encoded(data), metadata, result=True))
