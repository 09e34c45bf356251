"""gpt2/: a tiny random GPT-2 with a LoRA adapter, and its loss, gradient norm and greedy continuations."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import GPT2Config, GPT2LMHeadModel

from .common import rng_for, write_json, write_tensors

# As in the example, crates/zero-candle/examples/gpt2.
LORA = {"r": 8, "lora_alpha": 16, "target_modules": ["c_attn"], "fan_in_fan_out": True}
VOCABULARY = 37
NEW_TOKENS = 12


def generate(out: Path, variant: int) -> None:
    torch.manual_seed(rng_for("gpt2", variant).getrandbits(32))
    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=32, n_embd=24, n_head=3, n_layer=2, bos_token_id=0, eos_token_id=0
    )
    base = GPT2LMHeadModel(config)
    for name, param in base.named_parameters():
        torch.nn.init.normal_(param, mean=1.0 if "ln_" in name and name.endswith("weight") else 0.0, std=0.2)
    folder = out / "gpt2"
    base.save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    model = get_peft_model(base, LoraConfig(**LORA)).eval()
    trainable = [param for param in model.parameters() if param.requires_grad]
    for param in trainable:
        torch.nn.init.normal_(param, std=0.1)
    write_tensors(folder / "adapter_model.safetensors", get_peft_model_state_dict(model))
    write_json(folder / "adapter_config.json", LORA)

    rows = torch.randint(VOCABULARY, (4, 25))
    loss = model(rows, labels=rows).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([param.grad for param in trainable])

    def continuation(prompt: torch.Tensor) -> list[int]:
        mask = torch.ones_like(prompt)
        tokens = model.generate(input_ids=prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokens[0, prompt.shape[1] :].tolist()

    # The end token becomes the one that stops the four prompts at the most different times.
    prompts = [torch.randint(1, VOCABULARY, (1, length)) for length in (1, 3, 6, 9)]
    base.generation_config.eos_token_id = None
    endless = [continuation(prompt) for prompt in prompts]
    end = max(range(VOCABULARY), key=lambda token: len({(text + [token]).index(token) for text in endless}))
    base.generation_config.eos_token_id = config.eos_token_id = end
    config.save_pretrained(folder)
    results = {
        "rows": rows.tolist(),
        "loss": loss.item(),
        "grad_norm": norm.item(),
        "most_new_tokens": NEW_TOKENS,
        "prompts": [prompt[0].tolist() for prompt in prompts],
        "generated": [continuation(prompt) for prompt in prompts],
    }
    write_json(folder / "results.json", results)
