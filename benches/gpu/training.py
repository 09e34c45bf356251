"""The steps that train a random model of Qwen2.5-1.5B's shape: with `zero`, and with PyTorch, eager and compiled.

All three start from the same file and take the same tokens. They train every weight in bf16, with fp32 master weights,
AdamW and clipping, and no recomputation.
"""

import json
import os
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from cases import angles, rotate
from common import DEVICE, HOME, SCRATCH, SMALL, ZERO, Tensors, execute, load, read_lines, save, synchronize, within

WIDTH, INNER, BLOCKS, HEADS, KV_HEADS, CLASSES = (128, 160, 2, 2, 1, 1000) if SMALL else (1536, 8960, 28, 12, 2, 151936)
HEAD_DIM, THETA, EPS, RATE = WIDTH // HEADS, 1e6, 1e-6, 1e-5
LENGTH, SAMPLES, STEPS, WARM_UP = (32, 4, 3, 1) if SMALL else (2048, 16, 8, 2)
MODEL, DATA = SCRATCH / "model", SCRATCH / "tokens.jsonl"
# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first that is part of the GPU's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}

KV_WIDTH = KV_HEADS * HEAD_DIM
BLOCK = {
    "input_layernorm.weight": (WIDTH,),
    "self_attn.q_proj.weight": (WIDTH, WIDTH),
    "self_attn.q_proj.bias": (WIDTH,),
    "self_attn.k_proj.weight": (KV_WIDTH, WIDTH),
    "self_attn.k_proj.bias": (KV_WIDTH,),
    "self_attn.v_proj.weight": (KV_WIDTH, WIDTH),
    "self_attn.v_proj.bias": (KV_WIDTH,),
    "self_attn.o_proj.weight": (WIDTH, WIDTH),
    "post_attention_layernorm.weight": (WIDTH,),
    "mlp.gate_proj.weight": (INNER, WIDTH),
    "mlp.up_proj.weight": (INNER, WIDTH),
    "mlp.down_proj.weight": (WIDTH, INNER),
}
SHAPES = {"model.embed_tokens.weight": (CLASSES, WIDTH), "model.norm.weight": (WIDTH,)} | {
    f"model.layers.{index}.{name}": shape for index in range(BLOCKS) for name, shape in BLOCK.items()
}


def micro_batch() -> int:
    """As many samples as eager PyTorch has room for."""
    gib = 64 if SMALL else torch.cuda.mem_get_info()[1] / 2**30
    return 4 if gib > 75 else 2 if gib > 55 else 1


def prepare() -> None:
    """Writes the model and the tokens, unless an earlier step has."""
    if DATA.exists():
        return
    torch.manual_seed(0)
    MODEL.mkdir(exist_ok=True)
    draws = ((name, 0.02 * torch.randn(shape, device=DEVICE) + ("norm" in name)) for name, shape in SHAPES.items())
    save({name: draw.bfloat16().cpu() for name, draw in draws}, MODEL / "model.safetensors")
    config = {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": BLOCKS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": CLASSES,
        "max_position_embeddings": 32768,
        "rms_norm_eps": EPS,
        "rope_theta": THETA,
        "tie_word_embeddings": True,
    }
    (MODEL / "config.json").write_text(json.dumps(config))
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(HOME / "reference" / "tiny-llama" / "model" / name, MODEL)
    samples = torch.randint(CLASSES, (STEPS * SAMPLES, LENGTH)).tolist()
    DATA.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in samples))


