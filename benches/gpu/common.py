"""What the bundle's steps share. They need PyTorch and the standard library, and nothing else."""

import ctypes
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import torch

HOME = Path(__file__).resolve().parent
ZERO, PROBE, CONV_PIPELINE = (HOME / "bin" / name for name in ["zero", "gpu_probe", "conv_pipeline"])
# A rehearsal has small sizes, and PyTorch on the CPU. `run` sets these two variables for its steps.
SMALL = os.environ.get("BUNDLE_SMALL") == "1"
SCRATCH = Path(os.environ.get("BUNDLE_SCRATCH", "."))
DEVICE = torch.device("cpu" if SMALL else "cuda")

Tensors = dict[str, torch.Tensor]
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
}


def save(tensors: Tensors, path: Path) -> None:
    """Writes a safetensors file. A node may have neither that package nor NumPy."""
    names, header, end = {dtype: name for name, dtype in DTYPES.items()}, {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            dense = tensor.detach().cpu().contiguous()
            file.write((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def load(path: Path) -> Tensors:
    """Reads a safetensors file onto `DEVICE`."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            data = bytearray(end - start)
            file.seek(8 + length + start)
            file.readinto(data)
            tensors[name] = torch.frombuffer(data, dtype=DTYPES[entry["dtype"]]).view(entry["shape"]).to(DEVICE)
    return tensors


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def execute(*command: object, **variables: str) -> bool:
    """Runs a command with its output in ours, and says whether it succeeded."""
    words = [str(word) for word in command]
    print("$", *words[:24], "..." if len(words) > 24 else "", flush=True)
    status = subprocess.run(words, env=os.environ | variables, check=False).returncode
    if status != 0:
        print(f"FAILED with status {status}", flush=True)
    return status == 0


def synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def within(what: str, gap: float, limit: float) -> bool:
    """Prints a comparison, which NaN fails."""
    passed = gap <= limit
    print(f"{'ok' if passed else 'FAILED':6} {what}: {gap:.1e}, limit {limit:.1e}", flush=True)
    return passed
