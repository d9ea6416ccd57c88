"""The backend: torch.distributed's calls, as calls on a communicator."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from meshsim.errors import ShardingError
from meshsim.interop.torch.cuda.gpus import GPU, Gpu, storage_behind, tagged
from meshsim.interop.torch.internals import distributed as internals
from meshsim.interop.torch.modules import OwnModules
from meshsim.interop.torch.overloads import listed, nested, overloaded
from meshsim.interop.torch.tensors import add_entries
from meshsim.interop.torch.timeouts import seconds_of
from meshsim.interop.torch.work import Work
from meshsim.runtime.communicator import Communicator, communicator_of
from meshsim.runtime.dataless import is_dataless
from meshsim.runtime.endpoint import group_of, rank_of, require_alive
from meshsim.runtime.signatures import Array

__tracebackhide__ = True

BACKEND = "meshsim"
REDUCTIONS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}

Tensors = Sequence[Tensor]


def reduction_of(op: Any) -> str:
    """meshsim's name for a ReduceOp."""
    return REDUCTIONS[getattr(op, "op", op).name]


def _scaled(arrays: list[Array], options: Any) -> tuple[list[Array], str]:
    """What to reduce, and how."""
    if (factor := internals.premultiplier(options.reduceOp)) != 1:
        arrays = [x if is_dataless(x) else (x * factor).astype(x.dtype) for x in arrays]
    return arrays, reduction_of(options.reduceOp)


def _scaled_one(x: Array, options: Any) -> tuple[Array, str]:
    (scaled,), op = _scaled([x], options)
    return scaled, op


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ShardingError(f"a rank has one device, so this takes one tensor, not {len(tensors)}.")
    return tensors[0]


def _call(method: str, *args: Any, **options: Any) -> Callable[..., Any]:
    """A call that still lacks its communicator, which depends on where its tensors are."""
    return lambda comm, **more: getattr(comm, method)(*args, **options, **more)


