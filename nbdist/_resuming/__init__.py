"""Snapshots inside a running cell, and going on from one.

    notebook:  safe_points -> lining_up                      when to pause, and whether the ranks' places fit together
    rank:      rank_pausing -> rank_loops -> rank_replay     where the loops are, and how they go on
    both:      loops, and stopped_source for `export`        the cell's syntax tree

A *safe point* is the boundary between two iterations of a loop in the cell itself. All state is then in variables,
except for the loops' iterators. Those are put into one more variable, the *position*. So snapshots, `undo`, `save` and
`load` carry it like any other, and to resume is to enter the loops with the position's iterators.
"""
