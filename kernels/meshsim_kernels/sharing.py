"""Max-min fair sharing of links among flows that come and go.

A flow is a route with bytes on it. When one starts or ends, only the flows that are connected to it
through shared links can change their rate, so only those are looked at. When flows only end, those
that were slower than all of them are held back elsewhere, and do not change either.
"""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.jit import Flags, Floats, Ints, helper, subroutine
from meshsim_kernels.routes import Routes


class Sharing(NamedTuple):
    """An *entry* is one link of one route: an index into `Routes.links`."""

    bandwidth: Floats  # by link
    first_user: Ints  # the entries that use link l now are users[first_user[l] :][: user_count[l]]
    user_count: Ints
    users: Ints
    # These two lie beside `users`, so that going through a link's flows reads memory in order.
    user_rate: Floats
    user_share: Floats
    place: Ints  # by entry, its index in users
    route: Ints  # by entry
    room: Floats  # by link, the bandwidth not yet given out
    demand: Floats  # the sum of the shares of its flows that have no rate yet
    waiting: Ints  # how many those are
    link_listed: Flags
    listed_links: Ints  # the links whose flows may change
    listed_flows: Ints
    rate: Floats  # by route; negative while it is being decided
    listed: Ints  # one element: how many links
    floor: Floats  # one element: flows below this rate keep it


def new_sharing(routes: Routes, bandwidth: Floats) -> Sharing:
    flows = len(routes.latency)
    links = len(bandwidth)
    entries = int(routes.starts[-1])
    most_users = np.bincount(routes.links[:entries], minlength=links)
    return Sharing(
        bandwidth=bandwidth,
        first_user=np.cumsum(most_users) - most_users,
        user_count=np.zeros(links, np.int64),
        users=np.empty(entries, np.int64),
        user_rate=np.empty(entries),
        user_share=np.empty(entries),
        place=np.empty(entries, np.int64),
        route=np.repeat(np.arange(flows), np.diff(routes.starts)),
        room=np.empty(links),
        demand=np.empty(links),
        waiting=np.empty(links, np.int64),
        link_listed=np.zeros(links, bool),
        listed_links=np.empty(links, np.int64),
        listed_flows=np.empty(flows, np.int64),
        rate=np.zeros(flows),
        listed=np.zeros(1, np.int64),
        floor=np.zeros(1),
    )


@helper
def _list_link(s: Sharing, link: int) -> None:
    if not s.link_listed[link]:
        s.link_listed[link] = True
        s.listed_links[s.listed[0]] = link
        s.listed[0] += 1


@helper
def join(s: Sharing, routes: Routes, flow: int) -> None:
    s.floor[0] = 0.0
    for entry in range(routes.starts[flow], routes.starts[flow + 1]):
        link = routes.links[entry]
        s.place[entry] = place = s.first_user[link] + s.user_count[link]
        s.users[place] = entry
        s.user_rate[place] = 0.0
        s.user_share[place] = routes.shares[entry]
        s.user_count[link] += 1
        _list_link(s, link)


@helper
def leave(s: Sharing, routes: Routes, flow: int) -> None:
    s.floor[0] = min(s.floor[0], s.rate[flow] * (1 - 1e-9))
    for entry in range(routes.starts[flow], routes.starts[flow + 1]):
        link = routes.links[entry]
        s.user_count[link] -= 1
        place = s.place[entry]
        last = s.first_user[link] + s.user_count[link]
        s.users[place] = s.users[last]
        s.place[s.users[last]] = place
        s.user_rate[place], s.user_share[place] = s.user_rate[last], s.user_share[last]
        _list_link(s, link)


@helper
def _list_connected(s: Sharing, routes: Routes) -> int:
    """Spread from the listed links to their flows, those flows' links, and so on."""
    flows = i = 0
    while i < s.listed[0]:
        link = s.listed_links[i]
        i += 1
        floor = s.floor[0]
        taken = 0.0
        demand = 0.0
        waiting = 0
        for user in range(s.first_user[link], s.first_user[link] + s.user_count[link]):
            if s.user_rate[user] < floor:
                taken += s.user_rate[user] * s.user_share[user]
                continue
            demand = demand + s.user_share[user]
            waiting = waiting + 1
            flow = s.route[s.users[user]]
            if s.rate[flow] >= 0:
                s.rate[flow] = -1.0
                s.listed_flows[flows] = flow
                flows += 1
                for entry in range(routes.starts[flow], routes.starts[flow + 1]):
                    _list_link(s, routes.links[entry])
        s.room[link] = s.bandwidth[link] - taken
        s.demand[link] = demand
        s.waiting[link] = waiting
    return flows


@subroutine
def share_out(s: Sharing, routes: Routes) -> int:
    """Give new rates to the first so many of `listed_flows`, and return how many.

    Progressive filling: raise all rates together, and fix those that cross a link as it fills.
    """
    flows = _list_connected(s, routes)
    live, floor = s.listed[0], s.floor[0]
    s.listed[0] = 0
    s.floor[0] = np.inf
    for i in range(live):
        s.link_listed[s.listed_links[i]] = False
    while live:
        level = np.inf
        kept = 0
        for i in range(live):
            link = s.listed_links[i]
            if s.waiting[link]:
                level = min(level, s.room[link] / s.demand[link])
                s.listed_links[kept] = link
                kept += 1
        live = kept
        for i in range(live):
            link = s.listed_links[i]
            if s.waiting[link] and s.room[link] / s.demand[link] <= level * (1 + 1e-10):
                for user in range(s.first_user[link], s.first_user[link] + s.user_count[link]):
                    if s.user_rate[user] >= floor:
                        _fix_rate(s, routes, s.route[s.users[user]], level)
    return flows


@helper
def _fix_rate(s: Sharing, routes: Routes, flow: int, rate: float) -> None:
    if s.rate[flow] < 0:
        s.rate[flow] = rate
        for entry in range(routes.starts[flow], routes.starts[flow + 1]):
            link = routes.links[entry]
            s.user_rate[s.place[entry]] = rate
            s.room[link] -= rate * routes.shares[entry]
            # Rounding must not leave a link that still has flows with no demand.
            s.demand[link] = max(s.demand[link] - routes.shares[entry], 1e-300)
            s.waiting[link] -= 1
