"""The private names of torch.distributed."""

import contextlib
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshsim.interop.torch.patching import replaced
from meshsim.support.call_sites import PACKAGE

_MODULE_STATE: dict[str, Callable[[], Any]] = {
    "_world": lambda: c10d._World(),
    **dict.fromkeys(("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config"), dict),
    **dict.fromkeys(("_tags_to_pg", "_pg_to_tag"), dict),
    "_group_count": int,
    "_backend": lambda: "undefined",
    "_default_pg_init_method": lambda: None,
}

private: Any = torch  # what follows is not in torch's type stubs, or not as it is used here
c10d: Any = private.distributed.distributed_c10d
OPTIONS = private._C._distributed_c10d  # it has the class of each call's options
placement_types = private.distributed.tensor.placement_types
StridedShard = placement_types._StridedShard

TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_FRONT_END = (PACKAGE, c10d.__file__, private.distributed.c10d_logger.__file__)
_ranks_ever = itertools.count(1)


def module_state() -> list[tuple[Any, str, Any]]:
    """What torch.distributed keeps for a whole process, each with its value in a new one."""
    return [(c10d, name, new()) for name, new in _MODULE_STATE.items()]


def operator_handlers() -> dict[Any, Any]:
    """DTensor's table of special operators, which `loss_parallel` adds to for a while."""
    handlers: dict[Any, Any] = private.distributed.tensor.DTensor._op_dispatcher._custom_op_handlers
    return handlers


