import dataclasses
import random
import re

import networkx as nx
import pytest

import meshsim as ms
from meshsim.compute import Attention, Matmul, MemoryBound, calibrate, estimate
from meshsim.compute.timing import seconds
from meshsim.errors import TopologyError, WorkloadError
from meshsim.topology import DeviceType, machine_names
from meshsim.topology.device import with_fit

approx = pytest.approx

RATES = {"bfloat16": 4e14, "float8_e4m3fn": 8e14, "tfloat32": 2e14, "float32": 5e13}
IDEAL = DeviceType("toy", "16GB", "2TB/s", RATES)
TYPICAL = IDEAL._with_constants()
H100 = ms.hardware("dgx-h100").device_type(0)
LARGE = Matmul(8192, 8192, 8192)


def random_kernels(count, seed):
    rng = random.Random(seed)

    def size(most):
        return round(most ** rng.random())

    for _ in range(count):
        dtype = rng.choice(["bfloat16", "float8", "float32"])
        yield Matmul(size(3e4), size(3e4), size(3e4), dtype, rng.choice([1, 1, 8]))
        kv_heads, kv_seq = size(8), size(3e4)
        yield Attention(
            size(64),
            kv_heads * size(8),
            rng.choice([1, size(kv_seq), kv_seq]),
            rng.choice([32, 64, 128, 256]),
            kv_heads,
            kv_seq,
            causal=rng.random() < 0.7,
            window=rng.choice([None, size(4096)]),
            dtype=dtype,
            backward=rng.random() < 0.2,
        )
        yield MemoryBound(size(1e10))


@pytest.mark.parametrize(
    ("op", "time", "bound"),
    [
        (Matmul(1000, 1000, 1000), 2e9 / 4e14, "arithmetic"),
        (Matmul(1, 1000, 1000), 2 * 1_002_000 / 2e12, "memory"),
        (Attention(1, 10, 1000, 100), 4e9 / 4e14, "arithmetic"),
        (Attention(1, 10, 1, 100, kv_seq=999), 2 * 2e6 / 2e12, "memory"),
        (MemoryBound("2GB"), 1e-3, "memory"),
    ],
    ids=repr,
)
def test_an_ideal_device_is_a_roofline(op, time, bound):
    found = estimate(op, IDEAL, sustained=True)
    assert (found.time, found.bound, found.basis) == (approx(time), bound, "ideal roofline")


@pytest.mark.parametrize(
    ("dtype", "peak", "priced_at"),
    [
        ("tfloat32", 2e14, None),
        ("float4_e2m1fn", 8e14, "float8_e4m3fn"),
        ("float8_e5m2", 8e14, "float8_e4m3fn"),
        ("bool", 8e14, "float8_e4m3fn"),
        ("float16", 4e14, "bfloat16"),
        ("int32", 5e13, "float32"),
        ("float64", 5e13 / 2, "float32, slowed"),
        ("complex128", 5e13 / 4, "float32, slowed"),
    ],
)
def test_a_dtype_with_no_rate_is_never_free(dtype, peak, priced_at):
    found = estimate(dataclasses.replace(LARGE, dtype=dtype), IDEAL)
    assert found.time == approx(LARGE.flops / peak)
    assert f"priced at {priced_at}" in found.basis if priced_at else "priced" not in found.basis


def test_float8_gains_only_where_the_device_has_it():
    narrow, a100 = dataclasses.replace(LARGE, dtype="float8"), ms.hardware("dgx-a100")
    assert estimate(narrow, a100).time == approx(estimate(LARGE, a100).time, rel=0.01)
    assert 1.2 < estimate(LARGE, H100).time / estimate(narrow, H100).time < 2


@pytest.mark.parametrize("name", machine_names())
def test_no_kernel_beats_the_ideal_roofline(name):
    device = ms.hardware(name).device_type(0)
    ideal = with_fit(device, None)
    assert [op for op in random_kernels(50, 0) if seconds(op, device) <= seconds(op, ideal)] == []


