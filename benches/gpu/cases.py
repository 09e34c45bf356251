"""Each op in PyTorch, and the shapes at which it is checked and timed. `probe.rs` runs ours."""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common import DEVICE, SMALL, Tensors, save

# As in probe.rs.
EPS, LORA_SCALE = 1e-5, 2.0


@dataclass
class Case:
    name: str
    op: str
    inputs: Tensors
    options: dict[str, Any] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    # Those of the forward pass and of both passes, for an op whose rate is not that of its bytes.
    flops: tuple[float, float] | None = None

    @property
    def wanted(self) -> list[str]:
        floats = [name for name, tensor in self.inputs.items() if tensor.is_floating_point()]
        return [name for name in floats if name not in self.frozen]

    def variables(self, dtype: torch.dtype | None = None) -> Tensors:
        """The inputs as leaves of a new graph."""
        cast = {name: it.to(dtype) if dtype and it.is_floating_point() else it for name, it in self.inputs.items()}
        return {name: tensor.detach().requires_grad_(name in self.wanted) for name, tensor in cast.items()}

    def write(self, folder: Path, repeats: int) -> torch.Tensor:
        """Writes the case for the probe, and returns the gradient that it drew for the result."""
        with torch.no_grad():
            dy = torch.randn_like(formula(self, self.inputs))
        folder.mkdir(parents=True)
        save(self.inputs | {"dy": dy}, folder / "inputs.safetensors")
        description = {"op": self.op, "options": self.options, "wanted": self.wanted, "repeats": repeats}
        (folder / "case.json").write_text(json.dumps(description))
        return dy


