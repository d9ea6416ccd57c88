"""In-switch reduction inside each host, under double binary trees across the hosts (NVLS tree).

The row is cut into m lanes, one for each device of the smallest host. A chunk of a lane is summed
in the switch, handed to the lane's device, summed up a tree on that device's rail, sent back down
it, and copied by the switch to the rest of the host. All of that is one pipeline.

For a large size, the time tends to the larger of (1 + 1 / m) size / fast and 2 size / m / slow.
"""

import numpy as np

from meshsim.errors import ScheduleError
from meshsim.schedules.algorithms.double_binary_tree import two_trees
from meshsim.schedules.patterns import Pairs, Send, Step, TransferIndex
from meshsim.schedules.request import ScheduleRequest
from meshsim.schedules.schedule import Schedule
from meshsim.schedules.switches import neighbouring_reducer
from meshsim.topology.network import Ints


def in_switch_tree(request: ScheduleRequest) -> Schedule:
    reducers = neighbouring_reducer(request._required_topology())[request.members]
    if reducers.min() < 0:
        raise ScheduleError("not every rank is linked to a switch that can reduce")
    ranks, host, position, starts, sizes = request._grouped_by(reducers)
    hosts = len(sizes)
    m = int(sizes.min())
    k = request.chunks or 1
    if hosts == 1 or m == 1:
        raise ScheduleError("it needs several reducing switches, with several ranks on each")
    heads = ranks[starts[:, None] + np.arange(m)]  # by host and lane, the lane's device
    switches = request.ranks + np.arange(hosts)[:, None]  # by host
    own_switch = request.ranks + host  # by entry of `ranks`
    lane_of = position[np.argsort(ranks)]  # by rank
    trees = two_trees(hosts)
    top = 2 + int(trees[0].depth.max())  # the step in which a chunk's sum is complete
    back = 2 * top - 2  # the step in which every host has it

    def chunk(lane: Ints, tree: Ints | int, turn: Ints) -> Ints:
        """A lane has k chunks for each of its two trees."""
        return (2 * lane + tree) * k + turn

    def up_and_down(tree: int) -> list[Send]:
        below = trees[tree].parent >= 0
        child = heads[below]
        parent = heads[trees[tree].parent[below]]
        depth = trees[tree].depth[below, None]

        def of_its_lane(t: TransferIndex) -> Ints:
            return chunk(lane_of[t.src], tree, t.turn)

        return [
            Send(Pairs(child, parent, delay=top - depth), of_its_lane, reduce=True),
            Send(Pairs(parent, child, delay=top + depth - 1), of_its_lane),
        ]

    sum_in_switch = Send(
        Pairs(ranks, own_switch, delay=0),
        chunk=lambda t: t.item * k + t.turn,
        count=2 * m,
        reduce=True,
    )
    hand_to_lane = Send(
        Pairs(switches, heads, delay=1),
        chunk=lambda t: chunk(lane_of[t.dst], t.item, t.turn),
        count=2,
    )
    across_hosts = up_and_down(tree=0) + up_and_down(tree=1)
    hand_back = Send(
        Pairs(heads, switches, delay=back),
        chunk=lambda t: chunk(lane_of[t.src], t.item, t.turn),
        count=2,
    )
    # The device of a lane has that lane's two chunks already, so it starts with the next lane's.
    copy_to_host = Send(
        Pairs(own_switch, ranks, delay=back + 1),
        chunk=lambda t: (2 * lane_of[t.dst] + 2 + t.item) % (2 * m) * k + t.turn,
        count=np.where(position < m, 2 * m - 2, 2 * m),
    )
    pipeline = Step(sum_in_switch, hand_to_lane, *across_hosts, hand_back, copy_to_host, repeat=k)
    return request._schedule([pipeline], chunks=2 * m * k, switches=hosts)
