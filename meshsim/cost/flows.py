"""Running the flow simulator, with progress and room for Ctrl-C."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from meshsim.errors import ScheduleError, TopologyError
from meshsim.support.progress import ProgressBar
from meshsim.topology import Topology
from meshsim.topology.network import Floats
from meshsim.topology.parts import checked_rank, router_of
from meshsim.units import Quantity, parse_size
from meshsim_kernels.events import Transfers, advance, begin, new_progress, run_unshared
from meshsim_kernels.heap import new_heap
from meshsim_kernels.routes import Routes
from meshsim_kernels.sharing import new_sharing

MAX_TRANSFERS = 2**25

# The kernel returns to Python after this much work: a few hundredths of a second.
_SLICE = 2**19


def within_transfer_limit(transfers: int) -> None:
    if transfers > MAX_TRANSFERS:
        raise ScheduleError(
            f"that is {transfers:,} transfers, and at most {MAX_TRANSFERS:,} can be simulated. "
            "Use `estimate`, which prices any size."
        )


def run_flows(
    transfers: Transfers,
    routes: Routes,
    bandwidth: Floats,
    endpoints: int,
    progress: bool,
    tick: Callable[[], object] | None = None,
) -> tuple[Floats, Floats]:
    """The start and end of each transfer. `tick` is called often, and may raise to give up."""
    start, end = np.empty(len(transfers.step)), np.empty(len(transfers.step))
    if run_unshared(transfers, routes, bandwidth, start, end, endpoints):
        return start, end
    state = new_progress(transfers, endpoints)
    sharing = new_sharing(routes, bandwidth)
    heap = new_heap(len(transfers.size))
    begin(transfers, state, heap)
    with ProgressBar("simulating transfers", len(transfers.step), progress) as bar:
        while heap.size[0]:
            advance(transfers, routes, state, sharing, heap, _SLICE)
            bar.show(int(state.ended[0]))
            if tick:
                tick()
        bar.finish()
    return state.start, state.end


def simulate_flows(
    topology: Topology,
    flows: Iterable[tuple[Hashable, Hashable, Quantity]],
    *,
    progress: bool = True,
) -> Floats:
    """Predict when some flows end, if all start at once.

    Flows share links by max-min fairness. The links are taken as ideal, even on a machine.

    Args:
        topology: The network that they cross.
        flows: For each, its source rank, its destination rank, and its bytes or text such as "1GB".
        progress: Whether a run that lasts over a second shows a progress bar.

    Returns:
        The seconds at which each ends, in the order given.

    Raises:
        TopologyError: If a flow is no such triple, or names a device that is not there.
        FormatError: If a size cannot be read.
        ScheduleError: If there are too many flows to simulate.

    Example:
        >>> from meshsim.topology import switch
        >>> simulate_flows(switch(3, "1GB/s", 0), [(0, 2, "1GB"), (1, 2, "3GB")]).tolist()
        [2.0, 4.0]
    """
    if not isinstance(topology, Topology):
        raise TopologyError(f"simulate_flows takes a Topology, not {topology!r}.")
    listed = list(flows)
    within_transfer_limit(len(listed))
    pairs = np.empty((len(listed), 2), np.int64)
    sizes = np.empty(len(listed))
    for i, flow in enumerate(listed):
        if not hasattr(flow, "__len__") or len(flow) != 3:
            raise TopologyError(f"a flow is (source, destination, bytes), not {flow!r}.")
        src, dst, size = flow
        pairs[i] = checked_rank(topology, src), checked_rank(topology, dst)
        sizes[i] = parse_size(size)
    routes = router_of(topology).routes(pairs)
    zeros = np.zeros(len(listed), np.int64)
    transfers = Transfers(zeros, np.arange(len(listed)), routes.latency, sizes, zeros, zeros)
    return run_flows(transfers, routes, router_of(topology).bandwidth, 1, progress)[1]
