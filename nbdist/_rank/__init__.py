"""What runs in a rank's process. `main.serve` is the entry point."""
