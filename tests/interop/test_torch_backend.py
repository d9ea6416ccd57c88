"""The torch.distributed backend, its conversions, and the Fabric collective."""

import itertools
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
from fresh_processes import output_of
from oracles import oracle

import meshsim as ms
from meshsim import Mesh, P, ShardingError

torch = oracle("torch")

import gloo_program
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from meshsim.interop import torch as bridge
from meshsim.interop.torch import spawn
from meshsim.interop.torch.internals.distributed import StridedShard
from meshsim.interop.torch.tensors import array_of


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_every_collective_gives_gloos_values(tmp_path):
    output_of(tmp_path, gloo_program.__file__, tmp_path)
    expected = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(3)]
    for seed in (None, 1):
        actual = spawn(gloo_program.every_collective, 3, seed=seed)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int16", "bool"])
def test_tensors_are_shared_not_copied(dtype):
    tensor = torch.zeros(3, 4, dtype=getattr(torch, dtype))
    array = array_of(tensor.T[1:, ::2])
    array[0, 1] = 1
    assert (array.dtype, tensor.float().nonzero().tolist()) == (dtype, [[2, 1]])
    tensor.untyped_storage().resize_(0)  # as FSDP does


@pytest.mark.spmd(2, torch=True)
@pytest.mark.parametrize("async_op", [False, True])
def test_strided_tensors(comm, async_op):
    def run(call, *arguments):
        work = call(*arguments, async_op=async_op)
        return work and work.wait()

    matrix, out = torch.arange(4).view(2, 2) + 10 * dist.get_rank(), torch.zeros(2, 4, dtype=int)
    run(dist.broadcast, matrix[:, 0], 0)
    assert matrix.tolist() == [[[0, 1], [2, 3]], [[0, 11], [2, 13]]][comm.rank]
    run(dist.all_gather_single, out.T, matrix.T)
    assert out.T.tolist() == [[0, 2], [1, 3], [0, 2], [11, 13]]


@pytest.mark.spmd(4, torch=True)
def test_what_gloo_gets_wrong_or_lacks(comm):
    peak, scaled = torch.tensor(torch.nan if comm.rank == 1 else 0.0), torch.ones(2)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    dist.all_reduce(scaled, dist.ReduceOp.PREMUL_SUM(0.5))
    pieces = [torch.zeros(rank) for rank in range(4)]
    dist.all_gather(pieces, torch.ones(comm.rank))
    assert (peak.isnan(), scaled.tolist(), torch.cat(pieces).sum()) == (True, [2, 2], 6)


@pytest.mark.spmd(2, torch=True)
def test_polling_and_the_store_give_way(comm):
    store, x = dist.distributed_c10d._get_default_store(), torch.tensor([comm.rank + 1])
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        pass
    if comm.rank:
        store.set("key", "value")
    assert (x.item(), store.get("key")) == (3, b"value")
    store.add("count", 1)
    while store.add("count", 0) < 2:
        pass
    functional.all_reduce(x, "sum", dist.group.WORLD)  # torch allows a result to go unused


def changes_in_flight(rank, size, change):
    work = dist.all_reduce(x := torch.zeros(2), async_op=True)
    change(x)
    work.wait()


def uses_a_destroyed_group(rank, size):
    dist.destroy_process_group(group := dist.new_group())
    dist.barrier(group)


def uneven_rows(rank, size):
    dist.all_to_all_single(torch.zeros(4), torch.zeros(2), [2, 2], [1, 1])


@pytest.mark.parametrize(
    ("error", "program", "message"),
    [
        (ms.DeadlockError, lambda r, n: r and dist.barrier(), r"\.py:\d+: .*dist.barrier"),
        (ms.DeadlockError, lambda r, n: dist.send(torch.ones(1), 1 - r), "0 -> 1 -> 0"),
        (ms.DeadlockError, lambda r, n: dist.TCPStore("host", 1).get("k"), r"store.wait\('k'\)"),
        (
            ms.MismatchError,
            lambda r, n: dist.all_reduce(torch.ones(1), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[r]),
            "reduction.*\n.*\n.*test_torch_backend.py",
        ),
        (ms.MismatchError, lambda r, n: dist.barrier(async_op=True), "never waited"),
        (ms.MismatchError, lambda r, n: changes_in_flight(r, n, torch.Tensor.exp_), "in flight"),
        (
            ms.MismatchError,
            lambda r, n: changes_in_flight(r, n, lambda x: x.untyped_storage().resize_(0)),
            "resizing",
        ),
        (ms.MismatchError, uses_a_destroyed_group, "destroyed"),
        (ms.MismatchError, uneven_rows, r"\(1 element\) to rank 0, which expects.*\(2 elements"),
        (ShardingError, lambda r, n: dist.all_to_all_single(*torch.ones(2, 5)), "5 % 2 = 1"),
        (ShardingError, lambda r, n: dist.broadcast(torch.ones(1).to_sparse(), 0), "to_dense"),
        (ShardingError, lambda r, n: dist.all_reduce(torch.ones(1, device="meta")), "no data"),
        (ShardingError, lambda r, n: dist.init_process_group(world_size=8), "here it is 2"),
        (ms.MeshsimError, lambda r, n: torch.ones(1).cuda(), "asks for CUDA"),
        (ms.MeshsimError, lambda r, n: init_device_mesh("cuda", (2,)), "asks for CUDA"),
        (ms.MeshsimError, lambda r, n: spawn(print, 2), "cannot overlap"),
    ],
)
def test_errors(error, program, message):
    with pytest.raises(error, match=message):
        spawn(program, 2)


