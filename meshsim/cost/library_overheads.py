"""What a communication library adds to ideal links, from the structure of a schedule alone.

So that a fit can price all its measurements and guesses at once, a constant or a figure of a
summary may be an array. That is why these formulas multiply by conditions, and do not branch.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from meshsim.cost.prices import Overheads
from meshsim.cost.schedule_summary import ScheduleSummary
from meshsim.schedules.collectives import PARTITIONED, POINT_TO_POINT
from meshsim.topology import Calibration
from meshsim.topology.calibration import constants_of

Values: TypeAlias = Mapping[str, Any]


def protocols(library: str, summary: ScheduleSummary) -> tuple[str | None, ...]:
    """Those that can carry a schedule."""
    if library == "xla":
        return (None,)
    if summary.collective in POINT_TO_POINT:
        return ("LL", "Simple")
    # NCCL's quick protocols need a GPU at each end, and gather only round a ring.
    return ("Simple",) if summary.switch_ports or _gathers(summary) else ("LL", "LL128", "Simple")


def overheads(p: Values, summary: ScheduleSummary, protocol: str | None) -> Overheads:
    if protocol is None:
        efficiency = _by_kind(p, summary, 1.0, 1.0)
        hops = (p["hop"], p["network_hop"])
        return Overheads(None, efficiency, p["launch"], *hops, _chunk_gap(p, summary), p["ramp"])
    form = _point_to_point if summary.collective in POINT_TO_POINT else _collective
    return form(p, summary, protocol)


def overheads_in_bulk(known: Calibration, summary: ScheduleSummary) -> Overheads:
    """Under the protocol for large sizes."""
    return overheads(constants_of(known), summary, protocols(known.library, summary)[-1])


def _gathers(summary: ScheduleSummary) -> Any:
    """Whether parts cross the network in several steps, other than round a ring."""
    return (summary.collective in PARTITIONED) & (summary.stored_hops > 1)


def _by_kind(p: Values, summary: ScheduleSummary, inside: Any, between: Any) -> Any:
    """Each kind of link's own efficiency, times the software's inside a host or between hosts."""
    software = {"network": between, "pcie": np.where(summary.remote_hops > 0, between, inside)}
    shares = [
        p.get(f"{kind}_efficiency" if kind in software else "", p["link_efficiency"])
        * software.get(kind, inside)
        for kind in summary.kinds
    ]
    return np.stack(np.broadcast_arrays(*shares), axis=-1)


def _payload(p: Values, name: str) -> tuple[Any, Any]:
    """A protocol's speed as a share of Simple's, inside a host and between hosts."""
    if name == "simple":
        return 1.0, 1.0
    return p[f"{name}_efficiency"], p[f"{name}_network_efficiency"]


def _network_hop(p: Values, name: str) -> Any:
    """Simple waits for data and then for a flag, so it meets the network's own latency twice."""
    crossings = 2 if name == "simple" else 1
    return crossings * p["network_hop"] + p.get(f"{name}_network_hop", 0)


def _chunk_gap(p: Values, summary: ScheduleSummary) -> Any:
    """In a calibration of version 1, the gap stands in place of the wire's latency."""
    return p["chunk_gap"] - (1 - p["chunk_waits"]) * summary.quickest_hop


def _handshake(p: Values, summary: ScheduleSummary) -> Any:
    return (summary.remote_hops > 0) * p["network_handshakes"] * p["network_hop"]


def _collective(p: Values, summary: ScheduleSummary, protocol: str) -> Overheads:
    name = protocol.lower()
    remote = summary.remote_hops > 0
    in_switch = summary.switch_ports > 0
    by_ranks = summary.switch_ports == 0
    # A rank that adds up two streams is slower than one that adds one, and a third slows it again.
    merges = by_ranks & (summary.fan_in > 1)
    forks = summary.fan_in > 1 + by_ranks
    # Off a ring, each hop across the network stores a whole chunk before it sends it on.
    stored = summary.stored_hops * (merges | in_switch | _gathers(summary))

    inside, between = _payload(p, name)
    switch: Any = np.where(remote, p["in_switch_tree_efficiency"], p["in_switch_efficiency"])
    inside = (
        inside * switch**in_switch * p["tree_efficiency"] ** merges * p["fork_efficiency"] ** forks
    )
    between = between * p["tree_network_efficiency"] ** (stored > 2)

    # h hops that each add sqrt(T r) add sqrt(T r h**2).
    if protocol == "LL":
        crossings = summary.remote_hops - stored + stored**2
        storing = 0.0
        ramp = p["ll_ramp"] * summary.hops + p["ll_network_ramp"] * crossings
    else:
        ramp = p[f"{name}_ramp"] + p["switch_ramp"] * summary.switch_ports
        storing = p["tree_ramp"] * stored**2

    start = np.where(in_switch, p["in_switch_launch"], p.get(f"{name}_launch", 0))
    deeper = p["tree_network_hop"] * stored / np.maximum(summary.remote_hops, 1)
    has_parts = (summary.collective in PARTITIONED) | (
        (summary.collective == "all_reduce") & (summary.fan_in < 2)
    )
    return Overheads(
        protocol,
        _by_kind(p, summary, inside, between),
        launch=p["launch"] + start + _handshake(p, summary),
        hop=by_ranks * (p[f"{name}_hop"] + (protocol == "Simple") * remote * p["proxy_hop"]),
        remote_hop=_network_hop(p, name) + deeper,
        chunk=_chunk_gap(p, summary),
        ramp=ramp,
        storing_ramp=storing,
        ramp_bytes=p["ramp_bytes"],
        copy=has_parts * by_ranks / summary.ranks / p["copy_bandwidth"],
        # Simple has several chunks on their way round a ring, so one moves while another waits.
        overlap=p["hop_overlap"] ** (by_ranks & (summary.fan_in < 2))
        if protocol == "Simple"
        else 1,
    )


def _point_to_point(p: Values, summary: ScheduleSummary, protocol: str) -> Overheads:
    name = protocol.lower()
    simple = protocol == "Simple"
    inside, between = _payload(p, name)
    # One connection cannot keep a NIC full.
    between = between * p["lone_peer_efficiency"] ** (summary.remote_messages <= 1)
    posting = (
        p["p2p_message"] * summary.messages + p["p2p_network_message"] * summary.remote_messages
    )
    start = p["p2p_launch"] + simple * p["p2p_simple_launch"]
    return Overheads(
        protocol,
        _by_kind(p, summary, inside * p["p2p_efficiency"], between),
        launch=start + _handshake(p, summary) + posting,
        remote_hop=_network_hop(p, name),
        ramp=p["p2p_ramp"] if simple else p["p2p_ll_ramp"],
        copy=(summary.collective in PARTITIONED) / summary.ranks / p["p2p_copy_bandwidth"],
    )
