"""The stand-in, which is in charge of a named world while nobody is attached.

It attaches as a notebook would, so retry and autosave go on with the same code. It exits when it is taken over.
"""

import logging
import time
from concurrent import futures

from .._base import text
from .._base.errors import BadOption, Explained
from .._launch.named import wire
from .._session import saved_state
from .._session.session import Session
from . import guest

_log = logging.getLogger(__name__)


def main(name: str) -> None:
    try:
        attached = guest.attach(name, "the stand-in", wire.Role.STAND_IN)
    except BadOption:
        return
    session = attached.session
    failure = None
    if attached.running is not None:
        futures.wait([attached.running])
        failure = attached.running.exception()
    if not session.running and not session.closed:
        session.close(last_words=f"ended {_now()}, since its ranks were gone: {failure}")
    while not session.wait_until_closed(session.options.linger):
        _save_and_end(session, name)


def _save_and_end(session: Session, name: str) -> None:
    """If the state cannot be saved, the world stays, since it is the only copy."""
    try:
        way_on = saved_state.save_for_good(session, f"saved-from-{name}")
    except (Explained, BadOption, RuntimeError):
        _log.debug("The idle world could not be saved.", exc_info=True)
        return
    words = f"ended {_now()}, after {text.duration(session.options.linger)} with nobody attached and nothing running."
    session.close(last_words=f"{words} {way_on}".strip())


def _now() -> str:
    return time.strftime("on %A at %H:%M")
