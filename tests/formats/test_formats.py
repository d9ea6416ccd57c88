import json
import re

import networkx as nx
import pytest

import meshsim as ms
from meshsim import FormatError, Measurement, formats
from meshsim.cli import main

TIMES = {1024: 21.5, 2**20: 80.25, 2**30: 9100}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.txt"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


def log(collective="all_reduce", columns=("sum", "-1"), check="0", nodes=2, each=2, named=False):
    """A small run, laid out as nccl-tests does."""
    n = nodes * each
    in_parts = collective in ("all_gather", "reduce_scatter", "all_to_all")
    factor = (n - 1) / n * (2 - in_parts) if in_parts or collective == "all_reduce" else 1
    lines = [f"# Collective test starting: {collective.replace('_to_', 'to')}_perf"] * named
    lines += [
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor)",
        "# Using devices",
    ]
    for rank in range(n):
        host, device = divmod(rank, each)
        lines.append(
            f"#  Rank {rank} Group  0 Pid 7{rank} on  gpu-{host} device  {device} [07] Toy"
        )
    lines += ["#    out-of-place    in-place", "#  size  count  type  time  algbw  busbw #wrong"]
    for size, time in {0: 1.5, **TIMES}.items():
        halves = [
            f"{t:g}  {size / t / 1e3:.2f}  {size / t / 1e3 * factor:.2f}  {check}"
            for t in (time, 2 * time)
        ]
        lines.append(
            "  ".join(
                [
                    "",
                    str(size),
                    str(size // 4 // (n if in_parts else 1)),
                    "float",
                    *columns,
                    *halves,
                ]
            )
        )
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1.0", ""])


def rows(collective="all_reduce", nodes=2, each=2, algorithm="auto"):
    return [
        Measurement(collective, nodes, each, size, f"{t}us", algorithm) for size, t in TIMES.items()
    ]


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


INFO = "gpu-1:72:90 [0] NCCL INFO comm 0x5 rank 2 nranks 4 - Init 8 2 float\n"
MESSES = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "latin-1": lambda text: ("# caf\u00e9\n" + text).encode("latin-1"),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "mpirun 5": prefixed("[prterun-gpu-0-17@1,0]<stdout>: "),
    "srun": prefixed(" 0: "),
    "mpich": prefixed("[0] "),
    "time stamps": prefixed("2026-01-02T03:04:05.678Z "),
    "colour": lambda text: text.replace("float", "\x1b[1;32mfloat\x1b[0m"),
    "tag in a word": lambda text: text.replace("80.25", "80[1,0]<stdout>:.25").replace(
        "gpu-1 device  1", "gp[1,0]<stdout>:u-1 device  1"
    ),
    "srun in a row": lambda text: prefixed(" 0: ")(text).replace("80.25", " 0: 80.25"),
    "info between rows": lambda text: text.replace("\n  1024", f"\n{INFO}  1024"),
    "info in a row": lambda text: text.replace("-1  80.25", f"-1{INFO}{INFO}  80.25"),
    "info in a row, with srun": lambda text: prefixed(" 0: ")(
        text.replace("  160.5", f"{INFO}  160.5")
    ),
    "banner": lambda text: text.replace("  21.5", "NCCL version 2.27.3+cuda12.9\n  21.5"),
}


@pytest.mark.parametrize("mess", MESSES.values(), ids=MESSES)
def test_a_messy_log_reads_as_the_clean_one(saved, mess):
    assert formats.read_nccl_tests(saved(mess(log()))) == rows()


@pytest.mark.parametrize(
    ("collective", "columns", "check"),
    [
        ("all_reduce", ["sum"], "2e-07"),
        ("reduce_scatter", ["sum", "-1"], "N/A"),
        ("broadcast", ["0"], "0e+00"),
        ("broadcast", ["none", "0"], "0"),
        ("reduce", ["sum", "0"], "0"),
        ("send_recv", ["sum", "-1"], "0"),
    ],
)
def test_the_collective_is_inferred_in_each_layout(saved, collective, columns, check):
    assert formats.read_nccl_tests(saved(log(collective, columns, check))) == rows(collective)


