"""JAX's names for the collectives, for use inside `shard_map` or `spmd`.

They take JAX's arguments, nested tuples and dicts of arrays included, and give its shapes and
dtypes. Rounding and NaN follow meshsim's rules, and arrays of 64-bit dtypes stay 64-bit.

Each raises MeshsimError outside a program, and ShardingError for an axis that the mesh lacks.
"""

from meshsim.lax.axes import axis_index, axis_size, pcast
from meshsim.lax.moves import (
    all_gather,
    all_to_all,
    pbroadcast,
    ppermute,
    pshuffle,
    pswapaxes,
    ragged_all_to_all,
)
from meshsim.lax.reductions import pmax, pmean, pmin, psum, psum_scatter

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "pbroadcast",
    "pcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "pshuffle",
    "psum",
    "psum_scatter",
    "pswapaxes",
    "ragged_all_to_all",
]
