"""The private parts of Python itself."""

import atexit


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