def test_several_runs_in_one_file(saved):
    text = log("all_to_all", ["none", "-1"], named=True) + log("all_gather", [], nodes=4)
    forced = "gpu-0:1:1 [0] NCCL INFO NCCL_ALGO set by environment to Tree\n# Using"
    text += "$ ./all_reduce_perf -g 1\n" + log(nodes=1, each=4).replace("# Using", forced)
    assert formats.read_nccl_tests(saved(text), "all_gather") == [
        *rows("all_to_all"),
        *rows("all_gather", nodes=4),
        *rows("all_reduce", 1, 4, "double_binary_tree"),
    ]


WRONG = re.sub(r"(80.25 +\S+ +\S+ +)0", r"\g<1>12", log()).replace("0 OK", "12 FAILED")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (log("all_gather", ["none", "-1"]), {}, "line 9.*all_gather or all_to_all.*collective="),
        (log(nodes=1), {}, "all_reduce or send_recv"),
        (log(), {"collective": "all_gather"}, "line 10 is not that of all_gather"),
        (log(named=True), {"collective": "reduce"}, "run of all_reduce"),
        (WRONG, {}, "line 11.*failed its data check.*skip_bad_rows"),
        (log().replace("0 OK", "3 FAILED"), {}, "line 13.*failed its data check"),
        (log()[: log().index("9100") + 2], {}, "line 12.*cut short"),
        (log().replace("262144  float", "262144  flo"), {}, "line 11.*garbled"),
        (log().replace("80.25", "8.25"), {}, "line 11.*is not 13.07 GB/s"),
        (re.sub("#  Rank.*\n", "", log()), {}, "no ranks.*nodes="),
        (re.sub("#  Rank 1.*\n", "...\n", log()), {}, "only 3 ranks"),
        (log().replace("gpu-1", "gpu-0"), {}, "cut short.*nodes="),
        (log().replace("out-of-place", ""), {}, "no out-of-place"),
        (log().encode("utf-16"), {}, "UTF-8"),
        ("", {}, "no usable rows"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_an_unclear_or_failed_log_is_refused(saved, text, options, message):
    with pytest.raises(FormatError, match=rf"file\.txt.*{message}"):
        formats.read_nccl_tests(saved(text), **options)


def test_the_arguments_that_errors_name_settle_them(saved):
    with pytest.warns(UserWarning, match="line 11: left out"):
        assert formats.read_nccl_tests(saved(WRONG), skip_bad_rows=True) == rows()[::2]
    path = saved(re.sub("#  Rank.*\n", "", log()))
    assert formats.read_nccl_tests(path, nodes=1, devices_per_node=4) == rows(nodes=1, each=4)


@pytest.mark.parametrize("name", [name for name in formats.__all__ if name.startswith("read_")])
def test_a_missing_or_huge_file_is_refused(tmp_path, name):
    def read(path):
        return getattr(formats, name)(path, *["dgx-1"] * (name == "read_slurm_topology"))

    with pytest.raises(FormatError, match=r"cannot read|there are no Chakra files"):
        read(path := tmp_path / "big.0.et")
    with path.open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(FormatError, match="limit"):
        read(path)


HEADER = "collective,nodes,devices_per_node,bytes,time_us\n"
CSV = HEADER + "".join(f"all_reduce,2,2,{size},{time}\n" for size, time in TIMES.items())


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeffMy cluster\r\n\r\n" + CSV.replace("\n", ",\r\n") + ",,,,\r\n# done",
        CSV.replace(",", ";").replace(".", ",").replace("1048576", "1.048.576"),
        CSV.replace(",", "\t")
        .replace("time_us", "Time (\u00b5s)")
        .replace("all_reduce", "AllReduce"),
        CSV.replace("1024,", '"1,024",').replace("9100", "9.1 ms").replace("1048576", "1MiB"),
        CSV.replace(",", ";").replace(".", ",").replace("us\n", "us;notes, a, b, c, d, e, f\n"),
        CSV.replace("time_us", '"time, us"'),
        "Times of one collective, on two nodes\n" + CSV.replace(",", " | "),
        "time,nbytes,collective,devices_per_node,nodes\n"
        + "".join(f"{time}e-6,{size},all_reduce,2.0,2\n" for size, time in TIMES.items()),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(saved, text):
    assert formats.read_measurements(saved(text)) == rows()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + 'all_reduce,2,2,8,"1,234"', "line 2.*decimal="),
        (CSV.replace("80.25", "80,25"), "line 3.*6 cells"),
        (CSV.replace("80.25", "NaN"), "line 3.*not 'NaN'"),
        (CSV.replace("2,2,1024", "2.5,2,1024"), "line 2.*whole numbers"),
        (CSV.replace("bytes", "megabytes"), "line 1.*bytes or nbytes or size"),
        (CSV.replace("time_us", "time_us,time_ms"), "line 1.*has 2"),
        (
            CSV.replace("us\n", "us,algorithm\n").replace("21.5", "21.5,\uff52ing"),
            "line 2.*algorithm",
        ),
        (CSV.replace(",", " "), "no header.*semicolons"),
        (HEADER, "no rows"),
    ],
)
def test_an_unclear_csv_is_refused(saved, text, message):
    with pytest.raises(FormatError, match=message):
        formats.read_measurements(saved(text))


