"""adapters/: PEFT's adapters of each kind on the models of families/, and transformers' losses under odd configs."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from .common import Json, rng_for, write_json, write_tensors

TABLES = ["embed_tokens", "lm_head"]
# qwen2 ties its head, and the others do not.
ADAPTERS: dict[str, tuple[str, Json]] = {
    "pattern": ("llama3", {"target_modules": r"^(?!.*layers\.0\.mlp).*\.(q|up)_proj", "exclude_modules": r".*1\.s.*"}),
    "layers": (
        "mistral",
        {
            "target_modules": ["v_proj", "model.layers.0.mlp.up_proj", "query_key_value"],
            "layers_to_transform": 1,
            "layers_pattern": "layers",
            "bias": "lora_only",
        },
    ),
    "excluded": ("qwen3", {"target_modules": "all-linear", "exclude_modules": ["o_proj", "1.mlp.down_proj"]}),
    "ranks": (
        "llama3",
        {
            "target_modules": ["q_proj", "k_proj", "down_proj"],
            "rank_pattern": {r"0\.self_attn\.._proj": 1, "q_proj": 3, "proj": 5},
            "alpha_pattern": {"^model.layers.1.mlp.down_proj": 11, "k_proj": 0.5},
            "use_rslora": True,
        },
    ),
    "mica": ("llama3", {"init_lora_weights": "mica"}),
    "orthogonal": ("llama3", {"init_lora_weights": "orthogonal"}),
    "saved-norms": ("qwen3", {"modules_to_save": ["norm", "q_norm", "score"]}),
    "saved-linears": ("qwen2", {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["1.self_attn"]}),
    "saved-tables": ("llama3", {"modules_to_save": TABLES}),
    "tied-embedding": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "tied-head": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "tied-apart": ("qwen2", {"modules_to_save": TABLES}),
    "tied-together": ("qwen2", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
}
# PEFT adds the base's tables to these, as it does by itself when the vocabulary has grown.
WITH_TABLES = ["orthogonal", "saved-tables"]

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
CONFIGS: list[tuple[str, Json]] = [
    ("llama3", {"original_max_position_embeddings": 64}),
    ("llama3", {"rope_parameters": LLAMA3, "max_position_embeddings": 48}),
    ("llama3", {"sliding_window": 4, "rope_interleaved": True}),
    ("linear-rope", {"rope_scaling": {"type": "linear", "factor": 2.0, "original_max_position_embeddings": 8}}),
    ("linear-rope", {"rope_scaling": {"factor": 2.0}, "partial_rotary_factor": 0.5}),
    ("mistral", {"attention_bias": True, "mlp_bias": True}),
    ("qwen2", {"attention_bias": True, "dual_chunk_attention_config": {"chunk_size": 8}}),
    ("qwen3", {"mlp_bias": True, "sliding_window": 4}),
]


def measure(model: torch.nn.Module, family: Path) -> Json:
    ids = load_file(family / "answers.safetensors")["input_ids"]
    loss = model(ids, labels=ids).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([param.grad for param in model.parameters() if param.grad is not None])
    return {"model": family.name, "loss": loss.item(), "grad_norm": norm.item()}


def record_adapter(folder: Path, family: Path, settings: Json) -> Json:
    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, **settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(family), config)
    for param in model.parameters():
        if param.requires_grad:
            param.data += 0.1 * torch.randn_like(param)
    with tempfile.TemporaryDirectory() as name:
        model.save_pretrained(name, save_embedding_layers=folder.name in WITH_TABLES)
        write_tensors(folder / "adapter_model.safetensors", load_file(Path(name, "adapter_model.safetensors")))
        saved = json.loads(Path(name, "adapter_config.json").read_text())
    sets = {key: sorted(saved[key]) for key in ["target_modules", "exclude_modules"] if isinstance(saved[key], list)}
    write_json(folder / "adapter_config.json", {**saved, **sets, "base_model_name_or_path": family.name})
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(family), folder, is_trainable=True)
    return measure(loaded, family)


def record_config(family: Path, changes: Json) -> Json:
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(family / "model.safetensors", name)
        write_json(Path(name, "config.json"), {**json.loads((family / "config.json").read_text()), **changes})
        return {"changes": changes, **measure(AutoModelForCausalLM.from_pretrained(name), family)}


def generate(out: Path, variant: int) -> None:
    """Reads what the part `families` wrote."""
    warnings.filterwarnings("ignore", category=UserWarning, module="peft")
    results = {}
    for kind, (family, settings) in ADAPTERS.items():
        torch.manual_seed(rng_for(kind, variant).getrandbits(32))
        results[kind] = record_adapter(out / "adapters" / kind, out / "families" / family, settings)
    configs = [record_config(out / "families" / family, changes) for family, changes in CONFIGS]
    write_json(out / "adapters" / "results.json", {"adapters": results, "configs": configs})
