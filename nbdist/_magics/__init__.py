"""The IPython interface, thin over a session: `routing` and `arguments` lead to `cells` or to `verbs`.

`auto_mode` and `auto_splitting` pick the plain cells and lines that go to the ranks, and `history`
picks those that are exported or replayed.
"""
