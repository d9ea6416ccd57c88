"""Running one collective on real data, and counting where it differs from NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshsim.arrays import collectives
from meshsim.arrays.array import ShardedArray
from meshsim.arrays.create import from_shards, shard
from meshsim.cost.estimates import Estimate, estimate
from meshsim.layout.core import indices_of
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import PARTITIONED
from meshsim.sharding import Mesh, P
from meshsim.sharding.named_sharding import block_numbers

RUNNABLE = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "permute",
    "send_recv",
)
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


@dataclass(frozen=True)
class Check:
    collective: str
    mesh: Mesh
    axes: tuple[str, ...]
    op: str
    algorithm: str | Schedule
    root: int

    @property
    def ranks(self) -> int:
        return int(self.mesh.groups(self.axes).shape[1])

    @property
    def rows(self) -> int:
        """How many buffers of the collective's size the input is made of."""
        return 1 if self.collective == "all_gather" else self.ranks

    def estimate(self, row: NDArray[Any]) -> Estimate:
        """Of the call that `wrong_elements` makes. Uneven parts are padded to the largest."""
        parts = self.ranks if self.collective in PARTITIONED else 1
        nbytes = -(-len(row) // parts) * parts * row.itemsize
        name = "permute" if self.collective == "send_recv" else self.collective
        return estimate(name, nbytes, self.mesh, self.axes, self.algorithm, self.root)

    def wrong_elements(self, row: NDArray[Any]) -> int:
        """Member k of each group starts with `row` rotated by k; an all-gather rebuilds `row`."""
        twice = np.concatenate([row, row])
        rows = [twice[k % len(row) :][: len(row)] for k in range(self.rows)]
        if self.collective in ("all_reduce", "reduce_scatter"):
            result = self._reduce(rows)
            expected, slack = self._reduced_by_numpy(rows, result.dtype)
        else:
            result, expected = self._move(np.stack(rows))
            slack = None
        distinct = {repr(each.index): each for each in result.shards}.values()
        return sum(
            _differences(
                each.data, expected[each.index], None if slack is None else slack[each.index]
            )
            for each in distinct
        )

    def _reduce(self, rows: list[NDArray[Any]]) -> ShardedArray:
        members = indices_of(block_numbers(self.mesh.shape, self.axes))
        x = from_shards([rows[k] for k in members], self.mesh, P(unreduced=set(self.axes)))
        if self.collective == "all_reduce":
            return collectives.all_reduce(x, self.axes, self.op, self.algorithm)
        return collectives.reduce_scatter(x, self.axes, 0, self.op, self.algorithm)

    def _move(self, rows: NDArray[Any]) -> tuple[ShardedArray, NDArray[Any]]:
        axes = self.axes
        n = self.ranks
        algorithm = self.algorithm
        rows = rows[0] if self.collective == "all_gather" else rows
        x = shard(rows, self.mesh, P(axes))
        match self.collective:
            case "all_gather":
                return collectives.all_gather(x, axes, algorithm), rows
            case "all_to_all":
                return collectives.all_to_all(x, axes, 1, algorithm), rows
            case "broadcast":
                return collectives.broadcast(x, axes, self.root, algorithm), rows[[self.root] * n]
        shift = [(k, (k + 1) % n) for k in range(n)]
        return collectives.permute(x, axes, shift, algorithm), np.roll(rows, 1, axis=0)

    def _reduced_by_numpy(
        self, rows: list[NDArray[Any]], dtype: np.dtype[Any]
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """The result of one pass, and how far from it rounding in another order could be."""
        exact = dtype.kind in "biu"
        wide = dtype if exact or dtype.itemsize >= 4 else np.dtype(np.float32)
        with np.errstate(all="ignore"):
            total = rows[0].astype(wide)
            for row in rows[1:]:
                _UFUNCS[self.op](total, row.astype(wide, copy=False), out=total)
            expected = (total / len(rows) if self.op == "mean" else total).astype(dtype)
            if (
                exact
                or self.op in ("min", "max")
                or (self.algorithm == "auto" and dtype.kind != "c")
            ):
                return expected, None
            scale = (
                np.abs(total) if self.op == "prod" else sum(np.abs(r.astype(wide)) for r in rows)
            )
            import ml_dtypes  # slow to import, and only needed here

            limits = ml_dtypes.finfo(dtype)
            return expected, np.asarray(
                len(rows) * (float(limits.eps) * scale + float(limits.tiny))
            )


def _differences(found: NDArray[Any], expected: NDArray[Any], slack: NDArray[Any] | None) -> int:
    with np.errstate(all="ignore"):
        same = (found == expected) | ((found != found) & (expected != expected))
        if slack is not None:
            same |= np.abs(found.astype(complex) - expected.astype(complex)) <= slack
    return int(np.count_nonzero(~same))
