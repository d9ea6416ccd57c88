"""A serving plan's ranks: the price of each transfer, and the engine's own all-reduce."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from meshsim.cost.placement import Placement, placement_of
from meshsim.models.operations import Transfer
from meshsim.models.placement import Leg, Ranks
from meshsim.support.caches import remember
from meshsim.topology.parts import network_of
from meshsim.workloads.pricing import estimate_of


class EngineRanks(Ranks):
    def legs(self, transfer: Transfer) -> list[Leg]:
        """The engine's all-reduce reads its peers' memory, so it needs them in one domain."""
        legs = super().legs(transfer)
        algorithm = self.software.small_all_reduce
        if algorithm and transfer[:2] == ("tp", "all_reduce") and self._is_inside("tp"):
            own = legs[0]._replace(action=replace(legs[0].action, algorithm=algorithm))
            return [min(legs[0], own, key=self.seconds)]
        return legs

    def seconds(self, leg: Leg) -> float:
        """With the links to itself."""
        action, nbytes, among = leg
        placement = remember(self._known, among, lambda: self._placement(among))
        key = action.collective, action.algorithm, action.across_nodes
        times = remember(placement.memo, (Leg, key), dict[Hashable, Any])
        return float(remember(times, nbytes, lambda: estimate_of(action, nbytes, placement).time))

    @cached_property
    def _known(self) -> dict[Hashable, Any]:
        return {}

    def _is_inside(self, among: str) -> bool:
        """Whether each of those groups lies within one NVLink domain."""

        def find() -> bool:
            domains = self.allocation.domain[self.devices[self.groups(among)]]
            return self.allocation.room > 1 and not np.diff(domains).any()

        return remember(self._known, (among, bool), find)

    def _placement(self, among: str) -> Placement:
        """Groups on an NVLink switch share no links, so there the first stands for them all."""
        groups = self.devices[self.stage_pairs(0, 1) if among == "pp" else self.groups(among)]
        are_alike = self._is_inside(among) and self._is_switched()
        return placement_of(self.allocation.topology, groups[:1] if are_alike else groups)

    def _is_switched(self) -> bool:
        """Whether every device has one like bundle of NVLinks, and that leads to a switch."""
        network = network_of(self.allocation.topology)
        devices = self.allocation.topology.size
        own = network.is_kind("nvlink") & (network.tail < devices)
        is_even = own.sum() == devices and not np.ptp(network.bandwidth[own])
        return bool(is_even and network.head[own].min() >= devices)
