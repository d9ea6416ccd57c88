import functools
import json
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshsim as ms
from meshsim import Mesh, P, ShardingError
from meshsim_kernels.arithmetic import REDUCTIONS

UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def shards(x):
    return [each.data.tolist() for each in x.shards]


def pieces_of(arrays):
    return ms.from_shards(arrays, Mesh({"x": len(arrays)}), P(unreduced={"x"}))


def cut(block, dim, names, sizes, place):
    """A device's part of a block, straight from the definition."""
    for name in names:
        chunk = -(-block.shape[dim] // sizes[name])
        block = block[
            (slice(None),) * dim + (slice(place[name] * chunk, (place[name] + 1) * chunk),)
        ]
    return block


class Model:
    """A sharded array as one NumPy array a device, with collectives written the obvious way."""

    def __init__(self, sizes, shape, cuts, partial):
        self.sizes, self.cuts, self.partial = sizes, cuts, partial
        self.places = [dict(zip(sizes, at, strict=True)) for at in np.ndindex(*sizes.values())]
        rng = np.random.default_rng(0)
        self.pieces = rng.integers(1, 1000, (*(sizes[name] for name in partial), *shape), np.int16)
        self.mesh = Mesh(sizes, ranks=rng.permutation(len(self.places)))
        held = [self.held(place) for place in self.places]
        self.array = ms.from_shards(held, self.mesh, P(*cuts, unreduced=set(partial)))

    def held(self, place, cuts=None):
        block = self.pieces[(*(place[name] for name in self.partial), ...)]
        for dim, names in enumerate(cuts or self.cuts):
            block = cut(block, dim, names, self.sizes, place)
        return block

    def group(self, place, axes):
        members = np.ndindex(*(self.sizes[name] for name in axes))
        return [place | dict(zip(axes, at, strict=True)) for at in members]

    def check(self, call, expected, bytes_moved=None):
        with ms.trace() as real:
            result = call(self.array)
        for each, place in zip(result.shards, self.places, strict=True):
            np.testing.assert_array_equal(each.data, expected(place), strict=True)
            assert each.data.flags.c_contiguous
            assert not np.shares_memory(each.data, self.array._buffer)
        x = self.array
        with ms.trace() as dry:
            outline = call(ms.abstract(x.shape, x.dtype, x.mesh, x.spec))
        assert (outline.is_abstract, outline.spec, str(dry)) == (True, result.spec, str(real))
        if bytes_moved is not None:
            assert real.bytes_moved == bytes_moved


@st.composite
def models(draw, min_dims=0):
    sizes = {name: draw(st.sampled_from([1, 2, 2, 3, 4])) for name in "abc"}
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 5, 7, 12, 24]), min_size=min_dims, max_size=3))
    names = draw(st.permutations("abc"))
    roles = {
        n: draw(st.sampled_from([*range(len(shape)), "partial", "partial", None])) for n in names
    }
    cuts = [tuple(n for n in names if roles[n] == dim) for dim in range(len(shape))]
    return Model(sizes, shape, cuts, [name for name in names if roles[name] == "partial"])


def some_of(data, names):
    return tuple(data.draw(st.permutations(names))[: data.draw(st.sampled_from([1, 2, 3]))])


def minor_axes(data, cuts):
    return tuple(
        data.draw(st.permutations([n for c in cuts for n in c[data.draw(st.integers(0, 1)) :]]))
    )


@given(models())
def test_shard_and_asarray_follow_the_definition(model):
    total = model.pieces.sum(tuple(range(len(model.partial))), np.int16)
    np.testing.assert_array_equal(np.asarray(model.array), total, strict=True)
    x = ms.shard(total, model.mesh, model.array.spec)
    assert [each.index for each in x.shards] == list(x.sharding.indices(x.shape))
    for each, place in zip(x.shards, model.places, strict=True):
        first = not any(place[name] for name in model.partial)
        np.testing.assert_array_equal(each.data, total[each.index] * first)


