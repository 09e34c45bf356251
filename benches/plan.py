#!/usr/bin/env python3
"""Compares `zero plan` with the measured peak PSS a rank of `zero train`, and fails if they are 15% apart.

    benches/plan.py [--zero target/release/zero] [--model HUB_ID|DIR] ["FLAGS OF ONE CASE" ...]

Every sample has the full length. `--config NAME` in a case names one of CONFIGS, and a last word `text` makes
the samples text in place of tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOLERANCE = 0.15
MIB = 1 << 20
NVME = {"device": "nvme", "nvme_path": "offload"}
CONFIGS = {
    "stage1": {"stage": 1},
    "stage3": {"stage": 3},
    "nvme-optimizer": {"stage": 3, "max_reuse_distance": 0, "offload_optimizer": NVME},
    "nvme": {"stage": 3, "max_reuse_distance": 0, "offload_optimizer": NVME, "offload_param": NVME},
}
CASES = [
    "--lora 8 --ranks 1 --seq-len 256",
    "--lora 8 --ranks 2 --seq-len 256",
    "--lora 8 --ranks 4 --seq-len 64",
    "--lora 8 --ranks 4 --seq-len 64 text",
    "--lora 8 --ranks 2 --seq-len 2048",
    "--lora 8 --ranks 2 --seq-len 1024 --recompute",
    "--lora 64 --ranks 2 --seq-len 128 --micro-batch 4 --precision fp32",
    "--lora 8 --ranks 2 --seq-len 256 --config stage3",
    "--lora 8 --ranks 2 --seq-len 256 --stages 2 --accumulation 4",
    "--ranks 1 --seq-len 256",
    "--ranks 2 --seq-len 1024",
    "--ranks 4 --seq-len 256",
    "--ranks 8 --seq-len 64",
    "--ranks 2 --seq-len 256 --config stage1 --reduction local",
    "--ranks 2 --seq-len 256 --config nvme",
    "--ranks 1 --seq-len 64 --config nvme-optimizer",
    "--lora 8 --ranks 4 --seq-len 64 --config nvme",
]


def pss(pid: int) -> int:
    """The bytes of a process and its descendants, with each shared page counted once."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    own = sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))
    return own + sum(pss(int(child)) for child in children)


def compare(zero: str, flags: list[str], folder: Path) -> tuple[int, int]:
    """The planned and the measured peak of a rank."""
    is_text = flags[-1] == "text"
    flags = flags[:-1] if is_text else flags
    plan = json.loads(subprocess.check_output([zero, "plan", "--json", *flags], cwd=folder))
    samples = plan["ranks"] * plan["micro_batch"] * plan["accumulation"]
    sample = {"text": "word " * plan["seq_len"]} if is_text else {"input_ids": [7] * plan["seq_len"]}
    (folder / "data.jsonl").write_text((json.dumps(sample) + "\n") * 3 * samples)
    command = [zero, "train", "--data", "data.jsonl", "--out", "out", "--steps", "3", *flags]
    peak = 0
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=folder, stderr=log) as job:
        while job.poll() is None:
            peak = max(peak, pss(job.pid))
            time.sleep(0.05)
    if job.returncode != 0:
        sys.exit((folder / "log").read_text())
    return plan["peak_bytes_per_rank"], peak // plan["ranks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--zero", type=Path, default=Path("target/release/zero"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("cases", nargs="*", default=CASES)
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model

    print("| Flags | Planned, MiB | Measured, MiB | Error |\n| --- | --- | --- | --- |")
    errors = []
    for case in args.cases:
        with tempfile.TemporaryDirectory() as name:
            for config, section in CONFIGS.items():
                Path(name, config).write_text(json.dumps({"bf16": {"enabled": True}, "zero_optimization": section}))
            planned, measured = compare(str(args.zero.resolve()), ["--model", model, *case.split()], Path(name))
        errors.append(planned / measured - 1)
        print(f"| `{case}` | {planned / MIB:.0f} | {measured / MIB:.0f} | {errors[-1]:+.1%} |", flush=True)
    sys.exit(any(abs(error) > TOLERANCE for error in errors))


if __name__ == "__main__":
    main()
