"""Watching a cell, naming what went wrong, and repairing it.

`watch` fills a `cell_record` from `stalls`, `deadlocks`, `crashes` and `rank_failures`. `unmatched` adds the rest.
`repair` replaces ranks and groups, and resets the models' `replicas`. `error_messages` says what happened.
On a rank, `rank_replicas` answers for the models, with `rank_families`, `rank_gradients` and `rank_steps`.
"""
