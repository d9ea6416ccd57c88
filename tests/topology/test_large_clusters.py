"""The short cuts that price a large cluster give what the long way gives."""

import dataclasses

import numpy as np
import pytest

import meshsim as ms
from meshsim.cost.placement import place
from meshsim.topology import cluster, fat_tree
from meshsim.topology.names import Numbered
from meshsim.topology.network import Wiring
from meshsim.topology.tree_routing import TreeRouter

CLUSTERS = {
    "machine": lambda: ms.hardware("dgx-h100", 16, tiers=[(4, 2)]),
    "ragged tiers": lambda: ms.hardware("dgx-h100", 14, tiers=[(4, 2), (8, 3)]),
    "meshes": lambda: cluster(16, 8, "mesh", nodes_per_leaf=4),
    "leaves reduce": lambda: cluster(16, 8, nodes_per_leaf=4, leaves_reduce=True),
}


def priced(topology):
    mesh = ms.Mesh({"dp": topology.size // 16, "pp": 2, "tp": 8}, topology)
    estimates = [
        ms.estimate(collective, "64MiB", mesh, axis)
        for collective, axis in [("all_reduce", "dp"), ("all_reduce", "pp"), ("all_to_all", "tp")]
    ]
    options = [option.price for each in estimates for option in each._alternatives.options]
    return [e.bottleneck for e in estimates], [price.by_cut(2.0**26).tolist() for price in options]


@pytest.mark.parametrize("build", CLUSTERS.values(), ids=CLUSTERS)
def test_the_first_pod_stands_for_all(build):
    topology = build()
    unmarked = topology._with(network=dataclasses.replace(topology._network))
    assert (topology._network.pod_size, unmarked._network.pod_size) == (32, 0)
    assert priced(topology) == priced(unmarked)


def test_only_groups_that_repeat_on_undamaged_pods_are_left_out():
    def routed(topology, axis="tp", **options):
        mesh = ms.Mesh({"dp": 14, "tp": 8}, topology, **options)
        return place(mesh, axis).unlike_groups.tolist()

    topology, every = CLUSTERS["ragged tiers"](), list(range(14))
    assert routed(topology) == [0, 1, 2, 3, 8, 9, 10, 11, 12, 13]
    assert routed(topology, "dp") == list(range(8))
    assert routed(topology.degrade(40, "nvswitch5", 0.5)) == every
    assert routed(topology.without_link("leaf1.0", "spine0.0")) == every
    assert routed(topology.with_routing("hash")) == every
    assert routed(topology, ranks=np.r_[:32, 32:64:2, 33:64:2, 64:112]) == every


@pytest.mark.parametrize(("batch", "kept"), [(1, 0), (50, 0), (50, 10**6)])
def test_routes_in_batches_load_links_as_all_at_once_do(batch, kept, monkeypatch):
    expected = priced(CLUSTERS["machine"]())
    monkeypatch.setattr(TreeRouter, "batch", batch)
    monkeypatch.setattr("meshsim.cost.step_loads._MAX_KEPT_ROUTES", kept)
    assert priced(CLUSTERS["machine"]()) == expected


def test_a_bundle_knows_its_narrowest_link(monkeypatch):
    monkeypatch.setattr("meshsim.topology.tree_routing._SEARCHED_IF_UNEVEN", 0)
    router = fat_tree(16, 4, bandwidth=8).degrade("leaf1", "spine2", 0.5)._router
    (up, _) = np.flatnonzero(router.bandwidth == 28)
    assert router.network.link(router.narrowest_link[up]) == ("leaf1", "spine2", "link", 4)
    assert router.widths[up] == 4


def test_names_that_are_spelt_late_are_the_same_names(tmp_path):
    topology = cluster(2, 2)
    nics = ["nic0.0", "nic0.1", "nic1.0", "nic1.1"]
    assert list(topology.graph)[:10] == [0, 1, 2, 3, "nvswitch0", "nvswitch1", *nics]
    topology.save(tmp_path / "t.json")  # which lists every name
    assert ms.Topology.load(tmp_path / "t.json") == cluster(2, 2)

    wiring = Wiring(1)
    wiring.numbered_switches(Numbered("nic", 2, 2), -1)
    wiring.switches(["nic1.0"])
    with pytest.raises(ms.TopologyError, match=r"named 'nic1\.0'"):
        wiring.network()