@contextmanager
def measured(name: str, own_context: bool) -> Iterator[list[dict[str, Any]]]:
    """Records the steps that the caller adds, and the most memory that the driver reports as taken meanwhile."""
    prepare()

    def used() -> int:
        free, total = (0, 0) if SMALL else torch.cuda.mem_get_info()
        return total - free

    torch.cuda.empty_cache()
    # This process's context is part of what PyTorch takes, but not of what `zero` does.
    base = 0 if own_context else used()
    samples, done = [used()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(used())

    threading.Thread(target=watch, daemon=True).start()
    steps: list[dict[str, Any]] = []
    yield steps
    done.set()
    if len(steps) > WARM_UP:
        result = {
            "tokens_per_second": SAMPLES * LENGTH / statistics.median(step["seconds"] for step in steps[WARM_UP:]),
            "bytes": max(samples) - base,
            "losses": [step["loss"] for step in steps],
            "norms": [step["grad_norm"] for step in steps],
        }
        print(result)
        (SCRATCH / f"{name}.json").write_text(json.dumps(result))


def ours() -> bool:
    out = SCRATCH / "trained"
    with measured("zero", own_context=False) as steps:
        flags = ["--model", MODEL, "--data", DATA, "--out", out, "--no-shuffle", "--seq-len", LENGTH, "--steps", STEPS]
        flags += ["--precision", "bf16", "--lr", RATE, "--batch-size", SAMPLES, "--micro-batch", micro_batch()]
        passed = execute(ZERO, "train", "--device", "cuda", *flags)
        steps += read_lines(out / "metrics.jsonl") if (out / "metrics.jsonl").exists() else []
    shutil.rmtree(out, ignore_errors=True)
    return passed


def block(x: torch.Tensor, weights: Tensors, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weights[f"{name}_proj.weight"], weights.get(f"{name}_proj.bias"))

    normed = F.rms_norm(x, [WIDTH], weights["input_layernorm.weight"], EPS)
    q, k, v = (linear(f"self_attn.{name}", normed).unflatten(-1, (-1, HEAD_DIM)) for name in "qkv")
    q, k, v = (heads.transpose(1, 2) for heads in [rotate(q, cos, sin), rotate(k, cos, sin), v])
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + linear("self_attn.o", mixed.transpose(1, 2).flatten(2))
    normed = F.rms_norm(x, [WIDTH], weights["post_attention_layernorm.weight"], EPS)
    return x + linear("mlp.down", F.silu(linear("mlp.gate", normed)) * linear("mlp.up", normed))


def head(x: torch.Tensor, norm: torch.Tensor, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    logits = F.linear(F.rms_norm(x, [WIDTH], norm, EPS), table).float()
    return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def pytorch(name: str, wrap: Callable[[Any], Any]) -> bool:
    """`wrap` may compile a function. One compiled block serves them all, which keeps the compiler's time short."""
    with measured(name, own_context=True) as steps:
        weights = {name: weight.requires_grad_() for name, weight in load(MODEL / "model.safetensors").items()}
        blocks = [{name: weights[f"model.layers.{index}.{name}"] for name in BLOCK} for index in range(BLOCKS)]
        table, working = weights["model.embed_tokens.weight"], list(weights.values())
        masters = [weight.detach().float() for weight in working]
        for master in masters:
            master.grad = torch.empty_like(master)
        optimizer = torch.optim.AdamW(masters, RATE, weight_decay=0.0, fused=True)
        micro = micro_batch()
        run_block, run_head, tables = wrap(block), wrap(head), angles((LENGTH,), HEAD_DIM, THETA, torch.bfloat16)
        for batch in torch.tensor([line["input_ids"] for line in read_lines(DATA)], device=DEVICE).split(SAMPLES):
            synchronize()
            start, total = time.perf_counter(), torch.zeros((), device=DEVICE)
            for ids in batch.split(micro):
                x = F.embedding(ids, table)
                for parameters in blocks:
                    x = run_block(x, parameters, *tables)
                loss = run_head(x, weights["model.norm.weight"], table, ids) * len(ids) / SAMPLES
                loss.backward()
                total += loss.detach()
            with torch.no_grad():
                torch._foreach_copy_([master.grad for master in masters], [weight.grad for weight in working])
                norm = torch.nn.utils.clip_grad_norm_(masters, 1.0)
                optimizer.step()
                torch._foreach_copy_(working, masters)
            for weight in working:
                weight.grad = None
            steps.append({"loss": total.item(), "grad_norm": norm.item(), "seconds": time.perf_counter() - start})
    return True


def eager() -> bool:
    return pytorch("eager", lambda function: function)


def compiled() -> bool:
    return pytorch("compiled", torch.compile)


def comparison() -> bool:
    """Fails if a contender is missing or the runs differ. A missed target is only reported."""
    gpu = "a rehearsal, whose figures mean nothing" if SMALL else torch.cuda.get_device_name()
    listed = next((peak for name, peak in PEAKS.items() if name in gpu), 0)
    peak = 1e12 * (float(os.environ.get("BUNDLE_PEAK_TFLOPS", 0)) or listed)
    # Six operations a token for each weight of a product, and the causal half of attention's.
    flops = 6 * sum(shape[0] * shape[1] for shape in SHAPES.values() if len(shape) == 2) + 6 * BLOCKS * LENGTH * WIDTH
    files = {name: SCRATCH / f"{name}.json" for name in ["zero", "eager", "compiled"]}
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    print(f"{gpu}: steps of {SAMPLES} x {LENGTH} tokens, in micro-batches of {micro_batch()}")
    rates = {name: result["tokens_per_second"] for name, result in results.items()}
    for name, rate in rates.items():
        share = f"{rate * flops / peak:.1%} of the peak" if peak else "give --peak-tflops for the share of the peak"
        memory = results[name]["bytes"] / 2**30
        print(f"{name:10}{rate:10.0f} tokens/s{memory:7.1f} GiB{rate * flops / 1e12:8.1f} TFLOP/s, {share}")
    if "zero" in rates and peak:
        print(f"half of the peak: {'met' if rates['zero'] * flops >= peak / 2 else 'MISSED'}")
    if not {"zero", "eager"} <= results.keys():
        return False
    ratio = rates["zero"] / rates["eager"]
    print(f"1.2x eager PyTorch: {'met' if ratio >= 1.2 else 'MISSED'}, at {ratio:.2f}x")

    def both(field: str) -> list[torch.Tensor]:
        runs = (results[name][field] for name in ["zero", "eager"])
        return [torch.tensor([torch.nan if value is None else value for value in run]) for run in runs]

    # The limits of the recorded bf16 run. On random tokens, only the norms show a wrong backward pass.
    passed = within("losses against eager PyTorch's", torch.sub(*both("losses")).abs().max().item(), 5e-3)
    passed &= within("gradient norms, relative", (torch.div(*both("norms")) - 1).abs().max().item(), 1e-2)
    return passed and len(results) == len(files)
