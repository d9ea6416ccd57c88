"""A GPT from megatron-core: `megatron_core_gpt.py TP PP`. Any split trains the same model."""

import os
import sys
import zlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY, SEQ, LAYERS, BATCH, MICROBATCHES = 64, 16, 2, 2, 2
tp, pp = map(int, sys.argv[1:3])

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(tp, pp)
model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=LAYERS,
    hidden_size=32,
    num_attention_heads=4,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    tensor_model_parallel_size=tp,
    pipeline_model_parallel_size=pp,
    pipeline_dtype=torch.float32,
    finalize_model_grads_func=finalize_model_grads,
)
is_first, is_last = (
    parallel_state.is_pipeline_first_stage(),
    parallel_state.is_pipeline_last_stage(),
)
model = GPTModel(
    config, get_gpt_layer_local_spec(), VOCABULARY, SEQ, pre_process=is_first, post_process=is_last
).cuda()

# Each matrix is drawn whole, from a seed of its own, and then cut.
for name, weight in model.named_parameters():
    if weight.ndim == 2:
        first_layer = parallel_state.get_pipeline_model_parallel_rank() * LAYERS // pp
        parts = [
            str(int(part) + first_layer) if part.isdigit() else part for part in name.split(".")
        ]
        seed = torch.Generator().manual_seed(zlib.crc32(".".join(parts).encode()))
        cuts, shape = tp if getattr(weight, "tensor_model_parallel", False) else 1, [*weight.shape]
        shape[dim := max(getattr(weight, "partition_dim", 0), 0)] *= cuts
        pieces = (0.05 * torch.randn(shape, generator=seed)).chunk(cuts, dim)
        weight.data.copy_(pieces[parallel_state.get_tensor_model_parallel_rank() % cuts])

model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
optimizer = get_megatron_optimizer(OptimizerConfig(optimizer="adam", lr=3e-3), [model])


def batches():
    seed = torch.Generator().manual_seed(1)
    while True:
        first = torch.randint(VOCABULARY, (BATCH, 1), generator=seed)
        yield ((first + torch.arange(SEQ + 1)) % VOCABULARY).cuda()


def forward(data, model):
    ids, positions = next(data), torch.arange(SEQ, device="cuda").expand(BATCH, -1)
    future = torch.ones(1, 1, SEQ, SEQ, dtype=torch.bool, device="cuda").triu(1)
    out = model(ids[:, :-1], positions, future, labels=ids[:, 1:])
    return out, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})


data = batches()
for step in range(3):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    reports = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=data,
        model=model,
        num_microbatches=MICROBATCHES,
        seq_length=SEQ,
        micro_batch_size=BATCH,
    )
    optimizer.step()
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"step {step} loss {sum(each['loss'].item() for each in reports) / len(reports):.6f}")
