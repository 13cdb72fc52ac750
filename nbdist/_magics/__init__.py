"""The IPython interface, thin over a session: `routing` and `arguments` lead to `cells` or to `verbs`."""
