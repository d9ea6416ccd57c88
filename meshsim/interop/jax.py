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
    """Compile a JAX function, without running it, and record what each device would do.

    Args:
        jitted: A function from `jax.jit`.
        *args: Its arguments. An array may be a `ShapeDtypeStruct` with a sharding, which takes no
            memory.
        trips: How often to run a loop whose count the compiler does not know. None is once.
        overlap: Whether every collective may run beside the compute that does not need it.
            Otherwise only those that the compiler made asynchronous do.
        **kwargs: Its keyword arguments.

    Returns:
        A workload for `predict`. Rank r is `mesh.devices.flat[r]`, and the mesh's axes keep their
        names, for `resized`.

    Raises:
        WorkloadError: If the function is not from `jax.jit`.
        FormatError: If the compiled program cannot be read.

    Example:
        >>> import meshsim as ms
        >>> x = jax.ShapeDtypeStruct((1024, 1024), "bfloat16")
        >>> ms.predict(workload(jax.jit(lambda x: x @ x), x), ms.hardware("dgx-h100")).flops
        2147483648.0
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
    """Convert a spec to JAX's.

    Args:
        spec: One of meshsim's.

    Returns:
        JAX's spec of the same meaning, with its marks and UNCONSTRAINED entries.

    Raises:
        ShardingError: If it is not a spec of meshsim's.

    Example:
        >>> spec = PartitionSpec("x", None, unreduced={"y"})
        >>> from_jax_spec(to_jax_spec(spec)) == spec
        True
    """
    converted: JaxSpec = _converted(spec, PartitionSpec, JaxSpec)
    return converted


def from_jax_spec(spec: JaxSpec) -> PartitionSpec:
    """Convert a spec from JAX's.

    Args:
        spec: A `jax.sharding.PartitionSpec`.

    Returns:
        meshsim's spec of the same meaning, with its marks and UNCONSTRAINED entries.

    Raises:
        ShardingError: If it is not a spec of JAX's.
    """
    converted: PartitionSpec = _converted(spec, JaxSpec, PartitionSpec)
    return converted