def process_state():
    owners = (dist, dist.distributed_c10d, dist.Backend, DeviceMesh, torch.cuda, sys)
    names = [{k: id(v) for k, v in vars(owner).items() if k[:2] != "__"} for owner in owners]
    child = subprocess.check_output("echo $RANK$MINE", shell=True)
    generators = (
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        torch.get_rng_state().tolist(),
    )
    return (
        names,
        DeviceMesh.__init__,
        dict(os.environ),
        child,
        generators,
        torch.get_default_dtype(),
    )


def test_ranks_have_their_own_globals_and_the_callers_are_restored():
    def draw():
        return torch.rand(1).item(), np.random.randn(), random.random()

    def program(rank, size, fail):
        dist.init_process_group("nccl")  # as a function written for mp.spawn would
        unseeded, os.environ["MINE"] = draw(), str(rank)
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1)
        torch.set_default_dtype((torch.float32, torch.float64)[rank % 2])
        first = draw()
        dist.barrier()
        assert not fail
        return unseeded, (first, draw()), os.getenv("MINE"), os.environ["LOCAL_RANK"]

    mesh = Mesh({"x": 3}, ms.hardware("dgx-h100", nodes=2), ranks=[6, 7, 8])
    spawn(program, mesh, False)
    before = process_state()
    unseeded, seeded, mine, local = zip(*spawn(program, mesh, False), strict=True)
    with pytest.raises(AssertionError):
        spawn(program, mesh, True)
    assert process_state() == before
    assert len({x for each in unseeded for x in each}) == 9
    assert seeded[0] == seeded[2] != seeded[1]
    assert (mine, local) == (("0", "1", "2"), ("0", "1", "0"))


def test_a_torch_without_the_private_names(monkeypatch):
    monkeypatch.delattr(dist.distributed_c10d, "_world")
    with pytest.raises(ms.MeshsimError, match=r"c10d\._world.*2\.13 or 2\.14"):
        spawn(print, 2)


def test_an_untested_torch_gets_a_warning(monkeypatch, recwarn):
    spawn(lambda rank, size: None, 2)
    assert not [each for each in recwarn if "untested" in str(each.message)]
    monkeypatch.setattr(torch, "__version__", "2.130.1+cpu")
    with pytest.warns(UserWarning, match=r"torch 2\.130\.1\+cpu is untested.*2\.13 and 2\.14"):
        assert spawn(lambda rank, size: rank, 2) == [0, 1]


def test_the_core_does_not_import_torch():
    code = (
        "import sys, meshsim as ms; ms.spmd(print, 1); ms.interop; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nested_uneven_shards_gather_rightly_run_after_run():
    def program(rank, size):
        x = distribute_tensor(torch.arange(5), init_device_mesh("cpu", (2, 2)), [Shard(0)] * 2)
        return x.to_local().tolist(), x.full_tensor().tolist()

    for seed in (None, None, 1, 2):
        assert spawn(program, 4, seed=seed) == [
            (x, [0, 1, 2, 3, 4]) for x in ([0, 1], [2], [3], [4])
        ]


def test_moving_a_shard_between_dimensions_is_an_all_to_all():
    def program(rank, size):
        mesh, x = init_device_mesh("cpu", (size,)), torch.arange(35.0).view(5, 7)
        moved = distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None).redistribute(
            mesh, [Shard(1)]
        )
        assert torch.equal(moved.to_local(), x.chunk(size, 1)[rank])

    with ms.trace() as t:
        spawn(program, 3)
    assert [event.collective for event in t.events] == ["all_to_all"]


