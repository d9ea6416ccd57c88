"""`shard_map`: a function of blocks, mapped over a mesh as in JAX."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshsim.arrays.array import ShardedArray, data_of
from meshsim.arrays.create import from_shards, shard
from meshsim.arrays.resharding import reshard
from meshsim.errors import ShardingError
from meshsim.layout.core import indices_of
from meshsim.runtime.buffers import describe
from meshsim.runtime.communicator import Communicator
from meshsim.runtime.jax_scalars import narrowed
from meshsim.runtime.launch import require_plain_function, spmd
from meshsim.runtime.pytrees import map_leaves, map_with_specs
from meshsim.sharding import Mesh, NamedSharding, PartitionSpec
from meshsim.sharding.mesh import axis_names_in
from meshsim.sharding.named_sharding import block_numbers
from meshsim.sharding.spec import axes_of
from meshsim.support.memory import as_native, raw_bytes

__tracebackhide__ = True


@dataclass(frozen=True)
class _Mapped:
    """An argument of which each rank gets its own block."""

    array: ShardedArray


def shard_map(
    f: Callable[..., Any] | None = None,
    mesh: Mesh | None = None,
    in_specs: Any = ...,
    out_specs: Any = None,
    *,
    axis_names: Iterable[str] = (),
    check_vma: bool = True,
    seed: int | None = None,
) -> Callable[..., Any]:
    """Map a function of blocks over a mesh, as JAX does. It communicates with `meshsim.lax`.

    Arguments and results may be nested tuples, lists and dicts, and so may their specs.

    Args:
        f: What each device does with its blocks, which are NumPy arrays. With None, the result is a
            decorator.
        mesh: The devices to run it on. It is required.
        in_specs: How each argument is cut. One whose spec is None is passed as it is. If this is
            left out, each ShardedArray keeps its own spec.
        out_specs: How the devices' results fit together. It is required. Along an axis that a spec
            leaves out, the result must be the same on all devices.
        axis_names: The only axes that blocks are cut along. With none, that is all of the mesh's.
        check_vma: Whether to check that such results are the same, bit for bit. If not, the first
            device's is taken.
        seed: Picks another order of turns, as for `spmd`.

    Returns:
        A function of whole arrays, plain or sharded, whose results are ShardedArrays.

    Raises:
        ShardingError: If `mesh` or `out_specs` is missing. The function raises it if a spec does
            not fit its array, or a result is not replicated as its spec says.

    Example:
        >>> from meshsim import P, lax
        >>> total = shard_map(lambda x: lax.psum(x.sum(), "i"), Mesh({"i": 2}), P("i"), P())
        >>> np.asarray(total(np.arange(4))).item()
        6
    """
    if not isinstance(mesh, Mesh) or out_specs is None:
        raise ShardingError("shard_map needs mesh=, a Mesh, and out_specs=.")
    manual = axis_names_in(
        sorted([axis_names] if isinstance(axis_names, str) else axis_names), mesh.axis_names
    )
    if f is None:
        specs = {"in_specs": in_specs, "out_specs": out_specs, "axis_names": manual}
        return functools.partial(shard_map, mesh=mesh, check_vma=check_vma, seed=seed, **specs)
    require_plain_function(f)
    automatic = set(mesh.axis_names) - set(manual or mesh.axis_names)

    @functools.wraps(f)
    def mapped(*args: Any) -> Any:
        placed = map_with_specs(
            functools.partial(_place, mesh, automatic), "args", in_specs, [args]
        )

        def program(comm: Communicator) -> Any:
            return f(*map_leaves(functools.partial(_block, comm.rank), placed))

        results = spmd(program, mesh, seed=seed)
        assemble = functools.partial(_assemble, mesh, automatic, check_vma)
        return map_with_specs(assemble, "the result", out_specs, results)

    return mapped


def _own_spec(x: ShardedArray, automatic: set[str]) -> PartitionSpec:
    cuts = (tuple(name for name in axes_of(entry) if name not in automatic) for entry in x.spec)
    return PartitionSpec(*cuts, unreduced=x.spec.unreduced - automatic) if automatic else x.spec


def _require_manual(mesh: Mesh, spec: PartitionSpec, automatic: set[str]) -> set[str]:
    """The axes that a spec names."""
    named = {*NamedSharding(mesh, spec).spec.unreduced, *(a for e in spec for a in axes_of(e))}
    if strange := named & automatic:
        raise ShardingError(f"{spec} names {min(strange)!r}, which is not among axis_names.")
    return named


def _place(mesh: Mesh, automatic: set[str], path: str, spec: Any, leaves: list[Any]) -> Any:
    (x,) = leaves
    if spec is ...:
        spec = _own_spec(x, automatic) if isinstance(x, ShardedArray) else None
    if spec is None:
        return x
    try:
        _require_manual(mesh, spec, automatic)
        if not isinstance(x, ShardedArray):
            return _Mapped(shard(narrowed(x), mesh, spec))
        data_of(x)
        if x.sharding == NamedSharding(mesh, spec):
            return _Mapped(x)
        return _Mapped(reshard(x, spec, mesh))
    except ShardingError as error:
        raise ShardingError(f"shard_map cannot place {path}: {error}") from None


def _block(position: int, leaf: Any) -> Any:
    return leaf.array.shards[position].data.copy() if isinstance(leaf, _Mapped) else leaf


def _assemble(
    mesh: Mesh, automatic: set[str], check: bool, path: str, spec: PartitionSpec, leaves: list[Any]
) -> ShardedArray:
    try:
        blocks = [as_native(narrowed(leaf), ShardingError) for leaf in leaves]
        named = _require_manual(mesh, spec, automatic)
        numbers = indices_of(block_numbers(mesh.shape, sorted(named)))
        first = np.unique(numbers, return_index=True)[1][numbers].tolist()
        for position, (block, holder) in enumerate(zip(blocks, first, strict=True)):
            if check and not _same(block, blocks[holder]):
                raise ShardingError(_not_replicated(mesh, spec, holder, position))
        return from_shards([blocks[holder] for holder in first], mesh, spec)
    except ShardingError as error:
        raise ShardingError(f"shard_map cannot assemble {path}: {error}") from None


def _same(a: Any, b: Any) -> bool:
    return a is b or (describe(a) == describe(b) and np.array_equal(raw_bytes(a), raw_bytes(b)))


def _not_replicated(mesh: Mesh, spec: PartitionSpec, first: int, second: int) -> str:
    places = np.transpose(np.unravel_index([first, second], tuple(mesh.shape.values())))
    axis = mesh.axis_names[int(np.flatnonzero(places[0] != places[1])[0])]
    return (
        f"out_specs {spec} says that it is replicated along {axis!r}, but ranks {first} and "
        f"{second} return different values. Reduce it with lax.psum(x, {axis!r}), name {axis!r} in "
        "its spec, or pass check_vma=False to take the first."
    )
