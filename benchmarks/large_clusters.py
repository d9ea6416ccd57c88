"""Building a large cluster and pricing collectives on it, beside networkx building its graph.

Given a folder in which another release is installed (`pip install --target`), it instead times the
largest cluster, and all-to-alls past a damaged uplink, beside that release.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from timing import in_new_process, peak_memory, print_machine, race, seconds, verdict

import meshsim as ms
from meshsim.support.tables import text_table
from meshsim.units import format_size, format_time

JOBS = (("all_reduce", "dp"), ("all_to_all", "ep"), ("all_gather", "tp"))


def build_and_price(devices: int, kind: str) -> ms.Mesh:
    nodes = devices // 8
    topology = (
        ms.hardware("dgx-h100", nodes) if kind == "machine" else ms.topology.cluster(nodes, 8)
    )
    mesh = ms.Mesh({"dp": nodes // 16, "ep": 16, "tp": 8}, topology)
    for collective, axis in (*JOBS, ("all_to_all", "dp")):
        assert ms.estimate(collective, "1GiB", mesh, axis).time > 0
    return mesh


def measure(devices: int, kind: str) -> list[float]:
    build_and_price(512, kind)  # imports and loads the kernels; networkx's import is not timed
    start = time.perf_counter()
    mesh = build_and_price(devices, kind)
    ours, peak = time.perf_counter() - start, peak_memory()
    further = race({c: lambda c=c, a=a: ms.estimate(c, "3MB", mesh, a) for c, a in JOBS})

    import networkx as nx  # not before the peak is read

    # Plain integers and two attributes: the least that networkx could be asked to hold.
    network = mesh.topology._network
    edges = list(zip(network.tail[::2].tolist(), network.head[::2].tolist(), strict=True))
    graph: nx.Graph[int] = nx.Graph()
    peer = seconds(lambda: graph.add_edges_from(edges, bandwidth=5e10, latency=1e-6))
    return [ours, peer, peak, max(further.values())]


def three_axes(devices: int) -> tuple[float, list[float]]:
    start = time.process_time()
    topology = ms.hardware("dgx-h100", devices // 8)
    mesh = ms.Mesh({"dp": devices // 128, "pp": 16, "tp": 8}, topology)
    times = [ms.estimate("all_reduce", "1GiB", mesh, axis).time for axis in mesh.axis_names]
    return time.process_time() - start, times


def all_to_all(topology: ms.Topology) -> tuple[float, list[float]]:
    start = time.process_time()
    predicted = ms.estimate("all_to_all", "1GiB", topology).time
    return time.process_time() - start, [predicted]


def failed_uplink(devices: int) -> tuple[float, list[float]]:
    return all_to_all(ms.hardware("dgx-h100", devices // 8).without_link("leaf0.0", "spine0"))


def failed_in_a_fat_tree(devices: int) -> tuple[float, list[float]]:
    return all_to_all(ms.topology.fat_tree(devices, 32).without_link("leaf0", "spine0"))


CASES = {
    "all-reduce on three axes": (three_axes, 1024000),
    "all-to-all, failed uplink": (failed_uplink, 16384),
    "the same in a fat tree": (failed_in_a_fat_tree, 16384),
}


def measure_case(devices: int, name: str) -> list[Any]:
    run = CASES[name][0]
    run(1024)  # imports and loads the kernels
    return [*run(devices), peak_memory(), ms.__file__]


def measured_apart(case: str, devices: int, **env: str) -> Any:
    return json.loads(in_new_process([__file__, "--measure", case, str(devices)], **env))


def beside_release(folder: Path) -> None:
    rows, results = [], []
    for name, (_, devices) in CASES.items():
        peer, expected, peer_peak, source = measured_apart(name, devices, PYTHONPATH=str(folder))
        if not Path(source).is_relative_to(folder):
            raise SystemExit(f"{folder} has no meshsim in it.")
        ours, predicted, peak, _ = measured_apart(name, devices)
        change = max(abs(a / b - 1) for a, b in zip(predicted, expected, strict=True))
        times = (format_time(ours), format_time(peer), f"{peer / ours:.1f}")
        peaks = (format_size(peak), format_size(peer_peak))
        rows.append((name, f"{devices:,}", *times, *peaks, f"{change:.1e}"))
        results.append((ours, peer, peak))
    header = (
        "",
        "devices",
        "CPU time",
        "release",
        "ratio",
        "peak",
        "release",
        "predictions differ",
    )
    print(text_table(header, rows, "<" + ">" * 7))
    (ours, peer, peak), *damaged = results
    verdict("Three axes, times as fast as the release", peer / ours, 4)
    verdict("Its peak memory in GB", peak / 1e9, 1, at_most=True)
    verdict("The slower all-to-all in seconds", max(damaged)[0], 2, at_most=True)


def beside_networkx() -> None:
    header = ("devices", "build and price", "networkx", "ratio", "peak memory", "a further size")
    for kind in ("machine", "ideal cluster"):
        rows, results = [], {}
        for devices in (1024, 10240, 102400, 131072, 1024000):
            results[devices] = measured_apart(kind, devices)
            ours, peer, peak, further = results[devices]
            cells = (format_time(ours), format_time(peer), f"{ours / peer:.2f}", format_size(peak))
            rows.append((f"{devices:,}", *cells, format_time(further)))
        print(kind, text_table(header, rows, ">" * 6), sep="\n")
        ours, peer, peak, further = results[131072]
        verdict("At 131,072, over networkx", ours / peer, 3, at_most=True)
        verdict("Peak memory in GB", peak / 1e9, 2, at_most=True)
        verdict("A further size in ms", further * 1e3, 1, at_most=True)
        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", type=Path, help="the folder of another release")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        case, size = arguments.measure
        print(json.dumps((measure_case if case in CASES else measure)(int(size), case)))
    elif arguments.release:
        print_machine()
        beside_release(arguments.release.resolve())
    else:
        print_machine()
        beside_networkx()
