"""How far `estimate` is from `simulate` at a large size, and how much a failed link can help."""

import contextlib

import numpy as np

import meshsim as ms
from meshsim import topology as tp
from meshsim.schedules.collectives import COLLECTIVES
from meshsim.support.tables import text_table

SIZE = "1GiB"
SHAPES = [
    tp.switch(16, reduces=True),
    tp.switch(13, reduces=True),
    tp.fully_connected(16),
    tp.ring(16),
    tp.hypercube(4),
    tp.torus((4, 4)),
    tp.torus((4, 4), wrap=False),
    tp.fat_tree(16, 4, reduces=True),
    tp.fat_tree(16, 4, oversubscription=4),
    tp.dragonfly(4, 2, 2),
    tp.cluster(4, 4, switch_reduces=True),
    tp.cluster(4, 4, "mesh"),
]
# Links of several speeds, and nodes that are used in part.
MACHINES = [
    ms.hardware(name, nodes, devices)
    for name in ("aws-p4d", "dgx-1", "dgx-h100", "gh200-slingshot", "mi300x")
    for nodes, devices in ((2, 4), (3, 3), (5, 2))
]
WITH_LINKS_TO_SPARE = [
    tp.fully_connected(5),
    tp.ring(8),
    tp.hypercube(3),
    tp.torus((3, 4)),
    tp.torus((3, 3), wrap=False),
    tp.dragonfly(3, 2, 2),
    tp.cluster(2, 4, "mesh"),
    ms.hardware("dgx-1"),
    ms.hardware("aws-p4d", 2, 3),
]


def ratios(topology: ms.Topology, algorithm: str) -> dict[str, float]:
    """Estimate over simulation, for each collective that the algorithm can do here."""
    found = {}
    for collective in COLLECTIVES[:-1]:  # a barrier has no size
        try:
            e = ms.estimate(collective, SIZE, topology, algorithm=algorithm)
        except ms.ScheduleError:
            continue
        found[collective] = e.time / ms.simulate(e.schedule, SIZE, topology, progress=False).time
    return found


def print_range(what: str, found: dict[str, float]) -> None:
    least, most = min(found, key=found.__getitem__), max(found, key=found.__getitem__)
    close = np.mean(np.abs(np.array(list(found.values())) - 1) <= 0.05)
    print(f"\n{what}: {len(found)} cases, {close:.0%} within 5%")
    print(f"  from {found[least]:.2f} ({least})\n  to {found[most]:.2f} ({most})")


def speed_ups(algorithm: str) -> dict[str, float]:
    """The estimate with every link, over that with one removed."""
    found = {}
    for whole in WITH_LINKS_TO_SPARE:
        for u, v in dict.fromkeys(whole.graph.to_undirected().edges()):
            with contextlib.suppress(ms.TopologyError):  # it would cut the network in two
                both = whole, whole.without_link(u, v)
                for collective in COLLECTIVES[:-1]:
                    with contextlib.suppress(ms.ScheduleError):
                        a, b = (ms.estimate(collective, SIZE, t, algorithm=algorithm) for t in both)
                        found[f"{collective} on {whole.name} without {u}-{v}"] = a.time / b.time
    return found


if __name__ == "__main__":
    names = dict.fromkeys(name for each in COLLECTIVES for name in ms.algorithms(each))
    for algorithm in ("auto", *names):
        rows, cases = [], 0
        for topology in SHAPES:
            found = ratios(topology, algorithm)
            cases += len(found)
            rows += [
                (topology.name, c, f"{r - 1:+.1%}") for c, r in found.items() if abs(r - 1) > 0.05
            ]
        print(f"\n{algorithm}: {cases - len(rows)} of {cases} within 5%")
        if rows:
            print(text_table(("shape", "collective", "estimate is"), rows, "<<>"))
    for what, chosen in (("auto", ["auto"]), ("named", names)):
        for kind, machines in (("ideal", [m.ideal() for m in MACHINES]), ("calibrated", MACHINES)):
            found = {
                f"{collective} by {name} on {machine.name}": ratio
                for name in chosen
                for machine in machines
                for collective, ratio in ratios(machine, name).items()
            }
            print_range(f"Estimate over simulation, {what}, {kind} machines", found)
        found = {f"{case} by {n}": ratio for n in chosen for case, ratio in speed_ups(n).items()}
        print_range(f"Speed-up from removing a link, {what}", found)
