"""Checks `zero train` against transformers and PEFT on real text; exits with 1 if a loss is more than 1% off.

The first step's loss is compared with the base model's in transformers. The trained adapter is then loaded
by PEFT and by `zero train --adapter`, and their losses on the same lines are compared. The defaults are one
epoch of the shipped text. PEFT in bf16 rounds away part of an adapter that has trained for far fewer steps.
With `--nf4` both sides quantise the base: ours as it loads, and transformers with bitsandbytes.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import common

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 0.01
RANKS = 2


def train(args: argparse.Namespace, out: Path, *flags: object) -> list[float]:
    """Runs `zero train` over the lines in order, and returns each step's loss."""
    command = [args.zero, "train", "--model", args.model, "--data", args.data, "--out", out, "--no-shuffle",
               "--ranks", RANKS, "--micro-batch", args.micro_batch, *flags]
    command += ["--quantize", "nf4"] if args.nf4 else []
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def mean_loss(model: Any, samples: list[Any]) -> float:
    """Returns the mean over all predicted tokens, as one step of `zero train` takes it."""
    import torch

    with torch.no_grad():
        sums = [model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in samples]
    return float(sum(sums) / sum(ids.numel() - 1 for ids in samples))


def agrees(check: str, ours: float, theirs: float) -> bool:
    gap = abs(ours - theirs) / theirs
    print(json.dumps({"bench": "agreement", "check": check, "ours": ours, "theirs": theirs, "gap": gap}), flush=True)
    return gap <= LIMIT


def main(args: argparse.Namespace) -> bool:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    with tempfile.TemporaryDirectory() as scratch:
        adapter = Path(scratch, "trained", "final")
        base_loss = train(args, adapter.parent, "--lora", 8, "--steps", args.steps)[0]
        adapted_loss = train(args, Path(scratch, "reloaded"), "--adapter", adapter, "--steps", 1)[0]

        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
        lines = args.data.read_text(encoding="utf-8").splitlines()[:RANKS * args.micro_batch]
        samples = [tokenizer(json.loads(line)["text"], return_tensors="pt").input_ids for line in lines]
        checks = []
        for dtype in ("bfloat16", "float32"):
            options: dict[str, Any] = {}
            if args.nf4:
                nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
                options = {"quantization_config": nf4, "device_map": "cpu"}
            # In evaluation, bitsandbytes repacks its weights for a CPU kernel that computes in bf16.
            model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options).train(args.nf4)
            checks.append(agrees(f"transformers {dtype}", base_loss, mean_loss(model, samples)))
            adapted = PeftModel.from_pretrained(model, adapter).train(args.nf4)
            checks.append(agrees(f"peft {dtype}", adapted_loss, mean_loss(adapted, samples)))

    # An adapter that changed too little would agree even if PEFT had ignored it.
    trained = adapted_loss < base_loss * (1 - 5 * LIMIT)
    if not trained:
        print("training lowered the loss too little to test the adapter; raise --steps", file=sys.stderr)
    return all(checks) and trained


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--zero", type=Path, default=ROOT / "target/release/zero", help="the binary to check")
    cli.add_argument("--model", default=common.MODEL)
    cli.add_argument("--data", type=Path, default=ROOT / "crates/cli/data/sample.jsonl")
    cli.add_argument("--steps", type=int, default=64)
    cli.add_argument("--micro-batch", type=int, default=1)
    cli.add_argument("--nf4", action="store_true", help="compare QLoRA")
    sys.exit(0 if main(cli.parse_args()) else 1)
