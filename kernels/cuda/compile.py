"""Compiles each .cu file here and in ops/ to PTX with NVRTC, which needs no GPU and no driver.

The checked-in PTX comes from the NVRTC that tests/cuda-checks pins; `tests/cuda-checks --write` renews it.
"""

from __future__ import annotations

import argparse
import ctypes
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Without --fmad=false a product could be fused into a sum, and the GPU would round unlike the host.
OPTIONS = [b"--gpu-architecture=compute_80", b"--std=c++17", b"--fmad=false"]
OPTIONS += [b"--device-as-default-execution-space"]
OPTIONS += [b"-I" + bytes(folder) for folder in (HERE, HERE / "ops")]


def compile_ptx(nvrtc: ctypes.CDLL, source: Path) -> bytes:
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS))
    log = fetch("ProgramLog").decode().strip()
    if failed or log:
        sys.exit(log or f"NVRTC failed on {source.name} with status {failed}")
    # Blank lines and the marks around inline assembly would be a third of the file.
    lines = fetch("PTX").splitlines(keepends=True)
    return b"".join(line for line in lines if line.strip() and not line.rstrip().endswith(b" inline asm"))


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("nvrtc", type=Path, help="the folder that holds libnvrtc.so.12")
    cli.add_argument("out", type=Path, help="the folder to write the PTX to")
    args = cli.parse_args()
    # NVRTC opens this by name, which fails outside the loader's path unless it is loaded already.
    for builtins in args.nvrtc.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(args.nvrtc / "libnvrtc.so.12"))
    args.out.mkdir(parents=True, exist_ok=True)
    for source in sorted(HERE.rglob("*.cu")):
        (args.out / f"{source.stem}.ptx").write_bytes(compile_ptx(nvrtc, source))


if __name__ == "__main__":
    main()
