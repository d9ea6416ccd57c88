"""JAX's programs as workloads, and specs to and from JAX's."""

from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as JaxSpec

from meshsim.errors import ShardingError, WorkloadError
from meshsim.formats.hlo.reader import workload_of
from meshsim.sharding import PartitionSpec
from meshsim.workloads.workload import Workload

__all__ = ["from_jax_spec", "to_jax_spec", "workload"]


def workload(
    jitted: Any, /, *args: Any, trips: int | None = None, overlap: bool = False, **kwargs: Any
) -> Workload:
    """Compile a function, without running it, and give what each device would do.

    >>> import meshsim as ms
    >>> x = jax.ShapeDtypeStruct((1024, 1024), "bfloat16")
    >>> ms.predict(workload(jax.jit(lambda x: x @ x), x), ms.hardware("dgx-h100")).flops
    2147483648.0

    jitted: from `jax.jit`. It is called with `args` and `kwargs`, whose arrays may be
        `ShapeDtypeStruct`s with shardings.
    trips, overlap: as for `formats.read_hlo`.

    Rank r is `mesh.devices.flat[r]`, and the mesh's axes keep their names, for `resized`.
    """
    if not hasattr(jitted, "lower") or isinstance(jitted, str):
        raise WorkloadError(f"workload takes a function from jax.jit, not {jitted!r:.200}.")
    compiled = jitted.lower(*args, **kwargs).compile()
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    meshes = (each.mesh for each in shardings if isinstance(each, NamedSharding))
    axes = next(({str(name): size for name, size in m.shape.items()} for m in meshes), None)
    return workload_of(compiled.as_text(), trips, overlap, axes)


def _converted(spec: Any, source: Any, target: Any) -> Any:
    if not isinstance(spec, source):
        raise ShardingError(f"expected a {source.__module__}.{source.__name__}, not {spec!r}.")
    entries = [target.UNCONSTRAINED if e is source.UNCONSTRAINED else e for e in spec.partitions]
    return target(*entries, unreduced=spec.unreduced, reduced=spec.reduced)


def to_jax_spec(spec: PartitionSpec) -> JaxSpec:
    """JAX's spec of the same meaning, with its marks and UNCONSTRAINED entries."""
    converted: JaxSpec = _converted(spec, PartitionSpec, JaxSpec)
    return converted


def from_jax_spec(spec: JaxSpec) -> PartitionSpec:
    """meshsim's spec of the same meaning."""
    converted: PartitionSpec = _converted(spec, JaxSpec, PartitionSpec)
    return converted
