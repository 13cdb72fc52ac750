"""Which values a cell needs, and whose are newer.

    out:  needs -> scan -> changes -> sync -> shipment -> rank_variables        home:  rank_fetch -> fetch

Each object that is sent gets one of the `tokens`, and a `fingerprint` of its `object_state`. The `ledger` holds what
each rank has. `ordinary_cells` and `notebook_objects` follow the notebook, and `rank_references` a rank's objects.
Small objects go in `blocks`. `patches` and `registrations` are variables at `places` in imported modules, and
`parallel` loads a plain model into its wrapped twin. `import_watch` has the `module_contents` of the user's
`own_modules` recorded, and what differs from those is a patch too.
"""
