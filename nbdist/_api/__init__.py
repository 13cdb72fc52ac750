"""The public Python names, thin over a session. Users' pickles name these modules, so they stay where they are."""