@given(models(min_dims=1), st.data())
def test_all_gather(model, data):
    axes = minor_axes(data, model.cuts)
    cuts = [tuple(name for name in each if name not in axes) for each in model.cuts]
    lacking = sum(model.held(p, cuts).nbytes - model.held(p).nbytes for p in model.places)
    model.check(lambda x: ms.all_gather(x, axes), lambda p: model.held(p, cuts), lacking)


@settings(max_examples=200)
@given(models(min_dims=2), st.data())
def test_all_to_all(model, data):
    dim = data.draw(st.integers(0, len(model.cuts) - 1))
    axes = minor_axes(data, model.cuts[:dim] + model.cuts[dim + 1 :])
    cuts = [tuple(name for name in each if name not in axes) for each in model.cuts]
    cuts[dim] += axes
    finest = [max(old, new, key=len) for old, new in zip(model.cuts, cuts, strict=True)]
    lacking = sum(model.held(p, cuts).nbytes - model.held(p, finest).nbytes for p in model.places)
    model.check(lambda x: ms.all_to_all(x, axes, dim), lambda p: model.held(p, cuts), lacking)


@given(models(), st.data(), st.sampled_from(["auto", "ring", "double_binary_tree"]))
def test_all_reduce(model, data, algorithm):
    axes = some_of(data, model.partial)
    model.check(
        lambda x: ms.all_reduce(x, axes, algorithm=algorithm),
        lambda p: sum(model.held(member) for member in model.group(p, axes)),
    )


@settings(max_examples=200)
@given(models(min_dims=1), st.data(), st.sampled_from(["auto", "bidirectional_ring", "bruck"]))
def test_reduce_scatter(model, data, algorithm):
    axes, dim = some_of(data, model.partial), data.draw(st.integers(0, len(model.cuts) - 1))

    def expected(place):
        total = sum(model.held(member) for member in model.group(place, axes))
        return cut(total, dim, axes, model.sizes, place)

    model.check(lambda x: ms.reduce_scatter(x, axes, dim, algorithm=algorithm), expected)


@given(models(), st.data())
def test_broadcast(model, data):
    axes = some_of(data, "abc")
    root = data.draw(st.integers(0, math.prod(model.sizes[name] for name in axes) - 1))

    def expected(place):
        return model.held(model.group(place, axes)[root])

    if any(expected(place).shape != model.held(place).shape for place in model.places):
        with pytest.raises(ShardingError, match="in the place of"):
            ms.broadcast(model.array, axes, root)
    else:
        others = [p for p in model.places if p != model.group(p, axes)[root]]
        moved = sum(model.held(place).nbytes for place in others)
        model.check(lambda x: ms.broadcast(x, axes, root), expected, moved)


@given(models(), st.data())
def test_permute(model, data):
    axes = some_of(data, [*model.partial, *(name for each in model.cuts for name in each)])
    n = math.prod(model.sizes[name] for name in axes)
    pairs = list(enumerate(data.draw(st.permutations(range(n)))))[data.draw(st.integers(0, 2)) :]

    def expected(place):
        group = model.group(place, axes)
        senders = [model.held(group[src]) for src, dst in pairs if group[dst] == place]
        return senders[0] if senders else np.zeros_like(model.held(place))

    if any(expected(place).shape != model.held(place).shape for place in model.places):
        with pytest.raises(ShardingError, match="in the place of"):
            ms.permute(model.array, axes, pairs)
    else:
        model.check(lambda x: ms.permute(x, axes, pairs), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "S3", "float64", "complex128"])
@pytest.mark.parametrize("shape", [(300, 4), (4, 300), (260, 8), (8, 131, 4)])
def test_short_runs_are_transposed_in_tiles(dtype, shape):
    array = np.arange(math.prod(shape)).reshape(shape).astype(dtype)
    x = ms.all_to_all(ms.shard(array, Mesh({"x": 4}), P("x")), "x", -1)
    assert shards(x) == [part.tolist() for part in np.split(array, 4, axis=-1)]
    np.testing.assert_array_equal(x, array)


