"""The debugger and its `prompts`, completion, `profiles`, `compare`, `export`, and the doctor's `diagnosis`.

For `show`, each rank summarizes its share of a value in `spread`, and `spread_pictures` draws the summaries. What
`compare` and `profiles` find is laid out by `tables`. `folding` shortens the lists of names in both kinds of output.

An export passes through these files:

    export_steps -> export_flow -> export_slicing, export_sides -> export
"""
