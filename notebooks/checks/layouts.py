"""Lesson 3: layouts."""

import numpy as np

import meshsim as ms
from checks import exercise, require
from meshsim.layout import Layout


def require_visits(layout: object, indices: np.ndarray, hint: str) -> None:
    """Layouts that are written differently are equally right if they visit the same indices."""
    require(isinstance(layout, Layout), "The answer is a Layout(shape, stride).")
    require(
        layout.size() == indices.size,
        f"Your shape has {layout.size()} coordinates, and {indices.size} are needed.",
    )
    for position, index in enumerate(indices.ravel()):
        found = layout(position)
        require(found == index, f"Position {position} gives {found}, and not {index}. {hint}")


@exercise
def diagonal(layout: object) -> None:
    indices = np.arange(25).reshape(5, 5).diagonal()
    require_visits(layout, indices, "How far is one row down and one column to the right?")


@exercise
def dealt_in_pairs(layout: object) -> None:
    by_device = np.arange(24).reshape(4, 3, 2).swapaxes(0, 1)
    hint = "A position in a shard has two parts: the round, and the place in the pair."
    require_visits(layout, by_device, f"{hint} The last is the fastest.")


@exercise
def sharding_layout(layout: object) -> None:
    mesh = ms.Mesh({"a": 2, "b": 3, "c": 2})
    array = ms.shard(np.arange(48).reshape(8, 6), mesh, ms.P(("c", "a"), None))
    by_rank = np.array([shard.data for shard in array.shards])
    hint = "For each mesh axis, by how many elements does one step move the start of the shard?"
    require_visits(layout, by_rank, hint)
