"""Process groups: making, counting, checking, cutting and remaking them.

`rank_process_groups` makes them, cuts their `rank_sockets`, and has `rank_repoint` put new ones in their place.
`rank_counter` reports their traffic to `groups`. Under `--check`, `rank_check` asks `check` before each call.
Where gloo on Linux is not all: `rank_nccl` connects and aborts, `numbering` reads either backend's records,
`rank_staging` takes a device's tensors through gloo, and `rank_waking` keeps a Mac's waits where a cut can end them.
"""
