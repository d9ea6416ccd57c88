"""Lesson 5: latency against bandwidth, and rounding."""

from numbers import Integral, Real

import numpy as np
from scipy.optimize import brentq

import meshsim as ms
from checks import exercise, require, require_close


@exercise
def crossover(nbytes: object) -> None:
    switch = ms.topology.switch(256, "50GB/s", latency="2.5us")

    def lead_of_the_tree(size: float) -> float:
        ring = ms.estimate("all_reduce", round(size), switch, algorithm="ring")
        tree = ms.estimate("all_reduce", round(size), switch, algorithm="binomial_tree")
        return ring.time - tree.time

    hint = "Count the steps of each again for 256 devices, and the bytes that each step carries."
    require_close(nbytes, brentq(lead_of_the_tree, 1e3, 1e9, xtol=100), hint)


@exercise
def best_chunks(chunks: object) -> None:
    require(
        isinstance(chunks, Integral) and 2 <= chunks <= 10_000,
        "The answer is a whole number of chunks, from 2 to 10,000.",
    )
    switch = ms.topology.switch(64, "100GB/s", latency="1us")

    def seconds(count: int) -> float:
        chain = ms.schedule("broadcast", "chain", 64, chunks=count)
        return ms.estimate("broadcast", "100MB", switch, algorithm=chain).time

    # The time has one minimum, so an answer near it beats both of these neighbours.
    yours = seconds(chunks)
    margin = 1 + chunks // 10
    require(
        yours <= seconds(chunks + margin),
        "More chunks are faster. How long does the last device wait for its first chunk?",
    )
    require(
        yours <= seconds(max(chunks - margin, 1)),
        "Fewer chunks are faster. Each one adds a step, and each step pays the latency.",
    )


@exercise
def sums_differ(values: object) -> None:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    largest = float(np.finfo("float32").max) / 4
    require(
        isinstance(values, list | tuple)
        and len(values) == 4
        and all(isinstance(value, Real) and abs(value) <= largest for value in values),
        "The answer is a list of four numbers, small enough that no float32 sum overflows.",
    )
    mesh = ms.Mesh({"x": 4})
    shares = ms.from_shards(np.array(values, "float32"), mesh, ms.P(unreduced={"x"}))
    ring = float(np.asarray(ms.all_reduce(shares, "x", algorithm="ring")))
    tree = float(np.asarray(ms.all_reduce(shares, "x", algorithm="binomial_tree")))
    require(
        abs(ring - tree) >= 1,
        f"The ring gives {ring:g}, and the tree {tree:g}. How large must a float32 be to swallow "
        "a 1? And can it be made to cancel in one order, before it has swallowed anything?",
    )
