"""A very small model and its data, and random ways to train it and to spread it over ranks."""

import json
import math
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from random import Random

TINY_LLAMA = Path(__file__).parents[1] / "reference/tiny-llama/model"
WIDTH, INNER, LAYERS, VOCABULARY = 8, 12, 2, 259
STEPS, BATCH = 16, 4


def write_model(folder: Path, random: Random) -> None:
    folder.mkdir()
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]:
        shutil.copy(TINY_LLAMA / name, folder)
    config = json.loads((TINY_LLAMA / "config.json").read_text())
    config.update(hidden_size=WIDTH, intermediate_size=INNER, num_hidden_layers=LAYERS)
    config.update(num_attention_heads=1, num_key_value_heads=1, head_dim=WIDTH)
    (folder / "config.json").write_text(json.dumps(config))

    block = {f"self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"}
    block |= {"mlp.gate_proj": [INNER, WIDTH], "mlp.up_proj": [INNER, WIDTH], "mlp.down_proj": [WIDTH, INNER]}
    block |= {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    shapes = {f"layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    shapes |= {"embed_tokens": [VOCABULARY, WIDTH], "norm": [WIDTH]}
    header, data = {}, b""
    for name, shape in shapes.items():
        values = [random.gauss(len(shape) == 1, 0.2) for _ in range(math.prod(shape))]
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_data(path: Path, random: Random) -> None:
    """An epoch that ends in a short batch."""
    lines = [{"input_ids": random.choices(range(256), k=random.randint(2, 6))} for _ in range(4 * BATCH + 1)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@dataclass
class Recipe:
    """What is trained, which fixes every bit of the result."""

    flags: list[str]
    config: dict[str, object]

    @staticmethod
    def draw(random: Random) -> "Recipe":
        flags = f"--steps {STEPS} --seed {random.randrange(1000)} --save-every {random.randint(1, 2)}".split()
        flags += ["--keep", str(random.randint(1, 2))]
        flags += random.choice([[], ["--lora", "2", "--lora-dropout", "0.1"]])
        # This loss scale starts too high and grows often, so steps overflow throughout.
        fp16 = {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 2, "hysteresis": 1}
        precisions: list[dict[str, object]] = [{}, {"bf16": {"enabled": True}}, {"fp16": fp16}]
        config: dict[str, object] = {
            "train_batch_size": BATCH,
            "train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": random.choice(["AdamW", "Lion"]), "params": {"lr": 0.01}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
        }
        return Recipe(flags, config | random.choice(precisions))


@dataclass
class Layout:
    """How it is spread over ranks, which must change no bit."""

    ranks: int
    flags: list[str]
    zero: dict[str, object]

    @staticmethod
    def draw(random: Random, resumes: bool, fewest_ranks: int, scratch: Path) -> "Layout":
        # Only a resumed run accepts ranks that do not divide the batch.
        ranks = random.choice([count for count in [1, 1, 2, 2, 2, 4] + [3] * resumes if count >= fewest_ranks])
        stages = random.choice([1, 2]) if ranks % 2 == 0 else 1
        flags = ["--stages", str(stages), "--schedule", random.choice(["1f1b", "gpipe", "interleaved"])]
        shard_ranks = random.choice([count for count in range(1, 5) if ranks // stages % count == 0])
        flags += ["--shard-ranks", str(shard_ranks), *random.choice([[], ["--recompute"]])]
        zero: dict[str, object] = {"stage": random.choice([0, 1, 2, 3, 3, 3])}
        if zero["stage"] == 3:
            zero["stage3_param_persistence_threshold"] = random.choice([0, 100])
            if random.random() < 0.1:
                zero["offload_optimizer"] = {"device": "nvme", "nvme_path": str(scratch), "buffer_count": 1}
        return Layout(ranks, flags, zero)
