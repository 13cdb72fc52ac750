"""Keeping and restoring the ranks' state.

    take:  keeper -> rank_survey (rank_memory) -> stores, points        restore:  undo, healing, saving -> rank_loading

After a cell, the `keeper` has each rank survey its variables into one record each, and write the chunks that its
node's `stores` lack. A point in the timeline of `points` holds the records. `undo`, `healing` and `saving` each choose
some for `restoring`. `folder` is the format of saved state, `resizing` says what fits another number of ranks, and
`inventory` lists it all. `rank_snapshots` answers the requests.
"""
