"""Lesson 2: meshes and specs."""

import math

import numpy as np

import meshsim as ms
from checks import WrongAnswerError, exercise, require, require_close
from meshsim import P


@exercise
def total_bytes(answer: object) -> None:
    mesh = ms.Mesh({"dp": 4, "pp": 2, "tp": 8})
    array = ms.abstract((1024, 4096, 8), "float32", mesh, P(None, "tp", unreduced={"dp"}))
    elements = sum(math.prod(shard.shape) for shard in array.shards)
    hint = "Find one device's bytes first. Does an unreduced axis make its shard any smaller?"
    require_close(answer, elements * array.dtype.itemsize, hint)


@exercise
def one_column_each(spec: object) -> None:
    require(isinstance(spec, P), "The answer is a spec, such as P('x', None).")
    table = np.arange(64).reshape(8, 8)
    try:
        held = ms.shard(table, ms.Mesh({"x": 2, "y": 4}), spec).shards[5].data
    except ms.ShardingError as error:
        raise WrongAnswerError(str(error)) from None
    require(
        held.shape == (8, 1), f"A device holds a block of {held.shape}, and a column is (8, 1)."
    )
    require(
        np.array_equal(held[:, 0], table[:, 3]),
        f"Rank 5, at x=1 and y=1, holds column {held[0, 0]}. Which axis should cut coarsely?",
    )


@exercise
def quarters(array: object) -> None:
    require(isinstance(array, ms.ShardedArray), "The answer is what ms.shard returns.")
    require(array.shape == (12, 12), f"The table is 12 by 12, and yours is {array.shape}.")
    require(array.mesh.size == 12, f"There are 12 devices, and your mesh has {array.mesh.size}.")
    first, second = slice(0, 6), slice(6, 12)
    wanted = dict.fromkeys([0, 1, 2], (first, first)) | {3: (second, first), 6: (first, second)}
    for rank, block in wanted.items():
        rows, columns = array.shards[rank].index
        require(
            (rows, columns) == block,
            f"Rank {rank} holds [{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]. "
            "Which axis of your mesh changes when the rank grows by 1? By 3? By 6?",
        )
