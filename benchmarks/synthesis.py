"""How near `synthesize` comes to the lower bound, and how long it takes. Times are CPU seconds.

Usage: python benchmarks/synthesis.py [GRAPHS]
"""

import random
import statistics
import sys
import time
from typing import NamedTuple

import networkx as nx
from timing import print_machine, verdict

import meshsim as ms
from meshsim.cost.estimates import best_built_in
from meshsim.cost.placement import place
from meshsim.schedules.goal import Goal
from meshsim.support.tables import text_table

SIZE = 2**30
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "all_to_all")
SPEEDS = ([50], [25, 50, 100], [10, 100], [12.5, 25, 50, 100, 200], range(10, 101))  # GB/s


class Result(NamedTuple):
    share: float  # the lower bound over the simulated time
    built_in: float  # the same for the best built-in algorithm
    seconds: float
    steps: int


def with_links(graph: nx.Graph, speeds: list[float], rng: random.Random) -> ms.Topology:
    for *_, edge in graph.edges(data=True):
        edge.update(bandwidth=rng.choice(speeds) * 1e9, latency=1e-6)
    return ms.Topology(nx.convert_node_labels_to_integers(graph))


def damaged_torus(shape: tuple[int, int], dead: int, rng: random.Random) -> nx.Graph:
    graph = nx.grid_2d_graph(*shape, periodic=True)
    graph.remove_edges_from(rng.sample(list(graph.edges), dead))
    return graph


def two_clumps(n: int, rng: random.Random) -> nx.Graph:
    half = n // 2
    graph = nx.disjoint_union(*(nx.gnp_random_graph(k, 0.7, rng) for k in (half, n - half)))
    graph.add_edges_from((rng.randrange(half), rng.randrange(half, n)) for _ in range(3))
    return graph


def irregular(seed: int) -> ms.Topology:
    """10 to 16 devices, of eight families in turn."""
    rng = random.Random(seed)
    n = rng.randint(10, 16)
    families = [
        lambda: nx.grid_2d_graph(*rng.choice([(3, 4), (2, 6), (4, 4), (3, 5), (2, 8)])),
        lambda: damaged_torus(rng.choice([(3, 4), (4, 4), (3, 5)]), rng.randint(1, 4), rng),
        lambda: nx.gnm_random_graph(n, rng.randint(n + 2, 3 * n), rng),
        lambda: nx.random_regular_graph(rng.choice([3, 4]), n // 2 * 2, rng),
        lambda: two_clumps(n, rng),
        lambda: nx.gnm_random_graph(n, 3 * n, rng, directed=True),
        lambda: nx.watts_strogatz_graph(n, rng.choice([2, 4]), 0.3, rng),
        lambda: nx.random_geometric_graph(n, 0.45, seed=rng),
    ]
    while not nx.is_strongly_connected((graph := families[seed % 8]()).to_directed()):
        pass
    return with_links(graph, rng.choice(SPEEDS), rng)


def measure(collective: str, topology: ms.Topology) -> Result:
    start = time.process_time()
    made = ms.synthesize(collective, topology, SIZE, progress=False)
    seconds = time.process_time() - start
    rival = best_built_in(Goal(collective, topology.size, 0, None), SIZE, place(topology, None))
    own = ms.simulate(made, SIZE, topology, progress=False).time
    return Result(rival.lower_bound / own, rival.lower_bound / rival.time, seconds, made.steps)


def named_cases() -> dict[str, ms.Topology]:
    rng = random.Random(0)

    def with_a_dead_nic(nodes: int) -> ms.Topology:
        return ms.hardware("dgx-h100", nodes).without_link("nic0.3", "leaf0.3")

    return {
        "3x4 mesh": ms.topology.torus((3, 4), wrap=False),
        "4x4 torus, 2 dead links": with_links(damaged_torus((4, 4), 2, rng), [50], rng),
        "DGX-1": ms.hardware("dgx-1").ideal(),
        "DGX-1, a dead pair of links": ms.hardware("dgx-1").ideal().without_link(0, 3),
        "2 DGX H100, a dead NIC": with_a_dead_nic(2).ideal(),
        "the same, calibrated": with_a_dead_nic(2),
        "8x16 torus, 6 dead links": with_links(damaged_torus((8, 16), 6, rng), [50], rng),
        "128 random, unequal links": with_links(nx.random_regular_graph(4, 128, 0), SPEEDS[1], rng),
        "16 DGX H100, a dead NIC": with_a_dead_nic(16).ideal(),
    }


def main(graphs: int) -> None:
    print_machine()
    for collective in ("all_gather", "all_to_all"):  # load the kernels and the solvers
        measure(collective, irregular(0))

    rows, gathers = [], []
    for collective in COLLECTIVES:
        count = graphs if collective == "all_gather" else max(8, graphs // 8)
        results = [measure(collective, irregular(seed)) for seed in range(count)]
        gathers = gathers or results
        shares, built_in, seconds, _ = zip(*results, strict=True)
        cells = [
            f"{x:.1%}" for x in (statistics.mean(shares), min(shares), statistics.mean(built_in))
        ]
        rows.append(
            (
                collective,
                str(count),
                *cells,
                f"{statistics.mean(seconds):.2f}",
                f"{max(seconds):.2f}",
            )
        )
    header = ("1 GiB", "graphs", "mean of bound", "least", "built-in", "mean s", "most s")
    print(text_table(header, rows, "<>>>>>>"), end="\n\n", flush=True)

    cases = named_cases()
    named = {name: measure("all_gather", topology) for name, topology in cases.items()}
    rows = [
        (name, f"{r.share:.1%}", f"{r.built_in:.1%}", str(r.steps), f"{r.seconds:.2f}")
        for name, r in named.items()
    ]
    print(
        text_table(("all_gather", "of bound", "built-in", "steps", "s"), rows, "<>>>>"), end="\n\n"
    )

    verdict("least share of the bound, %", 100 * min(r.share for r in gathers), 90)
    verdict("mean share of the bound, %", 100 * statistics.mean(r.share for r in gathers), 95)
    small = [*gathers, *(named[name] for name in cases if cases[name].size <= 16)]
    verdict("seconds for up to 16 devices", max(r.seconds for r in small), 2, at_most=True)
    verdict("seconds for 128 devices", max(r.seconds for r in named.values()), 60, at_most=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 128)
