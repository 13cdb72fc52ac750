"""Ranks on other machines.

A node reads the `join_file`, opens a `connection`, enters the `launcher`'s `roster`, and runs a `relay` to its own
ranks. torch's agent or Ray's driver runs in an `agent_process`. Slurm and ssh start the `node` program, and each is
a `provider`, which says why nodes are late or gone.
"""