class Backend:
    """Method names and arguments are torch's. ProcessGroup adds the base class that it needs."""

    def __init__(
        self, comm: Communicator, unclaimed: dict[Work, None], modules: OwnModules
    ) -> None:
        self.comm = comm
        self._unclaimed = unclaimed
        self._modules = modules
        self.backend = BACKEND
        self.takes_host_tensors = True
        self.seconds: float | None = None  # the timeout, if the program chose one
        self.splits: Counter[tuple[int, ...]] = Counter()
        self.calls_made = 0

    def twin(self, purpose: str) -> Communicator:
        """A communicator of the same ranks, whose calls never match this one's."""
        require_alive(self.comm)
        group = group_of(self.comm)
        twin = group.subset(range(group.size), group.name, purpose)
        return communicator_of(rank_of(self.comm), twin)

    def _prepare(self, gpu: Gpu, work: Work, copies: bool) -> None:
        """`copies` says that the results are one other rank's values, as they are."""
        is_refused = work.has_host_tensors and not self.takes_host_tensors
        if is_refused and not (internals.called_by_torch() or internals.called_with_objects()):
            raise RuntimeError(
                "No backend type associated with device type cpu: NCCL communicates only tensors "
                "that are on a GPU. Move it there, or use a group with backend='gloo'."
            )
        gpu.accelerator.blocks_host = work.has_host_tensors or not work.has_tensors
        if gpu.shapes_only and self.comm.world_size > 1:
            for tensor in work.outputs:
                tagged(storage_behind(tensor)).is_guessed |= (
                    tensor.is_floating_point() or not copies
                )

    def _run(
        self, work: Work, opts: Any, calls: Iterable[Callable[..., Any]], copies: bool = False
    ) -> Work:
        """A call that torch will wait for at once blocks here, and so needs no snapshot."""
        comm = self.comm
        self.calls_made += 1
        if gpu := GPU.get(None):
            self._prepare(gpu, work, copies)
            # In "cpu:gloo,cuda:nccl", each backend has an order of calls of its own.
            if work.has_host_tensors and "," in self.backend and not gpu.shapes_only:
                comm = self.twin("host")
        if self.comm.world_size > 1:
            self._modules.require_no_shared_import()
        work.seconds = (opts and seconds_of(opts.timeout)) or self.seconds
        is_awaited = opts is not None and not opts.asyncOp
        for call in calls:
            if is_awaited and not (work.seconds or work.on_results):
                call(comm)
            else:
                work.requests.append(call(comm, async_op=True))
        if is_awaited:
            work.wait()
            return work
        # torch drops some of its own requests, and that is not the user's fault.
        if internals.called_by_torch():
            self._unclaimed[work] = None
            work.on_finish = lambda: self._unclaimed.pop(work, None)
            if internals.called_for_delayed_gradients():
                work.get_future()
        return work

    @overloaded("AllreduceOptions", 1, "op")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        if (x := _only(listed(tensors))).is_sparse and not GPU.get(None):
            return self._sum_sparse(x, opts)
        return self.allreduce_coalesced([x], opts)

    def _sum_sparse(self, x: Tensor, opts: Any) -> Work:
        """As gloo does it: every rank gathers all the entries, and adds them up."""
        if reduction_of(opts.reduceOp) != "sum":
            raise ShardingError("sparse tensors can only be summed. Use to_dense().")
        work = Work([x])
        own = x.coalesce()
        work.on_results = partial(add_entries, x)
        parts = (work.array(part.clone()) for part in (own.indices(), own.values()))
        return self._run(work, opts, [_call("all_gather", part) for part in parts])

    @overloaded("AllreduceCoalescedOptions", 1)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        work = Work(tensors)
        arrays = [work.array(tensor) for tensor in tensors]
        calls = [_call("all_reduce", *_scaled_one(x, opts), out=x) for x in arrays]
        return self._run(work, opts, calls)

    @overloaded("ReduceOptions", 1, "root", "op")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        work = Work(tensors := listed(tensors))
        x, op = _scaled_one(out := work.array(_only(tensors)), opts)
        return self._run(work, opts, [_call("reduce", x, opts.rootRank, op, out=out)])

    @overloaded("BroadcastOptions", 1, "root")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        work = Work(tensors := listed(tensors))
        x = work.array(_only(tensors))
        root = opts.rootRank
        return self._run(work, opts, [_call("broadcast", x, root, out=x)], True)

    @overloaded("AllgatherOptions", 2)
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs = nested(outputs)
        inputs = listed(inputs)
        work = Work([tensor for each in outputs for tensor in each])
        calls = [
            _call("all_gather", work.flat(x), out=list(map(work.room, room)))
            for x, room in zip(inputs, outputs, strict=True)
        ]
        return self._run(work, opts, calls)

    @overloaded("AllgatherOptions", 2)
    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self.allgather(list(zip(*by_rank, strict=True)), inputs, opts)

    @overloaded("AllgatherOptions", 2)
    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    @overloaded("AllgatherOptions", 2)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        work = Work(outputs)
        calls = [
            _call("all_gather", work.flat(x), out=self._cut(work.room(out), "output"))
            for x, out in zip(inputs, outputs, strict=True)
        ]
        return self._run(work, opts, calls)

    @overloaded("GatherOptions", 2, "root")
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        outputs = nested(outputs)
        inputs = listed(inputs)
        work = Work(outputs[0] if outputs else [])
        x = work.flat(_only(inputs))
        out = list(map(work.room, work.outputs)) or None
        return self._run(work, opts, [_call("gather", x, opts.rootRank, out=out)])

    @overloaded("ScatterOptions", 2, "root")
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        outputs = listed(outputs)
        inputs = nested(inputs)
        work = Work(outputs)
        pieces = [work.flat(x) for each in inputs for x in each]
        out = work.room(_only(outputs))
        return self._run(work, opts, [_call("scatter", pieces, opts.rootRank, out=out)], True)

    @overloaded("ReduceScatterOptions", 2, "op")
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        work = Work(listed(outputs))
        inputs = nested(inputs)
        return self._reduce_scatter(work, [list(map(work.flat, each)) for each in inputs], opts)

    @overloaded("ReduceScatterOptions", 2)
    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    @overloaded("ReduceScatterOptions", 2)
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        work = Work(outputs)
        return self._reduce_scatter(work, [self._cut(work.flat(x), "input") for x in inputs], opts)

    def _reduce_scatter(self, work: Work, inputs: list[list[Array]], opts: Any) -> Work:
        calls = []
        for pieces, out in zip(inputs, work.outputs, strict=True):
            scaled, op = _scaled(pieces, opts)
            calls.append(_call("reduce_scatter", scaled, op, out=work.room(out)))
        return self._run(work, opts, calls)

    @overloaded("AllToAllOptions", 2)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        work = Work(outputs)
        pieces = list(map(work.flat, inputs))
        out = list(map(work.room, outputs))
        return self._run(work, opts, [_call("all_to_all", pieces, out=out)])

    @overloaded("AllToAllOptions", 4)
    def all_to_all_single(
        self,
        output: Tensor,
        x: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any,
    ) -> Work:
        work = Work([output])
        pieces = self._cut_by_rows(work.flat(x), x.shape, input_splits, "input")
        out = self._cut_by_rows(work.room(output), output.shape, output_splits, "output")
        return self._run(work, opts, [_call("all_to_all", pieces, out=out)])

    @overloaded("BarrierOptions", 0)
    def barrier(self, opts: Any) -> Work:
        return self._run(Work([]), opts, [_call("barrier")])

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        work = Work(tensors)
        x = work.flat(_only(tensors))
        return self._run(work, None, [lambda comm, async_op: comm.isend(x, dstRank, tag)], True)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Work:
        work = Work(tensors)
        out = work.room(_only(tensors))
        return self._run(work, None, [_call("recv_from", srcRank, tag, out=out)], True)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # Older names, which torch keeps.
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _cut(self, flat: Array, what: str) -> list[Array]:
        return self._cut_by_rows(flat, flat.shape, (), what)

    def _cut_by_rows(
        self, flat: Array, shape: Sequence[int], splits: Sequence[int], what: str
    ) -> list[Array]:
        n = self.comm.world_size
        rows = shape[0] if shape else 1
        if not splits and rows % n:
            raise ShardingError(
                f"the {what} has {rows:,} rows, which {n:,} ranks cannot share equally: "
                f"{rows} % {n} = {rows % n}. Pad it or, in an all-to-all, give split sizes."
            )
        if not splits:
            return list(flat.reshape(n, flat.size // n))
        if len(splits) != n or sum(splits) != rows or min(splits) < 0:
            raise ShardingError(
                f"the {what} split sizes must be {n:,} counts that add up to its {rows:,} rows, "
                f"not {list(splits)}."
            )
        return np.split(flat, np.cumsum(splits[:-1], dtype=int) * (flat.size // max(rows, 1)))