@pytest.mark.parametrize("name", ["dgx-a100", "dgx-b200"])
def test_time_grows_with_every_size(name):
    device = ms.hardware(name).device_type(0)
    shrank = []
    for op in random_kernels(100, 1):
        before = seconds(op, device)
        for field, size in dataclasses.asdict(op).items():
            if type(size) is int and field != "kv_heads":
                step = op.kv_heads if field == "heads" else 1
                for larger in (size + step, 2 * size):
                    if seconds(dataclasses.replace(op, **{field: larger}), device) < before:
                        shrank.append((op, field, larger))
    assert shrank == []


@pytest.mark.parametrize(
    ("op", "efficiency", "bound"),
    [
        (Matmul(2**18, 2**18, 2**18), 0.75, "arithmetic"),
        (Matmul(2**18, 2**18, 2**18, "float32"), 0.8, "arithmetic"),
        (Matmul(2**20, 2**20, 2**20, "float8"), 0.75 * 0.85, "arithmetic"),
        (Attention(8, 8, 2**20, 1024, causal=True), 0.6, "arithmetic"),
        (Attention(8, 8, 2**20, 1024, backward=True), 0.6 * 63 / 73, "arithmetic"),
        (Matmul(1, 2**18, 2**18), 0.8 / 1.013, "memory"),  # its 64 rows of arithmetic add 1.3%
        (MemoryBound("1TB"), 0.88, "memory"),
    ],
    ids=repr,
)
def test_a_huge_kernel_runs_at_its_efficiency(op, efficiency, bound):
    found = estimate(op, TYPICAL)
    assert (seconds(op, IDEAL) / found.time, found.bound) == (approx(efficiency, rel=0.005), bound)


@pytest.mark.parametrize(
    ("op", "constant"),
    [
        (Matmul(0, 0, 0), "matmul_launch"),
        (Attention(0, 0, 0, 0), "attention_launch"),
        (Attention(1, 8, 0, 64, kv_seq=100), "attention_launch"),
        (MemoryBound(0), "launch"),
    ],
    ids=repr,
)
def test_an_empty_kernel_takes_its_launch(op, constant):
    found = estimate(op, H100)
    assert (found.time, found.bound) == (H100.constants[constant], "launch")
    assert estimate(op, DeviceType("blank")).time == 0


def test_a_sustained_load_slows_arithmetic_alone():
    device, copy = H100._with_constants(sustained=0.5), MemoryBound("1GB")
    burst = estimate(LARGE, device).time
    assert burst == estimate(LARGE, H100).time
    assert estimate(LARGE, device, sustained=True).time == approx(2 * burst, rel=0.01)
    assert estimate(copy, device, sustained=True).time == estimate(copy, device).time


def test_the_slowest_device_of_a_topology_or_mesh_counts():
    graph = nx.path_graph(4)
    nx.set_edge_attributes(graph, "50GB/s", "bandwidth")
    nx.set_node_attributes(graph, {0: H100, 1: H100, 2: H100, 3: TYPICAL}, "type")
    topology = ms.Topology(graph)
    mesh = ms.Mesh({"x": 2, "y": 2}, topology)
    assert estimate(LARGE, topology) == estimate(LARGE, mesh) == estimate(LARGE, TYPICAL)
    assert estimate(LARGE, mesh.select(x=0)).time == seconds(LARGE, H100)


@pytest.mark.parametrize(
    ("op", "on", "basis"),
    [
        (LARGE, H100, r"fitted to [\d,]+ kernels of h100$"),
        (Attention(1, 8, 64, 64, backward=True), H100, "backward pass is not validated"),
        (Attention(1, 8, 64, 64), ms.hardware("mi300x"), "none of this kind: not validated"),
        (LARGE, ms.hardware("gh200-slingshot"), "borrowed from h100, not validated"),
        (LARGE, TYPICAL, "set by hand, not validated"),
    ],
)
def test_the_basis_says_what_was_checked(op, on, basis):
    assert re.search(basis, estimate(op, on).basis)