class TestConversions:
    @pytest.mark.parametrize(
        ("shape", "size", "ranks"),
        [
            ({"x": 2, "y": 3}, 7, None),
            ({"x": 2, "y": 2}, 5, [3, 2, 1, 0]),
            ({"x": 4}, 4, [3, 2, 1, 0]),
            ({"x": 2, "y": 2, "z": 2}, 16, None),
        ],
    )
    def test_placements_put_the_same_blocks_on_the_same_ranks(self, shape, size, ranks):
        mesh, x = Mesh(shape, ranks=ranks), torch.arange(size * 4.0).view(size, 4)
        orders = itertools.permutations(shape)
        specs = [P(order[:i], order[i:]) for order in orders for i in (len(shape), 1)]

        def program(rank, n):
            device_mesh, blocks = bridge.to_device_mesh(mesh), []
            assert bridge.from_device_mesh(device_mesh) == mesh
            for spec in specs:
                placements = bridge.to_placements(spec, mesh)
                assert bridge.from_placements(placements, device_mesh, 2) == spec
                placed = distribute_tensor(x, device_mesh, placements, src_data_rank=None)
                assert torch.equal(placed.full_tensor(), x)
                blocks.append(placed.to_local().tolist())
            return blocks

        by_rank = spawn(program, mesh.size)
        for i, spec in enumerate(specs):
            for shard in ms.shard(x.numpy(), mesh, spec).shards:
                assert by_rank[shard.device.ordinal][i] == shard.data.tolist()

    @pytest.mark.spmd(x=2, y=2, torch=True)
    def test_partial_sums(self, comm):
        spec, mesh = P("y", unreduced={"x"}), bridge.to_device_mesh(comm.mesh)
        placements = bridge.to_placements(spec, mesh)
        x = DTensor.from_local(torch.tensor([comm.rank]), mesh, placements)
        ours = ms.from_shards(
            [[0], [1], [2], [3]], comm.mesh, bridge.from_placements(placements, mesh)
        )
        assert x.full_tensor().tolist() == np.asarray(ours).tolist() == [2, 4]

    @pytest.mark.parametrize(
        ("placements", "message"),
        [
            ([Partial("max"), Replicate()], "plain sums"),
            ([StridedShard(0, split_factor=2), Replicate()], "no block"),
            ([Shard(-1), Replicate()], "without `ndim`"),
            ([Shard(0)], "2 axes"),
        ],
    )
    def test_what_has_no_equivalent_is_refused(self, placements, message):
        mesh = Mesh({"x": 2, "y": 2})
        with pytest.raises(ShardingError, match=message):
            bridge.from_placements(placements, mesh)
        with pytest.raises(ShardingError, match="UNCONSTRAINED"):
            bridge.to_placements(P(P.UNCONSTRAINED), mesh)

    def test_devices(self):
        for name in ms.topology.machine_names():
            machine = ms.hardware(
                name,
                **{"shape": (2, 2, 2)[: 2 + (name in "tpu-v4 tpu-v5p")]} if "tpu" in name else {},
            )
            converted = bridge.to_torch_device(machine.devices[3])
            assert converted == torch.device("xla:3" if "tpu" in name else "cuda:3")
            assert bridge.from_torch_device(converted, machine) == machine.devices[3]
        assert bridge.from_torch_device(bridge.to_torch_device(ms.Device())) == ms.Device()
        for device in (ms.Device("abacus"), ms.Device("h100", 300)):
            with pytest.raises(ms.TopologyError):
                bridge.to_torch_device(device)

    def test_jax_specs(self, jax):
        marks = {"unreduced": {"u"}, "reduced": {"r"}}
        for make in (
            lambda p: p(),
            lambda p: p(("y", "x"), None, p.UNCONSTRAINED),
            lambda p: p("x", **marks),
        ):
            assert ms.interop.jax.to_jax_spec(make(P)) == make(jax.P)
            assert ms.interop.jax.from_jax_spec(make(jax.P)) == make(P)


def through(collective, rank, n):
    def data(*shape):
        return torch.arange(float(np.prod(shape))).view(shape) + rank

    last = n - 1
    results = [
        (collective.rank, collective.world_size, collective.is_available()),
        collective.broadcast(data(2), last),
        collective.all_reduce(data(2), "avg"),
        collective.reduce(data(2), last, "max"),
        collective.all_gather(list(torch.zeros(n, 2)), data(2)),
        collective.gather(data(2), list(torch.zeros(n, 2)) if rank == 0 else [], 0),
        collective.scatter(torch.zeros(2), list(data(n, 2)) if rank == last else [], last),
        collective.reduce_scatter(torch.zeros(2), list(data(n, 2)), "sum"),
        collective.all_to_all(list(torch.zeros(n, 2)), list(data(n, 2))),
        collective.send(data(2), last, 3) if rank == 0 else None,
        collective.recv(torch.zeros(2), 0, 3) if rank == last else None,
        collective.barrier(),
    ]
    collective = type(collective)().setup().create_group(ranks=[0, last][-n:])
    if rank in (0, last):
        results.append((collective.rank, collective.broadcast(data(1), last)))
    collective.teardown()
    return results


def test_the_fabric_collective_is_fabrics_own():
    fabrics = oracle("lightning_fabric.plugins.collectives")
    ours = ms.interop.lightning.MeshsimCollective
    assert len(fabrics.Collective.__abstractmethods__ & vars(ours).keys()) == 19
    alone = ms.spmd(lambda comm: through(ours(), 0, 1), 1)[0]
    torch.testing.assert_close(alone, through(fabrics.SingleDeviceCollective(), 0, 1))
    together = ms.spmd(lambda comm: through(ours(), comm.rank, 3), 3)
    expected = spawn(lambda rank, n: through(fabrics.TorchCollective(), rank, n), 3)
    torch.testing.assert_close(together, expected)
