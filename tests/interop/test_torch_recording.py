"""What a virtual GPU records, against closed forms, and that shapes alone record the same."""

import pytest
from oracles import oracle
from pytest import approx  # noqa: PT013

import meshsim as ms
from meshsim.compute import Attention, Matmul, MemoryBound, estimate

torch = oracle("torch")

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from meshsim.interop.torch import spawn
from meshsim.interop.torch.cuda.gpus import HOST_TIME

pytestmark = pytest.mark.filterwarnings("ignore:These lines read values")

H100 = ms.hardware("dgx-h100")
N = 8192
MIB = 2**20


def traced(program, ranks=1, shapes_only=True, **options):
    mesh = ms.Mesh({"x": ranks}, ms.hardware("dgx-h100", -(-ranks // 8)))
    with ms.trace() as t:
        results = spawn(program, mesh, device="cuda", shapes_only=shapes_only, **options)
    return t, results


def big(*shape, dtype=torch.bfloat16):
    return torch.empty(shape or (N, N), device="cuda", dtype=dtype)


def kernels(t):
    program = t.workload._program
    actions = [program.actions[number] for number in program.blocks[-1].action]
    return [kernel for action in actions for kernel in getattr(action, "kernels", ())]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: functional.linear(big(4, 512, 256), big(128, 256)), Matmul(2048, 128, 256)),
        (lambda: big(6, 64, 32) @ big(6, 32, 16), Matmul(64, 16, 32, batch=6)),
        (lambda: functional.conv2d(big(2, 8, 10, 10), big(4, 8, 3, 3)), Matmul(128, 4, 72)),
        (lambda: big() + big(), MemoryBound(6 * N * N)),
        (lambda: big().add_(1), MemoryBound(4 * N * N)),
        (lambda: big().copy_(big()), MemoryBound(4 * N * N)),
        (lambda: torch.zeros_like(big()).T.unsqueeze(0), MemoryBound(2 * N * N)),
        (lambda: big().sum(1), MemoryBound(2 * N * N + 2 * N)),
        (
            lambda: functional.embedding(big(N, 256, dtype=torch.long), big(N * N, 4)),
            MemoryBound(3 * 2048 * N),
        ),
    ],
)
def test_an_operator_is_its_kernel(call, expected):
    t, _ = traced(lambda rank, size: call())
    assert kernels(t) == [expected]
    assert t.time == approx(HOST_TIME + estimate(expected, H100).time)


@pytest.mark.parametrize("backend", [None, SDPBackend.CUDNN_ATTENTION])
def test_attention_is_fused_and_keeps_no_scores(backend):
    def program(rank, size):
        q, kv = big(2, 32, N, 128).requires_grad_(), big(2, 8, N, 128)
        with sdpa_kernel(backend) if backend else torch.enable_grad():
            out = functional.scaled_dot_product_attention(
                q, kv, kv, is_causal=True, enable_gqa=True
            )
        out.backward(big(2, 32, N, 128))

    t, _ = traced(program)
    shape = 2, 32, N, 128, 8
    assert kernels(t)[:2] == [
        Attention(*shape, causal=True, backward=b, portable=not backend) for b in (False, True)
    ]
    assert t.peak_memory < 5 * 2 * 32 * N * 128 * 2


@pytest.mark.parametrize(
    ("waits", "in_a_row"), [(None, 1), ("event", 2), ("stream", 2), ("host", 2)]
)
def test_streams_run_side_by_side_unless_they_wait(waits, in_a_row):
    def program(rank, size):
        x, side = big(), torch.cuda.Stream()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        x @ x
        if waits == "event":
            side.wait_event(torch.cuda.current_stream().record_event())
        elif waits == "stream":
            side.wait_stream(torch.cuda.current_stream())
        elif waits == "host":
            torch.cuda.synchronize()
        with torch.cuda.stream(side):
            x @ x
            end.record()
        return start.elapsed_time(end) / 1e3

    t, (elapsed,) = traced(program)
    burst, sustained = (estimate(Matmul(N, N, N), H100, sustained=s).time for s in (False, True))
    assert t.time == approx(in_a_row * burst, abs=2.01 * HOST_TIME)
    assert elapsed == approx(in_a_row * sustained, abs=2.01 * HOST_TIME)


