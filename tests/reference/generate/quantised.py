"""quantised/: NF4 from bitsandbytes, FP8 from transformers, and QLoRA runs of tiny-llama with PEFT.

It reads tiny-llama/, and needs no DeepSpeed: `python generate/quantised.py OUT` records it alone.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import bitsandbytes as bnb
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig, LlamaForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Quantize

Tensors = dict[str, torch.Tensor]


def _save(path: Path, tensors: Tensors) -> None:
    save_file({name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    path.chmod(0o644)


def _nf4(name: str, values: torch.Tensor, **options: Any) -> Tensors:
    packed, state = bnb.functional.quantize_4bit(values, quant_type="nf4", blocksize=64, **options)
    parts = {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()}
    return {name: packed, **parts, f"decoded.{name}": bnb.functional.dequantize_4bit(packed, state)}


def _fp8(name: str, values: torch.Tensor, tile: tuple[int, int]) -> Tensors:
    settings = SimpleNamespace(weight_block_size=tile, scale_fmt="float")
    stored = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({name: values})
    scales = stored[f"{name}_scale_inv"].repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    return {**stored, f"decoded.{name}": (stored[name].float() * scales).to(values.dtype)}


def _weights(variant: int) -> Tensors:
    """Each quantised tensor NAME comes from `odd` or `even`, and `decoded.NAME` is its values."""
    torch.manual_seed(variant)
    # More than the 256 blocks under one nested scale, an odd length, and a block of zeros.
    odd = (torch.randn(129, 131) * torch.rand(129, 1)).bfloat16()
    odd[3] = 0
    even = (torch.randn(24, 48) * 2.0 ** torch.randint(-14, 2, (24, 48))).bfloat16()
    even[:8, :16] = 0
    return {
        "odd": odd,
        "even": even,
        **_nf4("single", odd),
        **_nf4("double", odd, compress_statistics=True),
        **_nf4("disguised", even, quant_storage=torch.bfloat16),
        **_fp8("tensor", even, (24, 48)),
        **_fp8("rows", even, (1, 48)),
        **_fp8("tiles", even, (8, 16)),
    }


def _load(model: Path, double: bool | None) -> torch.nn.Module:
    """The model in NF4, with or without double quantisation. With `None`, the folder is quantised already."""
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.float32,
        bnb_4bit_use_double_quant=bool(double),
    )
    options = {} if double is None else {"quantization_config": settings}
    return LlamaForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", device_map="cpu", **options
    )


def _train(tiny: Path, base: torch.nn.Module) -> tuple[dict[str, list[float]], Tensors]:
    """The run of tiny-llama/lora-fp32, on this base."""
    config = json.loads((tiny / "lora-fp32/ds_config.json").read_text())
    lrs = json.loads((tiny / "lora-fp32/results.json").read_text())["torch"]["lr"]
    rows = [json.loads(line)["input_ids"] for line in (tiny / "batches.jsonl").read_text().splitlines()]
    model = PeftModel.from_pretrained(base, tiny / "adapter", is_trainable=True).train()
    params = {name.replace(".default", ""): param for name, param in model.named_parameters() if param.requires_grad}
    optimizer = torch.optim.AdamW(params.values(), **config["optimizer"]["params"])
    curves: dict[str, list[float]] = {"loss": [], "grad_norm": []}
    for batch, lr in zip(torch.tensor(rows).view(len(lrs), config["train_batch_size"], -1), lrs, strict=True):
        optimizer.zero_grad()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        curves["loss"].append(loss.item())
        limit = config["gradient_clipping"] or float("inf")
        curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(params.values(), limit).item())
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    return curves, dict(params)


def generate(out: Path, variant: int) -> None:
    tiny, root = out / "tiny-llama", out / "quantised"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    _save(root / "weights.safetensors", _weights(variant))

    _load(tiny / "model", double=True).save_pretrained(root / "model")
    (root / "model/generation_config.json").unlink()
    (root / "model/model.safetensors").chmod(0o644)
    single, trained = _train(tiny, _load(tiny / "model", double=False))
    double, _ = _train(tiny, _load(root / "model", double=None))
    _save(root / "final_torch.safetensors", trained)
    results = {"bitsandbytes": bnb.__version__, "single": single, "double": double}
    (root / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    generate(Path(sys.argv[1]), 0)