def test_collectives_match_jax(jax):
    theirs = jax.sharding.Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("x", "y"))
    mesh, axes = Mesh({"x": 2, "y": 3}), ("y", "x")
    array = np.arange(36 * 6, dtype=np.float32).reshape(36, 6)
    x = ms.shard(array, mesh, P(axes))
    partial = ms.from_shards([each.data for each in x.shards], mesh, P(unreduced={"x", "y"}))
    lax = jax.lax
    for ours, function in [
        (ms.all_gather(x, axes), lambda a: lax.all_gather(a, axes, tiled=True)),
        (ms.all_to_all(x, axes, 1), lambda a: lax.all_to_all(a, axes, 1, 0, tiled=True)),
        (ms.permute(x, "y", [(0, 2), (2, 1)]), lambda a: lax.ppermute(a, "y", [(0, 2), (2, 1)])),
        (ms.all_reduce(partial, "y", "max"), lambda a: lax.pmax(a, "y")),
        (ms.reduce_scatter(partial, axes), lambda a: lax.psum_scatter(a, axes, tiled=True)),
    ]:
        specs = {"in_specs": jax.P(axes), "out_specs": jax.P(("x", "y")), "check_vma": False}
        by_device = np.split(np.asarray(jax.shard_map(function, mesh=theirs, **specs)(array)), 6)
        assert shards(ours) == [each.tolist() for each in by_device]


def reduction_case(dtype, op):
    """Each compiles a kernel, so a quick run has the sum of a few dtypes, and every op of one."""
    is_quick = dtype == "float32" or (op == "sum" and dtype in ("int32", "bfloat16", "float16"))
    return pytest.param(dtype, op, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "op"), [reduction_case(d, op) for d in REDUCTIONS for op in REDUCTIONS[d]]
)
def test_every_reduction_of_every_dtype_matches_numpy(dtype, op):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        pieces = rng.random((6, 70)) < np.linspace(0, 1, 70)
    elif dtype.kind in "iu":
        pieces = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (6, 70), dtype)
    else:
        real, imaginary = rng.standard_normal((2, 6, 70))
        real[np.arange(6), np.arange(6)] = np.nan
        pieces = (real.round() + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)
    wide = np.float32 if dtype.kind not in "biu" and dtype.itemsize < 4 else dtype
    with np.errstate(invalid="ignore"):
        expected = functools.reduce(UFUNCS[op], pieces.astype(wide))
    expected = (expected / 6 if op == "mean" else expected).astype(dtype).astype(wide)
    found = ms.all_reduce(pieces_of(pieces), "x", op).shards[5].data
    assert found.dtype == dtype
    if dtype.kind == "c":
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    else:
        np.testing.assert_array_equal(found.astype(wide), expected)


def test_small_floats_are_summed_wide_and_rounded_once():
    def total(values, dtype, op="sum"):
        return float(np.asarray(ms.all_reduce(pieces_of(np.array(values, dtype)), "x", op)))

    assert total([256, 1, 1, 1], "bfloat16") == 260
    assert total([60000] * 4, "float16", "mean") == 60000
    assert total([2**24, 1, 1, 1], "float32") == 2**24


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(30.0).reshape(5, 6)),
        np.arange(120).reshape(10, 12)[::-2, 1::2],
        np.arange(30, dtype=">f4").reshape(5, 6),
        np.broadcast_to(np.arange(6), (5, 6)),
        np.arange(30).reshape(5, 6).astype("datetime64[s]"),
        np.arange(30).reshape(5, 6).astype("U2"),
        np.arange(30).reshape(5, 6).astype([("a", ">i2"), ("b", "u1")]),
        np.zeros((0, 6), "bfloat16"),
    ],
    ids=["fortran", "strided", "big-endian", "broadcast", "dates", "text", "records", "empty"],
)
def test_any_memory_order_and_fixed_size_dtype_moves(array):
    x = ms.shard(array, Mesh({"x": 4}), P("x"))
    assert ms.all_gather(ms.all_to_all(x, "x", 1), "x").shards[3].data.tolist() == array.tolist()


