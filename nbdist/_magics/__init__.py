"""The IPython interface, thin over a session: `routing` and `arguments` lead to `cells` or to `verbs`.

`auto_mode` picks the plain cells that go to the ranks, and `history` those that are exported or replayed.
"""
