"""Logs of nccl-tests with its rarer options, and as people paste them."""

import json

import pytest

import meshsim as ms
from meshsim.formats import read_nccl_tests

PREAMBLE = """# nThread 1 nGpus 2 minBytes 8 iters: 20 agg iters: 1 validation: 1
#  Rank 0 Group 0 Pid 7 on a device 0 [07] Toy
#  Rank 1 Group 0 Pid 7 on a device 1 [08] Toy
#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong
"""
ROW = "1048576 262144 float sum -1 50.00 20.97 20.97 0 40.00 26.21 26.21 0\n"
FOOTER = "# Out of bounds values : 0 OK\n# Avg bus bandwidth : 20.9\n"
COMMAND = "./all_reduce_perf -g 2\n"
RUN = PREAMBLE + ROW + FOOTER
PER_ITERATION = "1048576 262144 float sum -1 50.00 20.97 20.97 0 49.1 52.0 52.0 1.20 "
INFO = "a:7:7 [0] NCCL INFO NCCL_ALGO set by environment to {}\n"


def as_json(**changed):
    half = {"time": 50.0, "alg_bw": 20.97152, "bus_bw": 20.97152, "nwrong": 0.0} | changed
    row = {"size": 2**20, "count": 2**18, "type": "float", "redop": "sum", "root": "    -1"}
    config = {"nthreads": 1, "ngpus": 2, "devices": [{"rank": 0, "hostname": "a", "device": 0}]}
    results = [row | {"out_of_place": half, "in_place": half}]
    return json.dumps(
        {"version": 1, "args": ["./all_reduce_perf"], "config": config, "results": results},
        indent=1,
    )


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "log").write_text(text)
        return read_nccl_tests(tmp_path / "log", "all_reduce")

    return read


@pytest.mark.parametrize(
    "text",
    [
        PREAMBLE + "[0] 1048576 262144 float sum -1[0] 50.0 20.97 20.97 0[0] 40.0 26.21 26.21 0[0]",
        PREAMBLE
        + "|---|---|\n| "
        + ROW.strip().replace(" ", " | ").replace("50.00", "**50.00**")
        + " |",
        PREAMBLE + ROW.replace(" ", ","),
        PREAMBLE + PER_ITERATION + "40.00 26.21 26.21 0 39.0 41.0 41.0 0.90",
        PREAMBLE + ROW.strip() + "  2026-01-02 03:04:05",
        RUN + "real 1 2 3 4 5\n",
        as_json(),
    ],
)
def test_other_output_and_other_forms_read_as_the_plain_log(read, text):
    assert read(text) == [ms.Measurement("all_reduce", 1, 2, "1MiB", "50us")]


def test_numbers_too_long_for_their_columns(read):
    slow = "34359738368 8589934592 float sum -1 1.1e+07 3.26 3.26 0 1.1e+07 3.26 3.26 0"
    assert read(PREAMBLE + slow)[0].time == 11


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RUN.replace(" time ", " cputime "), "only the time to launch"),
        (as_json(cpu_time=50.0), "only the time to launch"),
        (RUN.replace("agg iters: 1", "agg iters: 50"), "a share of 50 calls"),
        (PREAMBLE + ROW.replace("20.97 0", "20.97 1.34218e+08"), r"1\.34218e\+08 wrong"),
        (PREAMBLE + PER_ITERATION + "40.00 26.21 26.21 7 39.0 41.0 41.0 0.90", "with 7 wrong"),
        (as_json(nwrong=3.0), "with 3 wrong"),
        ('{"version": 1}', "not the JSON that nccl-tests writes"),
    ],
)
def test_times_that_are_not_a_correct_collectives_are_refused(read, text, message):
    with pytest.raises(ms.FormatError, match=message):
        read(text)


TREE = "double_binary_tree"


@pytest.mark.parametrize(
    ("text", "algorithms"),
    [
        (PREAMBLE + INFO.format("ring;allreduce:tree") + ROW, [TREE]),
        (PREAMBLE + INFO.format("tree;allreduce:^tree") + ROW, ["auto"]),
        (PREAMBLE + INFO.format("allgather:ring") + ROW, ["auto"]),
        (PREAMBLE + INFO.format("Tree") + ROW + FOOTER + RUN, [TREE, "auto"]),
        (
            f"{RUN}$ export NCCL_ALGO=Tree\n{RUN}{RUN}$ unset NCCL_ALGO\n{RUN}",
            ["auto", TREE, TREE, "auto"],
        ),
        (
            f"{RUN}mpirun -x NCCL_ALGO=Ring \\\n {COMMAND}{RUN}{COMMAND}{RUN}",
            ["auto", "ring", "auto"],
        ),
        (f"NCCL_ALGO=Tree {COMMAND}Segmentation fault\n{COMMAND}{RUN}", ["auto"]),
        (f"NCCL_ALGO=Tree {COMMAND}{RUN}{PREAMBLE.splitlines()[-1]}\n{ROW}", [TREE, "auto"]),
    ],
)
def test_what_one_run_says_stays_with_it(read, text, algorithms):
    assert [each.algorithm for each in read(text)] == algorithms
