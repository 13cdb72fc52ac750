"""Process groups: making, counting, checking, cutting and remaking them.

`rank_process_groups` makes them, cuts their `rank_sockets`, and has `rank_repoint` put new ones in their place.
`rank_counter` reports their traffic to `groups`. Under `--check`, `rank_check` asks `check` before each call.
"""
