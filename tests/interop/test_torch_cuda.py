"""The virtual GPU, with real values: against the CPU, and against what a real GPU answers."""

import copy
import io
import re
import threading
from pathlib import Path

import pytest
from oracles import oracle

import meshsim as ms
from meshsim.testing import Kill

torch = oracle("torch")

import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshsim.interop.torch import spawn

H100 = ms.hardware("dgx-h100")


def on_a_gpu(program):
    return spawn(lambda rank, size: program(), 1, device="cuda")[0]


def test_it_reports_the_named_hardware():
    def program(rank, size):
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        torch.cuda.set_device(rank)
        properties, gloo = torch.cuda.get_device_properties(rank), dist.new_group(backend="gloo")
        assert (properties.name, properties.total_memory) == ("H100", H100.device_type(0).memory)
        assert torch.cuda.get_device_capability() == (9, 0)
        assert torch.accelerator.current_accelerator() == torch.device("cuda")
        assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
        assert [dist.get_backend(g) for g in (None, gloo, dist.new_group())] == [
            "nccl",
            "gloo",
            "nccl",
        ]
        with pytest.raises(RuntimeError, match="invalid device ordinal 2"):
            torch.cuda.set_device(2)
        with pytest.raises(RuntimeError, match=f"cuda:{rank} and cuda:{1 - rank}"):
            torch.ones(2).cuda() + torch.ones(2).cuda(1 - rank)
        with pytest.raises(RuntimeError, match="NCCL communicates only"):
            dist.all_reduce(torch.ones(2))
        dist.all_reduce(on_host := torch.ones(()), group=gloo)
        dist.all_gather_object(names := [None] * size, str(torch.ones(1, device="cuda").device))
        return on_host.item(), names

    two_nodes = ms.Mesh({"x": 4}, ms.hardware("dgx-h100", 2, devices_per_node=2))
    local = lambda rank, size: program(rank % 2, size)  # noqa: E731
    assert spawn(local, two_nodes, device="cuda") == [(4.0, ["cuda:0", "cuda:1"] * 2)] * 4


def gpu(*shape, dtype=torch.float32):
    return torch.ones(shape, device="cuda", dtype=dtype)


def put(x, index, value):
    x[index] = value
    return x


NAMES = {"torch": torch, "F": functional, "nn": nn, "gpu": gpu, "host": torch.ones, "put": put}
NAMES |= {"half": lambda *shape: gpu(*shape, dtype=torch.bfloat16), "ids": torch.arange(2)}
PLACES = {
    "cuda": """
        gpu(3) + torch.tensor(1.); torch.tensor(1.) * gpu(3); gpu(3)[ids]; gpu(3)[[0, 1]];
        gpu(3)[host(3) > 0]; gpu(3).copy_(host(3)); torch.where(gpu(3) > 0, 1., 0.);
        put(gpu(3), slice(2), host(2)); put(gpu(3), gpu(3) > 0, 2.); host(3).type_as(gpu(3));
        gpu(3).new_zeros(2); gpu(3).new_tensor([1]); gpu(3).new(2); torch.zeros_like(gpu(3));
        torch.as_tensor(gpu(3)); torch.cuda.FloatTensor([1]); host(3).type(torch.cuda.HalfTensor);
        F.one_hot(ids.cuda()); torch.zeros(2, device=0); host(2).to(torch.device(0));
        nn.Linear(2, 2, device='meta').to_empty(device='cuda').weight; torch.histc(ids.cuda(), 2)
    """,
    "cpu": """
        host(3).copy_(gpu(3)); gpu(3).to(host(3)); torch.zeros_like(gpu(3), device='cpu');
        gpu(3).type(torch.FloatTensor); torch.tensor([gpu(), gpu()]); F.one_hot((gpu(1), ids)[1])
    """,
    "error": """
        gpu(3) + host(3); host(3) + gpu(); host(3)[ids.cuda()]; torch.cat([gpu(2), host(2)]);
        F.linear(host(2, 4), gpu(3, 4)); F.embedding(ids, gpu(3, 4)); gpu(3).gather(0, ids);
        F.cross_entropy(gpu(2, 4), ids); gpu(3).masked_fill(host(3) > 0, 0); gpu(3).numpy();
        gpu(3).pin_memory()
    """,
}
# As in "CUDA Op-Specific Behavior" of torch.amp's manual.
AUTOCAST = {
    torch.bfloat16: """
        F.linear(gpu(2, 4), gpu(3, 4)); F.conv1d(gpu(1, 2, 4), gpu(2, 2, 3)); F.gelu(half(4));
        half(4).mean(); nn.MultiheadAttention(8, 2).cuda()(*[gpu(3, 1, 8)] * 3)[0]
    """,
    torch.float32: """
        half(2, 4).softmax(-1); half(4).sum(); half(4).exp(); half(4) ** 2; half(4).norm();
        F.layer_norm(half(2, 4), (4,)); F.mse_loss(half(4), half(4)); host(2, 2) @ host(2, 2);
        torch.addcmul(half(4), gpu(4), half(4))
    """,
    torch.float64: "gpu(2, 2).double() @ gpu(2, 2).double()",
}


