"""The course of a cell in the notebook, which joins the other packages' notebook halves.

A `session`, its own or `shared`, queues `requests` on its `world_thread`, where the `cell_runner` carries them out.
The caller is `waiting` meanwhile, or leaves that to the `background`. `everywhere` holds the cells that each new
rank runs first, and `notes` tells of values that are stale or differ by rank.

Besides cells, the thread does `mapping` over `map_items`, and keeps the ranks' `state`, which `rescue` saves when nodes
are about to go. `looks` at a running cell are answered once the `pause_coordinator` has its ranks wait. The `doctor`
has its own session.
"""
