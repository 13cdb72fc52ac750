"""Turns a run's events into a model of each rank's output, and that model into something to look at."""
