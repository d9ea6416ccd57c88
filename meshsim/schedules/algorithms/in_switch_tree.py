"""In-switch reduction inside each host, under double binary trees across the hosts (NVLS tree).

The row is cut into m lanes, one for each device of the smallest host. A chunk of a lane is summed
in the switch, handed to the lane's device, summed up a tree on that device's rail, sent back down
it, and copied by the switch to the rest of the host. All of that is one pipeline.

For a large size, the time tends to the larger of (1 + 1 / m) size / fast and 2 size / m / slow.
"""

import numpy as np

from meshsim.errors import ScheduleError
from meshsim.schedules.algorithms.double_binary_tree import two_trees
from meshsim.schedules.patterns import Pairs, Send, Step
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.schedules.switches import neighbouring_reducer
from meshsim.topology.network import Ints


def in_switch_tree(request: ScheduleRequest) -> Schedule:
    reducers = neighbouring_reducer(request._required_topology())[request.members]
    if reducers.min() < 0:
        raise ScheduleError("not every rank is linked to a switch that can reduce")
    ranks, host, position, starts, sizes = request._grouped_by(reducers)
    count = len(sizes)
    m = int(sizes.min())
    k = request.chunks or 1
    if count == 1 or m == 1:
        raise ScheduleError("it needs several reducing switches, with several ranks on each")
    heads = ranks[starts[:, None] + np.arange(m)]  # by host and lane
    switches = request.ranks + np.arange(count)[:, None]
    lane = position[np.argsort(ranks)]
    parents, depths = two_trees(count)
    top = 2 + int(depths.max())  # the step in which a chunk's sum is complete
    back = 2 * top - 2  # the step in which every host has it

    def chunk(lane: Ints, tree: Ints | int, turn: Ints) -> Ints:
        return (2 * lane + tree) * k + turn

    def on_tree(tree: int) -> list[Send]:
        below = parents[tree] >= 0
        child = heads[below]
        parent = heads[parents[tree, below]]
        depth = depths[tree, below, None]
        up = Pairs(child, parent, top - depth)
        down = Pairs(parent, child, top + depth - 1)
        return [
            Send(pairs, lambda t: chunk(lane[t.src], tree, t.turn), reduce=pairs is up)
            for pairs in (up, down)
        ]

    # The device of a lane has that lane's two chunks already.
    lacking = np.where(position < m, 2 * m - 2, 2 * m)
    own_switch = request.ranks + host
    sends = [
        Send(Pairs(ranks, own_switch, 0), lambda t: t.item * k + t.turn, 2 * m, reduce=True),
        Send(Pairs(switches, heads, 1), lambda t: chunk(lane[t.dst], t.item, t.turn), 2),
        *on_tree(0),
        *on_tree(1),
        Send(Pairs(heads, switches, back), lambda t: chunk(lane[t.src], t.item, t.turn), 2),
        Send(
            Pairs(own_switch, ranks, back + 1),
            lambda t: (2 * lane[t.dst] + 2 + t.item) % (2 * m) * k + t.turn,
            count=lacking,
        ),
    ]
    return request._schedule([Step(*sends, repeat=k)], chunks=2 * m * k, switches=count)
