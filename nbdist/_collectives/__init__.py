"""Process groups: making, counting, checking, cutting and remaking them.

`rank_process_groups` makes them, cuts their `rank_sockets`, and has `rank_repoint` put new ones in their place.
`rank_counter` reports their traffic to `groups`. Under `--check`, `rank_check` asks `check` before each call.
`rank_threads` finds the user's other threads, and `numbering` matches the flight recorder's entries with the counts.
`rank_init_calls` lets scripts for torchrun call `init_process_group`.

The rest serves other set-ups than gloo on Linux: `rank_connecting` and `rank_nccl` connect and abort NCCL,
`rank_staging` takes a device's tensors through gloo, and `rank_waking` keeps a Mac's waits where a cut ends them.
"""
