"""A mixture of experts under the transformers Trainer."""

import tempfile

import torch
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, num_local_experts=4, use_cache=False))
# The Trainer's own `torch_compile_backend` takes only the backends that come with torch.
model.compile(backend="idxc")

counting = [(start + torch.arange(16)) % 32 for start in range(64)]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, max_steps=24, learning_rate=0.01, logging_steps=4, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": ids, "labels": ids} for ids in counting]
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
