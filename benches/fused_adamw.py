"""Times our optimizer kernels beside PyTorch's fused AdamW, on the same device and tensor sizes.

`update` is AdamW alone, in fp32. `step` adds the gradient norm, clipping and the bf16 copy of the weights.
Each time is the host's, from the first call until the device is idle. Prints one JSON line for each.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WARM_UP = 3
Seconds = dict[str, list[float]]


def time_ours(args: argparse.Namespace) -> Seconds:
    command = ["cargo", "run", "--quiet", "--release", "-p", "zero-device", "--features", "cuda",
               "--example", "time_update", "--", args.device, str(args.tensors), str(args.elements), str(args.runs)]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit(result.returncode)
    seconds: Seconds = json.loads(result.stdout)
    return seconds


def time_pytorch(args: argparse.Namespace) -> Seconds:
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("this PyTorch cannot use a GPU; install a CUDA build of it")
    masters = [torch.rand(args.elements, device=args.device) + 0.5 for _ in range(args.tensors)]
    weights = [master.bfloat16() for master in masters]
    for master in masters:
        master.grad = master.clone()
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    def once(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if args.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    works: dict[str, Callable[[], object]] = {"update": optimizer.step, "step": step}
    return {name: [once(work) for _ in range(WARM_UP + args.runs)][WARM_UP:] for name, work in works.items()}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    cli.add_argument("--tensors", type=positive, default=256)
    cli.add_argument("--elements", type=positive, default=1 << 20, help="in each tensor")
    cli.add_argument("--runs", type=positive, default=20)
    args = cli.parse_args()
    # Ours goes first and has ended before PyTorch takes its memory.
    ours, theirs = time_ours(args), time_pytorch(args)
    for name in ours:
        ours_ms, pytorch_ms = (statistics.median(side[name]) * 1e3 for side in (ours, theirs))
        figures = {"ours_ms": ours_ms, "pytorch_ms": pytorch_ms, "speed_up": pytorch_ms / ours_ms}
        print(json.dumps({"bench": name, **vars(args), **{key: round(x, 3) for key, x in figures.items()}}))


if __name__ == "__main__":
    main()
