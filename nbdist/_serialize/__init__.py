"""Any value to bytes and back.

`pickling` takes `definitions` by value, `tensors` and `arrays` by their `memory`, and DTensors as `shards`.
`unpicklable` finds the part that fails. `global_names` tells what code reads, and `rank_workers` serves DataLoaders.
"""