@pytest.mark.parametrize("shapes_only", [False, True])
def test_memory_is_what_the_allocator_would_say(shapes_only):
    def program(rank, size):
        a, tiny = big(MIB, dtype=torch.float32), big(1)
        b = a + 1
        del a
        seen = [torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()]
        b.view(2, -1).untyped_storage().resize_(0)
        torch.cuda.reset_peak_memory_stats()
        seen += [torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()]
        del tiny
        torch.cuda.empty_cache()
        return [*seen, torch.cuda.memory_reserved()]

    t, (seen,) = traced(program, shapes_only=shapes_only)
    assert seen == [4 * MIB + 512, 8 * MIB + 512, 512, 22 * MIB, 0]
    assert t.peak_memory == 8 * MIB + 512


def layers(width, count=4):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def train(model, inputs, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def ddp(rank, size, width=32):
    model = nn.parallel.DistributedDataParallel(layers(width).cuda())
    return train(model, torch.ones(width, width, device="cuda"))


def fsdp(rank, size, width=34):  # which 4 ranks cannot share equally
    model = layers(width).cuda()
    for module in (*model, model):
        fully_shard(module)
    return train(model, torch.ones(width, width, device="cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("program", [ddp, fsdp])
def test_buckets_and_prefetches_hide_behind_compute(program):
    t, _ = traced(lambda rank, size: program(rank, size, N), 8)
    last_step = [e for e in t.events if e.start > t.time - t.steady_step.time]
    moving = sum(event.time for event in last_step)
    assert 0 < t.steady_step.exposed_communication < 0.45 * moving
    assert t.steady_step.steps == 3


def pipeline(rank, size):
    mesh = dist.init_device_mesh("cuda", (2, size // 2), mesh_dim_names=("pp", "dp"))
    model, position = layers(32, 2).cuda(), mesh["pp"].get_local_rank()
    stage = PipelineStage(model, position, 2, torch.device("cuda"), group=mesh["pp"].get_group())
    schedule, x = Schedule1F1B(stage, 4, functional.mse_loss), torch.ones(8, 32, device="cuda")
    schedule.step(target=x) if position else schedule.step(x)
    for weight in model.parameters():
        dist.all_reduce(weight.grad, group=mesh["dp"].get_group())


def own_groups(rank, size):
    groups = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
    x = torch.ones(64, 64, device="cuda")
    for _ in range(1 + (rank % 2 == 0) + (rank == 0)):
        x = x @ x
    dist.broadcast(
        sizes := torch.tensor([3 if rank % 2 else 40]).cuda(), rank // 2 * 2, groups[rank // 2]
    )
    dist.all_gather_single(big(2 * sizes.item()), big(sizes.item()), groups[rank // 2])
    dist.all_to_all_single(big(size, 32), big(size, 32))
    dist.barrier()


def ring(rank, size):
    ends = (dist.isend, rank + 1), (dist.irecv, rank - 1)
    for request in dist.batch_isend_irecv([dist.P2POp(op, big(64), r % size) for op, r in ends]):
        request.wait()


def upper_half(rank, size):
    dist.all_reduce(big(64) + 1 if rank >= size // 2 else big(64))


@pytest.mark.parametrize(
    ("program", "ranks", "most_run"),
    [
        (own_groups, 32, 9),
        (ring, 4, 4),
        (upper_half, 8, 8),
        pytest.param(ddp, 4, 2, marks=pytest.mark.slow),
        pytest.param(fsdp, 4, 4, marks=pytest.mark.slow),
        pytest.param(pipeline, 8, 4, marks=pytest.mark.slow),
    ],
)
def test_shapes_alone_give_the_same_workload(tmp_path, program, ranks, most_run):
    def counted(rank, size):
        ran.append(rank)
        program(rank, size)

    for name, shapes_only in (("values", False), ("shapes", True)):
        ran = []
        traced(counted, ranks, shapes_only)[0].workload.save(tmp_path / name)
    assert (tmp_path / "shapes").read_text() == (tmp_path / "values").read_text()
    assert len(ran) <= most_run


def test_any_size_on_many_ranks():
    def program(rank, size):
        weights = nn.Linear(2**17, 2**17).cuda().weight.detach()  # 64 GiB, made on the host
        dist.all_reduce(weights)
        return rank

    t, results = traced(program, 512)
    assert set(results) == {0, 511}
    assert t.bytes_moved == 2 * 511 * 2**36
    assert t.peak_memory_by_rank[300] == 2**36 + 2**19


def test_ranks_that_differ_and_are_too_many_to_run_get_a_warning():
    with pytest.warns(UserWarning, match="guessed to be alike were not"):
        t, _ = traced(upper_half, 128)
    assert t.bytes_moved == 2 * 127 * 128


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda rank, size: dist.all_reduce(big(64 + rank)), "disagree on the shape"),
        (lambda rank, size: rank or dist.all_reduce(big(64)), "rank 0 goes on with all_reduce"),
    ],
)
def test_ranks_that_ran_must_agree(program, message):
    with pytest.raises(ms.MismatchError, match=message):
        traced(program, 4)


def test_placeholders_and_operators_with_no_model_are_listed(run, tmp_path):
    source = """\
        x = torch.randn(4096, 4096, device="cuda")
        known = torch.arange(5, device="cuda").sum().item()
        loss = torch.fft.fft(x).abs().mean()
        print(known, f"{loss:.2f}", bool(loss.isfinite()), bool(x.isnan().any()), x[x > 0].shape)
        print(x.topk(2).indices.flatten().bincount().tolist()[:2], x[0].cpu().numpy().shape)
        torch.save({"x": x}, "precious.pt")
    """
    (tmp_path / "precious.pt").write_text("trained")
    status, out, _ = run(source, "--ranks", "1", "--hardware", "dgx-h100", "--shapes-only")
    assert not status
    assert "10 1.00 True False torch.Size([16777216])\n[rank 0] [2, 2] (4096,)\n" in out
    listed = out.partition("got a placeholder:\n")[2].splitlines()
    assert [line.split(":")[1] for line in listed if "job.py" in line] == ["7", "8", "9"]
    assert (tmp_path / "precious.pt").read_text() == "trained"
    row = next(line.split() for line in out.splitlines() if "_fft_r2c" in line)
    assert row[1] == "1"
    assert 5 < float(row[2].rstrip("%")) < 50


@pytest.mark.parametrize("options", [["--device", "cuda"], ["--shapes-only"], []])
def test_steps_are_found_and_can_be_limited(run, options):
    source = """
        dist.init_process_group()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        weights = [torch.ones(64, device=device, requires_grad=True) for _ in range(2)]
        optimizers = [torch.optim.SGD([each]) for each in weights]
        while True:
            try:
                sum(weights).sum().backward()
                dist.all_reduce(weights[0].grad)
                for optimizer in optimizers:
                    print("stepping")
                    optimizer.step()
            except Exception:
                pass
    """
    status, out, _ = run(source, "--ranks", "2", "--hardware", "dgx-h100", "--steps", "3", *options)
    assert (status, out.count("[rank 1] stepping")) == (0, 6)
    assert ("A steady step, of 3 steps," in out) == ("It fits in" in out) == bool(options)


def test_the_steady_step_leaves_out_the_first_and_says_if_it_does_not_fit():
    def program(rank, size):
        x, optimizer = big(), torch.optim.SGD([torch.ones(1, requires_grad=True)])
        big(2**36)
        for products in (9, 2, 2, 5):
            for _ in range(products):
                x @ x
            dist.all_reduce(x)
            optimizer.step()

    t, _ = traced(program, 8)
    reducing = ms.estimate("all_reduce", 2 * N * N, H100).time
    assert t.steady_step == approx(
        (2 * estimate(Matmul(N, N, N), H100).time + reducing, reducing, 4)
    )
    assert "It does not fit: rank 0 needs 128.1 GiB" in str(t)


@pytest.mark.slow
def test_compiled_chains_are_priced_as_one_kernel():
    def chain(x, y):
        return ((x * y).sin() + x).relu()

    compiled, size = torch.compile(chain), 2 * N * N
    t, _ = traced(lambda rank, _: compiled(big(), big()) + 1)
    assert kernels(t) == [MemoryBound(3 * size), MemoryBound(2 * size)]
    t, _ = traced(lambda rank, _: torch.compile(lambda x: chain(x, x) @ x * 2 + 1)(big()))
    assert kernels(t) == [MemoryBound(2 * size), Matmul(N, N, N), MemoryBound(2 * size)]

    def both_ways(function):
        return len(
            kernels(traced(lambda *_: function(x := big().requires_grad_(), x).backward(big()))[0])
        )

    assert both_ways(compiled) <= 3 < 8 < both_ways(chain)
    again = torch.compile(lambda x, y: checkpoint(chain, x, y, use_reentrant=False))
    assert both_ways(again) <= 3
    x = torch.linspace(-2, 2, 32)
    (values,) = traced(lambda *_: compiled(x.cuda(), x.cuda()).tolist(), shapes_only=False)[1]
    assert values == chain(x, x).tolist()
