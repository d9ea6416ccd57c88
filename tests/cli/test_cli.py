import json
import subprocess
import sys

import numpy as np
import pytest
from cuda_model import Job

import meshsim as ms
from meshsim import P
from meshsim.arrays import collectives
from meshsim.cli import main
from meshsim.cli.checks import RUNNABLE

ON = "--hardware dgx-h100 --nodes 2 --mesh dp=2,tp=8"
RESHARD = "reshard --shape 8,8 --mesh x=4,y=2"
MESH = ms.Mesh({"dp": 2, "tp": 8}, ms.hardware("dgx-h100", nodes=2))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == status, err
        return err if status == 2 else json.loads(out) if "--json" in line else out

    return run


@pytest.mark.parametrize("collective", RUNNABLE)
def test_the_main_job_checks_values_and_reports_the_estimate(run, collective):
    rows = run(f"collective {collective} {ON} --axis tp -b 1K -e 64K -f 8 --json")["rows"]
    assert [(row["nbytes"], row["wrong"]) for row in rows] == [(1024, 0), (8192, 0), (65536, 0)]
    e = ms.estimate(collective, 65536, MESH, "tp")
    found = [rows[-1][key] for key in ("predicted_time", "algbw", "busbw", "algorithm")]
    assert found == [e.time, e.algbw, e.busbw, e.algorithm]


@pytest.mark.parametrize(
    "options",
    ["-d bfloat16 --algorithm ring", "-d int8 -o prod", "-d complex64 -o mean", "-d bool"],
)
@pytest.mark.slow
def test_other_dtypes_and_reductions_check_out(run, options):
    out = run(f"collective all_reduce {ON} --axis tp,dp -e 2K {options}")
    assert "predicted, not measured" in out
    assert out.split()[-1] == "0"


def test_a_wrong_value_is_counted_and_fails_the_command(run, monkeypatch):
    real = collectives.broadcast
    monkeypatch.setattr(collectives, "broadcast", lambda x, axes, _, how: real(x, axes, 1, how))
    np.save("a.npy", np.arange(10))
    assert run("collective broadcast --mesh x=3 --input a.npy --json", 1)["rows"][0]["wrong"] == 30


@pytest.mark.parametrize("collective", RUNNABLE)
@pytest.mark.parametrize(
    "array",
    [np.array([[1.5, np.nan, np.inf]] * 7, ">f4").T, np.float32(3), np.arange(5, dtype="i1")],
    ids=["awkward", "scalar", "short"],
)
def test_a_users_array_of_any_shape_is_moved(run, collective, array):
    np.save("a.npy", array)
    (row,) = run(f"collective {collective} {ON} --axis tp --input a.npy --json")["rows"]
    assert row["wrong"] == 0
    assert row["nbytes"] >= array.nbytes


def test_estimate_and_hardware(run):
    expected = ms.estimate("all_gather", 2**30, MESH, "dp")
    assert run(f"estimate all_gather 1G {ON} --axis dp").strip() == expected.explain()
    assert run(f"estimate all_gather 1G {ON} --axis dp --json")["predicted_time"] == expected.time
    assert run("estimate broadcast 1G --mesh x=1 --json")["algbw"] is None
    assert run("estimate all_reduce 1G --hardware tpu-v4 --shape 4x4x4 --json")["mesh"] == {"x": 64}
    assert [each["name"] for each in run("hardware --json")] == ms.topology.machine_names()
    assert "dgx-a100" in run("hardware")


def test_the_commands_take_a_fabric_and_tiers_and_show_the_interval(run):
    machine = ms.hardware("dgx-h100", 8, fabric="roce", tiers=[(2, 1), (4, 8, "1ms")])
    line = "estimate all_reduce 1G --hardware dgx-h100 --nodes 8 --fabric roce --tiers"
    found, e = run(f"{line} 2:1,4:8:1ms --json"), ms.estimate("all_reduce", "1G", machine)
    assert (found["predicted_time"], tuple(found["interval"])) == (e.time, e.interval)
    assert "'4' is no tier" in run(f"{line} 2:1,4", 2)
    assert "do not nest" in run(f"{line} 2:1,3:1", 2)
    low, high = ms.estimate("all_reduce", 1024, MESH, "dp").interval
    assert f"{low * 1e6:.1f} to {high * 1e6:.1f}" in run(
        f"collective all_reduce {ON} --axis dp -e 1K"
    )
    assert "80%" not in run("collective all_reduce -e 1K")


