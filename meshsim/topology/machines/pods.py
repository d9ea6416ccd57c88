"""TPU pods, and the slices that can be cut from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meshsim.errors import TopologyError
from meshsim.topology import shapes
from meshsim.topology.device import DeviceType
from meshsim.topology.network import Cable
from meshsim.topology.topology import Topology


@dataclass(frozen=True)
class TorusDesign:
    link: Cable
    smallest: tuple[int, ...]
    largest: tuple[int, ...]
    cube: int | None  # if given, slices of whole cubes wrap; otherwise only full-length axes do
    rewired: bool  # optical switches join the cubes, into any shape that has no more of them

    def build(self, name: str, shape: Sequence[int] | None, device_type: DeviceType) -> Topology:
        shape = self.smallest if shape is None else shape
        shape = shapes.checked_extents(shape)
        cube = self.cube
        axes = len(self.largest)
        whole_cubes = cube is not None and len(shape) == axes and all(n % cube == 0 for n in shape)
        if why := self._objection(shape, whole_cubes):
            raise TopologyError(f"{_written(shape)} does not fit in {name}'s pod: {why}.")
        wrap = [whole_cubes if cube else n == max(self.largest) for n in shape]
        bandwidth, latency, kind = self.link
        return shapes.torus(shape, wrap, bandwidth, latency, kind=kind, device_type=device_type)

    def _objection(self, shape: Sequence[int], whole_cubes: bool) -> str | None:
        """Why the pod has no such slice, or None if it has."""
        limits = sorted(self.largest, reverse=True)
        largest = _written(self.largest)
        if len(shape) > len(limits):
            return f"that has {len(limits)} axes"
        if not (self.cube and self.rewired):
            fits = np.less_equal(sorted(shape, reverse=True), limits[: len(shape)]).all()
            return None if fits else f"the largest slice is {largest}"
        chips = math.prod(shape)
        most = math.prod(limits)
        if chips > most:
            return f"it has {chips:,} chips, and the largest slice, {largest}, has {most:,}"
        if whole_cubes or max(shape) <= self.cube:
            return None
        padded = list(shape) + [1] * (len(limits) - len(shape))
        one_cube = _written([self.cube] * len(limits))
        example = _written([math.ceil(n / self.cube) * self.cube for n in padded])
        return f"a slice is part of one {one_cube} cube, or is made of whole ones, as {example} is"


def _written(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
