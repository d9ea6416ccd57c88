"""What a process can do besides the plain collectives. As a script, it does so on real gloo."""

import os
import pickle
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
import torch.testing._internal.distributed.fake_pg
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

RANKS = 3
LONG, SHORT = timedelta(seconds=20), timedelta(milliseconds=200)
MAX = dist.ReduceOp.MAX


def group_methods(rank, folder):
    group, n, results = dist.new_group(backend="gloo"), RANKS, []

    def data(*shape):
        return torch.arange(float(torch.Size(shape).numel())).view(shape) * (rank + 1) - rank

    def after(method, *arguments, **named):
        assert getattr(group, method)(*arguments, **named).wait()
        tensors = [
            each for each in (*arguments, *named.values()) if isinstance(each, torch.Tensor | list)
        ]
        results.append((method, tensors))

    after("allreduce", [data(3)])
    after("allreduce", [data(3)], MAX)
    after("allreduce", data(3), dist.ReduceOp.MIN, LONG)
    after("allreduce", tensor=data(3), op=MAX, timeout=None)
    after("allreduce_coalesced", [data(3), data(2)])
    after("broadcast", data(2), 2)
    after("broadcast", [data(2)])
    after("broadcast", root=1, tensor=data(2))
    group.reduce(x := data(2), 1, MAX).wait()
    results.append(x if rank == 1 else None)
    after("allgather", list(data(n, 2)), data(2))
    after("allgather", input_tensors=[data(2)], output_tensors=[list(data(n, 2))])
    after("gather", list(data(n, 2)) if rank == 2 else [], data(2), 2)
    after("scatter", data(2), list(data(n, 2)) if rank == 1 else [], 1)
    after("reduce_scatter", data(2), list(data(n, 2)), MAX)
    after("alltoall_base", data(n), data(n), [], [])
    after("all_to_all_single", data(n), data(n), [1] * n, [1] * n, LONG)
    after("_allgather_base", data(2 * n), data(2))
    after("_reduce_scatter_base", data(2), data(2 * n))
    after("allgather_into_tensor_coalesced", [data(n)], [data(1)])
    after("reduce_scatter_tensor_coalesced", [data(1)], [data(n)])
    after("barrier")
    after("barrier", LONG)
    if rank < 2:
        after(*[("send", [data(2)], 1), ("recv", [data(2)], 0)][rank], tag=3)
    group.monitored_barrier(LONG, wait_all_ranks=True)
    group.set_timeout(LONG)
    group.get_group_store().set(f"from {rank}", str(rank))
    results.append(group.get_group_store().get(f"from {(rank + 1) % n}"))
    results += [group.rank(), group.size(), group.name(), group._has_hooks()]
    results += [dist.get_backend(group) == "gloo", dist.get_backend() == dist.Backend.GLOO]
    results += [dist.get_backend_config(group), dist.get_process_group_ranks(group)]
    return results


def fake_group(rank, folder):
    dist.all_reduce(x := torch.tensor([rank]), group=(fake := dist.new_group(backend="fake")))
    return x.item(), str(dist.get_backend(fake))


def store_methods(rank, folder):
    store = dist.PrefixStore("job", dist.group.WORLD.get_group_store())
    results = [store.multi_get(["a", "b"])] if rank == 0 else []
    if rank == 2:
        store.append("a", "x")
        store.multi_set(["b", "c"], ["1", "2"])
    store.add("count", rank)
    dist.barrier()
    results += [sorted(store.list_keys()), store.get("count"), store.check(["a", "z"])]
    results += [store.compare_set("c", "9", "3")]
    dist.barrier()
    return results


def failure(call, *arguments, **named):
    """The nearest of torch's classes to what it raises, and the message."""
    try:
        call(*arguments, **named)
    except RuntimeError as error:
        kinds = (each for each in type(error).__mro__ if "meshsim" not in each.__module__)
        return next(kinds).__name__, str(error)
    return None, ""


