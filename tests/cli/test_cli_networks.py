import json
import re

import pytest

import meshsim as ms
from meshsim.cli import main

FILES = {
    "topology.conf": "SwitchName=a Nodes=n[1-4]\nSwitchName=b Nodes=n[5-8]\n"
    "SwitchName=top Switches=a,b\n",
    "hint.xml": '<system><cpu><pci busid="1:0" class="0x030200"/>'
    '<pci busid="2:0" class="0x030200"/><pci busid="3:0" class="0x020700"/></cpu></system>',
    "amd": "== Weight between two GPUs ==\nGPU0 GPU1\nGPU0 0 15\nGPU1 15 0\n"
    "== Link Type between two GPUs ==\nGPU0 GPU1\nGPU0 0 XGMI\nGPU1 XGMI 0\n",
    "matrix.txt": "GPU0 GPU1 NIC0\nGPU0 X NV2 PIX\nGPU1 NV2 X PIX\nNIC0 PIX PIX X\n",
    "astra.yml": "topology: [Ring]\nnpus_count: [4]\nbandwidth: [50]\nlatency: [500]\n",
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Gives the output, as JSON if it is, and what went to standard error."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == status, err
        return json.loads(out) if "--json" in line else out, err

    return run


@pytest.mark.parametrize(
    ("hardware", "devices", "assumed"),
    [
        ("topology.conf", 64, "each node is a dgx-h100"),
        ("topology.conf --machine gb200-nvl72 --nodelist n[2,7]", 8, "NVLink switch"),
        ("hint.xml --nodes 3 --nic-bandwidth 100Gb/s", 6, "NVLinks"),
        ("amd --nodes 2", 4, "one NIC for each GPU"),
        ("matrix.txt --nodes 2", 4, ""),
        ("astra.yml", 4, ""),
        ("dgx-1 --nodes 3 --nodelist 2,0", 16, ""),
    ],
)
def test_hardware_takes_each_kind_of_file(run, hardware, devices, assumed):
    out, err = run(f"estimate all_gather 1M --hardware {hardware} --json")
    assert out["mesh"] == {"x": devices}
    assert assumed in err
    assert len(err.splitlines()) == bool(assumed)


@pytest.mark.slow
def test_a_node_list_costs_what_those_ranks_cost_in_the_whole_cluster(run):
    site = ms.formats.read_slurm_topology("topology.conf", "dgx-a100", oversubscription=8)
    line = "estimate all_to_all 1G --hardware topology.conf --machine dgx-a100 --oversubscription 8"
    times = []
    for hosts in ("n[1-4]", "n[7-8],n[1-2]"):
        times.append(run(f"{line} --nodelist {hosts} --json")[0]["predicted_time"])
        mesh = ms.Mesh({"x": 32}, site, site.ranks_on(hosts))
        assert times[-1] == pytest.approx(ms.estimate("all_to_all", "1G", mesh).time)
    assert times[1] > 2 * times[0]
    assert run("hardware topology.conf --nodelist n[7-8] --json")[0]["hosts"] == ["n7", "n8"]


@pytest.mark.slow
def test_a_file_of_one_host_grows_to_the_ranks_and_takes_a_machines_gpus(run):
    builder = ms.WorkloadBuilder(6)
    builder.compute(kernel := ms.compute.Matmul(4096, 4096, 4096))
    builder.build().save("step.workload")
    out, _ = run("predict step.workload --hardware hint.xml --machine dgx-a100 --json")
    assert out["topology"] == "hint(3x2)"
    assert out["predicted_time"] == ms.compute.estimate(kernel, ms.hardware("dgx-a100")).time


@pytest.mark.slow
def test_synthesize_reports_and_its_file_runs_on_data(run):
    ms.topology.ring(4).degrade(0, 1, 0.1).save("ring.json")
    out, err = run("synthesize all_gather 64M --hardware ring.json -o made.xml")
    assert re.search(r"synthesized .*\nbest built-in: \w+ .*\nlower bound", out)
    assert "has been run on a GPU" in err
    made = run("synthesize all_gather 64M --hardware ring.json --json")[0]
    assert made["lower_bound"] < made["predicted_time"] < made["best_built_in"]["predicted_time"]
    again = "all_gather --hardware ring.json --algorithm made.xml --json"
    assert run(f"estimate {again} 64M")[0]["predicted_time"] == made["predicted_time"]
    assert run(f"collective {again} -b 4K -e 4K")[0]["rows"][0]["wrong"] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hardware topology.conf --nodes 2", "pass --nodelist"),
        ("hardware topology.conf --nodelist n9", "unknown host 'n9'"),
        ("hardware hint.xml --fabric roce", "--fabric cannot change the host"),
        ("hardware dgx-1 --machine dgx-1", "is for a topology file"),
        ("hardware missing.xml", "cannot read missing.xml"),
        ("estimate all_gather 1M --nodelist n1", "--nodelist needs --hardware"),
        ("estimate all_gather 1M --algorithm hint.xml", "not an MSCCL program"),
        ("synthesize all_gather 1M --runtime rccl", "needs --msccl"),
    ],
)
def test_bad_input_is_one_line(run, line, message):
    (error,) = run(line, status=2)[1].splitlines()
    assert message in error
