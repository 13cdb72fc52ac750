"""Any value to bytes and back.

`pickling` takes `definitions` by value, `tensors` and `arrays` by their `memory`, and DTensors as `shards`.
`anatomy` takes one object apart and refills it. `remaking` follows recipes, and `mapped_files` names an
array's file in place of its elements. `device_sums` hashes memory on the GPU where it lies.
`small_values` pickles what holds no tensors, and `unpicklable` finds the part that fails. `global_names` tells what
code reads, and `rank_workers` serves DataLoaders.
"""
