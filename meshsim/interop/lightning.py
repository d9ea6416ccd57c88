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
from meshsim.runtime.terms import Array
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
    """For use on each rank of `spmd` or `spawn`. It needs no torch.distributed.

    As in Fabric's TorchCollective, outputs are filled and returned, `rank` counts within the group,
    and `src` and `dst` are global ranks. Until `create_group(ranks=...)`, the group is everyone.
    """

    @property
    def _comm(self) -> Communicator:
        comm: Any = _world() if self._group is None else self._group
        if not isinstance(comm, Communicator):
            raise ShardingError(f"rank {_world().rank} is not a member of this collective's group.")
        return comm

    @property
    def rank(self) -> int:
        return -1 if self._group == _OUTSIDER else self._comm.rank

    @property
    def world_size(self) -> int:
        return -1 if self._group == _OUTSIDER else self._comm.world_size

    def _position(self, rank: int) -> int:
        group = group_of(self._comm)
        if rank not in group.position_of:
            raise ShardingError(f"global rank {rank!r} is not in {group}.")
        return group.position_of[rank]

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        self._comm.broadcast(x := array_of(tensor), self._position(src), out=x)
        return tensor

    def all_reduce(self, tensor: Tensor, op: Any = "sum") -> Tensor:
        if self.world_size != 1:
            self._comm.all_reduce(x := array_of(tensor), self._convert_to_native_op(op), out=x)
        return tensor

    def reduce(self, tensor: Tensor, dst: int = 0, op: Any = "sum") -> Tensor:
        if self.world_size != 1:
            root = self._position(dst)
            x = array_of(tensor)
            self._comm.reduce(x, root, self._convert_to_native_op(op), out=x)
        return tensor

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> list[Tensor]:
        tensor_list = tensor_list or self._room_for(tensor)
        self._comm.all_gather(array_of(tensor), out=_arrays(tensor_list))
        return tensor_list

    def gather(
        self, tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0
    ) -> list[Tensor]:
        root = self._position(dst)
        gathered = gather_list or (self._room_for(tensor) if root == self.rank else [])
        self._comm.gather(array_of(tensor), root, out=_arrays(gathered) or None)
        return gathered

    def scatter(self, tensor: Tensor, scatter_list: list[Tensor] | None, src: int = 0) -> Tensor:
        self._comm.scatter(_arrays(scatter_list or []), self._position(src), out=array_of(tensor))
        return tensor

    def reduce_scatter(self, output: Tensor, input_list: list[Tensor], op: Any = "sum") -> Tensor:
        op = "sum" if self.world_size == 1 else self._convert_to_native_op(op)
        self._comm.reduce_scatter(_arrays(input_list), op, out=array_of(output))
        return output

    def all_to_all(
        self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]
    ) -> list[Tensor]:
        outputs = output_tensor_list or [each.clone() for each in input_tensor_list]
        self._comm.all_to_all(_arrays(input_tensor_list), out=_arrays(outputs))
        return outputs

    def send(self, tensor: Tensor, dst: int = 0, tag: int = 0) -> None:
        if self.world_size != 1:
            self._comm.send(array_of(tensor), self._position(dst), tag)

    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        if self.world_size != 1:
            self._comm.recv(None if src is None else self._position(src), tag, out=array_of(tensor))
        return tensor

    def barrier(self, device_ids: list[int] | None = None) -> None:
        if self._group != _OUTSIDER:
            self._comm.barrier()

    def _room_for(self, tensor: Tensor) -> list[Tensor]:
        return [tensor.detach().clone() for _ in range(self.world_size)]

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def is_initialized(cls) -> bool:
        return CURRENT.get(None) is not None

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        """A running program already has its world, so this only checks that there is one."""
        _world()

    @classmethod
    def new_group(cls, ranks: Sequence[int] | None = None, **kwargs: Any) -> Any:
        """Every rank must call it, members or not."""
        world = _world()
        members = range(world.world_size) if ranks is None else ranks
        joins = world.rank in [group_of(world).checked_position(each, "a rank") for each in members]
        return world.split(tuple(sorted(members)) if joins else None) or _OUTSIDER

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        if isinstance(group, Communicator):
            group.destroy()

    @classmethod
    def _convert_to_native_op(cls, op: Any) -> str:
        if not isinstance(op, str):
            return reduction_of(op)
        if op.lower() not in _OPS:
            raise ShardingError(unknown("reduction", op, _OPS))
        return _OPS[op.lower()]