def cases(table):
    return [(each.strip(), key) for key, text in table.items() for each in text.split(";")]


@pytest.mark.parametrize("shapes_only", [False, True])
@pytest.mark.filterwarnings("ignore:These lines read values")
def test_where_results_are_and_what_cannot_be_mixed(shapes_only):
    def place(expression):
        try:
            return eval(expression, NAMES).device.type
        except (RuntimeError, TypeError) as error:
            return "error" if re.search("same device|Tensor.cpu|cannot pin", str(error)) else error

    def program(rank, size):
        return [(expression, place(expression)) for expression, _ in cases(PLACES)]

    assert spawn(program, 1, device="cuda", shapes_only=shapes_only) == [cases(PLACES)]


def test_autocast_has_cudas_dtypes():
    @torch.autocast("cuda", torch.bfloat16, enabled=False)
    def outside():
        return (gpu(2, 2) @ gpu(2, 2)).dtype

    def program():
        with torch.autocast("cuda", torch.bfloat16):
            assert (torch.is_autocast_enabled("cuda"), outside()) == (True, torch.float32)
            return [(text, eval(text, NAMES).dtype) for text, _ in cases(AUTOCAST)]

    assert on_a_gpu(program) == cases(AUTOCAST)


def test_a_host_and_a_gpu_hold_separate_copies():
    def program():
        host = torch.zeros(2, requires_grad=True)
        there = host.cuda()
        assert there.cuda() is there.to("cuda:0") is there
        back = there.detach().cpu().add_(1)
        (there * 3).sum().backward()
        return there.tolist(), back.tolist(), host.grad.tolist(), host.grad.is_cuda

    assert on_a_gpu(program) == ([0, 0], [1, 1], [3, 3], False)


def test_generators_of_the_host_and_of_each_gpu_are_apart():
    def program(rank, size):
        unseeded = torch.rand(1, device="cuda").item()
        torch.manual_seed(5)
        state, drawn = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
        dist.barrier()
        assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))
        assert not torch.equal(drawn, torch.rand(3, device="cuda"))
        torch.cuda.set_rng_state(state)
        assert torch.equal(drawn, torch.rand(3, device="cuda"))
        own = torch.Generator("cuda").manual_seed(5)
        assert isinstance(own, torch.Generator)
        assert torch.equal(drawn, torch.rand(3, device=own.device, generator=own))
        return unseeded

    assert len(set(spawn(program, 3, device="cuda"))) == 3


def test_checkpoints_copies_loaders_and_threads():
    def program():
        layer, file, found = nn.Linear(2, 2).to(0), io.BytesIO(), []
        torch.save(layer.state_dict(), file)
        for location in (None, "cpu", torch.device("cuda")):
            file.seek(0)
            found.append(torch.load(file, map_location=location)["weight"])
        found.append(copy.deepcopy(layer).weight)
        thread = threading.Thread(target=lambda: found.append(found[1].to("cuda") + 0))
        thread.start()
        thread.join()
        assert all(each.tolist() == layer.weight.tolist() for each in found)
        batch = next(iter(torch.utils.data.DataLoader(torch.ones(4), 2, pin_memory=True)))
        with torch.device("cuda"):
            found.append(nn.Linear(2, 2).weight)
            with torch.device("meta"):
                found.append(nn.Linear(2, 2).weight)
        return [each.device.type for each in found], batch.is_pinned()

    places = ["cuda", "cpu", "cuda", "cuda", "cuda", "cuda", "meta"]
    assert on_a_gpu(program) == (places, True)


CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
ATTENTION = {
    "causal": lambda q, k, v, bias: functional.scaled_dot_product_attention(
        q, k, v, is_causal=True
    ),
    "shared heads": lambda q, k, v, bias: functional.scaled_dot_product_attention(
        q, k[:, :2], v[:, :2], enable_gqa=True, scale=0.3
    ),
    "mask": lambda q, k, v, bias: functional.scaled_dot_product_attention(q, k, v, bias > -1),
    "bias": lambda q, k, v, bias: functional.scaled_dot_product_attention(q, k, v, bias),
    "narrow values": lambda q, k, v, bias: functional.scaled_dot_product_attention(
        q, k, v[..., :4]
    ),
    "cudnn": lambda q, k, v, bias: sdpa_kernel(CUDNN_FIRST, set_priority=True)(
        functional.scaled_dot_product_attention
    )(q, k, v),
    "rms_norm": lambda q, k, v, bias: functional.rms_norm(q, (8,), bias[0]),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.06)])
@pytest.mark.parametrize("name", ATTENTION)
def test_fused_kernels_give_the_cpus_values_and_gradients(name, dtype, tolerance):
    seed = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=seed) for shape in [(2, 4, 8, 8)] * 3 + [(8, 8)]]

    def results(device):
        given = [x.to(device, getattr(torch, dtype)).detach().requires_grad_() for x in inputs]
        out = ATTENTION[name](*given)
        grads = torch.autograd.grad(out.sin().sum(), given, materialize_grads=True)
        return [each.detach().cpu() for each in (out, *grads)]

    found = on_a_gpu(lambda: results("cuda"))
    torch.testing.assert_close(found, results("cpu"), atol=tolerance, rtol=tolerance)


def test_attention_drops_the_same_weights_forward_and_backward():
    def program():
        q, k = torch.randn(2, 1, 2, 16, 16, device="cuda")
        v = torch.eye(16, device="cuda").expand(1, 2, 16, 16).clone().requires_grad_()
        weights = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
        weights.sum().backward()
        kept = weights != 0
        torch.testing.assert_close(weights[kept], 2 * (q @ k.mT / 4).softmax(-1)[kept])
        torch.testing.assert_close(v.grad[..., 0], weights.sum(-2))
        return kept.float().mean().item()

    assert 0.4 < on_a_gpu(program) < 0.6


def test_sync_batch_norm_equals_batch_norm_of_all_the_data():
    data = torch.randn(6, 3, 5, generator=torch.Generator().manual_seed(0))

    def results(norm, x):
        out = norm(x := x.clone().requires_grad_())
        out.sin().sum().backward()
        return out.detach().cpu(), x.grad.cpu(), norm.running_var.cpu(), norm.weight.grad.cpu()

    def program(rank, size):
        return results(nn.SyncBatchNorm(3).cuda(), data.split([2, 4])[rank].cuda())

    outs, grads, variances, weights = zip(*spawn(program, 2, device="cuda"), strict=True)
    found = torch.cat(outs), torch.cat(grads), variances[1], sum(weights)
    torch.testing.assert_close(found, results(nn.BatchNorm1d(3), data))


def test_inference_mode_uses_the_same_kernels():
    def program(rank, size, mode):
        x = torch.ones(1, 2, 8, 8, device="cuda")
        with mode(), torch.autocast("cuda", torch.bfloat16):
            functional.scaled_dot_product_attention(x @ x, x, x).softmax(-1)

    names = []
    for mode in (torch.no_grad, torch.inference_mode):
        with ms.trace() as t:
            spawn(program, ms.Mesh({"x": 1}, H100), mode, device="cuda")
        names.append([span.name for span in t.spans if span.kind == "compute"])
    assert names[0] == names[1]
    assert {"bmm", "_scaled_dot_product_flash_attention"} < set(names[0])


