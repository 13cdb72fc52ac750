"""Every use of a private torch API. A new torch release can break nbdist only here.

`values` serves both sides. `groups`, `models` and `dispatch` import torch, and serve the ranks.
"""

from .values import (
    as_leaf,
    coo_parts,
    describe_placement,
    is_dtensor,
    is_plain_tensor,
    shard_rows,
    unsharded_module,
    unwrap,
    version,
)

__all__ = [
    "as_leaf",
    "coo_parts",
    "describe_placement",
    "is_dtensor",
    "is_plain_tensor",
    "shard_rows",
    "unsharded_module",
    "unwrap",
    "version",
]
