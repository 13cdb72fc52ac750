"""A rank's process, which joins the other packages' `rank_` modules.

`main` makes the rank's `parts`, has `patching` change what a rank needs changed in Python and in libraries, and then
answers requests. It runs each `cell` in a `shell`, while the `control` thread probes it and sends `interrupts`.
A running cell lets the notebook look at its variables during `pauses`. `mapping` is the rank's part in a map, and
`reserves` keeps the user's code from using up what the rank needs.
"""