MATRIX = """\
\tGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV2\tNODE\tSYS\tPIX\tSYS\t0-7,16-23\t0
GPU1\tNV2\t X \tNODE\tSYS\tPIX\tSYS\t0-7,16-23\t0
GPU2\tNODE\tNODE\t X \tSYS\tNODE\tSYS\t0-7,16-23\t0
GPU3\tSYS\tSYS\tSYS\t X \tSYS\tPXB\t8-15\t1
NIC0\tPIX\tPIX\tNODE\tSYS\t X \tSYS
NIC1\tSYS\tSYS\tSYS\tPXB\tSYS\t X

Legend:
  X    = Self
  SYS  = Across sockets
"""


def test_a_matrix_becomes_nvlinks_and_a_pcie_tree(saved):
    pair = formats.read_nvidia_smi(saved(MATRIX), nodes=2, socket_bandwidth="10GB/s")
    assert pair.route(0, 3) == [0, "pix0.0", "node0.0", "sys0.0", "pxb0.0", 3]
    assert pair.route(3, 7) == [3, "pxb0.0", "nic1.0", "leaf0.1", "nic1.1", "pxb1.0", 7]
    flows = [(0, 1, "50GB"), (2, 0, "31GB"), (7, 6, "10GB"), (3, 7, "25GB")]
    assert ms.simulate_flows(pair, flows) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    "mess",
    [
        lambda text: "me@gpu-0:~$ nvidia-smi topo -m\r\n" + text.expandtabs().replace("\n", "\r\n"),
        lambda text: text.replace("\tGPU0", "\t\x1b[4mGPU0").replace(
            "NUMA Affinity", "NUMA Affinity\x1b[0m"
        ),
        lambda text: text.replace("\tGPU0", "\t[4mGPU0"),
        lambda text: re.sub("NIC(.)\t(?=[PS]..\t)", r"NIC\1 ", text).replace("\t", " | "),
        lambda text: text + text,
        prefixed("0: "),
    ],
)
def test_a_messy_matrix_reads_as_the_clean_one(saved, mess):
    assert formats.read_nvidia_smi(saved(mess(MATRIX))) == formats.read_nvidia_smi(saved(MATRIX))


def uniform(n, cell):
    names = [f"GPU{i}" for i in range(n)]
    return "\n".join(
        [" ".join(names)]
        + [" ".join([a, *("X" if a == b else cell for b in names)]) for a in names]
    )