@functools.cache
def angles(lengths: tuple[int, ...], head_dim: int, theta: float, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The cosines and sines for documents of these lengths. As in transformers, the angles are fp32."""
    positions = torch.cat([torch.arange(length, dtype=torch.float32) for length in lengths])
    turns = torch.outer(positions, 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)).double()
    return tuple(table.repeat(1, 2)[:, None].to(DEVICE, dtype) for table in [turns.cos(), turns.sin()])


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    q, k, v = (tensor.unflatten(-1, (-1, options["head_dim"])) for tensor in [q, k, v])
    lengths = tuple(options.get("documents", [q.shape[1]]))
    if "theta" in options:
        q, k = (rotate(it, *angles(lengths, options["head_dim"], options["theta"], it.dtype)) for it in [q, k])
    causal, seen = not options.get("bidirectional"), None
    if "window" in options or "documents" in options:
        at = torch.arange(q.shape[1], device=DEVICE)
        document = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))
        distance = at[:, None] - at
        seen = (document[:, None] == document) & (distance.abs() < options.get("window", len(at)))
        seen, causal = seen & (distance >= 0) if causal else seen, False
    heads = (tensor.transpose(1, 2) for tensor in [q, k, v])
    return F.scaled_dot_product_attention(*heads, seen, is_causal=causal, enable_gqa=True).transpose(1, 2).flatten(2)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def formula(case: Case, inputs: Tensors, kept: torch.Tensor | None = None) -> torch.Tensor:
    """The op as a PyTorch user writes it. `kept` is a dropout mask to use in place of a random one."""
    x, weight, bias, options = inputs["x"], inputs.get("weight"), inputs.get("bias"), case.options

    def drop(tensor: torch.Tensor) -> torch.Tensor:
        share = options.get("dropout", 0.0)
        return F.dropout(tensor, share) if kept is None else tensor * kept / (1 - share)

    match case.op:
        case "add":
            return x + inputs["other"]
        case "attention":
            return attention(x, inputs["k"], inputs["v"], options)
        case "conv2d":
            return F.conv2d(x, weight, bias, options["stride"], options["padding"])
        case "cross_entropy":
            return F.cross_entropy(widened(F.linear(x, weight)), inputs["labels"], reduction="sum")
        case "dropout":
            return drop(x)
        case "embedding":
            return F.embedding(inputs["ids"], x)
        case "gelu":
            return F.gelu(x, approximate="tanh" if options.get("tanh") else "none")
        case "layer_norm":
            return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)
        case "linear" if "a" in inputs:
            update = F.linear(F.linear(drop(widened(x)), inputs["a"]), inputs["b"])
            return (F.linear(x, weight, bias) + LORA_SCALE * update).to(x.dtype)
        case "linear":
            return F.linear(x, weight, bias)
        case "relu":
            return F.relu(x)
        case "rms_norm":
            return F.rms_norm(x, x.shape[-1:], weight, EPS)
        case "rope":
            tables = angles((x.shape[1],), options["head_dim"], options["theta"], x.dtype)
            return rotate(x.unflatten(-1, (-1, options["head_dim"])), *tables).flatten(2)
        case "softmax":
            return F.softmax(x, -1)
        case "squared_error":
            return (widened(x) - widened(inputs["other"])).square().sum()
        case "swiglu":
            return F.silu(x) * inputs["other"]
    raise ValueError(f"there is no op {case.op}")


def normal(dtype: torch.dtype, **shapes: tuple[int, ...]) -> Tensors:
    """Matrices of weights are scaled to keep results near 1. Adapters are fp32."""
    tensors = {}
    for name, shape in shapes.items():
        scale = math.prod(shape[1:]) ** -0.5 if name in ["weight", "a", "b"] else 1.0
        tensors[name] = (scale * torch.randn(shape, device=DEVICE)).to(torch.float32 if name in ["a", "b"] else dtype)
    return tensors


def attend(name: str, dtype: torch.dtype, shape: tuple[int, ...], **options: Any) -> Case:
    batch, length, heads, kv_heads, dim = shape
    kv = (batch, length, kv_heads * dim)
    flops = 4.0 * batch * heads * length**2 * dim * (1 if options.get("bidirectional") else 0.5)
    inputs = normal(dtype, x=(batch, length, heads * dim), k=kv, v=kv)
    return Case(name, "attention", inputs, {"head_dim": dim} | options, flops=(flops, 3.5 * flops))


def layers(
    dtype: torch.dtype, rows: int, width: int, inner: int, classes: int, rank: int, times: int = 1
) -> Iterator[Case]:
    """All of a transformer's ops but attention. Those that only stream the narrow rows get `times` as many."""
    narrow, wide, product = (rows, width), (rows, inner), 2.0 * rows * width
    tall = (times * rows, width)
    linear = normal(dtype, x=narrow, weight=(inner, width), bias=(inner,))
    yield Case("linear", "linear", linear, flops=(product * inner, 3 * product * inner))
    lora = linear | normal(dtype, a=(rank, width), b=(inner, rank))
    for name, options in [("LoRA", {}), ("LoRA with dropout", {"dropout": 0.1})]:
        yield Case(name, "linear", lora, options, ("weight", "bias"), (product * inner, 2 * product * inner))
    yield Case("RMSNorm", "rms_norm", normal(dtype, x=tall, weight=(width,)))
    yield Case("LayerNorm", "layer_norm", normal(dtype, x=tall, weight=(width,), bias=(width,)))
    yield Case("SwiGLU", "swiglu", normal(dtype, x=wide, other=wide))
    yield Case("GELU", "gelu", normal(dtype, x=wide))
    yield Case("GELU by tanh", "gelu", normal(dtype, x=wide), {"tanh": True})
    yield Case("ReLU", "relu", normal(dtype, x=wide))
    yield Case("add", "add", normal(dtype, x=wide, other=wide))
    yield Case("dropout", "dropout", normal(dtype, x=wide), {"dropout": 0.25})
    yield Case("softmax", "softmax", normal(dtype, x=wide))
    yield Case("squared error", "squared_error", normal(dtype, x=tall, other=tall), frozen=("other",))
    ids = torch.randint(classes, (rows,), device=DEVICE)
    ids[::5] = ids[0].item()
    yield Case("embedding", "embedding", normal(dtype, x=(classes, width)) | {"ids": ids})
    labels = ids.masked_fill(torch.arange(rows, device=DEVICE) % 97 == 3, -100)
    head = normal(dtype, x=narrow, weight=(classes, width)) | {"labels": labels}
    # Our forward pass computes the gradients too, so only the rates of both passes compare.
    yield Case("head and cross-entropy", "cross_entropy", head, flops=(product * classes, 3 * product * classes))


def convolution(dtype: torch.dtype, x: tuple[int, ...], channels: int, stride: int) -> Case:
    inputs = normal(dtype, x=x, weight=(channels, x[1], 3, 3), bias=(channels,))
    flops = 18.0 * math.prod(x) * channels / stride**2
    return Case(f"conv2d, stride {stride}", "conv2d", inputs, {"stride": stride, "padding": 1}, (), (flops, 3 * flops))


def checked(dtype: torch.dtype, small: bool) -> Iterator[Case]:
    """Awkward sizes, which take the kernels' slower paths, and aligned ones, which take their vector paths."""
    length = 70 if small else 517
    for sizes in (
        [(37, 45, 83, 301, 5), (40, 64, 96, 256, 8)]
        if small
        else [(333, 301, 1031, 5003, 5), (1024, 1536, 2048, 8192, 16)]
    ):
        yield from layers(dtype, *sizes)
    # A real vocabulary, at which the logits come in more than one band of rows.
    rows, classes = (9, 2051) if small else (1000, 151936)
    labels = {"labels": torch.randint(classes, (rows,), device=DEVICE)}
    yield Case("a large vocabulary", "cross_entropy", normal(dtype, x=(rows, 64), weight=(classes, 64)) | labels)
    yield Case("rope", "rope", normal(dtype, x=(2, length, 3 * 64)), {"head_dim": 64, "theta": 1e4})
    for dim in [64, 128, 24]:
        yield attend(f"attention, head size {dim}", dtype, (2, length, 4, 2, dim), theta=1e4)
    shape, documents = (1, length, 2, 1, 64), [length // 2, 1, length - length // 2 - 1]
    yield attend("attention in a window", dtype, shape, theta=1e6, window=length // 4)
    yield attend("attention in documents", dtype, shape, theta=1e4, documents=documents)
    yield attend("bidirectional attention", dtype, shape, bidirectional=True)
    if dtype != torch.float32:
        # Every score is near 3,200, as a key's bias makes them in Qwen2. The gradients of q and k are then differences
        # of large terms, which no half-precision kernel gets right to a rounding.
        large = attend("attention with large scores", dtype, shape)
        large.inputs["x"][..., ::64], large.inputs["k"][..., ::64], large.frozen = 160, 160, ("x", "k")
        yield large
    for stride in [1, 2]:
        yield convolution(dtype, (3, 5, 8, 7), 6, stride)


def timed() -> Iterator[Case]:
    """Qwen2.5-1.5B's shapes, at 8,192 tokens. Norms and rope get 8 times that, or they would run from the L2 cache."""
    dtype, (batch, length) = torch.bfloat16, (1, 64) if SMALL else (2, 4096)
    for heads, kv_heads, dim in [(12, 2, 128), (24, 4, 64)]:
        yield attend(f"attention, head size {dim}", dtype, (batch, length, heads, kv_heads, dim), theta=1e6)
    yield Case("rope", "rope", normal(dtype, x=(8 * batch, length, 1536)), {"head_dim": 128, "theta": 1e6})
    yield from layers(dtype, batch * length, *((64, 96, 256) if SMALL else (1536, 8960, 151936)), 16, times=8)
    yield convolution(dtype, (2, 4, 8, 8) if SMALL else (64, 64, 56, 56), 64, 1)
