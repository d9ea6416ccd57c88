"""A seeded sample of pairs. benchmarks/every_reshard.py checks every one."""

import pickle
import random

import numpy as np
import pytest
from reshard_checks import all_specs, check_reshard, numbered, scattered

import meshsim as ms
from meshsim import Mesh, P, ShardingError
from meshsim.arrays.resharding import shared_tables
from meshsim.topology import cluster, ring

# The links are slow, so that even small arrays are worth a plan of several steps.
SLOW = {"link_bandwidth": 1e6, "nic_bandwidth": 1e5}
FLAT = Mesh({"x": 4, "y": 2}, cluster(2, 4, **SLOW))
DEEP = Mesh({"x": 2, "y": 3, "z": 2}, cluster(2, 6, **SLOW))
MIB = 2**20


def sample(source_mesh, target_mesh, count, seed):
    rng = random.Random(seed)
    sources, targets = (all_specs(mesh.axis_names, 3) for mesh in (source_mesh, target_mesh))
    return [(rng.choice(sources), rng.choice(targets)) for _ in range(count)]


def kinds(plan):
    return [step.kind for step in plan.steps]


@pytest.mark.parametrize("objective", ["time", "bytes"])
@pytest.mark.parametrize(
    ("mesh", "shape"),
    [(FLAT, (8, 8, 16)), (FLAT, (7, 5, 3)), (DEEP, (12, 12, 12)), (DEEP, (7, 5, 3))],
    ids=["4x2", "4x2 uneven", "2x3x2", "2x3x2 uneven"],
)
def test_any_pair_of_specs(mesh, shape, objective):
    for source, target in sample(mesh, mesh, 15, f"{shape}{objective}"):
        check_reshard(*numbered(shape, mesh, source), target, objective=objective)


@pytest.mark.parametrize(
    "other",
    [
        FLAT.transpose("y", "x"),
        Mesh({"a": 8}, FLAT.topology, ranks=[5, 2, 7, 0, 1, 6, 3, 4]),
        Mesh({"x": 3}, FLAT.topology, ranks=[7, 1, 4]),
    ],
    ids=["transposed", "shuffled", "smaller"],
)
def test_to_and_from_another_mesh(other):
    for before, after in ((FLAT, other), (other, FLAT)):
        for source, target in sample(before, after, 5, repr(before)):
            check_reshard(*numbered((7, 8, 3), before, source), target, after, "bytes")


@pytest.mark.parametrize("shape", [(), (0, 4), (1, 1)])
def test_arrays_with_next_to_nothing(shape):
    source, target = P(*["x", None][: len(shape)], unreduced={"y"}), P(*["y", "x"][: len(shape)])
    check_reshard(*numbered(shape, FLAT, source), target)


def test_the_pair_for_which_jax_builds_a_tile_eight_times_too_large():
    plan = check_reshard(*numbered((8, 8, 8), FLAT, P("y", None, "x")), P(None, ("x", "y"), None))
    assert plan.peak_bytes == 8 * 8 * 8 * 4 // 8


@pytest.mark.parametrize(
    ("source", "target", "collective", "nbytes"),
    [
        (P("x"), P(), "all_gather", 4 * MIB),
        (P("x"), P(None, "x"), "all_to_all", MIB),
        (P(unreduced={"x"}), P("x"), "reduce_scatter", 4 * MIB),
        (P(unreduced={"x"}), P(), "all_reduce", 4 * MIB),
    ],
)
def test_no_plan_is_slower_than_the_textbook_collective(source, target, collective, nbytes):
    mesh = Mesh({"x": 4}, ms.hardware("dgx-a100"))
    plan = ms.plan_reshard(ms.abstract((1024, 1024), "float32", mesh, source), target)
    assert 0 < plan.time <= ms.estimate(collective, nbytes, mesh, "x").time


def test_equivalent_specs_and_slices_cost_nothing():
    mesh = Mesh({"x": 4, "one": 1, "y": 2})
    x, value = numbered((8, 8), mesh, P("x"))
    assert not check_reshard(x, value, P(("one", "x"), None)).steps
    sliced = check_reshard(x, value, P("x", "y"))
    assert (kinds(sliced), sliced.time, sliced.bytes_moved) == (["slice"], 0, 0)


def test_an_unconstrained_dimension_is_cut_as_is_cheapest():
    x, value = numbered((8, 8), FLAT, P("x", unreduced={"y"}))
    plan = check_reshard(x, value, P(P.UNCONSTRAINED, P.UNCONSTRAINED))
    assert kinds(plan) == ["reduce_scatter"]
    assert plan.time == min(ms.plan_reshard(x, s).time for s in all_specs("xy", 2, partial=False))


def test_a_block_comes_from_its_nearest_replica():
    topology = ring(8, bandwidth=1e9, latency=1e-3)
    x = ms.abstract(1000, "uint8", Mesh({"x": 2}, topology, ranks=[0, 4]), P())
    plan = ms.plan_reshard(x, P(), Mesh({"x": 1}, topology, ranks=[5]))
    assert plan.time == pytest.approx(1e-3 + 1000 / 1e9)  # one hop from 4, and not three from 0


