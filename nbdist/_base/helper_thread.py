"""Calls a function on a thread that can be left behind if the function never returns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start(compute: Callable[[], T]) -> Future[T]:
    outcome = Future[T]()

    def settle() -> None:
        try:
            outcome.set_result(compute())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=settle, name="nbdist-helper", daemon=True).start()
    return outcome