def test_hardware_describes_one_machine(run):
    links = run("hardware dgx-h100 --nodes 2 --json")["links"]
    assert links[0] | {"latency": 0} == {
        "kind": "nvlink",
        "number": 16,
        "bandwidth": [450e9, 450e9],
        "latency": 0,
    }
    assert "16 x h100, 2 x node" in run("hardware dgx-h100 --nodes 2")


def test_reshard_prints_the_plan(run):
    line = "reshard --shape 8192,8192 --dtype bfloat16 --mesh x=4,y=2 --from y,x --to x,y"
    mesh = ms.Mesh({"x": 4, "y": 2}, ms.hardware("dgx-h100"))
    plan = ms.plan_reshard(ms.abstract((8192, 8192), "bfloat16", mesh, P("y", "x")), P("x", "y"))
    assert run(f"{line} --hardware dgx-h100").strip() == str(plan)
    found = run(f"{line} --hardware dgx-h100 --json")
    # Devices 0, 2, 5 and 7 keep half of a tile of 16 MiB, and the others keep nothing.
    assert (found["bytes_moved"], found["predicted_time"]) == (96 * 2**20, plan.time)
    moved = run(f"{RESHARD} --from x --to a --to-mesh a=8 --hardware tpu-v5e --slice 4x2 --json")
    assert moved["target"] == {"mesh": {"a": 8}, "spec": "PartitionSpec('a',)"}


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("x+y", P(("x", "y"))),
        ("(y,x),None", P(("y", "x"), None)),
        (",x", P(None, "x")),
        ("-,x", P(None, "x")),
        ("P()", P()),
        ("P('x',)", P("x")),
        ("x,unreduced=y", P("x", unreduced={"y"})),
        ("PartitionSpec(None,unreduced={'x','y'})", P(None, unreduced={"x", "y"})),
    ],
)
def test_a_spec_may_be_typed_or_pasted(run, text, spec):
    assert run(f"{RESHARD} --from {text} --to ?,? --json")["source"]["spec"] == repr(spec)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"collective all_gather {ON} --axis dp -e 4K", "predicted time (us)"),
        (f"estimate all_gather 1G {ON} --axis dp", "Link load"),
        ("hardware dgx-a100 --nodes 2", "dgx-a100(2x8): 16 devices"),
        (f"{RESHARD} --from x,y --to y,x", "Resharding float32[8, 8]"),
        ("plan llama3-8b --hardware dgx-h100 --batch 8 --seq 4096 --pp 1 --cp 1", "MFU"),
    ],
)
def test_commands_draw_their_result(run, tmp_path, line, words):
    assert run(f"{line} --plot a.svg") == run(line)
    assert words in (tmp_path / "a.svg").read_text("utf-8")


