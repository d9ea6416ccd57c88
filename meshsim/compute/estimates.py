"""`estimate`: a kernel's time on some hardware, what limits it, and how far to trust it."""

from dataclasses import dataclass

import numpy as np

from meshsim.compute.dtypes import rate_of
from meshsim.compute.kernels import Attention, Kernel, MemoryBound, kind_of
from meshsim.compute.timing import seconds, terms_of
from meshsim.errors import TopologyError, WorkloadError, counted
from meshsim.sharding import Mesh
from meshsim.sharding.mesh import mesh_key
from meshsim.support.caches import remember
from meshsim.topology import DeviceType, Topology
from meshsim.topology.device import fit_of
from meshsim.topology.parts import memo_of, network_of
from meshsim.units import format_time


@dataclass(frozen=True, repr=False)
class KernelEstimate:
    """The predicted time of one kernel.

    Attributes:
        op: The kernel.
        device_type: The chip that the time is for. Of several, it is the slowest.
        time: Seconds on the device, without the host's time to issue the kernel.
        bound: The largest term of the time: "arithmetic", "memory" or "launch".
        basis: Where the figure comes from, and whether it is validated.
    """

    op: Kernel
    device_type: DeviceType
    time: float
    bound: str
    basis: str

    def __repr__(self) -> str:
        return (
            f"<{type(self.op).__name__} on {self.device_type.name}: predicted "
            f"{format_time(self.time)}, {self.bound} bound; {self.basis}>"
        )


def estimate(
    op: Kernel, on: DeviceType | Topology | Mesh, *, sustained: bool = False
) -> KernelEstimate:
    """Predict the time of one kernel.

    Args:
        op: A `Matmul`, an `Attention` or a `MemoryBound`.
        on: A device type, or a topology or mesh. Of several device types, the slowest counts.
        sustained: Whether the kernel is part of a long load, under which a chip lowers its clock.
            The default is a short burst, which is what a benchmark of one kernel measures.

    Returns:
        The time, what limits it, and what it rests on.

    Raises:
        WorkloadError: If `op` is no kernel.
        TopologyError: If `on` is none of those, or its data sheet lacks FLOP/s or a memory
            bandwidth that the kernel needs.

    Example:
        >>> from meshsim.compute import Matmul
        >>> toy = DeviceType("toy", memory_bandwidth="1TB/s", flops={"bfloat16": 1e14})
        >>> estimate(Matmul(1000, 1000, 1000), toy)
        <Matmul on toy: predicted 20 us, arithmetic bound; ideal roofline>
    """
    if not isinstance(op, Kernel):
        raise WorkloadError(f"estimate takes a Matmul, an Attention or a MemoryBound, not {op!r}.")
    times = [(seconds(op, device, sustained), device) for device in _device_types(on)]
    time, device = max(times, key=lambda each: each[0])
    launch, preparation, arithmetic, memory = terms_of(op, device, sustained)
    parts = {"launch": launch, "arithmetic": arithmetic, "memory": preparation + memory}
    bound = max(parts, key=parts.__getitem__)
    return KernelEstimate(op, device, time, bound, basis(op, device))


def _device_types(on: DeviceType | Topology | Mesh) -> tuple[DeviceType, ...]:
    if isinstance(on, DeviceType):
        return (on,)
    if isinstance(on, Topology):
        return network_of(on).device_types
    if not isinstance(on, Mesh):
        raise TopologyError(
            f"a kernel is timed on a DeviceType, a Topology or a Mesh, such as "
            f"hardware('dgx-h100'), not on {on!r}."
        )
    network = network_of(on.topology)
    return remember(
        memo_of(on.topology),
        (mesh_key(on), "device types"),
        lambda: tuple(network.device_types[i] for i in np.unique(network.device_type[on.ranks])),
    )


def basis(op: Kernel, device: DeviceType) -> str:
    """Where a kernel's time on a device comes from, in a few words."""
    phrases = [_evidence(op, device)]
    if not isinstance(op, MemoryBound) and op.flops:
        rate = rate_of(op.dtype, device)
        if rate.dtype != op.dtype:
            slowed = ", slowed by the ratio of widths" if rate.slowed else ""
            phrases.append(f"no {op.dtype} rate, so priced at {rate.dtype}{slowed}")
    return "; ".join(phrases)


def _evidence(op: Kernel, device: DeviceType) -> str:
    fit = fit_of(device)
    if fit is None:
        return "ideal roofline"
    if not fit.kernels:
        origin = f"borrowed from {fit.measured_on}" if fit.measured_on else "set by hand"
        return f"constants {origin}, not validated"
    fitted = f"fitted to {counted(sum(fit.kernels.values()), 'kernel')} of {device.name}"
    if kind_of(op) not in fit.kernels:
        return f"{fitted}, none of this kind: not validated"
    if isinstance(op, Attention) and op.portable:
        return f"{fitted}; portable attention is not validated"
    if isinstance(op, Attention) and op.backward:
        return f"{fitted}; the backward pass is not validated"
    return fitted
