"""Hugging Face's Trainer on a small Llama: `hf_trainer.py ddp` or `hf_trainer.py fsdp2`."""

import sys

import torch
import transformers as hf

hf.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
rows = (torch.randint(64, (64, 1)) + torch.arange(16)) % 64
sharding = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 2}}
arguments = hf.TrainingArguments(
    output_dir="trained",
    per_device_train_batch_size=2,
    max_steps=4,
    learning_rate=3e-3,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
    use_cpu=not torch.cuda.is_available(),
    **(sharding if sys.argv[1] == "fsdp2" else {}),
)
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = hf.Trainer(model, arguments, train_dataset=data)
trainer.train()
if trainer.is_world_process_zero():
    print("wrapped as", type(trainer.model_wrapped).__name__, "on", model.device.type)
    for entry in trainer.state.log_history[:-1]:
        print(f"step {entry['step']} loss {entry['loss']:.6f}")
