"""shard_map and lax, against JAX."""

import collections

import numpy as np
import pytest

import meshsim as ms
from meshsim import Mesh, P, ShardingError, lax

MESH = Mesh({"x": 2, "y": 3})
EVERY = ("x", "y")
PAIRS = [[4, 0], [3, 1], [2, 5]]

CALLS = {
    "psum": lambda lax, a: lax.psum(a, "y"),
    "psum of two axes": lambda lax, a: lax.psum(a, ("y", "x")),
    "psum of none": lambda lax, a: lax.psum(a, ()),
    "psum of a constant": lambda lax, a: a * len(range(lax.psum(1, "y"))),
    "psum of bools": lambda lax, a: lax.psum(a > 0, "y"),
    "psum of int8": lambda lax, a: lax.psum(a.astype("int8") * 20, EVERY),
    "psum of a tree": lambda lax, a: lax.psum({"b": (a, None), "a": [a * 2]}, "x")["a"][0],
    "psum of unequal groups": lambda lax, a: lax.psum(a, "y", axis_index_groups=[[2, 0], [1]]),
    "pmean": lambda lax, a: lax.pmean(a.astype("float32"), "x"),
    "pmean of int32": lambda lax, a: lax.pmean(a, "x"),
    "pmean of bools": lambda lax, a: lax.pmean(a > 0, "x"),
    "pmax": lambda lax, a: lax.pmax(a, EVERY, axis_index_groups=PAIRS),
    "pmax of bools": lambda lax, a: lax.pmax(a > 5, "y"),
    "pmin": lambda lax, a: lax.pmin(a, "y"),
    "axis_index": lambda lax, a: a * 0 + lax.axis_index(("y", "x")) + 10 * lax.axis_size("y"),
    "ppermute": lambda lax, a: lax.ppermute(a, "y", [(0, 2), (2, 1)]),
    "axis_index times floats": lambda lax, a: a.astype("float32") * (lax.axis_index("y") + 1),
    "axis_index before halves": lambda lax, a: -lax.axis_index("y") % 2 * a.astype("float16"),
    "axis_index and a number": lambda lax, a: a.astype("float16") + 0.5 * lax.axis_index("x"),
    "axis_index divided": lambda lax, a: a * (lax.axis_index("y") / 2),
    "axis_index and bytes": lambda lax, a: a.astype("int8") + lax.axis_index("y"),
    "psum of axis_index": lambda lax, a: a.astype("float32") * lax.psum(lax.axis_index("y"), "y"),
    "pmax of a number": lambda lax, a: a.astype("float16") * lax.pmax(1.5, "y"),
    "all_gather of numbers": lambda lax, a: lax.all_gather(1.5, "y") * a[0, 0, 0].astype("float32"),
    "all_gather of an int": lambda lax, a: lax.all_gather(2, "y", to="varying"),
    "pshuffle": lambda lax, a: lax.pshuffle(a, "y", [1, 2, 0]),
    "pswapaxes": lambda lax, a: lax.pswapaxes(a, "y", 0),
    "pcast": lambda lax, a: lax.pcast(a, "y", to="varying"),
    "ppermute of nothing": lambda lax, a: lax.ppermute(a, EVERY, []),
    "all_gather of two axes": lambda lax, a: lax.all_gather(a, ("y", "x")),
    "all_gather of none": lambda lax, a: lax.all_gather(a, ()),
    "all_gather of no data": lambda lax, a: lax.all_gather(a[:, :0], "y"),
    "all_gather of groups": lambda lax, a: lax.all_gather(a, EVERY, axis_index_groups=PAIRS),
    "psum_scatter of two axes": lambda lax, a: lax.psum_scatter(a, ("y", "x"), scatter_dimension=1),
    "all_to_all of two axes": lambda lax, a: lax.all_to_all(a, ("y", "x"), 1, 0),
    "all_to_all of groups": lambda lax, a: lax.all_to_all(a, EVERY, 2, 0, axis_index_groups=PAIRS),
}
for t in (False, True):
    CALLS[f"psum_scatter {t}"] = lambda lax, a, t=t: lax.psum_scatter(
        a, "y", scatter_dimension=int(t), tiled=t
    )
    for d in (0, 1, 2):
        CALLS[f"all_gather {d - 1} {t}"] = lambda lax, a, d=d, t=t: lax.all_gather(
            a, "y", axis=d - 1, tiled=t
        )
        CALLS[f"all_to_all {d} {t}"] = lambda lax, a, d=d, t=t: lax.all_to_all(
            a, "y", int(t), d, tiled=t
        )


