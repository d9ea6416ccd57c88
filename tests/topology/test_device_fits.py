import json
import pickle

import pytest

import meshsim as ms
from meshsim import FormatError, Topology, TopologyError
from meshsim.topology import DeviceType, machine_names, switch
from meshsim.topology.device import fit_origin, with_fit

H100 = ms.hardware("dgx-h100").device_type(0)

MACHINE = """
version: 1
name: box
device: {name: %s, memory: 80GB, memory_bandwidth: 2TB/s, tflops: {bfloat16: 800}}
node: {devices: 2, wiring: switch, link_bandwidth: 25GB/s}
network: {nics: 1, nic_bandwidth: 200Gb/s}
"""


@pytest.mark.parametrize("name", machine_names())
def test_every_machine_has_the_same_few_constants(name):
    constants = ms.hardware(name).device_type(0).constants
    assert constants.keys() == H100.constants.keys() > {"sustained", "interference"}
    assert len(constants) <= 16


@pytest.mark.parametrize("name", machine_names())
def test_each_halving_of_the_width_doubles_the_rate(name):
    flops = ms.hardware(name).device_type(0).flops
    half = flops.get("bfloat16") or flops["float16"]
    shares = {"tfloat32": 0.5, "float8_e4m3fn": 2, "float8_e5m2": 2, "float4_e2m1fn": 4}
    listed = {dtype: flops[dtype] / half for dtype in shares if dtype in flops}
    assert listed == pytest.approx({dtype: shares[dtype] for dtype in listed}, rel=1e-3)


@pytest.mark.parametrize("device", ["h800", "a100"])
def test_a_machine_file_borrows_by_like_and_never_by_name(device, tmp_path):
    path = tmp_path / "box.yaml"
    path.write_text(MACHINE % device + "like: dgx-h100")
    found = ms.hardware(path).device_type(1)
    assert (found.constants, fit_origin(found)) == (H100.constants, "h100")
    assert (found.name, found.flops, found._fit.kernels) == (device, {"bfloat16": 8e14}, {})
    path.write_text(MACHINE % device)
    found = ms.hardware(path).device_type(1)
    assert (found.constants, fit_origin(found)) == ({}, None)


@pytest.mark.parametrize("name", ["dgx-a100", "tpu-v5e"])
def test_another_device_fits_in_the_same_machine(name):
    plain, changed = ms.hardware(name), ms.hardware(name, device=H100)
    assert {changed.device_type(rank) for rank in range(changed.size)} == {H100}
    assert list(changed.graph.edges(data=True)) == list(plain.graph.edges(data=True))
    assert changed.calibration == plain.calibration
    assert ms.hardware(name) == plain != changed


@pytest.mark.parametrize(
    "device",
    [
        H100._with_constants(sustained=1 / 3),
        with_fit(H100, None),
        DeviceType("x", fit={"launch": 0}),
    ],
    ids=["changed", "ideal", "by hand"],
)
def test_a_fit_is_part_of_a_topology(device, tmp_path):
    topology = switch(2, device_type=device)
    assert topology != switch(2, device_type=device._with_constants(launch=1e-3))
    topology.save(tmp_path / "t.json")
    for copy in (Topology.load(tmp_path / "t.json"), pickle.loads(pickle.dumps(topology))):
        assert (copy, copy.device_type(0)) == (topology, device)


def saved_with(path, version, device_type):
    switch(2).save(path)
    document = json.loads(path.read_text()) | {"version": version, "device_types": [device_type]}
    path.write_text(json.dumps(document))
    return path


def sheet(name, memory, bandwidth, **flops):
    return {"name": name, "memory": memory, "memory_bandwidth": bandwidth, "flops": flops}


@pytest.mark.parametrize(
    ("machine", "saved"),
    [
        ("dgx-1", sheet("v100", 32 * 10**9, 9e11, float16=125e12)),
        ("tpu-v5e", sheet("tpu-v5e", 16 * 10**9, 8.1e11, bfloat16=197e12)),
        (
            "dgx-h100",
            sheet("h100", 8 * 10**10, 3.35e12, bfloat16=989e12, float16=989e12, float32=67e12),
        ),
    ],
)
def test_version_1_gains_the_fit_of_a_built_in_data_sheet(machine, saved, tmp_path):
    found = Topology.load(saved_with(tmp_path / "t.json", 1, saved)).device_type(0)
    assert found == ms.hardware(machine).device_type(0)
    edited = saved | {"memory_bandwidth": 1e12}
    found = Topology.load(saved_with(tmp_path / "t.json", 1, edited)).device_type(0)
    assert found == DeviceType(**edited)


@pytest.mark.parametrize(
    ("version", "fit", "message"),
    [
        (2, {"constants": {"lunch": 1}}, "Did you mean 'launch'"),
        (2, {"constants": {}, "kernels": {"matmul": -1}}, "count of matmul"),
        (2, {"constants": {}, "kernels": {"gemm": 1}}, "kind of kernel"),
        (2, [1], "mapping"),
        (True, None, "format version True"),
        (0, None, "format version 0"),
    ],
)
def test_a_damaged_fit_is_refused(version, fit, message, tmp_path):
    path = saved_with(tmp_path / "t.json", version, sheet("x", None, None) | {"fit": fit})
    with pytest.raises(FormatError, match=rf"t\.json.*{message}"):
        Topology.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DeviceType("x", fit={"matmul_efficiency": 80}), "from 0.001 to 1, not 80"),
        (lambda: DeviceType("x", fit={"launch": -1e-6}), "at least 0"),
        (lambda: DeviceType("x", fit={"launch": float("inf")}), "launch"),
        (lambda: DeviceType("x", fit="h100"), "no mapping"),
        (lambda: H100._with_constants(interference=1), "interference"),
        (lambda: ms.hardware("dgx-h100", device="h200"), "must be a DeviceType"),
    ],
)
def test_bad_constants_are_refused(call, message):
    with pytest.raises(TopologyError, match=message):
        call()
