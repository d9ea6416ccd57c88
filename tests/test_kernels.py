import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numba
import numpy as np
import pytest

import meshsim as ms
import meshsim_kernels
from meshsim import P
from meshsim_kernels import threads
from meshsim_kernels.arithmetic import arithmetic

SMALL_FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def every_pattern(dtype):
    size = np.dtype(getattr(ml_dtypes, dtype, dtype)).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def assert_same_bits(found, expected):
    """Any NaN will do for a NaN."""
    nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float32)), nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(found[~nan].view(bits), expected[~nan].view(bits))


def apply(function, values, dtype):
    @numba.njit
    def loop(values, out):
        for i in range(len(values)):
            out[i] = function(values[i])
        return out

    return loop(values, np.empty(len(values), dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", SMALL_FLOATS)
class TestSmallFloats:
    def test_every_pattern_widens_exactly(self, dtype):
        values, kit = every_pattern(dtype), arithmetic(dtype, "sum")
        widened = apply(kit.widen, values.view(kit.stored), np.float32)
        assert_same_bits(widened, values.astype(np.float32))

    def test_every_value_and_every_tie_narrows_as_in_numpy(self, dtype):
        exact = every_pattern(dtype).astype(np.float32)
        finite = np.unique(exact[np.isfinite(exact)]).astype(np.float64)
        beyond = 2 * finite[-1] - finite[-2]
        steps = np.concatenate([[-beyond], finite, [beyond]])
        ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
        noise = np.random.default_rng(0).integers(0, 2**32, 10**6, np.uint32).view(np.float32)
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        values, kit = np.concatenate([exact, ties, *near, noise]), arithmetic(dtype, "sum")
        assert_same_bits(apply(kit.narrow, values, kit.stored).view(dtype), values.astype(dtype))

    def test_every_pattern_sums_as_in_numpy(self, dtype):
        values = every_pattern(dtype)
        if len(values) == 256:
            a, b = np.repeat(values, 256), np.tile(values, 256)
        else:
            a, b = values, np.random.default_rng(0).permutation(values)
        x = ms.from_shards([a, b], ms.Mesh({"x": 2}), P(unreduced={"x"}))
        expected = (a.astype(np.float32) + b.astype(np.float32)).astype(dtype)
        assert_same_bits(ms.all_reduce(x, "x").shards[0].data, expected)


def large_pieces(seed, n=5):
    pieces = np.random.default_rng(seed).standard_normal((n, 601, 499), np.float32)
    return pieces, ms.from_shards(pieces, ms.Mesh({"x": n}), P(unreduced={"x"}))


@pytest.mark.parametrize("cores", [1, 2, 3, 7])
def test_the_bits_do_not_depend_on_the_number_of_threads(cores, monkeypatch):
    monkeypatch.setattr(threads, "CORES", cores)
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 1024)
    pieces, x = large_pieces(0)
    scattered = ms.reduce_scatter(x, "x", dim=1)
    np.testing.assert_array_equal(ms.all_to_all(scattered, "x", 0), sum(pieces))
    np.testing.assert_array_equal(ms.all_reduce(x, "x", algorithm="chain"), sum(pieces[::-1]))


def test_many_python_threads_may_call_at_once():
    def job(seed):
        pieces, x = large_pieces(seed)
        return all((np.asarray(ms.all_reduce(x, "x")) == sum(pieces)).all() for _ in range(5))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(job, range(12)))


JOB = """
import numpy as np, meshsim as ms
def job(_=None):
    x = ms.from_shards(np.ones((4, 1 << 20), "float32"), ms.Mesh({"x": 4}), ms.P(unreduced={"x"}))
    return float(ms.all_reduce(x, "x").shards[0].data.sum())
"""


def run(script, **options):
    command = [sys.executable, "-c", JOB + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_kernels_work_after_a_fork_and_after_the_main_thread_ends():
    script = """
        import multiprocessing, threading
        print(job())
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map(job, range(2)))
        threading.Thread(target=lambda: (threading.main_thread().join(), print(job()))).start()
    """
    assert run(script) == [str(4.0 * 2**20)] * 4


@pytest.fixture
def private_install(tmp_path):
    """A copy of the kernels with no cache, which comes first on the path."""
    folder = tmp_path / "meshsim_kernels"
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(meshsim_kernels.__file__).parent, folder, ignore=skip)
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    return folder, environment | {"PYTHONPATH": str(tmp_path)}


@pytest.mark.slow
def test_only_the_kernel_in_use_is_compiled_and_it_is_cached(private_install):
    folder, environment = private_install
    run("job()", env=environment)
    cached = {path: path.stat().st_mtime_ns for path in folder.glob("__pycache__/*.nbc")}
    assert [path.name.split(".")[2] for path in cached] == ["float32_sum"]
    run("job()", env=environment)
    assert {path: path.stat().st_mtime_ns for path in folder.glob("__pycache__/*.nbc")} == cached


@pytest.mark.slow
def test_an_install_with_nowhere_to_write_works(private_install):
    folder, environment = private_install
    # A file in the way stops root too, which permissions would not.
    blocked = folder / "__pycache__"
    blocked.touch()
    environment |= {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    script = "import meshsim_kernels; print(job(), meshsim_kernels.__path__[0])"
    assert run(script, env=environment) == [str(4.0 * 2**20), str(folder)]
    assert not list(folder.parent.rglob("*.nbc"))


def test_a_first_all_reduce_does_not_wait_for_the_narrow_dtypes():
    assert run("import sys; job(); print('ml_dtypes' in sys.modules)") == ["False"]


def test_importing_meshsim_loads_nothing_heavy():
    script = "import sys, meshsim; print(*{'numba', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_every_public_name_loads():
    assert [name for name in ms.__all__ if getattr(ms, name) is None] == []


@pytest.mark.slow
def test_a_kernels_first_call_keeps_none_of_its_callers_arrays_alive(tmp_path):
    script = """
        import gc, weakref
        def first_call():
            pieces = np.ones((2, 8), "float32")
            x = ms.from_shards(pieces, ms.Mesh({"x": 2}), ms.P(unreduced={"x"}))
            ms.all_reduce(x, "x")
            return weakref.ref(x)
        gc.disable()
        print(first_call()())
    """
    assert run(script, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}) == ["None"]
