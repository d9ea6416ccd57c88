"""A process group: the backend's collectives, and all else that torch asks of one."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from meshsim.errors import MeshsimError
from meshsim.interop.torch.internals import distributed as internals
from meshsim.interop.torch.modules import OwnModules
from meshsim.interop.torch.process_group import BACKEND, Backend
from meshsim.interop.torch.timeouts import (
    CallTimeoutError,
    chosen_seconds,
    milliseconds,
    seconds_of,
)
from meshsim.interop.torch.work import Work
from meshsim.runtime.communicator import Communicator
from meshsim.runtime.endpoint import group_of, rank_of
from meshsim.runtime.requests import block_for, call_of

__tracebackhide__ = True


class NameOnCpu(str):
    """The backend of a run without GPUs is meshsim's, and passes for gloo when a library asks."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), BACKEND, "gloo")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class ProcessGroup(Backend, internals.WholeGroup, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(
        self, comm: Communicator, unclaimed: dict[Work, None], modules: OwnModules, name: str
    ) -> None:
        dist.ProcessGroup.__init__(self, comm.rank, comm.world_size)  # type: ignore[call-arg]
        Backend.__init__(self, comm, unclaimed, modules)
        self._name = name
        self._description = "undefined"

    def getBackendName(self) -> str:
        return self.backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return internals.store_of(self)

    def set_timeout(self, timeout: timedelta) -> None:
        self.seconds = chosen_seconds(timeout)

    def shutdown(self) -> None:
        self.comm.destroy()

    def abort(self) -> None:
        """It leaves the group usable, as gloo's does."""

    def split_group(self, ranks: list[int], *args: Any, **options: Any) -> Any:  # type: ignore[override]
        """The group of some of this one's ranks, or None on the others."""
        given = dict(zip(("timeout", "opts", "group_name", "group_desc"), args, strict=False))
        given |= options
        if self.comm.rank not in ranks:
            return None
        self.splits[key := tuple(ranks)] += 1
        name = given.get("group_name") or f"{self._name}:split:{list(ranks)}"
        group = group_of(self.comm).subset(ranks, name, (key, self.splits[key]))
        part = ProcessGroup(
            Communicator(rank_of(self.comm), group), self._unclaimed, self._modules, name
        )
        part.backend = self.backend
        part.takes_host_tensors = self.takes_host_tensors
        part.seconds = chosen_seconds(given.get("timeout")) or self.seconds
        part.setGroupDesc(given.get("group_desc") or f"{self._description}:split")
        return part

    def merge_remote_group(self, *args: Any, **options: Any) -> Any:
        raise MeshsimError("a run is one job, so there is no remote group to merge. Use new_group.")

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Rank 0 of the group keeps the time, and names those that did not come."""
        comm = self.twin("monitored")
        patience = self.seconds or default_pg_timeout.total_seconds()
        seconds = seconds_of(timeout) or patience
        group = group_of(comm)
        request = None if group.is_broken else comm.barrier(async_op=True)
        stall = request and block_for(request, 2 * patience + seconds if comm.rank else seconds)
        if request and stall is None:
            request.wait()
        elif request:
            number = call_of(request).number
            assert number is not None
            present = dict(group.arrivals.pop(number))
            absent = [str(i) for i in range(group.size) if i not in present]
            group.is_broken = True  # as gloo closes its connections
            for call in present.values():
                call.complete(None)
            if not comm.rank:
                who = f"Ranks {', '.join(absent)}" if wait_all_ranks else f"Rank {absent[0]}"
                raise CallTimeoutError(
                    f"[Rank 0]: {who} failed to pass monitoredBarrier in "
                    f"{milliseconds(seconds)} ms\n{stall}"
                )
        if group.is_broken:
            raise CallTimeoutError(
                f"Rank {comm.rank} successfully reached monitoredBarrier, but received errors "
                "while waiting for send/recv from rank 0. Please check rank 0 logs for faulty rank."
            )