def in_jax(jax, f, in_specs, out_specs, *args):
    def convert(specs):
        return jax.tree.map(lambda spec: jax.P(*spec), specs)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (2, 3)), EVERY)
    specs = {"in_specs": convert(in_specs), "out_specs": convert(out_specs)}
    return jax.jit(jax.shard_map(f, mesh=mesh, check_vma=False, **specs))(*args)


@pytest.mark.parametrize("name", CALLS)
def test_values_shapes_and_dtypes_are_jaxs(jax, name):
    a = np.random.default_rng(0).integers(-9, 9, (18, 6, 2), np.int32)
    expected = in_jax(jax, lambda a: CALLS[name](jax.lax, a), P(EVERY), P(EVERY), a)
    actual = ms.shard_map(lambda a: CALLS[name](lax, a), MESH, P(EVERY), P(EVERY))(a)
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def test_nested_arguments_and_specs(jax):
    Result = collections.namedtuple("Result", "product sums")
    rng = np.random.default_rng(0)
    a, w, b = (rng.integers(9, size=s, dtype=np.int32) for s in ((4, 6), (6, 2), (2,)))

    def f(lax):
        return lambda p, a: Result(
            lax.psum(a @ p["w"], "y") + p["b"][0], {"all": lax.psum(a.sum(), EVERY), "none": None}
        )

    specs = ({"w": P("y"), "b": P()}, P("x", "y")), Result(P("x"), P())
    expected = in_jax(jax, f(jax.lax), *specs, {"w": w, "b": [b]}, a)
    actual = ms.shard_map(f(lax), MESH, *specs)({"w": w, "b": [b]}, a)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert actual.product.spec == P("x")
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_where_jax_is_at_fault():
    def program(comm):
        shifted = lax.ppermute(comm.rank, ("y", "x"), [(i, (i + 1) % 6) for i in range(6)])
        return int(shifted), float(lax.pmax(np.nan if comm.rank == 1 else 0.0, EVERY))

    shifted, peaks = zip(*ms.spmd(program, MESH), strict=True)
    assert shifted == (5, 3, 4, 0, 1, 2)  # the ring 0 3 1 4 2 5, as axis_index counts
    assert np.isnan(peaks).all()


def test_python_numbers_that_vary_are_really_summed():
    with ms.trace() as t:
        results = ms.spmd(lambda comm: (lax.psum(2, "y"), int(lax.psum(comm.rank, "y"))), MESH)
    assert results[::3] == [(6, 3), (6, 12)]
    assert [event.collective for event in t.events] == ["all_reduce"]


def test_uneven_blocks_partial_sums_and_plain_arguments():
    @ms.shard_map(mesh=MESH, in_specs=(P("y"), None), out_specs=(P("y"), P(unreduced={"y"})))
    def scale(x, factor):
        x *= factor
        return x, x.sum()

    x = ms.shard(np.arange(4), MESH, P("y"))
    scaled, total = scale(x, 10)
    assert [np.asarray(each).tolist() for each in (x, scaled, total)] == [
        [0, 1, 2, 3],
        [0, 10, 20, 30],
        60,
    ]


