import csv
import io
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from typing import NamedTuple

import pytest
from oracles import oracle

import meshsim as ms
from meshsim.sweeps import running
from meshsim.training import Parallelism, Transformer, search, step

TINY = Transformer(4, 256, 4, vocab=1000)


def test_rows_follow_the_grid():
    table = ms.sweep(lambda a, b: a * b, {"a": range(3), "b": iter([10, 20])})
    pairs = list(itertools.product(range(3), [10, 20]))
    assert table.to_records() == [
        {"a": a, "b": b, "result": a * b, "error": None} for a, b in pairs
    ]
    assert table.parameters == ("a", "b")
    assert table["result"] == [a * b for a, b in pairs]
    assert table[-1]["a"] == 2
    assert table[1::2]["b"] == [20] * 3
    assert pickle.loads(pickle.dumps(table)) == table != table[1:]
    with pytest.raises(KeyError, match="Did you mean 'result'"):
        table["reslut"]


def test_a_grid_may_list_its_points():
    table = ms.sweep(lambda a, b=5: a + b, [{"a": 1}, {"a": 1, "b": 2}])
    assert (table["b"], table["result"]) == ([None, 2], [6, 3])


class Pair(NamedTuple):
    a: int
    error: float


def test_results_become_columns_and_overwrite_none():
    row = ms.sweep(lambda a: Pair(a + 1, 0.5), {"a": [1]})[0]
    assert row == {"a": 1, "result_a": 2, "result_error": 0.5, "error": None}


def test_a_step_becomes_columns():
    def one(nodes):
        return step(TINY, Parallelism(dp=8 * nodes), ms.hardware("dgx-h100", nodes), 16, 128)

    row = ms.sweep(one, {"nodes": [2]})[0]
    assert (row["time"], row["memory"], row["fits"]) == (one(2).time, one(2).memory.total, True)


def test_a_failure_is_recorded_and_the_rest_go_on():
    table = ms.sweep(lambda x: sys.exit("no") if x == 2 else 1 / x, {"x": [0, 2, 4]})
    assert table["error"] == ["ZeroDivisionError: division by zero", "SystemExit: no", None]
    assert table["result"] == [None, None, 0.25]
    assert "2 of 3 points failed" in str(table)


def test_ctrl_c_keeps_what_has_finished(capsys):
    def square(x):
        if x == 3:
            raise KeyboardInterrupt
        return x * x

    table = ms.sweep(square, {"x": range(10)})
    assert (table["result"], table.interrupted) == ([0, 1, 4], True)
    assert "7 points left" in str(table)
    assert "3 of 10" in capsys.readouterr().err
    assert ms.sweep(square, {"x": [3]}).columns == ("x", "error")


def test_ctrl_c_on_an_executor_keeps_finished_points_and_cancels_the_rest():
    class Stalling(Executor):
        def __init__(self):
            self.futures = []

        def submit(self, call):
            if len(self.futures) == 4:
                raise KeyboardInterrupt
            self.futures.append(future := Future())
            if len(self.futures) % 2:
                future.set_result(call())
            return future

    executor = Stalling()
    assert ms.sweep(lambda x: -x, {"x": range(9)}, executor)["result"] == [0, -2]
    assert [future.cancelled() for future in executor.futures] == [False, True, False, True]


def test_ctrl_c_in_an_inner_sweep_stops_the_outer_one():
    def inner(x, y):
        if (x, y) == (1, 1):
            raise KeyboardInterrupt

    table = ms.sweep(lambda x: len(ms.sweep(inner, {"x": [x], "y": range(3)})), {"x": range(3)})
    assert (table["result"], table.interrupted) == ([3], True)


def test_rows_keep_their_order_when_calls_end_out_of_it(monkeypatch):
    monkeypatch.setattr(running, "_MOST_SUBMITTED", 3)
    last_is_done = threading.Event()

    def call(x):
        if x == 9:
            last_is_done.set()
        return x if x or last_is_done.wait(10) else None

    with ThreadPoolExecutor(2) as pool:
        assert ms.sweep(call, {"x": range(10)}, pool)["result"] == list(range(10))