def timeouts(rank, folder):
    """Rank 1 stays away from each."""
    store, results = dist.FileStore(f"{folder}/keys", RANKS), []
    groups = [dist.new_group() for _ in range(4)]
    hasty = dist.new_group()
    hasty.set_timeout(SHORT)

    def expect(words, call, *arguments, **named):
        kind, message = failure(call, *arguments, **named)
        results.append((bool(kind), words in message))

    if rank == 0:
        expect(
            "Rank 1 failed to pass monitoredBarrier in 200 ms",
            dist.monitored_barrier,
            groups[0],
            SHORT,
        )
        expect("Ranks 1, 2 failed to pass", dist.monitored_barrier, groups[1], SHORT, True)
        expect(
            "Timed out waiting 200ms for recv", dist.irecv(torch.ones(1), 1, groups[2]).wait, SHORT
        )
        expect("Timed out waiting 200ms", dist.all_reduce, torch.ones(1), group=hasty)
        expect("timeout", store.wait, ["never"], SHORT)
        store.set_timeout(SHORT)
        expect("imeout", store.get, "never")
    work = (
        dist.all_reduce(x := torch.ones(1), group=groups[3], async_op=True) if rank != 1 else None
    )
    if rank == 0:
        expect("Operation timed out", work.wait, SHORT)
    dist.barrier()
    (work or dist.all_reduce(x := torch.ones(1), group=groups[3], async_op=True)).wait()
    return results, x


def in_threads(rank, folder):
    def work():
        dist.all_reduce(x := torch.tensor([dist.get_rank() + int(os.environ["RANK"])]))
        return x, functional.all_reduce(x, "max", dist.group.WORLD) + rank

    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(work).result()
    state = {"shared": torch.ones(2), f"own {rank}": torch.full((2,), float(rank))}
    saving = dcp.async_save(state, checkpoint_id=f"{folder}/saved", process_group=dist.new_group())
    dist.all_reduce(torch.ones(1))
    saving.result()
    loaded = {f"own {(rank + 1) % RANKS}": torch.zeros(2)}
    dcp.load(loaded, checkpoint_id=f"{folder}/saved")
    if rank == RANKS - 1:
        Path(folder, "ready").touch()
    while not Path(folder, "ready").exists():
        time.sleep(0.01)
    return results, loaded


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        self.rare, self.table = torch.nn.Linear(4, 4), torch.nn.Embedding(5, 4, sparse=True)
        self.table.requires_grad_(False)

    def forward(self, x, rare=True):
        x = self.norm(self.first(x).tanh()) + self.table(x.argmax(1))
        return self.rare(x) if rare else x


def with_hook(hook, state=None):
    return lambda model: model.register_comm_hook(state() if state else None, hook)


def power_sgd():
    return powerSGD_hook.PowerSGDState(None, 1, 2, min_compression_rate=0.5)


DDP_CASES = {
    "unused": ({"find_unused_parameters": True}, None),
    "skip unused": ({"find_unused_parameters": True, "skip_all_reduce_unused_params": True}, None),
    "static": ({"static_graph": True}, None),
    "views": ({"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}, None),
    "own buffers": ({"broadcast_buffers": False, "init_sync": False}, None),
    "no_sync": ({}, None),
    "join": ({}, None),
    "zero": ({}, None),
    "sparse": ({}, None),
    "hook": ({}, with_hook(default_hooks.allreduce_hook)),
    "builtin": (
        {},
        lambda model: model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE),
    ),
    "power": ({}, with_hook(powerSGD_hook.powerSGD_hook, power_sgd)),
}


def train(rank, case):
    torch.manual_seed(rank)
    module, (options, prepare) = Branches(), DDP_CASES[case]
    module.table.requires_grad_(case == "sparse")
    model = DistributedDataParallel(module, **options)
    if prepare:
        prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if case == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with Join([model], enable=case == "join"):
        for _ in range(3 + rank * (case == "join")):
            if case == "no_sync":
                with model.no_sync():
                    model(torch.randn(3, 4)).square().mean().backward()
            rare = "unused" not in case or (rank == 1 and case == "unused")
            model(torch.randn(3, 4), rare).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return dict(module.state_dict()), model._get_ddp_logging_data()["world_size"]


def ddp_options(rank, folder):
    return {case: train(rank, case) for case in DDP_CASES}


PROGRAMS = (group_methods, fake_group, store_methods, timeouts, in_threads, ddp_options)


def on_gloo(rank, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", LONG, RANKS, rank)
    results = {program.__name__: program(rank, folder) for program in PROGRAMS}
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1)])  # it imports much, which is best done once
    torch.multiprocessing.start_processes(on_gloo, (sys.argv[1],), RANKS, start_method="fork")
