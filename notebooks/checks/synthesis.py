"""Lesson 7: the narrowest cut, and schedules that come near it."""

from numbers import Integral

import networkx as nx

import meshsim as ms
from checks import WrongAnswerError, exercise, require, require_close


def two_triangles(*cables: tuple[int, int]) -> ms.Topology:
    """The lesson's network, with more cables of 100 GB/s."""
    graph = nx.empty_graph(6)
    triangles = [(0, 1), (1, 2), (0, 2), (3, 4), (4, 5), (3, 5)]
    graph.add_edges_from([*triangles, *cables], bandwidth="100GB/s")
    graph.add_edge(2, 3, bandwidth="50GB/s")
    graph.add_edge(0, 5, bandwidth="25GB/s")
    return ms.Topology(graph)


def bound_in_ms(network: ms.Topology) -> float:
    return (
        ms.estimate("all_gather", network.size * 1e9, network, algorithm="ring").lower_bound * 1e3
    )


@exercise
def seventh_device(milliseconds: object) -> None:
    hint = "Try more than one cut. For each, whose parts must cross it, and over which links?"
    require_close(milliseconds, bound_in_ms(two_triangles((4, 6))), hint)


@exercise
def best_cable(pair: object) -> None:
    require(
        isinstance(pair, tuple | list | set) and all(isinstance(end, Integral) for end in pair),
        "The answer is a pair of ranks, such as (0, 3).",
    )
    cable = tuple(sorted(pair))
    free = [tuple(sorted(ends)) for ends in nx.non_edges(two_triangles().graph)]
    require(cable in free, "Choose two of the devices 0 to 5 that have no link yet.")
    bounds = {ends: bound_in_ms(two_triangles(ends)) for ends in set(free)}
    require(
        bounds[cable] <= 1.001 * min(bounds.values()),
        f"That leaves a bound of {bounds[cable]:.3g} ms. Which cuts are next in line, once the "
        "one between the triangles is wider?",
    )


@exercise
def near_the_bound(schedule: object) -> None:
    require(
        isinstance(schedule, ms.Schedule)
        and (schedule.collective, schedule.ranks) == ("all_gather", 6),
        "The answer is an all-gather on 6 ranks, as builder.build() returns it.",
    )
    require(schedule.algorithm != "synthesized", "That one is meshsim's. Build your own.")
    try:
        schedule.verify()
    except ms.ScheduleError as error:
        raise WrongAnswerError(str(error)) from None
    estimate = ms.estimate("all_gather", "6GB", two_triangles(), algorithm=schedule)
    require(
        estimate.time < 1.1 * estimate.lower_bound,
        f"It is proved, but takes {estimate.time * 1e3:.3g} ms. In which steps are the bridges "
        "idle, and how can those steps be made short?",
    )
