"""Operations on a sum whose parts have not been added, against NumPy on the whole."""

import numpy as np
import pytest

import meshsim as ms
from meshsim import P

MESH = ms.Mesh({"x": 2, "y": 2})

STEPS = {
    "scale": lambda a, c: a * c.flat[0].item(),
    "divide by a number": lambda a, c: a / c.flat[0].item(),
    "multiply": lambda a, c: c * a,
    "divide": lambda a, c: a / c,
    "matmul": lambda a, c: a @ c,
    "difference": lambda a, c: a - a.T,
    "negate": lambda a, c: -a,
}


@pytest.mark.parametrize(
    ("values", "dtype", "operation", "expected"),
    [
        ([1, 2, 0, 0], "float32", lambda s: s / 0, np.inf),
        ([1, 2, 0, 0], "float32", lambda s: s * np.array(np.inf, "float32"), np.inf),
        ([1, 2, 0, 0], "complex64", lambda s: (s / 0).astype("complex64"), complex(np.inf, np.nan)),
        ([1000, -999], "float16", lambda s: s * 100, 100),
        ([1000, -999], "float16", lambda s: s * 33, 33),
        ([256, -255], "bfloat16", lambda s: s / 3, np.array(1 / 3, "bfloat16")),
        ([6e4, 6e4, -6e4, -6e4], "float16", lambda s: s, 0),
    ],
)
@np.errstate(all="ignore")
def test_parts_add_up_to_what_the_whole_would_give(values, dtype, operation, expected):
    result = operation(ms.shard(np.array(values, dtype), MESH, P("x")).sum())
    assert result.spec.unreduced == {"x"}
    np.testing.assert_array_equal(np.asarray(result), np.array(expected, dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("seed", range(20))
@np.errstate(all="ignore")
def test_chains_with_infinities_and_zeros(seed, dtype):
    rng = np.random.default_rng(seed)
    parts = rng.choice([0, 1, -2, 1000, -999], (2, 4, 4)).astype(dtype)
    ours = ms.shard(parts, MESH, P("x", "y")).sum(0)
    for name in rng.choice(list(STEPS), 4):
        constant = rng.choice(
            [0, np.inf, 0.5, -4, 64], (4, 4), p=[0.03, 0.03, 0.34, 0.3, 0.3]
        ).astype(dtype)
        expected, ours = STEPS[name](np.asarray(ours), constant), STEPS[name](ours, constant)
        np.testing.assert_allclose(np.asarray(ours), expected, rtol=4e-3, err_msg=name)


def test_a_split_into_too_many_arrays_is_refused():
    x = ms.shard(np.arange(4), MESH, P("x"))
    for sections in (10**7, range(10**9)):
        with pytest.raises(ms.ShardingError, match="65,536"):
            np.array_split(x, sections)
