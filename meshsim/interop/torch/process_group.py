"""The backend: torch.distributed's calls, as calls on a communicator."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from meshsim.errors import ShardingError
from meshsim.interop.torch.cuda.gpus import GPU, Gpu, storage_behind, tagged
from meshsim.interop.torch.internals import distributed as internals
from meshsim.interop.torch.modules import OwnModules
from meshsim.interop.torch.work import Work
from meshsim.runtime.blanks import is_blank
from meshsim.runtime.communicator import Communicator
from meshsim.runtime.terms import Array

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
    if options is None:
        return arrays, "sum"
    if (factor := internals.premultiplier(options.reduceOp)) != 1:
        arrays = [x if is_blank(x) else (x * factor).astype(x.dtype) for x in arrays]
    return arrays, reduction_of(options.reduceOp)


def _terms(x: Array, options: Any) -> tuple[Array, str]:
    (scaled,), op = _scaled([x], options)
    return scaled, op


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ShardingError(f"a rank has one device, so this takes one tensor, not {len(tensors)}.")
    return tensors[0]


class Backend:
    """Method names and arguments are torch's. ProcessGroup adds the base class that it needs."""

    def __init__(
        self, comm: Communicator, unclaimed: dict[Work, None], modules: OwnModules
    ) -> None:
        self.comm, self._unclaimed, self._modules = comm, unclaimed, modules
        self.backend, self.takes_host_tensors = BACKEND, True

    def _prepare(self, gpu: Gpu, work: Work, copies: bool) -> None:
        """`copies` says that the results are one other rank's values, as they are."""
        is_refused = work.has_host_tensors and not self.takes_host_tensors
        if is_refused and not (internals.called_by_torch() or internals.called_with_objects()):
            raise RuntimeError(
                "No backend type associated with device type cpu: NCCL communicates only tensors "
                "that are on a GPU. Move it there, or use a group with backend='gloo'."
            )
        gpu.accelerator.blocks_host = work.has_host_tensors or not work.has_tensors
        for tensor in work.outputs if gpu.shapes_only and self.comm.world_size > 1 else ():
            tagged(storage_behind(tensor)).is_guessed |= tensor.is_floating_point() or not copies

    def _run(
        self, work: Work, opts: Any, calls: Iterable[Callable[..., Any]], copies: bool = False
    ) -> Work:
        """A call that torch will wait for at once blocks here, and so needs no snapshot."""
        if gpu := GPU.get(None):
            self._prepare(gpu, work, copies)
        if self.comm.world_size > 1:
            self._modules.require_no_shared_import()
        if opts is not None and not opts.asyncOp:
            for call in calls:
                call()
            work.wait()
            return work
        work.requests = [call(async_op=True) for call in calls]
        # torch drops some of its own requests, and that is not the user's fault.
        if internals.called_by_torch():
            self._unclaimed[work] = None
            work.on_finish = lambda: self._unclaimed.pop(work, None)
        return work

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        work = Work(tensors)
        arrays = [work.array(tensor) for tensor in tensors]
        calls = [partial(self.comm.all_reduce, *_terms(x, opts), out=x) for x in arrays]
        return self._run(work, opts, calls)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        work = Work(tensors)
        x, op = _terms(out := work.array(_only(tensors)), opts)
        return self._run(work, opts, [partial(self.comm.reduce, x, opts.rootRank, op, out=out)])

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        work = Work(tensors)
        x, root = work.array(_only(tensors)), opts.rootRank if opts else 0
        return self._run(work, opts, [partial(self.comm.broadcast, x, root, out=x)], True)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        work = Work([tensor for each in outputs for tensor in each])
        calls = [
            partial(self.comm.all_gather, work.flat(x), out=list(map(work.room, room)))
            for x, room in zip(inputs, outputs, strict=True)
        ]
        return self._run(work, opts, calls)

    def allgather_coalesced(
        self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather(list(zip(*by_rank, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        work = Work(outputs)
        calls = [
            partial(self.comm.all_gather, work.flat(x), out=self._cut(work.room(out), "output"))
            for x, out in zip(inputs, outputs, strict=True)
        ]
        return self._run(work, opts, calls)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        work = Work(outputs[0] if outputs else [])
        x, out = work.flat(_only(inputs)), list(map(work.room, work.outputs)) or None
        return self._run(work, opts, [partial(self.comm.gather, x, opts.rootRank, out=out)])

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        work = Work(outputs)
        pieces, out = [work.flat(x) for each in inputs for x in each], work.room(_only(outputs))
        return self._run(
            work, opts, [partial(self.comm.scatter, pieces, opts.rootRank, out=out)], True
        )

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        work = Work(outputs)
        return self._reduce_scatter(work, [list(map(work.flat, each)) for each in inputs], opts)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        work = Work(outputs)
        return self._reduce_scatter(work, [self._cut(work.flat(x), "input") for x in inputs], opts)

    def _reduce_scatter(self, work: Work, inputs: list[list[Array]], opts: Any) -> Work:
        calls = []
        for pieces, out in zip(inputs, work.outputs, strict=True):
            scaled, op = _scaled(pieces, opts)
            calls.append(partial(self.comm.reduce_scatter, scaled, op, out=work.room(out)))
        return self._run(work, opts, calls)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work = Work(outputs)
        pieces, out = list(map(work.flat, inputs)), list(map(work.room, outputs))
        return self._run(work, opts, [partial(self.comm.all_to_all, pieces, out=out)])

    def all_to_all_single(
        self,
        output: Tensor,
        x: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        work = Work([output])
        pieces = self._cut_by_rows(work.flat(x), x.shape, input_splits, "input")
        out = self._cut_by_rows(work.room(output), output.shape, output_splits, "output")
        return self._run(work, opts, [partial(self.comm.all_to_all, pieces, out=out)])

    def barrier(self, opts: Any = None) -> Work:
        return self._run(Work([]), opts, [self.comm.barrier])

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        work = Work(tensors)
        x = work.flat(_only(tensors))
        return self._run(work, None, [lambda async_op: self.comm.isend(x, dst, tag)], True)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        work = Work(tensors)
        out = work.room(_only(tensors))
        return self._run(work, None, [partial(self.comm.recv_from, src, tag, out=out)], True)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def shutdown(self) -> None:
        self.comm.destroy()

    def _cut(self, flat: Array, what: str) -> list[Array]:
        return self._cut_by_rows(flat, flat.shape, (), what)

    def _cut_by_rows(
        self, flat: Array, shape: Sequence[int], splits: Sequence[int], what: str
    ) -> list[Array]:
        n, rows = self.comm.world_size, shape[0] if shape else 1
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


class ProcessGroup(Backend, internals.WholeGroup, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(
        self, comm: Communicator, unclaimed: dict[Work, None], modules: OwnModules, name: str
    ) -> None:
        dist.ProcessGroup.__init__(self, comm.rank, comm.world_size)  # type: ignore[call-arg]
        Backend.__init__(self, comm, unclaimed, modules)
        self._name, self._description = name, "undefined"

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
