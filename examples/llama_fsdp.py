"""Llama 3 under FSDP2 and tensor parallelism, in the manner of torchtitan. It is plain PyTorch.

    meshsim run --ranks 4 --hardware dgx-h100 --device cuda examples/llama_fsdp.py --tp 2
    meshsim run --ranks 1024 --hardware dgx-h100 --shapes-only examples/llama_fsdp.py --size 8b

It learns to continue arithmetic sequences. With no GPU, torchrun runs it on gloo.
"""

import argparse
import contextlib
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


class Size(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    context: int


SIZES = {
    "tiny": Size(64, 32, 64, 2, 4, 2, 32),
    "1b": Size(128256, 2048, 8192, 16, 32, 8, 4096),
    "8b": Size(128256, 4096, 14336, 32, 32, 8, 8192),
    "70b": Size(128256, 8192, 28672, 80, 64, 8, 8192),
}


class Norm(nn.Module):
    """RMS norm, in float32 and unfused, as Llama's reference code has it."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(x) * self.weight


def rotated(x, turns):
    """Each pair of features is a complex number, which is turned by its position's angle."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


class Attention(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.head, self.sharing = size.width // size.heads, size.heads // size.kv_heads
        self.q, self.out = (nn.Linear(size.width, size.width, bias=False) for _ in "qo")
        self.k, self.v = (
            nn.Linear(size.width, size.kv_heads * self.head, bias=False) for _ in "kv"
        )

    def forward(self, x, turns):
        q, k, v = (each(x).unflatten(-1, (-1, self.head)) for each in (self.q, self.k, self.v))
        q, k = rotated(q, turns), rotated(k, turns)
        k, v = (each.repeat_interleave(self.sharing, dim=2) for each in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gate, self.up = (nn.Linear(size.width, size.hidden, bias=False) for _ in "gu")
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def selective_checkpoints():
    """Keep attention's result and that of every other matmul, and compute the rest again."""
    matmuls = {False: 0, True: 0}

    def keeps(context, op, *args, **kwargs):
        if op == torch.ops.aten.mm.default:
            matmuls[context.is_recompute] += 1
            return matmuls[context.is_recompute] % 2 == 1
        return "scaled_dot_product" in op.name() or "reduce_scatter" in op.name()

    return create_selective_checkpoint_contexts(keeps)


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.attention_norm, self.attention = Norm(size.width), Attention(size)
        self.mlp_norm, self.mlp = Norm(size.width), Mlp(size)

    def compute(self, x, turns):
        x = x + self.attention(self.attention_norm(x), turns)
        return x + self.mlp(self.mlp_norm(x))

    def forward(self, x, turns):
        return checkpoint(
            self.compute, x, turns, use_reentrant=False, context_fn=selective_checkpoints
        )


class Llama(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm, self.head = Norm(size.width), nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, ids, turns):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, turns)
        return self.head(self.norm(x))


def split_layers(model, mesh):
    """Tensor parallelism, with the sequence sharded between layers and the logits left sharded."""
    whole, by_position = Replicate(), Shard(1)
    columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
    ends = {
        "tokens": rows(input_layouts=whole, output_layouts=by_position),
        "norm": parallel.SequenceParallel(),
        "head": columns(
            input_layouts=by_position, output_layouts=Shard(-1), use_local_output=False
        ),
    }
    parallel.parallelize_module(model, mesh, ends)
    for block in model.blocks:
        plan = {name: parallel.SequenceParallel() for name in ("attention_norm", "mlp_norm")}
        for name, rest in (("attention", [None]), ("mlp", [])):
            plan[name] = parallel.PrepareModuleInput(
                input_layouts=(by_position, *rest), desired_input_layouts=(whole, *rest)
            )
        plan |= {f"attention.{name}": columns() for name in "qkv"}
        plan |= {name: columns() for name in ("mlp.gate", "mlp.up")}
        plan |= {name: rows(output_layouts=by_position) for name in ("attention.out", "mlp.down")}
        parallel.parallelize_module(block, mesh, plan)


def sharded_model(size, mesh, dtype, compiles=False):
    with torch.device("meta"):
        model = Llama(size)
    if mesh["tp"].size() > 1:
        split_layers(model, mesh["tp"])
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for block in model.blocks:
        if compiles:
            block.compile()
        is_needed_at_once = block is model.blocks[-1]
        fully_shard(
            block, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=not is_needed_at_once
        )
    return fully_shard(model, mesh=mesh["dp"], mp_policy=policy)


def rotations(size, device):
    head = size.width // size.heads
    speeds = 500_000 ** -(torch.arange(0, head, 2, device=device) / head)
    angles = torch.outer(torch.arange(size.context, device=device), speeds)
    return torch.polar(torch.ones_like(angles), angles)[:, None]


def mean_loss(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--batch", type=int, default=2, help="sequences for each replica")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    size, device = SIZES[args.size], "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    replicas = dist.get_world_size() // args.tp
    mesh = init_device_mesh(device, (replicas, args.tp), mesh_dim_names=("dp", "tp"))

    model = sharded_model(size, mesh, getattr(torch, args.dtype), args.compile)
    model.to_empty(device=device)
    torch.manual_seed(dist.get_rank())
    for weight in model.parameters():
        shard = weight.detach().to_local()
        shard.fill_(1) if weight.ndim == 1 else shard.normal_(std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    turns = rotations(size, device)
    loss_of = torch.compile(mean_loss) if args.compile else mean_loss

    data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    for iteration in range(args.iterations):
        first = torch.randint(size.vocabulary, (args.batch, 1), generator=data)
        ids = ((first + torch.arange(size.context + 1)) % size.vocabulary).to(device)
        optimizer.zero_grad()
        with parallel.loss_parallel() if args.tp > 1 else contextlib.nullcontext():
            loss = loss_of(model(ids[:, :-1], turns), ids[:, 1:])
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        total = whole(loss.detach()).clone()
        dist.all_reduce(total, group=mesh["dp"].get_group())
        mean = total.item() / replicas
        if dist.get_rank() == 0:
            print(f"step {iteration} loss {mean:.6f}")
    if device == "cuda" and dist.get_rank() == 0:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"at most {allocated / 2**30:.2f} GiB allocated, {reserved / 2**30:.2f} GiB reserved")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
