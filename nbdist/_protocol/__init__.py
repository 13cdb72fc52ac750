"""What the notebook and a rank say to each other, and how it gets there.

`messages` go over a `channel`, with large values in `spill` files, and between machines by `streaming`. `traffic`
describes collectives. What a rank shows comes down its pipes as `output`, to which a run adds its `progress`.
Some subjects have messages of their own: `regrouping`, `snapshots`, `saved_files`, the `pieces` of a map,
`observations` of training, and the `pauses` of a running cell.
"""
