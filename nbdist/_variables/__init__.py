"""Which values a cell needs, and whose are newer.

    out:   needs -> scan -> conflicts -> changes -> shipment -> rank_variables      (`sync` drives these)
    home:  rank_fetch -> fetch

Each object that is sent gets one of the `tokens`, and a `fingerprint` of its `object_state`. Many small objects share
one token, in `blocks`, and `shared_memory` finds the arrays that must travel together. The `ledger` records what each
rank has. `ordinary_cells` and `notebook_objects` follow what the notebook does. On a rank, `rank_references` finds
where its objects lead, and `rank_changes` which of them a cell changed.

`patches` and `registrations` are variables at `places` in imported modules. `import_watch` has the `module_contents` of
the user's `own_modules` recorded, and what differs from those is a patch too. `parallel` loads a plain model into its
wrapped twin.

To understand the package, read `ledger`, `fingerprint`, `needs` and `sync`, in that order.
"""
