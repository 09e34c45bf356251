"""The steps that describe and check the machine."""

import shutil

import torch
from common import HOME, ZERO, execute


def describe() -> bool:
    print(f"{(HOME / 'build.txt').read_text().strip()}\nPyTorch {torch.__version__}, for CUDA {torch.version.cuda}")
    if shutil.which("nvidia-smi"):
        execute("nvidia-smi")
    # These name a library that is missing, before that fails every other step.
    return execute("ldd", ZERO) & execute(ZERO, "--version")


def doctor() -> bool:
    return execute(ZERO, "doctor", "--device", "cuda", "--ranks", 1)
