"""Schedules whose transfers never meet are timed with no events, and must get the same times."""

import numpy as np
import pytest

import meshsim as ms
from meshsim.cost import flows


@pytest.mark.parametrize(
    ("collective", "algorithm", "is_unshared"),
    [
        ("all_reduce", "ring", True),
        ("broadcast", "chain", True),
        ("broadcast", "binomial_tree", True),
        ("all_to_all", "pairwise", False),  # a quick sender runs into a slow one
        ("all_to_all", "direct", False),
    ],
)
def test_the_short_cut_gives_the_event_loops_times(monkeypatch, collective, algorithm, is_unshared):
    topology = ms.topology.switch(8)
    for rank, factor in enumerate(np.random.default_rng(0).uniform(0.1, 1, 8)):
        topology = topology.degrade(rank, "switch", factor)
    schedule, short_cut, taken = ms.schedule(collective, algorithm, 8), flows.run_unshared, []
    monkeypatch.setattr(flows, "run_unshared", lambda *a: taken.append(short_cut(*a)) or taken[-1])
    quick = ms.simulate(schedule, "8MiB", topology)
    monkeypatch.setattr(flows, "run_unshared", lambda *a: False)
    slow = ms.simulate(schedule, "8MiB", topology)
    assert taken == [is_unshared]
    np.testing.assert_allclose([quick.start, quick.end], [slow.start, slow.end], rtol=1e-9)