@pytest.mark.parametrize("shapes_only", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_every_patch_is_undone(fails, shapes_only):
    import builtins
    import gc

    def program(rank, size):
        x = torch.ones(64, device="cuda")
        with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(x)
            assert not (fails and rank)

    owners = [torch, torch.cuda, torch.cuda.memory, torch.accelerator, torch.Tensor, dist, gc]
    owners += [torch.UntypedStorage, torch.serialization, builtins, threading.Thread, torch._C]
    spawn(lambda rank, size: None, 1, shapes_only=True)  # what it imports stays
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(AssertionError) if fails else torch.enable_grad():
        spawn(program, 2, device="cuda", shapes_only=shapes_only)
    assert [dict(vars(owner)) for owner in owners] == before
    for name in ("mm", "dropout", "_fused_rms_norm"):
        assert "meshsim" not in torch._C._dispatch_dump(f"aten::{name}")
    with pytest.raises(ms.MeshsimError, match="--device cuda"):
        spawn(lambda rank, size: torch.ones(1, device="cuda"), 1)


def test_torchs_private_names_are_in_one_place():
    private = re.compile(
        r"\b(torch|dist|c10d|Tensor)(\.\w+)*\._[a-zA-Z]|import.*torch\.\S*\b_[a-z]"
    )
    root = Path(ms.__file__).parent
    users = {
        path.parent.name for path in root.rglob("*.py") if private.search(path.read_text("utf-8"))
    }
    assert users == {"internals"}


@pytest.mark.spmd(2, device="cuda")
def test_the_marker_takes_a_device(comm):
    dist.all_reduce(x := torch.tensor(comm.rank + 1).cuda())
    assert (x.is_cuda, x.item()) == (True, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "cpu", "shapes_only": True}, "not on 'cpu'"),
        ({"steps": 0}, "number of steps"),
        ({"shapes_only": True, "faults": [Kill(0)]}, "a run of all"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ms.ShardingError, match=message):
        spawn(print, 2, **options)


KERNEL = """
    import triton
    import triton.language as tl
    from flash_attn.flash_attn_interface import flash_attn_func
    from torch.utils.cpp_extension import load_inline
    try:
        import apex
    except ImportError:
        apex = None

    @triton.autotune(configs=[triton.Config({"BLOCK": 64})], key=["n"])
    @triton.jit
    def double(pointer, n, BLOCK: tl.constexpr):
        tl.store(pointer, 2 * tl.load(pointer))

    extension = load_inline("mine", "", cuda_sources="__global__ void twice() {}")
    library = torch.library.Library(f"only_gpu_{rank}", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "CUDA")
    x = torch.ones(4, device="cuda")
    print("imported", apex, triton.cdiv(5, 2))
    try:
        CALL
    finally:
        library._destroy()
"""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("double[(1,)](x, 4)", "the triton.jit kernel double cannot run"),
        ("flash_attn_func(x, x, x)", "scaled_dot_product_attention"),
        ("extension.twice(x)", "the CUDA extension mine.twice cannot run"),
        ("torch.ops.only_gpu_0.twice(x)", "only_gpu_0.twice.default cannot run"),
        ("torch.cuda.CUDAGraph()", "a CUDA graph cannot run"),
    ],
)
def test_what_needs_a_real_gpu_is_imported_and_fails_only_when_called(run, call, message):
    status, out, err = run(KERNEL.replace("CALL", call), "--ranks", "1", "--device", "cuda")
    assert (status, out) == (1, "[rank 0] imported None 3\n")
    assert message in err
    assert f"at job.py:26: {call}\n" in err
    assert "custom_op" in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("source", "notes"),
    [
        ("torch.cuda.device_count() or sys.exit()", ["looked for a GPU at job.py:4", "never comm"]),
        ("torch.accelerator.is_available() or sys.exit(3)", ["looked for a GPU"]),
        ("print(rank)", ["2 separate jobs"]),
        ("dist.init_process_group(); dist.barrier()", []),
    ],
)
def test_a_run_on_the_cpu_ends_by_naming_the_flag(run, source, notes):
    _, out, err = run(source)
    named = [line for line in (out + err).splitlines() if "--device cuda" in line]
    assert all(note in line for note, line in zip(notes, named, strict=True))