def test_with_no_in_specs_each_argument_keeps_its_own():
    x = ms.shard(np.arange(9), MESH, P("y"))
    total = ms.shard_map(lambda a, b: lax.psum(a.sum() * b, "y"), mesh=MESH, out_specs=P())
    assert np.asarray(total(x, 2)) == 72


def test_blocks_are_cut_along_axis_names_alone():
    x = ms.shard(np.arange(36).reshape(6, 6), MESH, P("x", "y"))
    options = {"mesh": MESH, "out_specs": P(None, "y"), "axis_names": {"y"}}
    centred = ms.shard_map(lambda a: a - a.sum(0), **options)(x)
    np.testing.assert_array_equal(centred, np.asarray(x) - np.asarray(x).sum(0))
    with pytest.raises(ShardingError, match="'x', which is not among axis_names"):
        ms.shard_map(lambda a: a, in_specs=P("x"), **options)(x)


def test_an_axis_index_is_still_an_integer():
    def program(comm):
        i = lax.axis_index("world")
        i += 1
        return "abc"[i], [0] * i, {1: "one", 2: "two"}[i], int(lax.pbroadcast(i, "world", 1))

    assert ms.spmd(program, 2) == [("b", [0], "one", 2), ("c", [0, 0], "two", 2)]


def test_ragged_all_to_all():
    """JAX cannot run it on a CPU, so this is the example of its documentation."""
    given = [
        ([1, 2, 2], [0, 1], [1, 2], [0, 0], [1, 1]),
        ([3, 4, 0], [0, 1], [1, 1], [1, 2], [2, 1]),
    ]

    def program(comm):
        operand, *lists = given[comm.rank]
        return lax.ragged_all_to_all(operand, [0] * 4, *lists, axis_name="world").tolist()

    assert ms.spmd(program, 2) == [[1, 3, 0, 0], [2, 2, 4, 0]]


def test_a_sharded_argument_is_resharded_and_that_is_traced():
    x = ms.shard(np.arange(6), MESH, P("y"))
    with ms.trace() as t:
        total = ms.shard_map(lambda x: x.sum(), MESH, P(), P())(x)
    assert (np.asarray(total), t.bytes_moved) == (15, 6 * 4 * 8)


def test_a_result_that_only_claims_to_be_replicated():
    with pytest.raises(ShardingError, match=r"result\[1\].*along 'y', but ranks 0 and 1"):
        ms.shard_map(lambda x: (x * 0, x), MESH, P(EVERY), P("x"))(np.arange(6))
    first = ms.shard_map(lambda x: x, MESH, P(EVERY), P("x"), check_vma=False)(np.arange(6))
    assert np.asarray(first).tolist() == [0, 3]


@pytest.mark.parametrize(
    ("f", "in_specs", "message"),
    [
        (lambda a: lax.psum(a, "z"), P(), "unknown mesh axis 'z'"),
        (lambda a: lax.psum(a, "y", axis_index_groups=[[0, 1]]), P(), "exactly once"),
        (lambda a: lax.psum_scatter(a, "y", tiled=True), P(), "a multiple of 3"),
        (lambda a: lax.all_to_all(a, "x", 0, 0), P(), "must be 2, or with tiled"),
        (lambda a: lax.all_gather(a, "x", axis=2), P(), "from -2 to 1"),
        (lambda a: lax.all_gather(a, "y"), P("y"), "cannot be joined"),
        (lambda a: lax.ppermute(a, "y", [(0, 1), (2, 1)]), P(), "destination of two"),
        (lambda a: a, (P(), P()), "a tuple of 1, but its specs are a tuple of 2"),
        (lambda a: a, P("x", "y"), r"args\[0\].*2 entries"),
        (lambda a: a if lax.axis_index("x") else [a], P(), "list of 1 on rank 0"),
    ],
)
def test_refusals(f, in_specs, message):
    with pytest.raises(ShardingError, match=message):
        ms.shard_map(f, MESH, in_specs, P())(np.arange(4))
