"""The notebook's handle on a set of running ranks.

`startup` boots each `process` of the `pool`, which sends requests, and passes output to the `job` and the `logs`.
"""
