"""`einsum` and matmul. Contracting a dimension that is cut leaves partial sums."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meshsim.arrays.array import ShardedArray
from meshsim.arrays.computing.apply import LocalBlock, apply
from meshsim.arrays.computing.operation import (
    Labels,
    Operation,
    accumulator,
    common_dtype,
    on_one_mesh,
)
from meshsim.arrays.computing.subscripts import label_sizes, parse
from meshsim.errors import ShardingError
from meshsim.schedules.collectives import check_reduction
from meshsim.sharding import NamedSharding, PartitionSpec


def einsum(
    subscripts: str, *operands: ShardedArray | ArrayLike, out_spec: PartitionSpec | None = None
) -> ShardedArray:
    """Compute NumPy's einsum, with the cheapest communication that it needs.

    More than two operands are contracted in pairs, from left to right.

    Args:
        subscripts: The dimensions of the operands and the result, such as "ij,jk->ik".
        *operands: Arrays on one mesh. Plain arrays among them are taken as replicated.
        out_spec: How the result is to be sharded. With None, contracting a dimension that is cut
            leaves partial sums, for you to reduce when you choose.

    Returns:
        The result, on the operands' mesh.

    Raises:
        ShardingError: If no operand is sharded, they are on different meshes, or the subscripts do
            not fit their shapes. Also if it must communicate under `no_implicit_communication`.

    Example:
        >>> from meshsim import Mesh, P, shard
        >>> a = shard(np.ones((2, 4)), Mesh({"x": 2}), P(None, "x"))
        >>> einsum("ij,kj->ik", a, a).spec
        PartitionSpec(None, None, unreduced={'x'})
        >>> einsum("ij,kj->ik", a, a, out_spec=P("x")).shards[1].data.tolist()
        [[4.0, 4.0]]
    """
    arrays = on_one_mesh("einsum", operands)
    shapes = [x.shape for x in arrays]
    inputs, output = parse(subscripts, shapes)
    name = f"einsum {subscripts}"
    dtype = common_dtype("einsum", arrays)
    label_sizes(name, inputs, shapes)
    if out_spec is not None:
        out_spec = NamedSharding(arrays[0].mesh, out_spec).spec
    while len(arrays) > 2:
        later = set(output).union(*inputs[2:])
        kept = tuple(label for label in dict.fromkeys(inputs[0] + inputs[1]) if label in later)
        arrays[:2] = [_contract(name, arrays[:2], inputs[:2], kept, dtype)]
        inputs[:2] = [kept]
    return _contract(name, arrays, inputs, output, dtype, out_spec)


def matmul(a: Any, b: Any) -> ShardedArray:
    arrays = on_one_mesh("matmul", [a, b])
    left, right = shapes = [x.shape for x in arrays]
    if not (left and right) or left[-1] != right[-2:][0]:
        raise ShardingError(
            f"matmul cannot multiply the shapes {left} and {right}: the last dimension of the "
            "first must match the second's rows."
        )
    rows = "i" if len(left) > 1 else ""
    columns = "k" if len(right) > 1 else ""
    inputs, output = parse(f"...{rows}j,...j{columns}->...{rows}{columns}", shapes)
    dtype = common_dtype("matmul", arrays)
    return _contract("matmul", arrays, inputs, output, dtype, product=np.matmul)


def _contract(
    name: str,
    arrays: Sequence[ShardedArray],
    inputs: Sequence[Labels],
    output: Labels,
    dtype: np.dtype[Any],
    out_spec: PartitionSpec | None = None,
    product: Callable[..., Any] | None = None,
) -> ShardedArray:
    """One or two operands."""
    check_reduction("sum", dtype, ShardingError)
    sizes = label_sizes(name, inputs, [x.shape for x in arrays])
    op = Operation(
        name,
        tuple(
            tuple(s if n == sizes[s] else None for s, n in zip(labels, x.shape, strict=True))
            for labels, x in zip(inputs, arrays, strict=True)
        ),
        output,
        tuple(sizes[label] for label in output),
        dtype,
        linear_in=tuple((i,) for i in range(len(arrays))),
        flops=(len(arrays) - 1) + (len(sizes) > len(output)),  # a multiplication, and an addition
        whole=frozenset(s for labels in inputs for s in labels if labels.count(s) > 1),  # diagonals
    )
    *terms, last = ([list(sizes).index(s) for s in labels] for labels in (*inputs, output))

    def local(*blocks: LocalBlock) -> NDArray[Any] | int:
        if not all(block.data.size for block in blocks):
            return 0
        data = [block.data.astype(accumulator(dtype), copy=False) for block in blocks]
        interleaved = [each for pair in zip(data, terms, strict=True) for each in pair]
        return np.asarray(
            product(*data) if product else np.einsum(*interleaved, last, optimize=True)
        )

    return apply(op, arrays, local, out_spec)
