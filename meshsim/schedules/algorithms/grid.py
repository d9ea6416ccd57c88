"""One dimension after another, on ranks that are arranged in a grid.

An all-gather runs a ring along the first dimension, then along the second with all that the first
brought, and so on. Backwards, a reduce-scatter leaves less data for each further dimension.
"""

from collections.abc import Container

import numpy as np

from meshsim.schedules.algorithms.phases import from_spreading
from meshsim.schedules.patterns import AllPairs, Send, Step, TransferIndex, shift
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.topology.network import Ints


def by_dimension(
    request: ScheduleRequest,
    grid: Ints,
    directions: tuple[int, ...] = (1,),
    meshes: Container[int] = (),
) -> Schedule:
    """`directions` has a 1 or a -1 for each ring along a dimension.

    Along the dimensions in `meshes`, each two ranks have a link, so all send to all at once.
    """
    if request.collective == "all_to_all":
        exchanges = [_exchange(grid, dimension) for dimension in reversed(range(grid.ndim))]
        return request._schedule(exchanges, chunks=grid.size)
    channels = len(directions)
    spread = []
    for dimension, extent in enumerate(grid.shape):
        lines = _lines(grid, dimension)
        if dimension in meshes:
            spread.append(Step(_at_once(lines, channels)))
        else:
            rings = [_ring(lines, directions, channel) for channel in range(channels)]
            spread.append(Step(*rings, repeat=extent - 1))
    steps = from_spreading(request.collective, spread)
    return request._schedule(steps, chunks=grid.size * channels)


def _lines(grid: Ints, dimension: int) -> Ints:
    """The ranks, indexed by the dimensions that are done, then those to come, then this one.

    By now a rank has the parts of all that differ from it only in the first of these indices.
    """
    done = np.prod(grid.shape[:dimension], dtype=int)
    return grid.reshape(done, grid.shape[dimension], -1).swapaxes(1, 2)


def _at_once(lines: Ints, channels: int) -> Send:
    """Each rank sends all that it has to every other rank of its line."""
    place = np.argsort(lines, axis=None)  # by rank, where it is in `lines`

    def chunk(t: TransferIndex) -> Ints:
        _, to_come, position = np.unravel_index(place[t.src], lines.shape)
        done, channel = np.divmod(t.item, channels)
        return np.asarray(lines[done, to_come, position] * channels + channel)

    return Send(
        AllPairs(lines.reshape(-1, lines.shape[2])), chunk=chunk, count=len(lines) * channels
    )


def _ring(lines: Ints, directions: tuple[int, ...], channel: int) -> Send:
    """The all-gather of ring.py along each line. A rank starts with all that it has by now."""
    extent = lines.shape[2]
    direction = directions[channel]

    def chunk(t: TransferIndex) -> Ints:
        _, to_come, position = np.unravel_index(t.pair, lines.shape)
        owner: Ints = lines[t.item, to_come, (position - direction * t.turn) % extent]
        return owner * len(directions) + channel

    return Send(shift(lines, direction), chunk=chunk, count=len(lines))


def _exchange(grid: Ints, dimension: int) -> Step:
    """Send each part to the rank in this line that is level with its destination."""
    lines = np.moveaxis(grid, dimension, -1).reshape(-1, grid.shape[dimension])
    position = np.argsort(lines, axis=None) % lines.shape[1]
    send = Send(
        AllPairs(lines),
        chunk=lambda t: lines[t.item, position[t.dst]],
        into=lambda t: lines[t.item, position[t.src]],
        count=len(lines),
    )
    return Step(send)
