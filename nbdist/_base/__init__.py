"""What every package shares: `errors`, the phrases of `text`, the user's `stacks`, and the cells' `sources`.

`after_import`, `collector` and `helper_thread` work with Python's importer, garbage collector and threads.
`libraries` tells installed code from the user's, and `debug_log` sets up the log.
"""