def test_hardware_may_be_a_saved_topology(run):
    ring = ms.topology.ring(6).degrade(0, 1, 0.5)
    ring.save("ring.json")
    time = run("estimate all_gather 1G --hardware ring.json --json")["predicted_time"]
    assert time == ms.estimate("all_gather", "1G", ring).time


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"collective all_reduce {ON} --axis pd", "Did you mean 'dp'"),
        (f"collective all_reduce {ON} --axis dp,dp", "used twice"),
        ("collective all_reduce --mesh x=2,x=2", "used twice"),
        ("collective all_reduce --mesh x=two", "dp=2,tp=8"),
        ("collective all_reduce --hardware dgx-h100 --mesh x=16", "needs 16 devices"),
        ("collective allreduce", "Did you mean 'all_reduce'"),
        ("collective barrier", "meshsim estimate"),
        ("collective all_reduce -b 1M -e 1K", "-b must"),
        ("collective all_reduce -f 1", "-f"),
        ("collective all_reduce -e 100000G", "abstract"),
        ("collective all_reduce -d int32 -o mean", "not defined"),
        ("collective all_reduce --input missing.npy", "missing.npy"),
        ("collective all_reduce --input text.npy", "numpy.save"),
        ("collective all_reduce --input objects.npy", "numpy.save"),
        ("collective all_reduce --input text.npy -b 1K", "leave out"),
        ("estimate all_reduce 1G --hardware dgx-h10", "Did you mean 'dgx-h100'"),
        ("estimate all_reduce 1G --hardware text.npy", "not JSON"),
        ("estimate all_reduce 1G --nodes 2", "needs --hardware"),
        (f"estimate all_reduce 1G {ON} --nic-bandwidth 0", "above zero"),
        ("estimate all_reduce 1Q", "unknown unit"),
        ("estimate all_reduce", "SIZE"),
        ("estimate all_reduce 1G --plot a.txt", ".png"),
        ("estimate all_reduce 1G --plot nowhere/a.png", "no folder"),
        ("hardware --plot a.png", "needs a machine"),
        (f"{RESHARD} --from x,x --to y", "'x'"),
        (f"{RESHARD} --from (x,y --to y", "cannot read"),
        (f"{RESHARD} --from x --to z", "unknown"),
        (f"{RESHARD} --from x --to y --memory-limit 100", "least possible is 128 bytes"),
        ("reshard --shape 8,a --mesh x=2 --from x --to x", "8192,8192"),
    ],
)
def test_bad_input_is_one_line_on_standard_error(run, tmp_path, line, message):
    (tmp_path / "text.npy").write_text("1, 2, 3")
    np.save("objects.npy", np.array([None]))
    (only,) = run(line, 2).splitlines()
    assert message in only


@pytest.mark.slow
def test_the_installed_command_runs_outside_the_checkout(tmp_path):
    command = [sys.executable, "-m", "meshsim", "collective", "all_gather", "-e", "1K", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path))["rows"][0]["wrong"] == 0


def blocking_all_reduces(gpu):
    for _ in range(3):
        gpu.kernel(400)
        gpu.wait(gpu.collective("allreduce", 2**22, 100))


def test_predict_explains_a_profile_and_answers_what_ifs(run, tmp_path):
    job = Job(blocking_all_reduces, 2)
    job.save(tmp_path / "job")
    assert "measured time" in run("predict job")
    assert run("predict job/rank0.json --json")["measured_time"] == pytest.approx(job.span)
    faster = run("predict job --network 2 --json")
    assert faster["predicted_time"] == pytest.approx(job.span - 150e-6, rel=0.01)
    rows = run("predict job --hardware dgx-h100 --json")["collectives"]
    alone = ms.estimate("all_reduce", "8MiB", ms.Mesh({"x": 2}, ms.hardware("dgx-h100"))).time
    assert [row["ratio"] for row in rows] == pytest.approx([100e-6 / alone] * 3)
    assert "keep their measured time" in run("predict job --hardware dgx-h100")

    two_nodes = ms.hardware("dgx-h100", nodes=2).degrade("nic0.0", "leaf0.0", 0.1)
    expected = ms.predict(ms.formats.read_kineto("job").workload.resized(16), two_nodes).time
    line = "predict job --hardware dgx-h100 --ranks 16 --degrade nic0.0 leaf0.0 0.1 --json"
    assert run(line)["predicted_time"] == expected
    assert "needs --hardware" in run("predict job --ranks 16", status=2)
    assert "only for HLO" in run("predict job --overlap", status=2)


def test_predict_tells_hlo_and_chakra_by_themselves(run, tmp_path):
    (tmp_path / "step").write_text(
        "HloModule m, num_partitions=8\nENTRY %main {\n%x = f32[1024] parameter(0)\n"
        "ROOT %y = f32[8192] all-gather(%x), replica_groups={}\n}\n"
    )
    ms.formats.write_chakra(ms.formats.read_hlo("step"), "trace")
    expected = ms.estimate("all_gather", "32KiB", ms.hardware("dgx-h100")).time
    for source in ("step", "trace", "trace.0.et"):
        found = run(f"predict {source} --hardware dgx-h100 --json")
        assert found["predicted_time"] == pytest.approx(expected)
