"""The course of a cell in the notebook, which joins the other packages' notebook halves.

    caller:          session (or shared) -> requests -> waiting, or background
    world's thread:  world_thread -> retrying -> cell_runner -> tasks, cell_variables -> the ranks
    after a fault:   cell_runner -> recovery, and later resuming
    in a long cell:  cell_runner -> protection -> autosave
    a named world:   handover and view_relay -> the host -> attaching, in the next process

`everywhere` holds the cells that each new rank runs first, and `notes` warns of values that are not what they seem.
`collecting` fetches a cell's results, and `cell_history` keeps the cells that succeeded.

The world's thread also does other work: `mapping` runs a function over `map_items`, `state` does undo, and save and
load for `saved_state`. `resize` moves the state to other ranks, and `rescue` saves it before a cluster takes the nodes.
`now` asks for work in a running cell, `steering` does it once the `pause_coordinator` has made the ranks wait, and
`steered` keeps what it changed. `status` needs no pause.
`placing` finds out where a world would run, and the `doctor` tests a world of its own.
"""