@pytest.mark.parametrize(
    ("n", "cell", "nvswitch", "hops", "rate"),
    [
        (8, "NV12", None, 2, 300),
        (4, "NV4", None, 1, 100),
        (4, "NV6", False, 1, 150),
        (4, "NV6", True, 2, 150),
    ],
)
def test_nvswitch_is_told_from_a_full_mesh(saved, n, cell, nvswitch, hops, rate):
    node = formats.read_nvidia_smi(saved(uniform(n, cell)), 2, nvswitch=nvswitch, nics=2)
    assert len(node.route(0, 1)) == hops + 1
    assert ms.simulate_flows(node, [(0, 1, f"{rate}GB")]) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (uniform(4, "NV6"), {}, "line 1.*nvswitch="),
        (uniform(4, "SYS"), {"nodes": 2}, "no NIC.*nics="),
        (MATRIX, {"nics": ["NIC2"]}, "unknown NIC"),
        (MATRIX.replace("GPU1\tNV2", "GPU1\tNV1"), {}, "line 3.*was NV2"),
        (MATRIX.replace("PXB\t8", "PCI\t8"), {}, "line 5.*5 connections"),
        (re.sub("GPU2\tNODE.*\n", "", MATRIX), {}, "GPU2, which has no row"),
        (MATRIX + uniform(2, "SYS"), {}, "line 12.*differs"),
        ("nvidia-smi: command not found", {}, "no matrix"),
    ],
    ids=lambda value: "" if len(value) > 30 else None,
)
def test_an_unclear_matrix_is_refused(saved, text, options, message):
    with pytest.raises(FormatError, match=message):
        formats.read_nvidia_smi(saved(text), **options)


ASTRA = """\
topology: [Ring, FullyConnected]
npus_count: [4, 3]
bandwidth: [100, 10.0]  # GB/s
latency: [500, 1e3]
"""


def test_astra_sim_dimensions_multiply_with_the_first_fastest(saved):
    network = formats.read_astra_sim(saved(ASTRA))
    assert nx.is_isomorphic(
        network.graph, nx.cartesian_product(nx.cycle_graph(4), nx.complete_graph(3))
    )
    times = ms.simulate_flows(network, [(0, 1, "1MB"), (0, 8, "1MB")])
    assert times == pytest.approx([10.5e-6, 101e-6])
    switched = formats.read_astra_sim(saved(ASTRA.replace("Ring", "Switch")))
    assert switched.route(5, 7) == [5, "switch0.1", 7]
    torus = formats.read_astra_sim(saved(ASTRA.replace("FullyConnected", "Ring")))
    assert ms.estimate("all_reduce", "1G", torus, algorithm="torus").schedule.steps == 10


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Ring", "Torus", "unknown topology 'Torus'"),
        ("[4, 3]", "[4]", "npus_count has 1"),
        ("[4, 3]", "[4000, 3000]", "1,048,576"),
        ("100", "0", "above zero"),
        ("latency", "latencies", "Did you mean 'latency'"),
        ("[4, 3]", "[4, 3", "line 3"),
    ],
)
def test_a_bad_astra_sim_file_is_refused(saved, old, new, message):
    with pytest.raises(FormatError, match=message):
        formats.read_astra_sim(saved(ASTRA.replace(old, new)))


def test_the_calibrate_command_saves_a_topology_that_predicts_the_logs(saved, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return err if stop.value.code else json.loads(out)

    logs, output = [saved(log(), "a.log"), saved(CSV, "b.csv")], tmp_path / "cluster.json"
    report = run(
        "calibrate",
        *logs,
        "--hardware",
        "dgx-h100",
        "--devices-per-node",
        2,
        "--nic-bandwidth",
        "800Gb/s",
        "-o",
        output,
        *["--plot", tmp_path / "fit.svg"],
    )
    assert report["rows"] == 6
    assert "p2p_copy_bandwidth" in report["unfixed"]
    assert any(run.startswith("all_to_all") for run in report["to_measure"])
    assert f"{report['error_after']:.1%}" in (tmp_path / "fit.svg").read_text("utf-8")
    assert report["error_after"] < min(0.1, report["error_before"])
    found = run("estimate", "all_reduce", "1GiB", "--hardware", output)
    assert found["predicted_time"] == pytest.approx(9100e-6, rel=0.1)
    assert "overwrite" in run("calibrate", logs[0], "--hardware", "dgx-h100", "-o", logs[0])
