"""Writes the PTX in this folder: Triton's code for a matrix product and for causal attention.

The simulator's tensor-core instructions are tested on these files, because their fragment layouts, shared-memory
swizzles and copy pipelines are the Triton compiler's reading of the PTX ISA and not ours. It needs no GPU:

    pip install --no-deps triton==3.9.0 && python generate.py
"""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(
    c: tl.tensor, a: tl.tensor, b: tl.tensor, rows: tl.int32, columns: tl.int32, depth: tl.int32, TILE: tl.constexpr
) -> None:
    """c = a b, all row-major; c is fp32. `columns` and `depth` are multiples of 16."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(a + row * depth + k[None, :], (row < rows) & (k[None, :] < depth), 0.0)
        right = tl.load(b + k[:, None] * columns + column, (k[:, None] < depth) & (column < columns), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + row * columns + column, total, (row < rows) & (column < columns))


@triton.jit
def attention(
    out: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, length: tl.int32, scale: tl.float32, HEAD: tl.constexpr
) -> None:
    """Causal attention with an online softmax, on tensors of shape [heads, length, HEAD]."""
    lanes = tl.program_id(1) * length * HEAD + tl.arange(0, HEAD)[None, :]
    query = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    queries = tl.load(q + query * HEAD + lanes, query < length, 0.0)
    largest = tl.full((64,), float("-inf"), tl.float32)
    mass = tl.zeros((64,), tl.float32)
    total = tl.zeros((64, HEAD), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 64, 32):
        key = start + tl.arange(0, 32)
        keys = tl.load(k + key[:, None] * HEAD + lanes, key[:, None] < length, 0.0)
        values = tl.load(v + key[:, None] * HEAD + lanes, key[:, None] < length, 0.0)
        scores = tl.where(key[None, :] <= query, tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - raised[:, None])
        decay = tl.exp(largest - raised)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        largest = raised
    tl.store(out + query * HEAD + lanes, (total / mass[:, None]).to(queries.dtype), query < length)


def write(name: str, kernel: triton.JITFunction, types: list[str], aligned: list[int], size: int) -> None:
    """Compiles `kernel`, whose last argument is the constant `size`. `aligned` arguments are multiples of 16."""
    signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = ASTSource(kernel, signature, {kernel.arg_names[-1]: size}, attributes)
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32), options={"num_warps": 4, "num_stages": 3})
    # Debug information holds this folder's path.
    code = compiled.asm["ptx"].split("\t.file")[0]
    code = re.sub(r"^\s*(\.loc\s|//|\$L__(tmp|func_)).*\n|\s*//.*$", "", code, flags=re.MULTILINE)
    header = f"// Triton {triton.__version__}. Dynamic shared memory: {compiled.metadata.shared}\n"
    (Path(__file__).parent / f"{name}.ptx").write_text(header + code)


for dtype in ["bf16", "fp16"]:
    half = f"*{dtype}"
    write(f"matmul_{dtype}", matmul, ["*fp32", half, half, "i32", "i32", "i32"], [0, 1, 2, 4, 5], 64)
    write(f"attention_{dtype}", attention, [half] * 4 + ["i32", "fp32"], [0, 1, 2, 3], 64)
