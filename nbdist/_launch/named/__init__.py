"""The way to a named world's host, which is the process that holds its launcher.

`registry` finds a host by its name, `wire` has the messages, and `link` is the launcher that passes each call on.
"""
