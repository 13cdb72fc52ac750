"""Keeping and restoring the ranks' state.

    take:     snapshotter -> surveying -> rank_survey -> graph, rank_memory -> rank_records -> archive -> stores, points
    restore:  undo, healing, in_step, loading -> restoring -> rank_restoring -> pairing -> rank_rebuilding
    save:     saving -> rank_state_dicts -> tensor_file -> file_writing -> rank_folder -> file_pieces -> folder

After a cell, the `snapshotter` has each rank take its variables apart into a `graph` of objects, and write the chunks
that its node's `stores` lack. A point in the timeline of `points` holds the records of that. To restore is to write a
graph into the objects that live, and to make only those that do not. What cannot be stored is a part: see `unstorable`.

The choices are pure functions. `evidence` says what is a replica, `heal_plan` what a new rank gets from whom,
`resizing` and `made_from_rank` what fits another number of ranks, and `pairing` which living object a stored one is.
`rank_into` serves `load --into`, and `inventory` serves `who`. `rank_snapshots` answers the requests. Folders of
version 1 go through `version_1`, `loading_version_1` and `rank_loading`.
"""
