"""Max-min fair sharing of links among flows that come and go.

A flow is a route with bytes on it. When one starts or ends, only the flows that are connected to it
through shared links can change their rate, so only those are looked at. When flows only end, those
that were slower than all of them are held back elsewhere, and do not change either. Each link keeps
its flows in order of rate, so the slow ones are not even read.
"""

from typing import NamedTuple

import numpy as np

from meshsim_kernels.jit import Flags, Floats, Ints, helper, subroutine
from meshsim_kernels.routes import Routes

_TIE = 1 + 1e-10  # links whose levels are this close fill together


class Sharing(NamedTuple):
    """An *entry* is one link of one route: an index into `Routes.links`.

    The entries that use link l now have the *places* from first_place[l] up to end_place[l]:
    first those that have a rate, slowest first, and then the `waiting[l]` that have none yet.
    """

    bandwidth: Floats  # by link
    first_place: Ints
    end_place: Ints
    waiting: Ints
    demand: Floats  # the sum of the shares of those that wait
    room: Floats  # the bandwidth not yet given out
    entry_at: Ints  # by place
    flow_at: Ints
    room_after: Floats  # what is left of the link by the flows up to this place
    place: Ints  # by entry
    link_listed: Flags
    listed_links: Ints  # the links whose flows may change
    fills_at: Floats  # beside those, a rate below which each is not full
    listed_flows: Ints
    rate: Floats  # by route; negative while it is being decided
    listed: Ints  # one element: how many links
    floor: Floats  # one element: flows below this rate keep it


def new_sharing(routes: Routes, bandwidth: Floats) -> Sharing:
    flows = len(routes.latency)
    links = len(bandwidth)
    entries = int(routes.starts[-1])
    most_users = np.bincount(routes.links[:entries], minlength=links)
    first_place = np.cumsum(most_users) - most_users
    return Sharing(
        bandwidth=bandwidth,
        first_place=first_place,
        end_place=first_place.copy(),
        waiting=np.empty(links, np.int64),
        demand=np.empty(links),
        room=np.empty(links),
        entry_at=np.empty(entries, np.uint32),
        flow_at=np.empty(entries, np.uint32),
        room_after=np.empty(entries),
        place=np.empty(entries, np.uint32),
        link_listed=np.zeros(links, bool),
        listed_links=np.empty(links, np.int64),
        fills_at=np.empty(links),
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
        s.waiting[link] = 0
        s.demand[link] = 0.0


@helper
def _put(s: Sharing, place: int, entry: int, flow: int) -> None:
    s.entry_at[place] = entry
    s.flow_at[place] = flow
    s.place[entry] = place


@helper
def join(s: Sharing, routes: Routes, flow: int) -> None:
    s.floor[0] = 0.0
    for entry in range(routes.starts[flow], routes.starts[flow + 1]):
        link = routes.links[entry]
        _put(s, s.end_place[link], entry, flow)
        s.end_place[link] += 1
        _list_link(s, link)


@helper
def leave(s: Sharing, routes: Routes, flow: int) -> None:
    """The link's last flow takes its place. That upsets the order only above the floor."""
    s.floor[0] = min(s.floor[0], s.rate[flow] * (1 - 1e-9))
    for entry in range(routes.starts[flow], routes.starts[flow + 1]):
        link = routes.links[entry]
        s.end_place[link] -= 1
        last = s.end_place[link]
        _put(s, s.place[entry], s.entry_at[last], s.flow_at[last])
        _list_link(s, link)


@helper
def _list_connected(s: Sharing, routes: Routes) -> int:
    """Spread from the listed links to their flows, those flows' links, and so on."""
    floor = s.floor[0]
    flows = i = 0
    while i < s.listed[0]:
        link = s.listed_links[i]
        i += 1
        s.room[link] = s.bandwidth[link]
        for place in range(s.end_place[link] - 1, s.first_place[link] - 1, -1):
            flow = s.flow_at[place]
            if s.rate[flow] < 0:
                continue
            if s.rate[flow] < floor:
                s.room[link] = s.room_after[place]
                break
            s.rate[flow] = -1.0
            s.listed_flows[flows] = flow
            flows += 1
            for entry in range(routes.starts[flow], routes.starts[flow + 1]):
                crossed = routes.links[entry]
                _list_link(s, crossed)
                s.waiting[crossed] += 1
                s.demand[crossed] += routes.shares[entry]
    return flows


@helper
def _level_of(s: Sharing, link: int) -> float:
    """The rate at which its waiting flows would fill it."""
    return float(s.room[link] / s.demand[link]) if s.waiting[link] else np.inf


@helper
def _next_level(s: Sharing, live: int) -> tuple[int, float]:
    """Drop the links that are done. Returns how many are left, and where the next one fills.

    Fixing the slowest flows only leaves more for the others, so a level known to be high stays so.
    """
    level = np.inf
    i = 0
    while i < live:
        if s.fills_at[i] < level:
            link = s.listed_links[i]
            if not s.waiting[link]:
                live -= 1
                s.listed_links[i] = s.listed_links[live]
                s.fills_at[i] = s.fills_at[live]
                continue
            s.fills_at[i] = _level_of(s, link)
            level = min(level, s.fills_at[i])
        i += 1
    return live, level


@subroutine
def share_out(s: Sharing, routes: Routes) -> int:
    """Give new rates to the first so many of `listed_flows`, and return how many.

    Progressive filling: raise all rates together, and fix those that cross a link as it fills.
    """
    flows = _list_connected(s, routes)
    live = s.listed[0]
    rate = s.floor[0]
    s.listed[0] = 0
    s.floor[0] = np.inf
    for i in range(live):
        s.link_listed[s.listed_links[i]] = False
        s.fills_at[i] = 0.0
    while live:
        live, level = _next_level(s, live)
        rate = max(rate, level)  # or rounding might put a link's flows out of order
        for i in range(live):
            link = s.listed_links[i]
            if s.fills_at[i] <= level * _TIE and _level_of(s, link) <= level * _TIE:
                while s.waiting[link]:
                    _fix_rate(s, routes, s.flow_at[s.end_place[link] - s.waiting[link]], rate)
    return flows


@helper
def _fix_rate(s: Sharing, routes: Routes, flow: int, rate: float) -> None:
    s.rate[flow] = rate
    for entry in range(routes.starts[flow], routes.starts[flow + 1]):
        link = routes.links[entry]
        first_waiting = s.end_place[link] - s.waiting[link]
        _put(s, s.place[entry], s.entry_at[first_waiting], s.flow_at[first_waiting])
        _put(s, first_waiting, entry, flow)
        s.waiting[link] -= 1
        s.room[link] -= rate * routes.shares[entry]
        s.room_after[first_waiting] = s.room[link]
        # Rounding must not leave a link that still has flows with no demand.
        s.demand[link] = max(s.demand[link] - routes.shares[entry], 1e-300)
