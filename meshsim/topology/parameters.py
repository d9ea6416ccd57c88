"""The named constants of a calibration. docs/calibration.md says what each means."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Fitted(NamedTuple):
    """A constant that measurements decide, with what is believed before there are any."""

    typical: float
    spread: float  # the standard deviation of its logarithm
    shown_by: str  # the runs that would fix it
    most: float = math.inf
    of_fabric: bool = False


class Held(NamedTuple):
    """A constant that no published data tells apart by machine: a value, or a multiple of one."""

    value: float
    times: str | None = None
    most: float = math.inf


_US = 1e-6
_SMALL = "all_reduce from 8 B to 1 MiB in one node, on several numbers of devices"
_MIDDLE = "all_reduce from 1 to 256 MiB in one node, on several numbers of devices"
_LARGE = "all_gather from 256 MiB to 8 GiB in one node, on several numbers of devices"
_SMALL_ACROSS = "all_reduce from 8 B to 1 MiB, on two numbers of nodes above 1"
_MIDDLE_ACROSS = "all_reduce from 1 to 256 MiB, on two numbers of nodes above 1"
_LARGE_ACROSS = "all_reduce from 256 MiB to 8 GiB, on 2 nodes and on 4 or more"

FITTED = {
    "nccl": {
        "launch": Fitted(6 * _US, 0.6, _SMALL),
        "ll128_launch": Fitted(9 * _US, 0.6, _MIDDLE),
        "ll_hop": Fitted(0.3 * _US, 1, _SMALL),
        "ll128_hop": Fitted(1 * _US, 0.6, _MIDDLE),
        "simple_hop": Fitted(10 * _US, 0.5, _MIDDLE),
        "link_efficiency": Fitted(0.82, 0.3, _LARGE, 1),
        "pcie_efficiency": Fitted(0.98, 0.3, _LARGE, 1),
        "ll_efficiency": Fitted(0.4, 0.4, _SMALL, 1),
        "ll128_efficiency": Fitted(0.82, 0.15, _MIDDLE, 120 / 128),  # the rest is flags
        "tree_efficiency": Fitted(0.75, 0.15, _LARGE_ACROSS, 1),
        "in_switch_efficiency": Fitted(0.72, 0.1, "all_reduce of 8 GiB on a whole node", 1),
        "simple_ramp": Fitted(2 * _US, 1.5, _LARGE),
        "copy_bandwidth": Fitted(0.8e12, 1, _LARGE),
        "p2p_copy_bandwidth": Fitted(1.5e12, 1, "all_to_all of 1 GiB, on 2 devices and on more"),
        "network_hop": Fitted(2 * _US, 1.5, _SMALL_ACROSS, of_fabric=True),
        "simple_network_hop": Fitted(12 * _US, 0.6, _MIDDLE_ACROSS, of_fabric=True),
        "network_efficiency": Fitted(0.96, 0.3, _LARGE_ACROSS, 1, of_fabric=True),
        "ll_network_ramp": Fitted(30 * _US, 1.2, _SMALL_ACROSS, of_fabric=True),
        "tree_ramp": Fitted(30 * _US, 1.2, _MIDDLE_ACROSS, of_fabric=True),
    },
    "xla": {
        "launch": Fitted(2 * _US, 1, _SMALL),
        "hop": Fitted(0.1 * _US, 1, _SMALL),
        "link_efficiency": Fitted(0.9, 0.3, _LARGE, 1),
        "ramp": Fitted(0.1 * _US, 1, _MIDDLE),
    },
}

HELD = {
    "nccl": {
        "simple_launch": Held(0.7, "launch"),
        "in_switch_launch": Held(25 * _US),
        "ll_ramp": Held(0.15 * _US),
        "ll128_ramp": Held(0.65, "simple_ramp"),
        "switch_ramp": Held(1.2 * _US),
        "ramp_bytes": Held(32e6),
        "hop_overlap": Held(3),
        "chunk_gap": Held(0),
        "chunk_waits": Held(1, most=1),
        "fork_efficiency": Held(1, "tree_efficiency", 1),
        "in_switch_tree_efficiency": Held(1.05, "in_switch_efficiency", 1),
        "network_handshakes": Held(0.8),
        "ll128_network_hop": Held(0.5, "simple_network_hop"),
        "tree_network_hop": Held(1.5 * _US),
        "proxy_hop": Held(3 * _US),
        "ll_network_efficiency": Held(0.11, most=1),
        "ll128_network_efficiency": Held(0.85, most=1),
        "tree_network_efficiency": Held(0.93, most=1),
        "p2p_launch": Held(1.15, "launch"),
        "p2p_simple_launch": Held(0.3, "launch"),
        "p2p_message": Held(0.35 * _US),
        "p2p_network_message": Held(0.8 * _US),
        "p2p_efficiency": Held(0.97, most=1),
        "lone_peer_efficiency": Held(0.9, most=1),
        "p2p_ll_ramp": Held(20 * _US),
        "p2p_ramp": Held(15 * _US),
    },
    "xla": {"network_hop": Held(5 * _US), "chunk_gap": Held(0), "chunk_waits": Held(1, most=1)},
}

# Version 1 fitted most of the held constants too, and had none of these terms.
NOT_IN_VERSION_1 = {
    "nccl": {
        "chunk_waits": 0.0,
        "hop_overlap": 1.0,
        "ll_ramp": 0.0,
        "switch_ramp": 0.0,
        "ramp_bytes": 1e300,
        "fork_efficiency": 1.0,
        "proxy_hop": 0.0,
        "p2p_ll_ramp": 0.0,
    },
    "xla": {"chunk_waits": 0.0},
}


def with_held(library: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """All of a library's constants. A value may be an array, and one that is given stands."""
    held = {
        name: np.minimum(value * (values[times] if times else 1), most)
        for name, (value, times, most) in HELD[library].items()
    }
    return held | dict(values)
