"""Meshes, specs and devices, to and from PyTorch's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from meshsim.errors import ShardingError, TopologyError, whole_number
from meshsim.interop.torch.internals.distributed import StridedShard
from meshsim.runtime.ranks import CURRENT
from meshsim.sharding import Mesh, NamedSharding, PartitionSpec
from meshsim.sharding.named_sharding import axes_by_dimension
from meshsim.topology import Device, Topology

_GPUS = ("v100", "a100", "h100", "h800", "h200", "b200", "gb200", "gh200", "mi300x")


def to_device_mesh(mesh: Mesh) -> DeviceMesh:
    """Convert a mesh to torch's. Every rank of the job must call it.

    Args:
        mesh: Some or all of the devices that the job runs on.

    Returns:
        A CPU DeviceMesh of the same devices and axes. Its groups keep the mesh's order, where
        DeviceMesh's own would be sorted.

    Raises:
        ShardingError: If torch.distributed is not initialised, or the mesh has a device outside the
            job, or its ranks do not ascend and are not all of the job's.
    """
    if not dist.is_initialized():
        raise ShardingError("a DeviceMesh needs torch.distributed. Call this inside spawn().")
    running = CURRENT.get(None)
    devices = running.world.mesh.ranks.tolist() if running else range(dist.get_world_size())
    torch_rank = {device: rank for rank, device in enumerate(devices)}
    if missing := set(mesh.ranks.tolist()) - torch_rank.keys():
        raise ShardingError(f"device {min(missing)} of the mesh is not one that this job runs on.")
    ranks = np.vectorize(torch_rank.get)(mesh.ranks).reshape(tuple(mesh.shape.values()))
    if all((np.diff(ranks, axis=axis) > 0).all() for axis in range(ranks.ndim)):
        return DeviceMesh("cpu", ranks.tolist(), mesh_dim_names=mesh.axis_names)
    if mesh.size != dist.get_world_size():
        raise ShardingError("a DeviceMesh whose ranks do not ascend must have every rank.")
    own = []
    for name in mesh.axis_names:
        for group in np.vectorize(torch_rank.get)(mesh.groups(name)).tolist():
            made = dist.new_group(group, group_desc=f"mesh_{name}", sort_ranks=False)
            if dist.get_rank() in group:
                own.append(made)
    groups = own[0] if len(own) == 1 else own
    return DeviceMesh.from_group(groups, "cpu", ranks.tolist(), mesh_dim_names=mesh.axis_names)


def _shape_of(mesh: Mesh | DeviceMesh) -> dict[str, int]:
    if isinstance(mesh, Mesh):
        return mesh.shape
    if not isinstance(mesh, DeviceMesh):
        raise ShardingError(f"expected a Mesh or a DeviceMesh, not {mesh!r}.")
    names = mesh.mesh_dim_names or [f"dim{i}" for i in range(mesh.ndim)]
    if len(set(names)) != len(names):
        raise ShardingError(f"the DeviceMesh names an axis twice: {names}.")
    return dict(zip(names, mesh.shape, strict=True))


def from_device_mesh(device_mesh: DeviceMesh, topology: Topology | None = None) -> Mesh:
    """Convert a mesh from torch's.

    Args:
        device_mesh: If its axes have no names, they become "dim0", "dim1" and so on.
        topology: The hardware to put it on. None is the devices that its ranks run on or, outside a
            program, an ideal switch.

    Returns:
        The Mesh of the same ranks and axes.

    Raises:
        ShardingError: If it is no DeviceMesh, or names an axis twice.
    """
    shape = _shape_of(device_mesh)
    ranks = np.ravel(device_mesh.mesh.tolist())
    if topology is None and (running := CURRENT.get(None)):
        return Mesh(shape, running.world.mesh.topology, running.world.mesh.ranks[ranks])
    return Mesh(shape, topology, ranks)


def to_placements(spec: PartitionSpec, mesh: Mesh | DeviceMesh) -> tuple[Placement, ...]:
    """Convert a spec to DTensor's placements.

    Args:
        spec: An axis that it marks as `reduced` is plainly replicated.
        mesh: meshsim's or torch's. It gives the order and the sizes of the axes.

    Returns:
        One placement for each mesh axis. Axes that cut a dimension out of mesh order are strided
        shards.

    Raises:
        ShardingError: If the spec names an axis that the mesh lacks.

    Example:
        >>> from meshsim import P
        >>> to_placements(P(None, "x", unreduced={"y"}), Mesh({"x": 2, "y": 3}))
        (Shard(dim=1), Partial(sum))
    """
    sizes = _shape_of(mesh)
    spec = NamedSharding(Mesh(sizes), spec).spec
    order = list(sizes)
    placements: dict[str, Placement] = {
        name: Partial() if name in spec.unreduced else Replicate() for name in sizes
    }
    for dimension, axes in enumerate(axes_by_dimension(spec, len(spec))):
        for i, name in enumerate(axes):
            # DTensor cuts in mesh order, so an axis must be told of later ones that go first.
            factor = math.prod(sizes[a] for a in axes[:i] if order.index(a) > order.index(name))
            placements[name] = (
                Shard(dimension) if factor == 1 else StridedShard(dimension, split_factor=factor)
            )
    return tuple(placements.values())


def from_placements(
    placements: Sequence[Placement], mesh: Mesh | DeviceMesh, ndim: int | None = None
) -> PartitionSpec:
    """Convert DTensor's placements to a spec.

    Args:
        placements: One for each mesh axis.
        mesh: meshsim's or torch's. It gives the names and the sizes of the axes.
        ndim: The tensor's number of dimensions, which `Shard(-1)` needs. With None, the spec ends
            at the last dimension that is cut.

    Returns:
        The spec that gives each device the same block.

    Raises:
        ShardingError: If their number is wrong, or one has no spec: a Partial that is not a sum, or
            a strided shard that is no block.

    Example:
        >>> from_placements([Shard(1), Partial()], Mesh({"x": 2, "y": 3}))
        PartitionSpec(None, 'x', unreduced={'y'})
    """
    sizes = _shape_of(mesh)
    if len(placements) != len(sizes):
        raise ShardingError(
            f"the mesh has {len(sizes)} axes, but got {len(placements)} placements."
        )
    cuts: dict[int, list[str]] = {}
    unreduced = set()
    placement: Any
    for name, placement in reversed(list(zip(sizes, placements, strict=True))):
        if type(placement) is Partial and placement.reduce_op == "sum":
            unreduced.add(name)
        elif isinstance(placement, Shard | StridedShard):
            later = cuts.setdefault(_dimension(placement.dim, ndim), [])
            factors = [math.prod(sizes[a] for a in later[:i]) for i in range(len(later) + 1)]
            if (factor := getattr(placement, "split_factor", 1)) not in factors:
                raise ShardingError(
                    f"{placement!r} on {name!r} has no PartitionSpec: its split factor is not the "
                    "size of later mesh axes that cut the same dimension, so a shard is no block."
                )
            later.insert(factors.index(factor), name)
        elif not isinstance(placement, Replicate):
            raise ShardingError(
                f"{placement!r} on {name!r} has no PartitionSpec, whose unreduced axes hold plain "
                "sums. Redistribute it to Replicate() first."
            )
    entries = [cuts.get(d) for d in range(max(cuts, default=-1) + 1 if ndim is None else ndim)]
    return PartitionSpec(*entries, unreduced=unreduced)


def _dimension(dim: int, ndim: int | None) -> int:
    if ndim is None:
        return whole_number(dim, "without `ndim`, a shard's dimension", ShardingError, 0)
    return whole_number(dim, "a shard's dimension", ShardingError, -ndim, ndim - 1) % ndim


def to_torch_device(device: Device) -> torch.device:
    """Convert a device to what torch would call it.

    Args:
        device: One of a mesh or a topology.

    Returns:
        A GPU as "cuda" and a TPU as "xla", with the ordinal as its index.

    Raises:
        TopologyError: If torch has no such type, or the ordinal is past its limit of 127.

    Example:
        >>> to_torch_device(Device("h100", 3))
        device(type='cuda', index=3)
    """
    chip = device.type.partition("-")[0]
    kind = "cuda" if chip in _GPUS else "xla" if chip == "tpu" else device.type
    try:
        converted = torch.device(kind, device.ordinal)
    except RuntimeError:
        raise TopologyError(f"torch has no type of device for {device}.") from None
    if converted.index != device.ordinal:
        raise TopologyError(f"torch keeps a device's index in one byte, too few for {device}.")
    return converted


def from_torch_device(device: torch.device | str, topology: Topology | None = None) -> Device:
    """Convert a device from torch's.

    Args:
        device: Torch's, or its name, such as "cuda:3". With no index it is number 0.
        topology: Where to look the index up, as a rank. With None, the type stays torch's.

    Returns:
        The Device of that ordinal.

    Raises:
        TopologyError: If the topology has no such rank.
    """
    device = torch.device(device)
    if topology is None:
        return Device(device.type, device.index or 0)
    return Device(topology.device_type(device.index or 0), device.index or 0)
