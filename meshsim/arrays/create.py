"""The three ways to make a sharded array."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.buffers import uninitialised
from meshsim.arrays.movers import retiler
from meshsim.arrays.tiling import Tiling, tiling, uncut
from meshsim.errors import ShardingError
from meshsim.schedules.collectives import check_reduction
from meshsim.sharding import Mesh, NamedSharding, PartitionSpec
from meshsim.sharding.mesh import axis_sizes_of
from meshsim.sharding.named_sharding import Shape, checked_shape
from meshsim.support.memory import as_native, native_dtype, raw_bytes, require_host_memory


def _checked_tiling(shape: Shape, dtype: DTypeLike, mesh: Mesh, spec: PartitionSpec) -> Tiling:
    spec = NamedSharding(mesh, spec).spec
    dtype = native_dtype(dtype, ShardingError)
    if spec.unreduced:
        check_reduction("sum", dtype, ShardingError)
    return tiling(checked_shape(shape), dtype, spec, axis_sizes_of(mesh))


def abstract(shape: Shape, dtype: DTypeLike, mesh: Mesh, spec: PartitionSpec) -> ShardedArray:
    """Make an array with no data. Every operation works on it, and is priced, at any size.

    Args:
        shape: That of the global value.
        dtype: A NumPy dtype or its name, such as "bfloat16". It sets the bytes that move.
        mesh: The devices to spread it over.
        spec: Which mesh axes cut each dimension, and which hold partial sums.

    Returns:
        An array whose shards have shapes and places, but no values.

    Raises:
        ShardingError: If the shape or dtype is malformed, or the spec does not fit it or the mesh.

    Example:
        >>> from meshsim import P
        >>> abstract((10**6, 10**6), "bfloat16", Mesh({"x": 1000}), P("x")).shards[-1].shape
        (1000, 1000000)
    """
    return ShardedArray(mesh, _checked_tiling(shape, dtype, mesh, spec), None)


def shard(array: ArrayLike, mesh: Mesh, spec: PartitionSpec) -> ShardedArray:
    """Copy an array onto a mesh.

    A dimension that does not divide evenly is cut into chunks of `ceil(size / n)`.

    Args:
        array: The global value.
        mesh: The devices to spread it over.
        spec: Which mesh axes cut each dimension, and which hold partial sums. Along an unreduced
            axis, the first device gets the value and the others get zeros.

    Returns:
        An immutable copy, of which each device holds its block.

    Raises:
        ShardingError: If the array is ragged or holds objects, or the spec does not fit it or the
            mesh.
        OutOfMemoryError: If the data would take over half of the host's memory. Use `abstract`.

    Example:
        >>> from meshsim import P
        >>> [s.data.tolist() for s in shard(range(5), Mesh({"x": 4}), P("x")).shards]
        [[0, 1], [2, 3], [4], []]
    """
    value = as_native(array, ShardingError)
    target = _checked_tiling(value.shape, value.dtype, mesh, spec)
    require_host_memory(target.nbytes, f"{target.pieces:,} partial sums of shape {value.shape}")
    source = raw_bytes(value)
    source.setflags(write=False)  # the kernels are compiled to read such buffers
    return ShardedArray(mesh, target, retiler(uncut(target), target)(source))


def from_shards(arrays: Iterable[ArrayLike], mesh: Mesh, spec: PartitionSpec) -> ShardedArray:
    """Make a sharded array out of what each device is to hold.

    Args:
        arrays: One for each device, in mesh order. Replicas must have the same bits.
        mesh: The devices that hold them.
        spec: How they fit together: which axes cut each dimension, and which hold partial sums.

    Returns:
        An immutable copy. Its shape follows from the shards' and the spec.

    Raises:
        ShardingError: If there is not one array for each device, their dtypes or shapes do not fit
            together, or replicas differ.
        OutOfMemoryError: If the data would take over half of the host's memory. Use `abstract`.

    Example:
        >>> from meshsim import P
        >>> np.asarray(from_shards([[1, 2], [10, 20]], Mesh({"x": 2}), P(unreduced={"x"}))).tolist()
        [11, 22]
    """
    shards = [as_native(array, ShardingError) for array in arrays]
    if len(shards) != NamedSharding(mesh, spec).mesh.size:
        raise ShardingError(f"the mesh has {mesh.size:,} devices, but got {len(shards):,} arrays.")
    for position, each in enumerate(shards):
        if (each.dtype, each.ndim) != (shards[0].dtype, shards[0].ndim):
            raise ShardingError(
                f"shard 0 is {shards[0].dtype}{list(shards[0].shape)} but shard {position} is "
                f"{each.dtype}{list(each.shape)}. Give all one dtype and number of dimensions."
            )
    target = _checked_tiling(_global_shape(shards, mesh, spec), shards[0].dtype, mesh, spec)
    require_host_memory(target.nbytes, f"these shards of an array of shape {target.shape}")
    buffer = uninitialised(target.nbytes)
    holder: dict[int, int] = {}
    for position, (block, each) in enumerate(zip(target.block_of.tolist(), shards, strict=True)):
        if each.shape != target.block_shape(block):
            raise ShardingError(
                f"shard {position} has shape {each.shape}, but {target.spec} cuts {target.shape} "
                f"in chunks of ceil(size / n), which gives it {target.block_shape(block)}."
            )
        stored = buffer[target.offsets[block] : target.offsets[block + 1]]
        if (first := holder.setdefault(block, position)) == position:
            stored[:] = raw_bytes(each)
        elif each is not shards[first] and not np.array_equal(stored, raw_bytes(each)):
            raise ShardingError(
                f"shards {first} and {position} are replicas under {target.spec}, but they differ. "
                "If they are partial sums, name their axis in unreduced={...}."
            )
    return ShardedArray(mesh, target, buffer)


def _global_shape(shards: list[NDArray[Any]], mesh: Mesh, spec: PartitionSpec) -> list[int]:
    """Add up the lengths along each dimension's axes."""
    outline = _checked_tiling((0,) * shards[0].ndim, bool, mesh, spec)
    holders = np.unique(outline.block_of, return_index=True)[1]
    return [
        sum(shards[position].shape[dimension] for position in holders[outline.groups(axes)[0]])
        for dimension, axes in enumerate(outline.cuts)
    ]
