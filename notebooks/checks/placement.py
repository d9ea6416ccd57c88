"""Lesson 6: cuts, and where the ranks sit."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

import meshsim as ms
from checks import exercise, require, require_close


@exercise
def free_oversubscription(ratio: object) -> None:
    def seconds(oversubscription: float) -> float:
        tree = ms.topology.fat_tree(64, 16, oversubscription, latency=0)
        return ms.estimate("all_to_all", "1GB", tree, algorithm="direct").time

    # Once the way up is the limit, the time grows in proportion to the ratio.
    right = seconds(1) / (seconds(16) / 16)
    require_close(ratio, right, "What share of the bytes that a device sends must leave its leaf?")


@exercise
def worst_order(order: object) -> None:
    if isinstance(order, np.ndarray):
        order = order.tolist()
    require(
        isinstance(order, Sequence)
        and all(isinstance(rank, Integral) for rank in order)
        and sorted(order) == list(range(16)),
        "The answer is a list that has each of 0 to 15 once.",
    )
    tree = ms.topology.fat_tree(16, 4, oversubscription=4, latency=0)

    def seconds(ranks: Sequence[int]) -> float:
        mesh = ms.Mesh({"x": 16}, tree, list(ranks))
        return ms.estimate("all_reduce", "1GB", mesh, algorithm="ring").time

    slowdown = seconds(order) / seconds(range(16))
    require(
        slowdown > 3.99,
        f"That takes {slowdown:.3g} times as long. How many of the ring's hops leave one leaf?",
    )


@exercise
def three_stages(milliseconds: object) -> None:
    cluster = ms.topology.cluster(
        4, 4, link_bandwidth="300GB/s", nics_per_node=1, nic_bandwidth="25GB/s"
    )
    mesh = ms.Mesh({"dp": 4, "tp": 4}, cluster)
    stages = [
        ("reduce_scatter", 1e9, "tp"),
        ("all_reduce", 1e9 / 4, "dp"),
        ("all_gather", 1e9, "tp"),
    ]
    seconds = sum(
        ms.estimate(collective, nbytes, mesh, axis, "ring").bandwidth_term
        for collective, nbytes, axis in stages
    )
    hint = "How much does a device hold after the first stage? How many groups share a NIC?"
    require_close(milliseconds, seconds * 1e3, hint)