@pytest.mark.parametrize(
    ("mesh", "axes", "expected"),
    [
        (Mesh({"x": 4}), "x", [[0, 1], [2, 3], [4], []]),
        (Mesh({"x": 2, "y": 2}), ("x", "y"), [[0, 1], [2], [3], [4]]),
        (Mesh({"x": 2, "y": 2}), ("y", "x"), [[0, 1], [3], [2], [4]]),
        (Mesh({"x": 4}, ranks=[3, 2, 1, 0]), "x", [[0, 1], [2, 3], [4], []]),
    ],
)
def test_uneven_faults_reported_against_pytorch(mesh, axes, expected):
    x = ms.shard(np.arange(5), mesh, P(axes))
    assert shards(x) == expected
    assert shards(ms.all_gather(x, axes)) == [[0, 1, 2, 3, 4]] * 4


def test_a_root_is_a_position_in_the_group_not_a_rank():
    x = ms.shard([10, 30], Mesh({"x": 2}, ranks=[1, 3]), P("x"))
    assert shards(ms.broadcast(x, "x", root=1)) == [[30], [30]]
    with pytest.raises(ShardingError, match="a position along 'x'"):
        ms.broadcast(x, "x", root=3)


def test_arrays_are_immutable_and_picklable():
    array = np.arange(4)
    x = ms.shard(array, Mesh({"x": 2, "y": 2}), P("x", reduced={"y"}))
    array[:] = np.asarray(x)[:] = 9
    copied = pickle.loads(pickle.dumps(x))
    assert shards(x) == shards(copied) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert ms.all_gather(copied, "x").spec == P(None, reduced={"y"})
    for each in (x, copied):
        with pytest.raises(ValueError, match="WRITEABLE"):
            each.shards[0].data.setflags(write=True)
    assert ms.device_of(array, x, [None, x.shards[-1]]) == ms.Device("cpu", 3)
    assert ms.device_of(array, x) is None


