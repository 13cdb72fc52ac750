"""Starts and ends processes. `launcher` is the interface, and `selection` picks one.

`local` ranks are forked by a `supervisor`, kept ready in `warm_supervisors`. `torchrun`, `on_ray`, `slurm` and `ssh`
open a `cluster`. The last two run the user's own `commands`. `slurm_request` decides what a new job asks for, and
`slurm_queue` reads what Slurm says of a job, which `slurm_job` follows until it ends.
"""
