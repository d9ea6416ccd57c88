"""A GPT under DDP, written for GPUs in the manner of nanoGPT. It knows nothing of meshsim.

    meshsim run --ranks 4 --hardware dgx-h100 --device cuda examples/gpt_ddp.py
    meshsim run --ranks 8 --hardware dgx-h100 --shapes-only examples/gpt_ddp.py --size 124m

It learns to continue arithmetic sequences. With no GPU, torchrun runs it on gloo.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

SIZES = {  # vocabulary, context, width, layers, heads, sequences in a microbatch
    "tiny": (64, 16, 32, 2, 4, 4),
    "124m": (50304, 1024, 768, 12, 12, 12),
}


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.before_attention = heads, nn.LayerNorm(width)
        self.project_in, self.project_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        parts = self.project_in(self.before_attention(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocabulary, context, width, layers, heads):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids, targets):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def microbatch(vocabulary, context, sequences, device):
    first, stride = torch.randint(vocabulary, (sequences, 1)), torch.randint(1, 4, (sequences, 1))
    ids = (first + stride * torch.arange(context + 1)) % vocabulary
    if device.type == "cuda":
        ids = ids.pin_memory().to(device, non_blocking=True)
    return ids[:, :-1], ids[:, 1:]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    on_gpu, local_rank = torch.cuda.is_available(), int(os.environ["LOCAL_RANK"])
    dist.init_process_group("nccl" if on_gpu else "gloo")
    device = torch.device(f"cuda:{local_rank}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.manual_seed(1 + dist.get_rank())

    *shape, sequences = SIZES[args.size]
    model = Gpt(*shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=on_gpu)
    model = torch.compile(model) if args.compile else model
    model = nn.parallel.DistributedDataParallel(model, device_ids=[local_rank] if on_gpu else None)
    scaler = torch.amp.GradScaler(device.type, init_scale=256, enabled=args.dtype == "float16")
    dtype = getattr(torch, args.dtype)

    for iteration in range(args.iterations):
        for part in range(args.accumulate):
            model.require_backward_grad_sync = part == args.accumulate - 1
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(*microbatch(*shape[:2], sequences, device))
            scaler.scale(loss / args.accumulate).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {iteration} loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
