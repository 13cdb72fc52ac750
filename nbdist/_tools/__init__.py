"""The debugger and its `prompts`, completion, `profiles`, `compare`, `export`, and the doctor's `diagnosis`.

`show` draws `spread_pictures` of each rank's `spread`. It shares its `folding` of names with `compare`, whose findings
become `tables`.

    export_steps -> export_flow -> export_slicing, export_sides -> export
"""