def test_memory_follows_distinct_data_on_4096_devices():
    array = np.arange(2**20, dtype=np.float32)
    x = ms.shard(array, Mesh({"x": 64, "y": 64}), P(("x", "y")))
    tracemalloc.start()
    gathered = ms.all_gather(x, ("x", "y"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * array.nbytes
    assert np.shares_memory(gathered.shards[0].data, gathered.shards[4095].data)
    np.testing.assert_array_equal(gathered.shards[4095].data, array)


def test_a_trace_prices_each_collective_in_turn(tmp_path):
    mesh = Mesh({"dp": 2, "tp": 8}, ms.hardware("dgx-h100", nodes=2))
    x = ms.abstract((1024, 1024), "float32", mesh, P("dp", unreduced={"tp"}))
    with ms.trace() as outer:
        x = ms.all_reduce(x, "tp")
        with ms.trace() as inner:
            ms.all_gather(x, "dp", algorithm="ring")
    ms.all_gather(x, "dp")
    first = ms.estimate("all_reduce", "2MiB", mesh, "tp").time
    second = ms.estimate("all_gather", "4MiB", mesh, "dp", "ring").time
    assert [(e.collective, e.axis, e.nbytes, e.start, e.end) for e in outer.events] == [
        ("all_reduce", "tp", 2**21, 0, first),
        ("all_gather", "dp", 2**22, first, first + second),
    ]
    assert (inner.time, inner.bytes_moved) == (second, 16 * 2**21)
    assert outer.bytes_moved - inner.bytes_moved == 2 * 2 * 7 * 2**21
    assert "predicted" in str(outer)
    assert "network" in str(inner)
    outer.save(tmp_path / "trace.json")
    last = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]
    assert (last["ts"], last["dur"]) == pytest.approx((first * 1e6, second * 1e6), abs=1e-3)


MESH = Mesh({"x": 2, "y": 2, "z": 2})


def on(spec, dtype="float32", shape=(4, 4)):
    return ms.abstract(shape, dtype, MESH, spec)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.all_gather(on(P(("x", "y"))), "x"), r"major.*Use all_gather over \('x', 'y'\)"),
        (lambda: ms.all_gather(on(P("y")), "x"), "replicated along 'x'"),
        (lambda: ms.all_gather(on(P(unreduced={"x"})), "x"), "Use all_reduce"),
        (lambda: ms.all_gather(on(P("x")), "xx"), "Did you mean 'x'"),
        (lambda: ms.all_gather(np.ones(4), "x"), "Use shard"),
        (lambda: ms.all_reduce(on(P("x")), "x"), "no pieces.*all_gather"),
        (lambda: ms.all_reduce(on(P(unreduced={"x"})), "x", "avg"), "unknown reduction"),
        (lambda: ms.all_reduce(on(P(unreduced={"x"}), "int32"), "x", "mean"), "not defined"),
        (lambda: ms.all_reduce(on(P(unreduced={"x"}), "bfloat16"), "x", "bor"), "not defined"),
        (lambda: ms.reduce_scatter(on(P(unreduced={"x"})), "x", 2), "from -2 to 1"),
        (lambda: ms.all_to_all(on(P("x")), "x", 0), "already cuts dimension 0"),
        (lambda: ms.permute(on(P("y")), "x", [(0, 1)]), "replicas"),
        (lambda: ms.permute(on(P("x")), "x", [(0, 1), (1, 1)]), "1 is the destination of two"),
        (lambda: ms.permute(on(P("x")), "x", [0, 1]), "list of"),
        (lambda: ms.broadcast(on(P("x"), shape=(5,)), "x"), "5 % 2 = 1"),
        (lambda: on(P(unreduced={"x"}), "U3"), "not reduced"),
        (lambda: on(P(), "bfloat"), "Did you mean 'bfloat16'"),
        (lambda: on(P(), shape=(2**40, 2**40)), "limit"),
        (lambda: np.asarray(on(P())), "no data"),
        (lambda: ms.shard(np.array([None]), MESH, P()), "fixed size"),
        (lambda: ms.shard(np.ma.masked_all(2), MESH, P()), "mask"),
        (lambda: ms.shard([[1], [1, 2]], MESH, P()), "cannot make an array"),
        (lambda: ms.from_shards([[1]], MESH, P()), "8 devices, but got 1"),
        (lambda: ms.from_shards([[1], [2]], Mesh({"x": 2}), P()), "replicas.*differ"),
        (lambda: ms.from_shards([[1], [2.0]], Mesh({"x": 2}), P("x")), "one dtype"),
        (lambda: ms.from_shards([[1], [2, 3]], Mesh({"x": 2}), P("x")), "ceil"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ShardingError, match=message):
        call()


def test_an_array_past_host_memory_is_refused_and_points_to_abstract():
    with pytest.raises(ms.OutOfMemoryError, match="abstract"):
        ms.shard(np.broadcast_to(0.0, (2**22, 2**22)), MESH, P("x"))
    with pytest.raises(ms.OutOfMemoryError, match="abstract"):
        ms.shard(np.zeros(2**24), Mesh({"x": 2**20}), P(unreduced={"x"}))


def test_a_large_buffer_is_reused_only_when_nothing_can_see_it():
    mesh = Mesh({"x": 2})

    def gathered(value):
        return ms.all_gather(ms.shard(np.full(2**21 + 3, value, "float32"), mesh, P("x")), "x")

    view, whole = gathered(1).shards[0].data[5:], np.asarray(gathered(2))
    others = [gathered(3) for _ in range(4)]
    assert (set(np.unique(view)), set(np.unique(whole))) == ({1}, {2})
    assert len({each.shards[0].data.ctypes.data for each in others}) == 4
