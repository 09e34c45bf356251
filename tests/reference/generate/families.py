"""families/: a tiny random model of each other architecture, with transformers' logits and gradient norm."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .common import Json, rng_for, write_json, write_tensors

# With a head of 8 and this context, Llama 3 keeps one frequency, blends one and slows two.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
YARN_OPTIONS = {"beta_fast": 6.0, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
FAMILIES: dict[str, Json] = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 6},
    "mistral": {"model_type": "mistral", "sliding_window": 24},
    "llama3": {"model_type": "llama", "head_dim": 8, "rope_parameters": {**LLAMA3_ROPE, "rope_theta": 100.0}},
    "linear-rope": {"model_type": "llama", "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "short-window": {"model_type": "mistral", "sliding_window": 5},
    "mixed-windows": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "yarn": {"model_type": "qwen2", "head_dim": 8, "rope_parameters": YARN_ROPE},
    "tuned-yarn": {"model_type": "llama", "head_dim": 8, "rope_parameters": {**YARN_ROPE, **YARN_OPTIONS}},
    "dynamic-rope": {
        "model_type": "llama",
        "max_position_embeddings": 10,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 30.0},
    },
}
SHAPE: Json = {
    "vocab_size": 23,
    "hidden_size": 16,
    "intermediate_size": 13,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def generate(out: Path, variant: int) -> None:
    for family, settings in FAMILIES.items():
        torch.manual_seed(rng_for(family, variant).getrandbits(32))
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{**SHAPE, **settings}))
        for name, param in model.named_parameters():
            torch.nn.init.normal_(param, mean=1.0 if "norm" in name else 0.0, std=0.25)
        folder = out / "families" / family
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink()

        ids = torch.randint(SHAPE["vocab_size"], (2, 24))
        result = model(ids, labels=ids)
        result.loss.backward()
        norm = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
        write_tensors(folder / "answers.safetensors", {"input_ids": ids, "logits": result.logits})
        write_json(folder / "results.json", {"loss": result.loss.item(), "grad_norm": norm.item()})
