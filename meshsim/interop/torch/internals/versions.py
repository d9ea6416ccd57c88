"""Which versions of torch are tested, and the private names that another would have to keep."""

import functools
import importlib
import warnings

import torch
import torch.distributed as dist

from meshsim.errors import MeshsimError

TESTED = ("2.13", "2.14")

_NEEDED = {
    "distributed.distributed_c10d": """
        _world _pg_map _pg_names _pg_group_ranks _pg_backend_config _tags_to_pg _pg_to_tag
        _group_count _backend _default_pg_init_method _new_process_group_helper _update_default_pg
        _register_process_group _resolve_process_group
    """,
    "distributed": """
        ProcessGroup.all_gather_single device_mesh.DeviceMesh._hash_key
        _functional_collectives.AsyncCollectiveTensor tensor.DTensor._op_dispatcher
        tensor.placement_types._StridedShard tensor.placement_types.shard_dim_alltoall
    """,
    "_C": """
        _distributed_c10d._set_thread_isolation_mode _current_graph_task_id
        _distributed_c10d._unregister_all_process_groups _construct_storage_from_data_pointer
        _group_tensors_by_device_and_dtype _get_accelerator _accelerator_getAccelerator
        _push_on_torch_dispatch_stack _IncludeDispatchKeyGuard _current_autograd_node
        _autograd._get_sequence_nr _get_sdp_priority_order _nn._parse_to
    """,
    "autograd": "Variable._execution_engine",
    "cuda": "_lazy_init _exchange_device _maybe_exchange_device",
    "_dynamo": "eval_frame._callback_from_stance",
    "jit": "_state._enabled",
    "UntypedStorage": "_swap_data_ptr_",
    "Tensor": "_make_wrapper_subclass",
}


def require_known_torch() -> None:
    if dist.is_available():
        importlib.import_module("torch.distributed.tensor")
        # The compiler indexes torch's functions when it loads, and must find the real ones.
        importlib.import_module("torch._dynamo")
    for path in (f"{owner}.{name}" for owner, names in _NEEDED.items() for name in names.split()):
        try:
            functools.reduce(getattr, path.split("."), torch)
        except AttributeError:
            raise MeshsimError(
                f"meshsim needs torch.{path}, which torch {torch.__version__} does not have. "
                f"Install a version that it is tested with: {' or '.join(TESTED)}."
            ) from None


def warn_if_untested() -> None:
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED:
        warnings.warn(
            f"torch {torch.__version__} is untested: meshsim is tested with "
            f"{' and '.join(TESTED)}, and uses private names whose meaning may have changed.",
            stacklevel=4,
        )
