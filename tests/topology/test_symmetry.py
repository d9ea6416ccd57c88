"""Searching from one of each set of like devices gives the loads of searching from them all."""

import numpy as np
import pytest

import meshsim as ms
from meshsim.topology import cluster, dragonfly, fat_tree, ring, routing
from meshsim.topology.symmetry import orbits


def rails(**options):
    return cluster(16, 4, nodes_per_leaf=4, **options)


DAMAGED = {
    "failed uplink": lambda: rails().without_link("leaf0.0", "spine0"),
    "slow uplink": lambda: rails().degrade("leaf2.1", "spine3", 0.3),
    "two faults": lambda: rails().without_link("leaf0.0", "spine0").degrade("leaf1.0", "spine1", 3),
    "slow NIC": lambda: rails().degrade("nic5.2", "leaf1.2", 0.5),
    "failed NVLink": lambda: rails().without_link(9, "nvswitch2"),
    "devices forward": lambda: rails(intra="mesh").without_link(0, 1),
    "shared NICs": lambda: rails(nics_per_node=2).without_link("leaf3.1", "spine0"),
    "tiers": lambda: rails(tiers=[(2, 1), (8, 2)]).without_link("leaf0.0", "spine0.0"),
    "fat tree": lambda: fat_tree(64, 4).without_link("leaf3", "spine1"),
    "ragged fat tree": lambda: fat_tree(64, 6).degrade("leaf3", "spine1", 0.1),
    "dragonfly": lambda: dragonfly(4, 4, 4),
    "ring": lambda: ring(64),
}
GROUPS = {
    "all": np.arange(64)[None],
    "blocks": np.arange(64).reshape(4, 16),
    "strided": np.arange(64).reshape(32, 2).T,
    "some": np.random.default_rng(0).permutation(64)[:48].reshape(2, 24),
}


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
@pytest.mark.parametrize("build", DAMAGED.values(), ids=DAMAGED)
def test_like_sources_load_links_as_all_sources_do(build, groups, monkeypatch):
    router = build()._search_router
    load, latency = router._all_pairs_by_source(groups)
    monkeypatch.setattr(routing, "_FEW_SOURCES", 0)
    quick_load, quick_latency = router._all_pairs_by_source(groups)
    np.testing.assert_allclose(quick_load, load, rtol=1e-12)
    assert quick_latency == latency


def test_a_failed_uplink_sets_only_its_own_pod_apart():
    network = ms.hardware("dgx-h100", 128).without_link("leaf1.0", "spine0")._network
    stands_for = orbits(network, np.arange(1024)[None])[1][0]
    assert stands_for[stands_for > 0].tolist() == [96] * 8 + [32] * 8


def test_groups_that_each_fill_a_pod_are_alike():
    stands_for = orbits(rails()._network, GROUPS["blocks"])[1]
    assert stands_for[stands_for > 0].tolist() == [16] * 4


@pytest.mark.parametrize("name", ["fat tree", "ragged fat tree", "dragonfly", "failed NVLink"])
def test_a_route_does_not_depend_on_the_one_before(name):
    router = DAMAGED[name]()._search_router
    nodes = np.r_[8:20, 64:68]  # the last are switches
    pairs = routing.pairs_of(nodes[:, None], nodes)
    together = router.routes(pairs)
    for i, pair in enumerate(pairs):
        alone, own = router.routes(pair[None]), slice(*together.starts[i : i + 2])
        assert together.latency[i] == alone.latency[0]
        assert together.links[own].tolist() == alone.links[: alone.starts[1]].tolist()
        assert together.shares[own].tolist() == alone.shares[: alone.starts[1]].tolist()
