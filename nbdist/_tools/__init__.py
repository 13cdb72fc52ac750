"""The debugger and `prompts`, completion, `profiles`, `compare` and `export`. `tables` shows their findings."""
