"""Language models from transformers: dense ones, and mixtures of experts."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from idxc.bench.zoo.example import FRESH_BATCHES, Example, Maker, library
from idxc.bench.zoo.indices import zipf


class LastHiddenState(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Any:
        decoded = {"decoder_input_ids": ids} if hasattr(self.network, "decoder") else {}
        return self.network(input_ids=ids, **decoded).last_hidden_state


def language_model(family: str, full: bool, **settings: Any) -> Example:
    """Without dropout, so that results can be compared, and with attention as batched GEMMs."""
    transformers = library("transformers")
    words, width, heads, depth, batch, length = (
        (8192, 256, 4, 2, 8, 128) if full else (29, 8, 2, 1, 3, 5)
    )
    if family == "T5":
        sizes = {"d_model": width, "d_kv": width // heads, "d_ff": 4 * width}
        sizes |= {"num_layers": depth, "num_heads": heads}
    elif family == "GPT2":
        sizes = {"n_embd": width, "n_layer": depth, "n_head": heads, "n_positions": 2 * length + 8}
    else:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width}
        sizes |= {"num_hidden_layers": depth, "num_attention_heads": heads}
        sizes |= {"max_position_embeddings": 2 * length + 8}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=words, use_cache=False, bos_token_id=1, eos_token_id=2, **sizes, **settings
    )
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    network = transformers.AutoModel.from_config(config, attn_implementation="eager")

    def inputs(step: int) -> tuple[Tensor, ...]:
        shape = batch + step, length + 2 * step
        return (zipf(words, shape[0] * shape[1], 1.0).view(shape),)

    return Example(LastHiddenState(network), inputs, FRESH_BATCHES)


def mixture(family: str, full: bool, **sizes: tuple[int, int]) -> Example:
    """With transformers' default experts and attention. Each size is a pair: full, and tiny."""
    transformers = library("transformers")
    sizes |= {"vocab_size": (1000, 29), "hidden_size": (256, 8), "head_dim": (64, 4)}
    sizes |= {"num_hidden_layers": (2, 1), "num_attention_heads": (4, 2)}
    chosen = {name: pair[not full] for name, pair in sizes.items()}
    config = getattr(transformers, f"{family}Config")(
        num_key_value_heads=2, use_cache=False, **chosen
    )
    batch, length = (4, 128) if full else (3, 5)

    def inputs(step: int) -> tuple[Tensor, ...]:
        return (torch.randint(3, config.vocab_size, (batch + step, length + 2 * step)),)

    model = LastHiddenState(transformers.AutoModel.from_config(config))
    return Example(model, inputs, FRESH_BATCHES, runs_in_float64=False)


EXPERTS: dict[str, Maker] = {
    "mixtral": partial(
        mixture,
        "Mixtral",
        intermediate_size=(512, 8),
        num_local_experts=(8, 3),
        num_experts_per_tok=(2, 2),
    ),
    "qwen3_moe": partial(
        mixture,
        "Qwen3Moe",
        moe_intermediate_size=(128, 8),
        num_experts=(64, 4),
        num_experts_per_tok=(8, 2),
    ),
}
DENSE: dict[str, Maker] = {
    "bert": partial(language_model, "Bert"),
    "gpt2": partial(language_model, "GPT2"),
    "t5": partial(language_model, "T5"),
    "deberta_v2": partial(
        language_model,
        "DebertaV2",
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=8,
    ),
}