@pytest.mark.parametrize(
    ("op", "on", "error", "message"),
    [
        (LARGE, DeviceType("x", memory_bandwidth=1), TopologyError, "no FLOP/s.*flops="),
        (LARGE, DeviceType("x", None, 1, {"bf16": 1}), TopologyError, "only.*bf16"),
        (LARGE, DeviceType("x", flops=RATES), TopologyError, "no memory bandwidth"),
        (MemoryBound(1), ms.topology.ring(2), TopologyError, "no memory bandwidth"),
        (LARGE, "dgx-h100", TopologyError, r"hardware\('dgx-h100'\)"),
        (1e12, H100, WorkloadError, "takes a Matmul"),
    ],
)
def test_estimate_says_what_it_lacks(op, on, error, message):
    with pytest.raises(error, match=message):
        estimate(op, on)


TRUTH = H100._with_constants(launch=4e-6, matmul_efficiency=0.5, sustained=0.9, interference=0.2)


def test_calibrate_recovers_known_constants_from_an_ideal_device():
    fitted = calibrate(
        with_fit(TRUTH, None), [(op, seconds(op, TRUTH)) for op in random_kernels(100, 2)]
    )
    assert fitted.constants == approx(TRUTH.constants, rel=0.01)
    assert estimate(LARGE, fitted).basis == "fitted to 300 kernels of h100"


def test_calibrate_sees_through_noise_and_outliers():
    rng = random.Random(0)
    timed = [
        (op, seconds(op, TRUTH) * rng.lognormvariate(0, 0.05) * (10 if rng.random() < 0.1 else 1))
        for op in random_kernels(200, 3)
    ]
    fitted = calibrate(H100, timed)
    unseen = list(random_kernels(30, 4))
    expected = [seconds(op, TRUTH) for op in unseen]
    assert [seconds(op, fitted) for op in unseen] == approx(expected, rel=0.1)


def test_calibrate_changes_only_what_was_measured():
    start = H100._with_constants(sustained=0.7, interference=0.1)
    fitted = calibrate(start, [(MemoryBound("1GB"), "1.01ms"), (MemoryBound("2GB"), "2.01ms")])
    changed = {name for name, value in fitted.constants.items() if value != start.constants[name]}
    assert changed == {"launch", "memory_efficiency"}
    assert estimate(MemoryBound("8GB"), fitted).time == approx(8.01e-3, rel=0.02)
    assert with_fit(fitted, None) == with_fit(start, None)
    assert "not validated" in estimate(LARGE, fitted).basis


@pytest.mark.parametrize("slowdown", [1.05, 2, 20])
def test_one_measurement_is_enough(slowdown):
    fitted = calibrate(IDEAL, [(LARGE, slowdown * seconds(LARGE, IDEAL))])
    twice = dataclasses.replace(LARGE, m=2 * LARGE.m)
    assert seconds(twice, fitted) == approx(slowdown * seconds(twice, IDEAL), rel=0.02)


@pytest.mark.parametrize(
    ("device", "measurements", "message"),
    [
        ("h100", [(LARGE, 1e-3)], "takes a DeviceType"),
        (DeviceType("x"), [(LARGE, 1e-3)], "no FLOP/s"),
        (H100, [], "at least one"),
        (H100, None, "list of pairs"),
        (H100, [LARGE], "number 0 is Matmul"),
        (H100, [(LARGE, 1e-3), (1e-3, LARGE)], "number 1"),
        (H100, [(LARGE, 0)], "above zero"),
        (H100, [(LARGE, -1.0)], "negative"),
        (H100, [(LARGE, float("nan"))], "finite"),
        (H100, [(LARGE, 1.4)], "Times are in seconds"),
        (H100, [(LARGE, 8e-6)], "timer waited"),
    ],
)
def test_calibrate_refuses_bad_input(device, measurements, message):
    with pytest.raises((TopologyError, WorkloadError), match=message):
        calibrate(device, measurements)


def test_portable_attention_is_slower_only_on_chips_that_it_is_not_made_for():
    tuned, portable = (Attention(2, 32, 8192, 128, causal=True, portable=p) for p in (False, True))
    a100, h100 = ms.hardware("dgx-a100"), ms.hardware("dgx-h100")
    assert estimate(portable, a100).time == estimate(tuned, a100).time
    # FlashAttention-3 is published as 1.5 to 2 times as fast as FlashAttention-2 on an H100.
    assert 1.5 < estimate(portable, h100).time / estimate(tuned, h100).time < 2
