"""Watching a cell, naming what went wrong, and repairing it.

`watch` fills a `cell_record` from `deadlocks`, `crashes` and `rank_failures`, and `unmatched` adds what is left over.
`repair` replaces ranks and groups, and resets the models' `replicas`. `error_messages` says what happened.
"""