def test_a_slow_network_carries_each_byte_once():
    topology = cluster(2, 4, link_bandwidth=1e12, nics_per_node=1, nic_bandwidth=1e9)
    x = ms.abstract(8 * MIB, "uint8", Mesh({"node": 2, "gpu": 4}, topology), P("node"))
    assert ms.plan_reshard(x, P()).time == pytest.approx(4 * MIB / 1e9, rel=0.02)


def test_the_memory_limit_bounds_every_tile():
    mesh = Mesh({"x": 4, "y": 2}, ms.hardware("dgx-h100", 2, 4))
    for source, target in sample(mesh, mesh, 10, 0):
        x = ms.abstract((8, 8, 8), "float32", mesh, source)
        tight, loose = (ms.plan_reshard(x, target, memory_limit=n) for n in (None, "2KiB"))
        assert loose.time <= tight.time
        assert ms.plan_reshard(x, target, memory_limit=tight.peak_bytes).time == tight.time
        with pytest.raises(ShardingError, match=f"least possible is {tight.peak_bytes:,} bytes"):
            ms.plan_reshard(x, target, memory_limit=tight.peak_bytes - 1)


def test_the_bits_of_a_sum_do_not_depend_on_the_topology():
    value, results = np.random.default_rng(0).normal(size=(8, 8)).astype("float32"), []
    for mesh in (FLAT, Mesh(FLAT.shape)):
        x = scattered(value, mesh, P(unreduced={"x", "y"}), np.random.default_rng(1))
        results.append(np.asarray(ms.reshard(x, P("y"))).tobytes())
    assert results[0] == results[1]


def test_pieces_that_stay_unreduced_are_not_summed_even_if_that_is_faster():
    x, _ = numbered((8, 8), FLAT, P("x", unreduced={"y"}))
    target = P(unreduced={"y"})
    summed = ms.reduce_scatter(x, "y", 1)
    shortcut = ms.plan_reshard(x, summed.spec).time + ms.plan_reshard(summed, target).time
    assert shortcut < ms.plan_reshard(x, target).time
    for number, shard in enumerate(ms.reshard(x, target).shards):
        blocks = [each.data for each in list(x.shards)[number % 2 :: 2]]
        assert np.array_equal(shard.data, np.concatenate(blocks))


def test_a_plan_is_cached_printed_and_pickled():
    x, value = numbered((8, 8), FLAT, P("x", unreduced={"y"}))
    plan = ms.plan_reshard(x, P("y", "x"))
    assert ms.plan_reshard(ms.abstract(x.shape, x.dtype, FLAT, x.spec), P("y", "x")) is plan
    rows = str(plan).splitlines()[3 : 3 + len(plan.steps)]
    for row, step in zip(rows, plan.steps, strict=True):
        assert row.startswith(step.kind)
        assert row.endswith(ms.units.format_time(step.time))
    np.testing.assert_array_equal(plan.run(x), value)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(plan)).run(x), value)


def test_thousands_of_devices_move_just_what_they_lack():
    mesh = Mesh(dict.fromkeys("abcd", 8), ms.hardware("dgx-h100", nodes=512))
    x = ms.abstract((4096, 4096), "uint8", mesh, P(("a", "b"), ("c", "d")))
    plan = ms.plan_reshard(x, P(("c", "d"), ("a", "b")), objective="bytes")
    assert plan.bytes_moved == (4096 - 64) * 64 * 64  # the diagonal stays


X = ms.abstract((8, 8), "float32", FLAT, P("x"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.reshard(np.ones(3), P()), "Use shard"),
        (lambda: ms.reshard(X, P("q")), "unknown"),
        (lambda: ms.reshard(X, P(None, None, "x")), "dimension"),
        (lambda: ms.reshard(X, P(), Mesh({"x": 8})), "same topology"),
        (lambda: ms.plan_reshard(X, P(), objective="byte"), "Did you mean 'bytes'"),
        (lambda: ms.plan_reshard(X, P()).run(X.T), "Plan that anew"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ShardingError, match=message):
        call()


def test_a_plan_does_not_depend_on_what_was_planned_before():
    def plan(machine, shape, dtype):
        mesh = ms.Mesh({"x": 2, "y": 8}, ms.hardware(machine, 2))
        x = ms.abstract(shape, dtype, mesh, P("x", unreduced={"y"}))
        return str(ms.plan_reshard(x, P("y", "x")))

    def alone(*case):
        shared_tables._table.cache_clear()
        return plan(*case)

    cases = [
        ("dgx-h100", (4096, 4096), "float32"),
        ("dgx-h100", (4096, 4096), "int8"),
        ("dgx-h100", (37, 9), "float32"),
        ("dgx-a100", (4096, 4096), "float32"),
    ]
    expected = [alone(*case) for case in cases]
    assert len(set(expected)) == len(cases)
    assert [plan(*case) for case in cases] == expected
