"""The steps that repeat recorded runs. Their limits are those of tests/reference/README.md."""

import json

import torch
from common import CONV_PIPELINE, HOME, PROBE, SCRATCH, ZERO, Tensors, execute, load, read_lines, within

TINY, CONV = HOME / "reference" / "tiny-llama", HOME / "reference" / "conv-pipe"
# Of the loss, of the gradient norm (relative), and of the update.
LIMITS = {"full-fp32": (2e-5, 2e-5, 1e-4), "lora-fp32": (2e-5, 2e-5, 1e-4), "lora-bf16": (5e-3, 1e-2, 3e-2)}


def distance(one: Tensors, other: Tensors) -> float:
    return sum((one[name].double() - other[name].double()).square().sum().item() for name in other) ** 0.5


def column(lines: list[dict[str, float | None]], name: str) -> torch.Tensor:
    return torch.tensor([torch.nan if line[name] is None else line[name] for line in lines], dtype=torch.float64)


def tiny_llama(name: str, title: str, flags: list[str], launcher: list[object], **variables: str) -> bool:
    out, config = SCRATCH / f"{name}-{title}", SCRATCH / f"{name}.json"
    # Without its accumulation, the config suits any number of ranks.
    settings = json.loads((TINY / name / "ds_config.json").read_text())
    del settings["gradient_accumulation_steps"]
    config.write_text(json.dumps(settings))
    want = json.loads((TINY / name / "results.json").read_text())["torch"]
    folder, file = ("adapter", "adapter_model.safetensors") if "lora" in name else ("model", "model.safetensors")
    arguments = ["--model", TINY / "model", "--data", TINY / "batches.jsonl", "--config", config, "--out", out]
    arguments += ["--steps", len(want["loss"]), "--no-shuffle", "--timeout", 20, *flags]
    arguments += ["--adapter", TINY / "adapter"] if "lora" in name else []
    if not execute(*launcher, ZERO, "train", "--device", "cuda", *arguments, **variables):
        return False
    lines = read_lines(out / "metrics.jsonl")
    loss, norm = (torch.tensor(want[field], dtype=torch.float64) for field in ["loss", "grad_norm"])
    theirs = load(TINY / name / "final_torch.safetensors")
    gaps = {
        "loss": (column(lines, "loss") - loss).abs().max().item(),
        "gradient norm": (column(lines, "grad_norm") / norm - 1).abs().max().item(),
        "update": distance(load(out / "final" / file), theirs) / distance(load(TINY / folder / file), theirs),
    }
    checks = zip(gaps.items(), LIMITS[name], strict=True)
    return all([within(f"{name}, {title}, {what}", gap, limit) for (what, gap), limit in checks])


def fp16_pipeline() -> bool:
    out, steps = SCRATCH / "conv-pipe", 30
    flags = ["--device", "cuda", "--share-gpus", "--stages", 2, "--steps", steps, "--out", out]
    if not execute(CONV_PIPELINE, CONV, "--config", CONV / "fp16" / "ds_config.json", *flags):
        return False
    want = torch.tensor(json.loads((CONV / "fp16" / "results.json").read_text())["fp32_sums"]["loss"][:steps])
    loss = (column(read_lines(out / "metrics.jsonl"), "loss") - want).abs().max().item()
    theirs = load(CONV / "fp16" / "step30_fp32_sums.safetensors")
    update = distance(load(out / "final.safetensors"), theirs) / distance(load(CONV / "init.safetensors"), theirs)
    return within("fp16 pipeline, loss", loss, 1e-2) & within("fp16 pipeline, update", update, 6e-2)


def one_rank() -> bool:
    passed = [tiny_llama(name, "fused", [], []) for name in LIMITS]
    return all([*passed, tiny_llama("lora-bf16", "portable", ["--kernels", "portable"], [])])


def staged() -> bool:
    flags = ["--ranks", "2", "--share-gpus", "--transport", "shm"]
    return tiny_llama("lora-bf16", "staged", flags, []) & fp16_pipeline()


def nccl() -> bool:
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over loopback."""
    variables = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_DEBUG": "WARN"}
    layouts = {"nccl": ("lora-bf16", []), "nccl-pipeline": ("full-fp32", ["--stages", "2"])}
    shared = ["--share-gpus", "--transport", "nccl"]
    runs = (
        tiny_llama(name, title, shared + flags, [PROBE, "two-hosts"], **variables)
        for title, (name, flags) in layouts.items()
    )
    return all(list(runs))
