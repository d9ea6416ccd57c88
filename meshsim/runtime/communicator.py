"""The communicator: one rank's handle on a group, with its collectives."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from meshsim.errors import ShardingError, whole_number
from meshsim.runtime import collective_matching
from meshsim.runtime.buffers import (
    LocalBuffers,
    array_of,
    arrays_of,
    checked_out,
    copy_of,
    describe,
    even_pieces,
    fill,
    fits,
    pieces_of,
)
from meshsim.runtime.endpoint import Endpoint, Number, text
from meshsim.runtime.groups import Group, single
from meshsim.runtime.ranks import Call, Rank, current_rank
from meshsim.runtime.requests import perform
from meshsim.runtime.signatures import Array, Out, Signature
from meshsim.runtime.traffic import goal_of
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import check_reduction, checked_pairs
from meshsim.sharding.mesh import Axis, axis_names_in

__tracebackhide__ = True

_SHARED_RESULT = ("all_reduce", "broadcast", "all_gather")


class Options(TypedDict, total=False):
    out: Out
    algorithm: str | Schedule
    label: str | None
    async_op: bool


class Communicator(Endpoint):
    """One rank's handle on a group of ranks. `spmd` gives one to each.

    `comm[axis]` is the communicator of the ranks that differ from this one only along a mesh axis.
    Roots and peers count from 0 in the communicator in hand.

    Every member must make the same collectives in the same order, or the run ends with a
    MismatchError or a DeadlockError. A bad argument raises ShardingError on its own rank.

    Each collective returns new, writable arrays, and takes these options:

    - `out`: fill and return this instead. It may be the input. For a list of pieces it is a list,
      or one array that takes them end to end.
    - `algorithm`: a name or a Schedule, which the data then follows, rounding at each hop.
    - `label`: text that must match on all the ranks that give one.
    - `async_op=True`: return a Request at once.

    Example:
        >>> from meshsim import spmd
        >>> spmd(lambda comm: comm.reduce_scatter([1, 10 * comm.rank]).item(), 2)
        [2, 10]
    """

    def __getitem__(self, axis: Axis) -> "Communicator":
        """The communicator of the ranks that differ from this one only along a mesh axis."""
        self._require_alive()
        if self._group.axes is None:
            raise ShardingError(f"{self._group} has no axes. Index the program's own communicator.")
        axes = axis_names_in(axis, self._group.axes)
        return communicator_of(self._rank, self._group.along(axes, self._rank.number))

    def split(self, color: Hashable, key: Number = 0) -> "Communicator | None":
        """Divide the ranks into new communicators, as MPI does. Every member must call it.

        Args:
            color: Ranks that give the same one end up together. None joins no communicator.
            key: Orders the ranks of the new one. Those with equal keys keep their order.

        Returns:
            This rank's new communicator, or None.
        """
        if not isinstance(color := single(color), Hashable):
            raise ShardingError(f"a colour is a number, a string or a tuple, not {color!r}.")
        key = whole_number(single(key), "the key", ShardingError, -(2**63))
        group = meet(self, Signature("split"), (color, key))
        return group and communicator_of(self._rank, group)

    def clone(self) -> "Communicator":
        """Make another communicator of the same ranks. Every member must call it.

        Returns:
            One whose calls never match this one's.
        """
        return communicator_of(self._rank, meet(self, Signature("clone"), None))

    def barrier(self, **options: Unpack[Options]) -> Any:
        """Wait until every rank is here.

        Args:
            **options: Those that the class lists.

        Returns:
            None, or a Request with `async_op=True`.
        """
        return self._collective(Signature("barrier"), None, **options)

    def all_reduce(self, x: ArrayLike, op: str = "sum", **options: Unpack[Options]) -> Any:
        """Combine the arrays of all ranks, for all ranks.

        Args:
            x: This rank's array, or LocalBuffers. All have one shape and dtype.
            op: The reduction, as for `meshsim.all_reduce`.
            **options: Those that the class lists.

        Returns:
            The elementwise reduction.
        """
        return self._reduction("all_reduce", x, None, op, options)

    def reduce(
        self, x: ArrayLike, root: Number = 0, op: str = "sum", **options: Unpack[Options]
    ) -> Any:
        """Combine the arrays of all ranks, for one of them.

        Args:
            x: This rank's array. All have one shape and dtype.
            root: The rank that gets the result.
            op: The reduction, as for `meshsim.all_reduce`.
            **options: Those that the class lists.

        Returns:
            The elementwise reduction on the root, and None elsewhere.
        """
        return self._reduction("reduce", x, self._root(root), op, options)

    def broadcast(self, x: ArrayLike | None, root: Number = 0, **options: Unpack[Options]) -> Any:
        """Give every rank the array of one.

        Args:
            x: On the root, the array. The others pass None, or an array of its shape and dtype.
            root: The rank that sends.
            **options: Those that the class lists.

        Returns:
            The root's array.
        """
        root = self._root(root)
        if x is None and root != self.rank:
            return self._collective(Signature("broadcast", root=root), None, **options)
        data = arrays_of(x, "broadcast")
        signature = Signature("broadcast", None, None, root, data[0].dtype, data[0].shape)
        return self._collective(signature, data, _in_place(x), **options)

    def all_gather(self, x: ArrayLike, **options: Unpack[Options]) -> Any:
        """Give every rank the arrays of all.

        Args:
            x: This rank's array. All have one dtype, but may differ in shape.
            **options: Those that the class lists.

        Returns:
            A list of them, in order of rank.
        """
        return self._gathering("all_gather", x, None, options)

    def gather(self, x: ArrayLike, root: Number = 0, **options: Unpack[Options]) -> Any:
        """Give one rank the arrays of all.

        Args:
            x: This rank's array. All have one dtype, but may differ in shape.
            root: The rank that gets them.
            **options: Those that the class lists.

        Returns:
            On the root, a list of them in order of rank. Elsewhere, None.
        """
        return self._gathering("gather", x, self._root(root), options)

    def scatter(self, xs: Any, root: Number = 0, **options: Unpack[Options]) -> Any:
        """Hand out one rank's pieces.

        Args:
            xs: On the root, one array for each rank. On the others it is not read.
            root: The rank that sends.
            **options: Those that the class lists.

        Returns:
            On rank i, the root's `xs[i]`.
        """
        root = self._root(root)
        data = pieces_of(xs, self.world_size, "scatter") if root == self.rank else None
        return self._collective(Signature("scatter", root=root), data, **options)

    def reduce_scatter(self, xs: Any, op: str = "sum", **options: Unpack[Options]) -> Any:
        """Combine the pieces of all ranks, each for the rank that it belongs to.

        Args:
            xs: One array for each rank. Or LocalBuffers, each of which is cut evenly, and has its
                own part overwritten and returned.
            op: The reduction, as for `meshsim.all_reduce`.
            **options: Those that the class lists.

        Returns:
            On rank i, the reduction of all ranks' `xs[i]`.
        """
        n = self.world_size
        own = None
        if isinstance(xs, LocalBuffers):
            cut = [even_pieces(buffer, n) for buffer in xs]
            own = LocalBuffers(pieces[self.rank] for pieces in cut)
        data = [pieces_of(each, n, "reduce_scatter") for each in (cut if own else [xs])]
        dtype = data[0][0].dtype
        split = tuple(piece.shape for piece in data[0])
        _require_reduction(op, dtype)
        _require_fit(data[0][self.rank], options)
        signature = Signature(
            "reduce_scatter", None, op, dtype=dtype, split=split, buffers=len(data)
        )
        return self._collective(signature, data, own, **options)

    def all_to_all(self, xs: Any, **options: Unpack[Options]) -> Any:
        """Send each rank a piece of its own, and get one from each.

        Args:
            xs: One array for each rank. They may differ in shape, or be empty.
            **options: Those that the class lists.

        Returns:
            On rank i, the list of all ranks' `xs[i]`.
        """
        data = pieces_of(xs, self.world_size, "all_to_all")
        signature = Signature("all_to_all", dtype=data[0].dtype)
        return self._collective(signature, data, pieces=self.world_size, **options)

    def permute(
        self, x: ArrayLike, pairs: Iterable[Iterable[int]], **options: Unpack[Options]
    ) -> Any:
        """Send arrays from rank to rank, all at once.

        Args:
            x: This rank's array. All have one shape and dtype.
            pairs: The (source, destination) ranks, the same on every rank.
            **options: Those that the class lists.

        Returns:
            What was sent to this rank, or zeros if nothing was.
        """
        data = array_of(x, "permute")
        listed = checked_pairs(pairs, self.world_size, ShardingError)
        _require_fit(data, options)
        signature = Signature("permute", dtype=data.dtype, shape=data.shape, pairs=listed)
        return self._collective(signature, [data], **options)

    def send_recv(self, x: ArrayLike, **options: Unpack[Options]) -> Any:
        """Shift arrays one place round the ring of ranks.

        Args:
            x: This rank's array. All have one shape and dtype.
            **options: Those that the class lists.

        Returns:
            The `x` of the rank before this one. Rank 0 gets the last rank's.
        """
        data = array_of(x, "send_recv")
        _require_fit(data, options)
        signature = Signature("send_recv", dtype=data.dtype, shape=data.shape)
        return self._collective(signature, [data], **options)

    def _reduction(self, name: str, x: Any, root: int | None, op: str, options: Options) -> Any:
        data = arrays_of(x, name)
        first = data[0]
        op = op if isinstance(op, str) else repr(op)
        signature = _reduction_signature(name, op, root, first.dtype, first.shape, len(data))
        if first is not options.get("out"):
            _require_fit(first, options)
        return self._collective(
            signature, data, x if isinstance(x, LocalBuffers) else None, **options
        )

    def _gathering(self, name: str, x: Any, root: int | None, options: Options) -> Any:
        data = arrays_of(x, name)
        signature = Signature(name, root=root, dtype=data[0].dtype, buffers=len(data))
        return self._collective(signature, data, pieces=self.world_size * len(data), **options)

    def _root(self, root: Number) -> int:
        return self._group.checked_position(root, "root")

    def _collective(
        self,
        signature: Signature,
        data: Any,
        in_place: LocalBuffers | None = None,
        *,
        pieces: int | None = None,
        out: Out = None,
        algorithm: str | Schedule = "auto",
        label: str | None = None,
        async_op: bool = False,
    ) -> Any:
        if out is not None and in_place:
            raise ShardingError("LocalBuffers take the result in place, so `out` cannot be given.")
        room = in_place or (None if out is None else checked_out(out, pieces))
        if algorithm != "auto":
            self._group.placement.schedule(goal_of(signature, self._group), algorithm)
        if label is not None or signature.algorithm != algorithm:
            signature = Signature(signature[0], text(label), *signature[2:-1], algorithm)
        call = self._call(signature, data)
        call.out = room
        return perform(call, collective_matching.arrive, _deliver, async_op)

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self._group}>"


def _deliver(call: Call) -> Any:
    if call.result is None:
        return None
    if call.out is not None:
        fill(call.out, call.result)
        return call.out
    return copy_of(call.result) if call.signature.operation in _SHARED_RESULT else call.result


def _in_place(x: object) -> LocalBuffers | None:
    return x if isinstance(x, LocalBuffers) else None


@functools.cache
def _has_reduction(op: str, dtype: np.dtype[Any]) -> None:
    check_reduction(op, dtype, ShardingError)


@functools.lru_cache(maxsize=1024)
def _reduction_signature(
    name: str, op: str, root: int | None, dtype: np.dtype[Any], shape: tuple[int, ...], buffers: int
) -> Signature:
    """Ranks that agree then have one object, which is quick to compare."""
    _has_reduction(op, dtype)
    return Signature(name, None, op, root, dtype, shape, buffers=buffers, algorithm="auto")


def _require_reduction(op: object, dtype: np.dtype[Any]) -> None:
    _has_reduction(op if isinstance(op, str) else repr(op), dtype)


def _require_fit(like: Array, options: Options) -> None:
    """Where a rank knows the shape of its result, a wrong `out` is its own mistake."""
    if isinstance(out := options.get("out"), np.ndarray) and not fits(like, out):
        raise ShardingError(f"the result is {describe(like)}, but out is {describe(out)}.")


def communicator_of(rank: Rank, group: Group) -> Communicator:
    """A rank has one for each group."""
    if group not in rank.communicators:
        rank.communicators[group] = Communicator(rank, group)
    found: Communicator = rank.communicators[group]
    return found


def running_communicator(caller: str) -> Communicator:
    """The program's own communicator, on the rank that has the turn."""
    rank = current_rank(caller)
    return communicator_of(rank, rank.world)


def meet(comm: Communicator, signature: Signature, data: Any) -> Any:
    """A collective that moves no array."""
    return perform(
        comm._call(signature, data), collective_matching.arrive, lambda call: call.result, False
    )
