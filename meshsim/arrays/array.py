"""The sharded array, and its shards."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from meshsim.arrays.movers import piece_reducer, retiler
from meshsim.arrays.operators import NumpyMethods
from meshsim.arrays.tiling import Tiling, uncut
from meshsim.arrays.tracking import track
from meshsim.errors import ShardingError
from meshsim.sharding import Mesh, NamedSharding, PartitionSpec
from meshsim.sharding.reports import holder_table
from meshsim.support.display import picture
from meshsim.topology import Device
from meshsim.workloads.recording import ACTIVE
from meshsim_kernels.jit import Bytes


class ShardedArray(NumpyMethods):
    """An immutable array spread over a mesh. Make one with `shard`, `from_shards` or `abstract`.

    `np.asarray(x)` gives its global value, with partial sums added up. Operators, ufuncs and some
    of NumPy's functions compute on it shard by shard.
    """

    __slots__ = ("__weakref__", "_base", "_buffer", "_mesh", "_tiling")

    def __init__(
        self, mesh: Mesh, tiling: Tiling, buffer: Bytes | None, base: "ShardedArray | None" = None
    ) -> None:
        if buffer is not None:
            buffer.setflags(write=False)
        self._mesh = mesh
        self._tiling = tiling
        self._buffer = buffer
        self._base = base  # the array whose memory on the devices this one is a view of
        if ACTIVE.get():
            self._track(is_input=base is not None)

    def _track(self, is_input: bool = True) -> None:
        track(self._owner, self._owner._mesh, self._owner._tiling, is_input)

    @property
    def _owner(self) -> "ShardedArray":
        return self if self._base is None else self._base

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the global value."""
        return self._tiling.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements of the global value."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the global value, in bytes. Replicas and partial sums count once."""
        return self._tiling.piece_bytes

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements, in this machine's byte order."""
        return self._tiling.dtype

    @property
    def mesh(self) -> Mesh:
        """The devices that it is spread over."""
        return self._mesh

    @property
    def spec(self) -> PartitionSpec:
        """Which mesh axes cut each dimension, and which hold partial sums."""
        return self._tiling.spec

    @property
    def sharding(self) -> NamedSharding:
        """Its mesh and its spec together."""
        return NamedSharding(self._mesh, self.spec)

    @property
    def is_abstract(self) -> bool:
        """Whether it has a shape and a sharding, but no data."""
        return self._buffer is None

    @property
    def device(self) -> Device | None:
        """The device that it lives on, if its mesh has only one."""
        return self._mesh.devices[0] if self._mesh.size == 1 else None

    @property
    def shards(self) -> Sequence["Shard"]:
        """What each device holds, in mesh order."""
        return _Shards(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["ShardedArray"]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ShardingError("the global value of a sharded array is always a copy.")
        value = global_value(self._tiling, data_of(self))
        return value if dtype is None else value.astype(dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardedArray, (self._mesh, self._tiling, self._buffer)

    def __repr__(self) -> str:
        data = ", abstract" if self.is_abstract else ""
        where = f"{self.spec} on {self._mesh.shape}"
        return f"<ShardedArray {self.dtype}{list(self.shape)}, {where}{data}>"

    def __str__(self) -> str:
        mesh = self._mesh
        tiling = self._tiling
        blocks = holder_table(mesh.shape, mesh.groups, self.shape, tiling.cuts, tiling.partial_axes)
        return f"{self!r}\n{blocks}"

    def _repr_png_(self) -> bytes:
        return picture("sharding", self)


@dataclass(frozen=True, eq=False, repr=False)
class Shard:
    """What one device holds.

    Attributes:
        device: The holder.
    """

    device: Device
    _array: ShardedArray
    _block: int

    @property
    def index(self) -> tuple[slice, ...]:
        """Its place in the global array."""
        return self._array._tiling.index(self._block)

    @property
    def shape(self) -> tuple[int, ...]:
        """Its own shape. Where a dimension does not divide evenly, later shards are shorter."""
        return self._array._tiling.block_shape(self._block)

    @property
    def data(self) -> NDArray[Any]:
        """Its values, read-only. Replicas share their memory."""
        array = self._array
        return np.ndarray(
            self.shape, array.dtype, data_of(array), array._tiling.offsets[self._block]
        )

    def __repr__(self) -> str:
        index = ", ".join(f"{part.start}:{part.stop}" for part in self.index)
        return f"<Shard [{index}] on {self.device}>"


class _Shards(Sequence[Shard]):
    def __init__(self, array: ShardedArray) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.mesh.size

    @overload
    def __getitem__(self, position: int) -> Shard: ...
    @overload
    def __getitem__(self, position: slice) -> list[Shard]: ...
    def __getitem__(self, position: int | slice) -> Shard | list[Shard]:
        if isinstance(position, slice):
            return [self[i] for i in range(len(self))[position]]
        mesh = self._array.mesh
        position = range(len(self))[operator.index(position)]
        rank = int(mesh.ranks[position])
        device = Device(mesh.topology.device_type(rank), rank)
        return Shard(device, self._array, int(self._array._tiling.block_of[position]))

    def __repr__(self) -> str:
        return f"<{len(self):,} shards of {self._array!r}>"


def global_value(tiling: Tiling, buffer: Bytes) -> NDArray[Any]:
    """A new array on the host, with any partial sums added up."""
    if tiling.pieces > 1:
        reduced = tiling.with_spec(tiling.spec.update(unreduced=frozenset()))
        buffer = piece_reducer(tiling, reduced, tiling.partial_axes, "sum")(buffer)
        buffer.setflags(write=False)
        tiling = reduced
    return np.ndarray(tiling.shape, tiling.dtype, retiler(tiling, uncut(tiling))(buffer))


def data_of(x: ShardedArray) -> Bytes:
    """The buffer that holds each distinct shard once."""
    if x._buffer is None:
        raise ShardingError("an abstract array has no data. Make one that has with `shard`.")
    return x._buffer


def tiling_of(x: ShardedArray) -> Tiling:
    """How its shards lie in that buffer."""
    return x._tiling
