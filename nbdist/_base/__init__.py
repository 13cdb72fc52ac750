"""What every package shares: `errors`, the phrases of `text`, the user's `stacks`, and the cells' `sources`."""
