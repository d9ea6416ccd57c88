"""Sharing a route's bytes among its tied paths, by what each can carry."""

import numpy as np

from meshsim_kernels.jit import Floats, Ints, kernel, subroutine
from meshsim_kernels.routes import Routes
from meshsim_kernels.search import Graph

_WHOLE = 1 - 1e-9  # a link with this share is on every path, so it cannot tell them apart


@subroutine
def _carried(
    graph: Graph, ends: Ints, links: Ints, width: Floats, most: Floats, paths: Floats, out: Floats
) -> float:
    """Add up the paths' narrowest widths: in all, and by link into `out`, each path up to `most`.

    A path whose narrowest link is w counts once for each level of width up to w. So it is enough
    to count the paths at each level, and none need be listed.
    """
    head = graph.far_end[0]
    tail = graph.far_end[1]
    before = paths[0]
    after = paths[1]
    total = counted = 0.0
    for j in range(len(links)):
        out[j] = 0.0
    while True:
        level = np.inf
        for j, link in enumerate(links):
            before[head[link]] = after[tail[link]] = 0.0
            if width[j] > counted:
                level = min(level, width[j])
        if level == np.inf:
            return total
        before[ends[0]] = after[ends[1]] = 1.0
        for j in range(len(links)):
            back = len(links) - 1 - j
            before[head[links[j]]] += before[tail[links[j]]] * (width[j] >= level)
            after[tail[links[back]]] += after[head[links[back]]] * (width[back] >= level)
        for j, link in enumerate(links):
            added = max(min(level, most[j]) - counted, 0.0)
            out[j] += added * before[tail[link]] * after[head[link]]
        total += (level - counted) * before[ends[1]]
        counted = level


@kernel
def weigh_paths(
    graph: Graph, bandwidth: Floats, nominal: Floats, pairs: Ints, routes: Routes
) -> None:
    """Turn even shares into ones in proportion to each path's narrowest link.

    A link that is below its nominal bandwidth sheds bytes to the other paths. The rest of its own
    path is still charged as before, or else slowing one link could speed other traffic up.
    """
    paths = np.zeros((2, len(graph.forwards)))
    scratch = np.empty((4, len(bandwidth)))
    now, as_built, through, charged = scratch[0], scratch[1], scratch[2], scratch[3]
    for i in range(len(pairs)):
        links = routes.links[routes.starts[i] : routes.starts[i + 1]]
        shares = routes.shares[routes.starts[i] : routes.starts[i + 1]]
        narrowest = np.inf
        widest = 0.0
        for j, link in enumerate(links):
            now[j] = as_built[j] = np.inf
            if shares[j] < _WHOLE:
                now[j], as_built[j] = bandwidth[link], nominal[link]
                narrowest, widest = min(narrowest, now[j]), max(widest, as_built[j])
        if narrowest < widest:
            total = _carried(graph, pairs[i], links, now, now, paths, through)
            _carried(graph, pairs[i], links, as_built, now, paths, charged)
            for j in range(len(links)):
                shares[j] = charged[j] / (charged[j] + max(total - through[j], 0.0))