class WholeGroup:
    """What torch asks of a process group that is its own backend, on every type of device."""

    supports_coalescing = supports_splitting = False
    backend: str
    calls_made: int
    seconds: float | None

    @property
    def options(self) -> Any:
        timeout = timedelta(seconds=self.seconds) if self.seconds else c10d.default_pg_timeout
        return SimpleNamespace(backend=self.backend, _timeout=timeout)

    @property
    def _device_types(self) -> list[torch.device]:
        kinds = ("cuda", "cpu") if "nccl" in self.backend else ("cpu",)
        return [torch.device(kind) for kind in kinds]

    def _get_backend(self, device: torch.device) -> "WholeGroup":
        return self

    def _get_backend_name(self) -> str:
        return self.backend

    def _get_sequence_number_for_group(self) -> int:
        return self.calls_made

    def _allgather_base(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single(*args, **kwargs)

    def _set_default_timeout(self: Any, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _has_hooks(self) -> bool:
        return False

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0 on every rank."""

    def _wait_for_pending_works(self) -> None:
        """Nothing goes on in the background."""

    def _start_coalescing(self, device: torch.device) -> None:
        """Calls that are to go together are made one by one."""

    def _end_coalescing(self, device: torch.device) -> None:
        """Their own requests are the ones to wait for."""


def new_identity() -> int:
    """A number that no other rank of any run has, and no thread."""
    return -next(_ranks_ever)


@contextlib.contextmanager
def redirected(
    backend: str,
    new_group: Callable[[str, Sequence[int], str, str, timedelta], dist.ProcessGroup | None],
    connect: Callable[[], object],
    identity: Callable[[], int],
    refuse_cuda: Callable[..., Any],
) -> Iterator[None]:
    """Make every process group by `new_group(name, ranks, description, backend, timeout)`."""
    make_group = c10d._new_process_group_helper
    make_mesh = DeviceMesh.__init__

    def rendezvous(url: str, rank: int, world_size: int, **options: Any) -> Iterator[Any]:
        yield connect(), rank, world_size

    def group_helper(
        size: int, rank: int, ranks: list[int], asked: Any, store: Any, name: str, **options: Any
    ) -> Any:
        if asked == "fake":
            return make_group(size, rank, ranks, asked, store, name, **options)
        description = options.get("group_desc") or "undefined"
        made = new_group(name, ranks, description, asked, options["timeout"])
        if made is None:
            return dist.GroupMember.NON_GROUP_MEMBER, None
        dist.Backend.register_backend(backend, lambda *_: made, extended_api=True, devices=["cpu"])
        options |= {"device_id": None, "backend_options": None}
        group, store = make_group(size, rank or 0, ranks, backend, store, name, **options)
        report_backend(group)
        return group, store

    def new_mesh(mesh: Any, *args: Any, **kwargs: Any) -> None:
        # DTensor caches plans by mesh. Were ranks' meshes equal, they would use each other's.
        make_mesh(mesh, *args, **kwargs)
        mesh._thread_id = identity()
        mesh._hash = None

    # It registers the backend "fake", which would be lost if that happened during the run.
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    with contextlib.ExitStack() as undo:
        for owner, name, value in (
            (c10d, "rendezvous", rendezvous),
            (c10d, "_new_process_group_helper", group_helper),
            (DeviceMesh, "__init__", new_mesh),
            (placement_types, "shard_dim_alltoall", _exchange_shards),
            (torch.cuda, "_lazy_init", refuse_cuda),
        ):
            undo.enter_context(replaced(owner, name, value))
        names = list(dist.Backend.backend_list)
        undo.enter_context(mock.patch.object(dist.Backend, "backend_list", names))
        undo.enter_context(mock.patch.object(dist.Backend, backend.upper(), backend, create=True))
        for table in ("_plugins", "backend_capability", "backend_type_map"):
            undo.enter_context(mock.patch.dict(getattr(dist.Backend, table)))
        undo.callback(lambda: c10d._update_default_pg(c10d._world.default_pg))
        undo.callback(private._C._distributed_c10d._set_thread_isolation_mode, False)
        private._C._distributed_c10d._set_thread_isolation_mode(True)
        yield


def report_backend(group: Any) -> None:
    """Make `get_backend` give the name that the group itself gives."""
    world = c10d._world
    name = group.backend
    world.pg_map[group] = name, world.pg_map[group][1]
    world.pg_backend_config[group] = str(c10d.BackendConfig(str(name)))


def _exchange_shards(
    x: torch.Tensor, gather_dim: int, shard_dim: int, mesh: Any, mesh_dim: int
) -> torch.Tensor:
    """The all-to-all that DTensor does on GPUs. On the CPU it would gather, at another price."""
    pieces = list(x.tensor_split(mesh.size(mesh_dim), shard_dim))
    arrived = [x.new_empty(pieces[mesh.get_local_rank(mesh_dim)].shape) for _ in pieces]
    dist.all_to_all(arrived, pieces, mesh.get_group(mesh_dim))
    return torch.cat(arrived, gather_dim)


def store_of(group: Any) -> Any:
    return c10d._world.pg_map.get(group, c10d._world.pg_map[c10d._world.default_pg])[1]


def register_groups() -> None:
    """Enter the rank's groups in this thread's registry, where functional collectives look."""
    for group, name in c10d._world.pg_names.items():
        try:
            c10d._resolve_process_group(name)
        except RuntimeError:
            c10d._register_process_group(name, group)


def forget_groups() -> None:
    """Empty this thread's registry of process groups, while Python can still free them."""
    private._C._distributed_c10d._unregister_all_process_groups()


def release_results(tensors: Sequence[torch.Tensor]) -> None:
    """Wait for functional collectives that made these tensors, so that torch lets them go."""
    for tensor in tensors:
        private.distributed._functional_collectives.wait_tensor(tensor)


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind the result of a functional collective."""
    pending = private.distributed._functional_collectives.AsyncCollectiveTensor
    return tensor.trigger_wait() if isinstance(tensor, pending) else tensor


def premultiplier(op: Any) -> float:
    """The factor of a PREMUL_SUM, and otherwise 1."""
    return float(op.__getstate__()[1]) if op.op == dist.ReduceOp.PREMUL_SUM else 1


def after_backward(callbacks: Sequence[Callable[[], None]]) -> None:
    """Call these when the backward pass that is running ends or, if none is, now."""
    for callback in callbacks:
        if private._C._current_graph_task_id() == -1:
            callback()
        else:
            private.autograd.Variable._execution_engine.queue_callback(callback)


def answer_for_source_rank(work: Any) -> None:
    work._source_rank = work.source_rank


def called_with_objects() -> bool:
    """Whether the call comes from one such as `all_gather_object`, which makes its own tensors."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_FRONT_END) and "object" not in frame.f_code.co_name:
        frame = frame.f_back
    return bool(frame.f_code.co_filename == c10d.__file__)


def _caller() -> CodeType:
    frame: Any = sys._getframe()
    while frame.f_code.co_filename.startswith(_FRONT_END):
        frame = frame.f_back
    code: CodeType = frame.f_code
    return code


def called_by_torch() -> bool:
    """Whether torch's own code, and not the user's, called torch.distributed."""
    return _caller().co_filename.startswith(TORCH)


def called_for_delayed_gradients() -> bool:
    """DDP never waits for their all-reduce, and counts on its ending before they are used."""
    return _caller().co_name == "_delayed_all_reduce_hook"
