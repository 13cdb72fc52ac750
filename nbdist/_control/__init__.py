"""Runs cells on a world's ranks: which variables to send, what went wrong, and how to mend it."""
