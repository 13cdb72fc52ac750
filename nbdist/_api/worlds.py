"""`current`, `attach`, `launch`, `map` and `distributed`, which use the worlds that the magics use."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, overload

from .._environment.options import Options
from .._session import attaching, shared
from .._session.mapping import Mapper
from .._session.requests import function
from .._session.session import Session
from .results import Results, results_of
from .world import World, world_of

P = ParamSpec("P")

_worlds: dict[Session, World] = {}


def current() -> World:
    """The world that `%%distributed` uses. If there is none, the default one is started."""
    session = shared.current()
    if session is None:
        session, notes = shared.obtain(shared.choose({}), make_current=True)
        session.start_or_close(notes)
    return _world_of(session)


def attach(name: str) -> World:
    """Take up a named world, and make it the current one. A cell that is running goes on, and later calls queue."""
    return _world_of(attaching.attach_notebook(name))


def _world_of(session: Session) -> World:
    for closed in _worlds.keys() - shared.all_open():
        del _worlds[closed]
    return _worlds.setdefault(session, world_of(session))


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    n: int | None = None,
    timeout: float | None = None,
    retry: int = 0,
    **options: Any,
) -> Results:
    """Call `fn(*args, **kwargs)` on `n` ranks. Their world stays warm, and is shared with the magics."""
    task = function(fn, args, kwargs)
    session, notes = shared.obtain(shared.choose({"n": n, **options}), make_current=False)
    return results_of(session.perform(session.request(task, None, timeout, keep=True, retry=retry), notes=notes))


def map(fn: Callable[[Any], Any], items: Iterable[Any], *, batch_size: int | None = None, **options: Any) -> list[Any]:
    """`World.map`, on a warm world that is shared with the magics."""
    mapper = Mapper(fn, items, batch_size)
    return mapper.run(*shared.obtain(shared.choose(options), make_current=False))


@overload
def distributed(fn: Callable[P, Any], /) -> Callable[P, Results]: ...
@overload
def distributed(*, n: int | None = None, **options: Any) -> Callable[[Callable[P, Any]], Callable[P, Results]]: ...
def distributed(fn: Any = None, /, **options: Any) -> Any:
    """Decorate a function so that calling it launches it, with these options."""
    Options().updated({name: value for name, value in options.items() if name not in ("timeout", "retry")})

    def decorate(fn: Callable[P, Any]) -> Callable[P, Results]:
        if not callable(fn):
            raise TypeError(f"@distributed takes its options by name, as in @distributed(n={fn!r})")
        signature = inspect.signature(fn)

        @functools.wraps(fn)
        def launcher(*args: P.args, **kwargs: P.kwargs) -> Results:
            signature.bind(*args, **kwargs)
            return launch(fn, args, kwargs, **options)

        return launcher

    return decorate if fn is None else decorate(fn)
