"""The part of a communicator that says where a rank is, and that sends and receives."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from meshsim.compute.dtypes import dtype_name
from meshsim.compute.kernels import Kernel
from meshsim.errors import MismatchError, ShardingError, TopologyError, whole_number
from meshsim.runtime import message_matching
from meshsim.runtime.buffers import array_of, checked_out, fill
from meshsim.runtime.groups import Group, single
from meshsim.runtime.ranks import Call, LocalAction, Rank
from meshsim.runtime.requests import Request, perform
from meshsim.runtime.signatures import Array, Signature
from meshsim.sharding import Mesh
from meshsim.support.call_sites import CallSite, call_site
from meshsim.support.memory import raw_bytes
from meshsim.topology import Device
from meshsim.units import Quantity, parse_time
from meshsim.workloads.actions import AtPeak, Compute, checked_flops
from meshsim.workloads.pricing import kernel_seconds
from meshsim.workloads.recording import Step, record

__tracebackhide__ = True

Number = int | np.integer[Any] | Array


class Endpoint:
    """The base of Communicator, which adds the collectives."""

    def __init__(self, rank: Rank, group: Group) -> None:
        self._rank = rank
        self._group = group
        self._position = group.position_of[rank.number]
        self._destroyed_at: CallSite | None = None

    @property
    def rank(self) -> int:
        """This rank's place in the communicator. Roots and peers count the same way."""
        return self._position

    @property
    def world_size(self) -> int:
        """How many ranks the communicator has."""
        return self._group.size

    @property
    def mesh(self) -> Mesh:
        """The mesh that the whole program runs on."""
        return self._group.mesh

    @property
    def device(self) -> Device:
        """The device that this rank runs on."""
        return self.mesh.devices[self._rank.number]

    @property
    def coordinate(self) -> tuple[int, ...]:
        """Where this rank is along each axis of `mesh`."""
        return tuple(map(int, np.unravel_index(self._rank.number, tuple(self.mesh.shape.values()))))

    @property
    def rng(self) -> np.random.Generator:
        """This rank's own generator. It starts the same in every run, whatever the `seed`."""
        return self._rank.rng

    def destroy(self) -> None:
        """End this rank's use of the communicator. Any later call on it is an error."""
        self._require_alive()
        self._destroyed_at = call_site(self._rank.libraries)

    def compute(
        self,
        seconds: Quantity | Kernel | None = None,
        flops: float | None = None,
        *,
        dtype: DTypeLike = "bfloat16",
    ) -> None:
        """Advance this rank's predicted clock. Nothing sleeps, and Python's own time never counts.

        Args:
            seconds: How long, as a number or as text such as "50us". Or a kernel of
                `meshsim.compute`, which each device times itself.
            flops: The work done. With no `seconds`, it takes as long as at the device's peak speed.
            dtype: Which peak speed that is. The default is what most training computes in.

        Raises:
            ShardingError: If neither `seconds` nor `flops` is given.
            TopologyError: If the time must come from a device that has no speed for it.
        """
        self._require_alive()
        if seconds is None and flops is None:
            raise ShardingError("compute needs `seconds` or `flops`.")
        flops = checked_flops(0 if flops is None else flops)
        factor = self._rank.compute_factor
        devices = self.mesh.ranks[[self._rank.number]]
        if seconds is None or isinstance(seconds, Kernel):
            kernel = seconds or AtPeak(flops, dtype_name(dtype))
            try:
                kernel_seconds(kernel, self.mesh.topology.device_type(devices[0]), False)
            except TopologyError as error:
                raise TopologyError(f"{error} Give `seconds` otherwise.") from None
            work = LocalAction(Compute((kernel,), kernel.flops), factor)
        else:
            work = LocalAction(Compute((), flops), parse_time(seconds) * factor)
        self._rank.note("compute", work)
        record(self.mesh, Step(work.action, work.amount, devices, work.name))

    def send(
        self,
        x: ArrayLike,
        dst: Number,
        tag: Number = 0,
        *,
        raw: bool = False,
        label: str | None = None,
    ) -> None:
        """Send an array, and wait until it is received.

        Args:
            x: The array.
            dst: The receiver's rank in this communicator.
            tag: A number from 0, by which the receiver can ask for this message.
            raw: Whether only its bytes travel, with no shape or dtype.
            label: Text that must match the receiver's, if that gives one too.

        Raises:
            ShardingError: If `dst` is not a rank of this communicator, or the tag is negative.
        """
        self._send(x, dst, tag, raw, label, asynchronous=False)

    def isend(
        self,
        x: ArrayLike,
        dst: Number,
        tag: Number = 0,
        *,
        raw: bool = False,
        label: str | None = None,
    ) -> Request:
        """Start a `send`, and go on. The array must not change until the request is waited for.

        Args:
            x: The array.
            dst: The receiver's rank in this communicator.
            tag: A number from 0, by which the receiver can ask for this message.
            raw: Whether only its bytes travel, with no shape or dtype.
            label: Text that must match the receiver's, if that gives one too.

        Returns:
            A request whose `wait` returns once the message is received.
        """
        request: Request = self._send(x, dst, tag, raw, label, asynchronous=True)
        return request

    def recv(self, src: Number | None = None, tag: Number | None = None, **options: Any) -> Array:
        """Wait for a message. Of those that fit, it takes the first that was sent.

        Args:
            src: The sender's rank in this communicator. None takes any.
            tag: The message's tag. None takes any.
            **options: `out`, an array to fill; `raw=True`, to take any bytes that fill `out`; and
                `label`, which must match the sender's.

        Returns:
            A new array, or `out`.

        Raises:
            ShardingError: If `src` is not a rank of this communicator, or `raw` comes without
                `out`.
        """
        data: Array = self._receive(src, tag, False, async_op=False, **options)
        return data

    def irecv(
        self, src: Number | None = None, tag: Number | None = None, **options: Any
    ) -> Request:
        """Start a `recv`, and go on.

        Args:
            src: The sender's rank in this communicator. None takes any.
            tag: The message's tag. None takes any.
            **options: Those of `recv`.

        Returns:
            A request whose `wait` returns the array.
        """
        request: Request = self._receive(src, tag, False, async_op=True, **options)
        return request

    def recv_from(
        self, src: Number | None = None, tag: Number | None = None, **options: Any
    ) -> Any:
        """Wait for a message, and learn who sent it.

        Args:
            src: The sender's rank in this communicator. None takes any.
            tag: The message's tag. None takes any.
            **options: Those of `recv`, and `async_op=True`, to get a Request.

        Returns:
            The array, the sender's rank and the tag.
        """
        return self._receive(src, tag, True, **options)

    def _send(
        self, x: ArrayLike, dst: Number, tag: Number, raw: bool, label: object, asynchronous: bool
    ) -> Any:
        data = array_of(x, "send")
        data = raw_bytes(data) if raw else data
        peer = self._group.checked_position(dst, "dst")
        tag = _checked_tag(tag)
        call = self._call(Signature("send", text(label), dtype=data.dtype, shape=data.shape), data)
        call.peer = peer
        call.tag = tag
        return perform(call, message_matching.offer, lambda call: None, asynchronous)

    def _receive(
        self,
        src: Number | None,
        tag: Number | None,
        with_sender: bool,
        /,
        out: Array | None = None,
        raw: bool = False,
        label: str | None = None,
        async_op: bool = False,
    ) -> Any:
        if raw and out is None:
            raise ShardingError("raw bytes have no shape or dtype, so a raw recv needs `out`.")
        room = None if out is None else checked_out(out, None)
        peer = None if src is None else self._group.checked_position(src, "src")
        tag = None if tag is None else _checked_tag(tag)
        call = self._call(
            Signature(message_matching.RAW_RECEIVE if raw else "recv", text(label)), None
        )
        call.out = room
        call.peer = peer
        call.tag = tag

        def deliver(call: Call) -> Any:
            if out is not None:
                fill(out, call.result)
            data = call.result if out is None else out
            return (data, call.peer, call.tag) if with_sender else data

        return perform(call, message_matching.ask, deliver, async_op)

    def _call(self, signature: Signature, data: Any) -> Call:
        if self._destroyed_at:
            self._require_alive()
        return Call(
            self._rank, self._group, self._position, signature, self._rank.begin_call(3), data
        )

    def _require_alive(self) -> None:
        self._rank.require_turn()
        if self._destroyed_at:
            raise MismatchError(
                f"rank {self._rank.number} uses its communicator of {self._group}\n"
                f"    at {call_site(self._rank.libraries).quoted()}\n"
                f"  but destroyed it\n    at {self._destroyed_at.quoted()}"
            )


def _checked_tag(tag: object) -> int:
    return whole_number(single(tag), "a tag", ShardingError, 0)


def text(label: object) -> str | None:
    return None if label is None else str(label)


def rank_of(comm: Endpoint) -> Rank:
    """The running rank behind a communicator, where `comm.rank` is only a number."""
    return comm._rank


def group_of(comm: Endpoint) -> Group:
    """What all the communicators of one group share."""
    return comm._group


def require_alive(comm: Endpoint) -> None:
    """Raise if it has been destroyed, or belongs to another rank."""
    comm._require_alive()
