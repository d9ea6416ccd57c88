"""A torch rank behaves as a process does: its timeouts, its threads, its groups and its stores."""

import os
import pickle
import threading
import time
from datetime import timedelta

import pytest
from fresh_processes import output_of
from oracles import oracle

import meshsim as ms

torch = oracle("torch")

import process_programs
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from meshsim.interop.torch import spawn

HOUR = timedelta(hours=1)


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected)
    else:
        assert actual == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_groups_stores_timeouts_threads_and_ddp_do_as_on_gloo(tmp_path):
    output_of(tmp_path, process_programs.__file__, tmp_path)
    real = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(3)]
    (folder := tmp_path / "ours").mkdir()
    for program in process_programs.PROGRAMS:
        ours = spawn(lambda rank, size, f: f(rank, folder), 3, program, timeout=200)
        assert_same(ours, [each[program.__name__] for each in real])


@pytest.mark.parametrize("seed", [None, 1])
def test_timeouts_raise_torchs_errors(tmp_path, seed):
    results = spawn(lambda rank, size: process_programs.timeouts(rank, tmp_path), 3, seed=seed)
    assert results[0][0] == [(True, True)] * 7
    assert [x.item() for _, x in results] == [3, 3, 3]


def test_a_monitored_barrier_fails_for_all_who_came_and_takes_no_real_time():
    def program(rank, size):
        _, message = (
            process_programs.failure(dist.monitored_barrier, None, HOUR) if rank != 1 else ("", "")
        )
        dist.barrier()
        return message[:40]

    assert spawn(program, 3, timeout=60) == [
        "[Rank 0]: Rank 1 failed to pass monitore",
        "",
        "Rank 2 successfully reached monitoredBar",
    ]


@pytest.mark.parametrize(("nap", "expires"), [(0.01, False), (0.05, True)])
def test_a_timeout_counts_sleeps_and_not_the_hosts_speed(nap, expires):
    def program(rank, size):
        if rank:
            end = time.monotonic() + 0.05
            while time.monotonic() < end:
                pass
            time.sleep(nap)
        return process_programs.failure(dist.monitored_barrier, timeout=timedelta(seconds=0.03))[0]

    assert spawn(program, 2) == ["RuntimeError" if expires else None] * 2


def test_a_timeout_that_nobody_handles_is_still_a_deadlock():
    def program(rank, size):
        dist.init_process_group("gloo", timeout=HOUR)
        return rank or dist.barrier()

    with pytest.raises(
        ms.DeadlockError, match=r"3600000ms.*\n.*rank 0 waits in barrier.*for rank 1"
    ):
        spawn(program, 2)


def test_a_receive_that_timed_out_takes_no_later_message():
    def program(rank, size):
        if not rank:
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.irecv(torch.zeros(1), 1).wait(HOUR)
        dist.barrier()
        x = torch.tensor([float(rank)])
        dist.send(x, 0) if rank else dist.recv(x, 1)
        return x.item()

    assert spawn(program, 2) == [1, 1]


@pytest.mark.spmd(2, torch=True)
def test_a_tcp_store(comm):
    client = dist.TCPStore("host", 5, 2, comm.rank == 0, HOUR * (1 + comm.rank))
    store = dist.PrefixStore("job", client)
    assert isinstance(client, dist.TCPStore)
    assert (client.host, client.port, store.timeout) == ("host", 5, HOUR * (1 + comm.rank))
    if comm.rank:
        for value in "ab":
            store.queue_push("queue", value)
    else:
        assert [store.queue_pop("queue") for _ in "ab"] == [b"a", b"b"]
        with pytest.raises(dist.QueueEmptyError):
            store.queue_pop("queue", block=False)
        with pytest.raises(dist.DistStoreError, match="wait timeout after 3600000ms, keys: /never"):
            store.get("never")
    store.set(f"rank {comm.rank}", "here")
    client.barrier("all", 2)
    assert {"rank 0", "rank 1"} <= set(store.list_keys())
    assert dist.TCPStore("host", 0).port not in (0, 5)


@pytest.mark.spmd(3, torch=True)
def test_a_group_is_split(comm):
    part = dist.group.WORLD.split_group([1] if comm.rank == 1 else [0, 2])
    part.allreduce(x := torch.tensor([comm.rank + 1])).wait()
    assert (x.item(), part.rank(), part.size()) == [(4, 0, 2), (2, 0, 1), (4, 1, 2)][comm.rank]


def test_a_fake_group_does_not_communicate():
    assert spawn(lambda r, n: process_programs.fake_group(r, None)[0], 4) == [0, 1, 2, 3]

    def program(rank, size):
        dist.init_process_group("fake", rank=5, world_size=64)
        return dist.get_rank(), dist.get_world_size()

    assert spawn(program, 1) == [(5, 64)]


@pytest.mark.spmd(2, torch=True)
def test_the_backend_passes_for_gloo_and_keeps_its_own_name(comm):
    for group in (None, dist.new_group(backend="gloo")):
        assert dist.Backend.GLOO == dist.get_backend(group) == "meshsim" != dist.Backend.NCCL


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_asynchronous_checkpoint(tmp_path, device):
    def program(rank, size):
        dist.init_process_group("cpu:gloo,cuda:nccl")
        saving = dcp.async_save({f"w{rank}": torch.ones(2, device=device)}, checkpoint_id=tmp_path)
        for _ in range(3 * (device == "cuda")):  # NCCL's calls do not meet gloo's
            dist.all_reduce(torch.ones(1, device=device))
        saving.result()
        dcp.load(state := {f"w{1 - rank}": torch.zeros(2)}, checkpoint_id=tmp_path)
        return state[f"w{1 - rank}"].tolist()

    assert spawn(program, 2, device=device, timeout=60) == [[1, 1], [1, 1]]


def test_a_rank_keeps_its_state_however_it_blocks():
    def program(rank, size):
        def look():
            seen.append((os.environ["RANK"], dist.get_rank()))

        seen = []
        (thread := threading.Thread(target=look)).start()
        done.set_result(None) if rank else done.wait()  # in C++
        look()
        thread.join()
        return seen

    done = torch.futures.Future()
    assert spawn(program, 2, timeout=60) == [[("0", 0)] * 2, [("1", 1)] * 2]


@pytest.mark.spmd(2, torch=True)
def test_delayed_and_sparse_gradients_are_averaged(comm):
    layer, table = torch.nn.Linear(1, 1), torch.nn.Embedding(3, 1, sparse=True)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(table, layer),
        delay_all_reduce_named_params=[("1.bias", layer.bias)],
        param_to_hook_all_reduce=table.weight,
    )
    (model(torch.tensor([comm.rank])).sum() * (1 + 2 * comm.rank)).backward()
    assert layer.bias.grad.item() == 2
    expected = layer.weight.detach() * torch.tensor([[0.5], [1.5], [0.0]])
    torch.testing.assert_close(table.weight.grad.to_dense(), expected)
