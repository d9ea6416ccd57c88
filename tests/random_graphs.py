"""Small irregular networks, and their routes as networkx finds them."""

import collections
import itertools
import random

import networkx as nx


def random_graph(seed):
    """Directed or not, with parallel links, switches, and some devices that cannot forward."""
    rng = random.Random(seed)
    graph = (nx.MultiDiGraph if seed % 2 else nx.MultiGraph)()
    n = rng.randint(5, 12)
    names = [f"n{i}" for i in range(n)]
    for i, name in enumerate(names):
        graph.add_node(name, kind="switch" if i > 2 and rng.random() < 0.3 else "device")
    edges = list(itertools.pairwise([*names, names[0]]))
    for name in ("a", "b"):
        graph.add_node(name, forwards=False)
        edges += [edge for end in rng.sample(names, 2) for edge in ((name, end), (end, name))]
    for u, v in edges + [rng.sample(names, 2) for _ in range(n)]:
        graph.add_edge(u, v, bandwidth=rng.randint(1, 9) * 1e9, latency=rng.randint(0, 5) * 1e-6)
    return graph


def shortest_paths(graph, src, dst):
    """Every shortest path as a list of (u, v, key), by networkx."""
    usable = graph.subgraph(
        n for n, ok in graph.nodes(data="forwards", default=True) if ok or n in (src, dst)
    )
    return [
        path
        for nodes in nx.all_shortest_paths(usable, src, dst)
        for path in itertools.product(
            *([(u, v, k) for k in graph[u][v]] for u, v in itertools.pairwise(nodes))
        )
    ]


def shares_of(graph, paths):
    """By edge, its share of the bytes. A path weighs as its narrowest edge that not all share."""
    common = set.intersection(*map(set, paths))
    widths = [
        min((graph.edges[edge]["bandwidth"] for edge in path if edge not in common), default=1)
        for path in paths
    ]
    shares = collections.Counter()
    for path, width in zip(paths, widths, strict=True):
        shares.update(dict.fromkeys(path, width / sum(widths)))
    return shares


def devices_in(graph):
    return [name for name, kind in graph.nodes(data="kind") if kind != "switch"]
