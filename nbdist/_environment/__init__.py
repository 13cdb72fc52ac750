"""What a world asks for, what the machine has, and the state of the process that ranks follow.

`options` and `hardware` give a `placement`, which `rank_device` takes up. `process_state` is captured before each
cell, with the libraries' `settings`, and applied by `rank_process_state` and `rank_settings`.
"""
