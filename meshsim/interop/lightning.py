"""A Lightning Fabric `Collective` on meshsim's communicators."""

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from meshsim.errors import ShardingError, unknown
from meshsim.interop.torch.process_group import REDUCTIONS, reduction_of
from meshsim.interop.torch.tensors import array_of
from meshsim.runtime.communicator import Communicator, running_communicator
from meshsim.runtime.endpoint import group_of
from meshsim.runtime.ranks import CURRENT
from meshsim.runtime.signatures import Array
from meshsim.schedules.collectives import OPS

# Fabric is published twice: alone, and inside Lightning.
if TYPE_CHECKING or not importlib.util.find_spec("lightning"):
    from lightning_fabric.plugins.collectives import Collective
else:
    from lightning.fabric.plugins.collectives import Collective

__all__ = ["MeshsimCollective"]

__tracebackhide__ = True

_OUTSIDER: Any = -100  # the group of a rank that is not a member, as in torch.distributed
_OPS = {name.lower(): op for name, op in REDUCTIONS.items()} | {op: op for op in OPS}


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [array_of(tensor) for tensor in tensors]


def _world() -> Communicator:
    return running_communicator("MeshsimCollective")


class MeshsimCollective(Collective):
    """A Fabric Collective for each rank of `spmd` or `spawn`. It needs no torch.distributed.

    As in Fabric's TorchCollective, outputs are filled and returned, `rank` counts within the group,
    and `src` and `dst` are global ranks. Until `create_group(ranks=...)`, the group is everyone. A
    call by a rank outside the group, or with a peer outside it, raises ShardingError.
    """

    @property
    def _comm(self) -> Communicator:
        comm: Any = _world() if self._group is None else self._group
        if not isinstance(comm, Communicator):
            raise ShardingError(f"rank {_world().rank} is not a member of this collective's group.")
        return comm

    @property
    def rank(self) -> int:
        """This rank's place in the group, or -1 if it is not a member."""
        return -1 if self._group == _OUTSIDER else self._comm.rank

    @property
    def world_size(self) -> int:
        """How many ranks the group has, or -1 if this one is not a member."""
        return -1 if self._group == _OUTSIDER else self._comm.world_size

    def _position(self, rank: int) -> int:
        group = group_of(self._comm)
        if rank not in group.position_of:
            raise ShardingError(f"global rank {rank!r} is not in {group}.")
        return group.position_of[rank]

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Give every rank the tensor of one.

        Args:
            tensor: What the sender sends. On the others it is overwritten.
            src: The sender's global rank.

        Returns:
            `tensor` itself.
        """
        self._comm.broadcast(x := array_of(tensor), self._position(src), out=x)
        return tensor

    def all_reduce(self, tensor: Tensor, op: Any = "sum") -> Tensor:
        """Combine the tensors of all ranks, for all ranks.

        Args:
            tensor: This rank's part, which the result overwrites.
            op: A name such as "sum", "avg" or "max", or a torch `ReduceOp`.

        Returns:
            `tensor` itself.
        """
        if self.world_size != 1:
            self._comm.all_reduce(x := array_of(tensor), self._convert_to_native_op(op), out=x)
        return tensor

    def reduce(self, tensor: Tensor, dst: int = 0, op: Any = "sum") -> Tensor:
        """Combine the tensors of all ranks, for one of them.

        Args:
            tensor: This rank's part. On the receiver, the result overwrites it.
            dst: The receiver's global rank.
            op: A name such as "sum", "avg" or "max", or a torch `ReduceOp`.

        Returns:
            `tensor` itself.
        """
        if self.world_size != 1:
            root = self._position(dst)
            x = array_of(tensor)
            self._comm.reduce(x, root, self._convert_to_native_op(op), out=x)
        return tensor

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> list[Tensor]:
        """Give every rank the tensors of all.

        Args:
            tensor_list: One to fill for each rank. If it is empty, new ones are made.
            tensor: This rank's own.

        Returns:
            The filled list.
        """
        tensor_list = tensor_list or self._room_for(tensor)
        self._comm.all_gather(array_of(tensor), out=_arrays(tensor_list))
        return tensor_list

    def gather(
        self, tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0
    ) -> list[Tensor]:
        """Give one rank the tensors of all.

        Args:
            tensor: This rank's own.
            gather_list: On the receiver, one to fill for each rank. With None, new ones are made.
            dst: The receiver's global rank.

        Returns:
            The filled list on the receiver, and an empty one elsewhere.
        """
        root = self._position(dst)
        gathered = gather_list or (self._room_for(tensor) if root == self.rank else [])
        self._comm.gather(array_of(tensor), root, out=_arrays(gathered) or None)
        return gathered

    def scatter(self, tensor: Tensor, scatter_list: list[Tensor] | None, src: int = 0) -> Tensor:
        """Hand out one rank's tensors.

        Args:
            tensor: Where this rank's piece goes.
            scatter_list: On the sender, a piece for each rank. The others pass None.
            src: The sender's global rank.

        Returns:
            `tensor` itself.
        """
        self._comm.scatter(_arrays(scatter_list or []), self._position(src), out=array_of(tensor))
        return tensor

    def reduce_scatter(self, output: Tensor, input_list: list[Tensor], op: Any = "sum") -> Tensor:
        """Combine the pieces of all ranks, each for the rank that it belongs to.

        Args:
            output: Where this rank's result goes.
            input_list: A piece for each rank.
            op: A name such as "sum", "avg" or "max", or a torch `ReduceOp`.

        Returns:
            `output` itself.
        """
        op = "sum" if self.world_size == 1 else self._convert_to_native_op(op)
        self._comm.reduce_scatter(_arrays(input_list), op, out=array_of(output))
        return output

    def all_to_all(
        self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]
    ) -> list[Tensor]:
        """Send each rank a piece of its own, and get one from each.

        Args:
            output_tensor_list: One to fill from each rank. If it is empty, new ones are made in the
                shapes of the inputs.
            input_tensor_list: A piece for each rank.

        Returns:
            The filled list.
        """
        outputs = output_tensor_list or [each.clone() for each in input_tensor_list]
        self._comm.all_to_all(_arrays(input_tensor_list), out=_arrays(outputs))
        return outputs

    def send(self, tensor: Tensor, dst: int = 0, tag: int = 0) -> None:
        """Send a tensor, and wait until it is received. In a group of one it does nothing.

        Args:
            tensor: What to send.
            dst: The receiver's global rank.
            tag: The number that the receiver must ask for.
        """
        if self.world_size != 1:
            self._comm.send(array_of(tensor), self._position(dst), tag)

    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        """Wait for a tensor. In a group of one it does nothing.

        Args:
            tensor: Where the message goes.
            src: The sender's global rank. None takes any.
            tag: The number that it was sent with.

        Returns:
            `tensor` itself.
        """
        if self.world_size != 1:
            self._comm.recv(None if src is None else self._position(src), tag, out=array_of(tensor))
        return tensor

    def barrier(self, device_ids: list[int] | None = None) -> None:
        """Wait until every member is here. A rank outside the group goes straight on.

        Args:
            device_ids: Ignored. Fabric passes it for NCCL.
        """
        if self._group != _OUTSIDER:
            self._comm.barrier()

    def _room_for(self, tensor: Tensor) -> list[Tensor]:
        return [tensor.detach().clone() for _ in range(self.world_size)]

    @classmethod
    def is_available(cls) -> bool:
        """Tell Fabric whether this backend can be used.

        Returns:
            True, since it needs nothing but meshsim.
        """
        return True

    @classmethod
    def is_initialized(cls) -> bool:
        """Tell Fabric whether there is a world.

        Returns:
            Whether the caller is a rank of a running program.
        """
        return CURRENT.get(None) is not None

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        """Check that a program is running. It already has its world.

        Args:
            **kwargs: Ignored. They are torch's options for a real network.

        Raises:
            MeshsimError: If none is.
        """
        _world()

    @classmethod
    def new_group(cls, ranks: Sequence[int] | None = None, **kwargs: Any) -> Any:
        """Make a group. Every rank must call it, members or not.

        Args:
            ranks: The members' global ranks. None is everyone.
            **kwargs: Ignored. They are torch's options for a real network.

        Returns:
            A Communicator on the members, and torch's mark of a non-member, -100, on the others.
        """
        world = _world()
        members = range(world.world_size) if ranks is None else ranks
        joins = world.rank in [group_of(world).checked_position(each, "a rank") for each in members]
        return world.split(tuple(sorted(members)) if joins else None) or _OUTSIDER

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        """End this rank's use of a group.

        Args:
            group: What `new_group` gave.
        """
        if isinstance(group, Communicator):
            group.destroy()

    @classmethod
    def _convert_to_native_op(cls, op: Any) -> str:
        if not isinstance(op, str):
            return reduction_of(op)
        if op.lower() not in _OPS:
            raise ShardingError(unknown("reduction", op, _OPS))
        return _OPS[op.lower()]