def agrees_with_one_process(executor):
    # Functions that a worker can import, with or without this file on its path.
    grid = {"numerator": [1, 2, 3], "denominator": [4, 0]}
    assert ms.sweep(Fraction, grid, executor) == ms.sweep(Fraction, grid)
    cluster = ms.hardware("dgx-h100", 2)
    steps = {"model": [TINY], "topology": [cluster], "batch": [16, 3], "seq": [128]}
    steps["plan"] = [Parallelism(dp=16), Parallelism(dp=2, tp=4, pp=2)]
    here = ms.sweep(step, steps)
    assert ms.sweep(step, steps, executor) == here
    assert [error is None for error in here["error"]] == [True, True, False, False]
    narrowed = {"cp": 1, "microbatch": 1, "zero": [0, 3]}
    found = search(TINY, cluster, 16, 128, **narrowed)
    assert len(found) > 50
    assert search(TINY, cluster, 16, 128, executor, **narrowed).to_records() == found.to_records()


@pytest.mark.slow
def test_a_process_pool_gives_the_same_tables():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        agrees_with_one_process(pool)


@pytest.mark.slow
def test_dask_gives_the_same_tables():
    distributed = oracle("distributed")
    # The scheduler always serves HTTP, so that too is kept to a free port on loopback.
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        agrees_with_one_process(client.get_executor())


def test_a_closed_executor_fails_each_point():
    with ThreadPoolExecutor(1) as pool:
        pass
    assert "after shutdown" in ms.sweep(lambda x: x, {"x": [1]}, pool)[0]["error"]


@pytest.mark.parametrize("progress", [True, False])
def test_progress_goes_to_standard_error(progress, monkeypatch, capsys):
    monkeypatch.setattr("meshsim.support.progress.QUIET_SECONDS", 0)
    ms.sweep(lambda x: print(x), {"x": [1, 2]}, progress=progress)
    out, err = capsys.readouterr()
    assert out == "1\n2\n"
    assert ("sweeping" in err and "100%" in err) if progress else not err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((abs, {"x": 4}), r"values of 'x' must be in a list, as in \[4\]"),
        ((abs, {"x": "400Gb/s"}), "must be in a list"),
        ((abs, {"x": []}), "must number from 1"),
        ((abs, {"x": itertools.count()}), "must number from 1 to 1,048,576"),
        ((abs, dict.fromkeys("xyz", range(1000))), "1,000,000,000 points"),
        ((abs, [1, 2]), "a dict of lists"),
        ((lambda error: 0, {"error": [1]}), "another name"),
        ((lambda nodes: 0, {"node": [1]}), r"the grid's names \['node'\]"),
        (({"x": [1]}, abs), "is no function"),
        ((lambda x: 0, {"x": [1]}, ThreadPoolExecutor), "executor must be"),
    ],
)
def test_bad_sweeps_are_refused(arguments, message):
    with pytest.raises(ms.FormatError, match=message):
        ms.sweep(*arguments)


def test_csv_keeps_text_as_text(tmp_path):
    plain = ['a,"b"', "two\nlines", "bare\rreturn", "naïve 日本", "1-2"]
    formulas = ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t1"]
    table = ms.Table({"=name": text, "n": -0.1 - 0.2, "gap": None} for text in plain + formulas)
    text = table.to_csv(tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_bytes().decode() == text
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header == ["'=name", "n", "gap"]
    assert [row[0] for row in rows] == plain + [f"'{each}" for each in formulas]
    assert {(float(row[1]), row[2]) for row in rows} == {(-0.1 - 0.2, "")}


def test_html_escapes_and_long_tables_are_cut():
    table = ms.Table({"<b>": "<script>&", "n": n} for n in range(100))
    page = table._repr_html_()
    assert "<script>" not in page
    assert "<b>" not in page
    assert page.count("&lt;script&gt;&amp;") == 60
    assert "40 more rows" in page
    assert len(str(table).splitlines()) == 62


def test_pandas():
    oracle("pandas")
    frame = ms.sweep(lambda a, b: a / b, {"a": [1, 2], "b": [4, 8]}).to_pandas()
    assert frame.pivot(index="a", columns="b", values="result").values.tolist() == [
        [0.25, 0.125],
        [0.5, 0.25],
    ]


def test_the_extras_are_not_imported():
    program = "import sys, meshsim.training; assert not {'pandas', 'dask'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
