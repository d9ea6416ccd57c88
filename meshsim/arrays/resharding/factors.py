"""The same request on a mesh whose axes are split in two, so that a step can use part of one."""

import math

import numpy as np

from meshsim.arrays.resharding.bounds import domain_run
from meshsim.arrays.resharding.request import ReshardRequest
from meshsim.arrays.spec_rules import Axes
from meshsim.arrays.tiling import tiling
from meshsim.sharding import PartitionSpec
from meshsim.sharding.cuts import block_lengths
from meshsim.sharding.mesh import axis_sizes_of
from meshsim.sharding.spec import axes_of

_MOST_AXES = 8  # in the split mesh


def factored(request: ReshardRequest) -> ReshardRequest | None:
    """For a request on one mesh, with nothing unconstrained. None if no axis is worth splitting."""
    mesh = request.mesh
    source = request.source
    factors: dict[str, Axes] = {}
    for name, size in request.sizes[1].items():
        minor = _minor_factor(request, name)
        names = (f"{name}.0", f"{name}.1")
        if minor in (1, size) or name in request.unreduced or set(names) & set(mesh.axis_names):
            continue
        if len(mesh.axis_names) < _MOST_AXES and _cuts_alike(request, name, minor):
            mesh = mesh.unflatten(name, dict(zip(names, (size // minor, minor), strict=True)))
            factors[name] = names
    if not factors:
        return None

    def split(spec: PartitionSpec) -> PartitionSpec:
        def each(axes: Axes) -> Axes:
            return tuple(part for name in axes for part in factors.get(name, (name,)))

        entries = [each(axes_of(entry)) for entry in spec]
        return PartitionSpec(*entries, unreduced=set(each(tuple(spec.unreduced))))

    start = tiling(source.shape, source.dtype, split(source.spec), axis_sizes_of(mesh))
    return ReshardRequest(mesh, start, mesh, split(request.spec), request.objective, request.limit)


def _minor_factor(request: ReshardRequest, name: str) -> int:
    """The part of an axis that stays in an NVLink domain, or else one that matches another axis."""
    sizes = request.sizes[1]
    near = domain_run(request.mesh, name)
    shared = sorted((math.gcd(sizes[name], size) for size in sizes.values()), reverse=True)
    return next((n for n in (near, *shared) if 1 < n < sizes[name]), 1)


def _cuts_alike(request: ReshardRequest, name: str, minor: int) -> bool:
    """Two cuts in turn can differ from one cut by their product, if they are uneven."""
    sizes = request.sizes[1]
    for cuts in (request.start.cuts, request.cuts):
        for length, axes in zip(request.source.shape, cuts, strict=True):
            if name in axes:
                above = tuple(sizes[a] for a in axes[: axes.index(name)])
                whole = (*above, sizes[name])
                split = (*above, sizes[name] // minor, minor)
                if not np.array_equal(block_lengths(length, whole), block_lengths(length, split)):
                    return False
    return True
