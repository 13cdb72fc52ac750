"""Starts and ends processes. `launcher` is the interface, and `selection` picks one.

`local` ranks are forked by a `supervisor`, kept ready in `warm_supervisors`. `torchrun` and `on_ray` open a `cluster`.
"""
