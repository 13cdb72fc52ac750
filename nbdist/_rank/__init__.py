"""A rank's process, which joins the other packages' `rank_` modules.

`main` answers requests and runs each `cell` in a `shell`, while the `control` thread probes it and sends `interrupts`.
A running cell lets the notebook look at its variables during `pauses`. `mapping` is the rank's part in a map.
"""
