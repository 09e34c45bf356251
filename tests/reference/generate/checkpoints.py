"""deepspeed/: checkpoints that DeepSpeed wrote in the middle of a run, and how that run went on."""

import json
import shutil
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import HfDeepSpeedConfig

from .common import Json, Tensors, rng_for, run_ranks, write_json, write_tensors

BATCH = 12
MICRO = 2
SAVED_AT = 6
STEPS = 10
RATE = 0.004
ADAM = {"lr": RATE, "betas": [0.85, 0.98], "eps": 1e-6, "weight_decay": 0.2, "torch_adam": True}
RATES = {"warmup_min_lr": RATE / 10, "warmup_max_lr": RATE, "warmup_num_steps": 3}
DECAY = {"type": "WarmupDecayLR", "params": {**RATES, "total_num_steps": 14}}
COSINE = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "total_num_steps": 14}}
SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9}}, "zero_allow_untested_optimizer": True}
BF16 = {"bf16": {"enabled": True}}
# The scale falls after two forced overflows, and grows after the save. Clipping hides that DeepSpeed halves that
# step's gradients.
OVERFLOWS = (2, 3)
FP16 = {
    "fp16": {"enabled": True, "initial_scale_power": 12, "loss_scale_window": 4, "hysteresis": 2},
    "gradient_clipping": 0.1,
}
# Files that nothing reads, or that are not ours to copy.
UNUSED = ("*.py", "README.md", "rng_state*", "model.safetensors", "*config.json")


@dataclass(frozen=True)
class Case:
    """A run. `model` is the folder that it starts from, and `config` is added to the common ds_config."""

    world: int
    zero: Json
    config: Json = field(default_factory=dict)
    model: str = "tied"
    lora: bool = False
    frozen: tuple[str, ...] = ()
    groups: bool = False
    # Trainer's scheduler, for a run that Trainer drives.
    trainer: str | None = None


CASES = {
    "zero1-fp32": Case(3, {"stage": 1}, {"scheduler": DECAY}, frozen=("embed_tokens",), groups=True),
    "zero2-fp32": Case(2, {"stage": 2, "round_robin_gradients": True}, model="untied", frozen=("0.mlp",), groups=True),
    "zero3-fp32": Case(3, {"stage": 3, "sub_group_size": 100}, {"scheduler": COSINE}, frozen=("0.mlp",), groups=True),
    "zero2-elastic": Case(3, {"stage": 2, "elastic_checkpoint": True, "parameter_alignment": True}, SGD),
    "zero1-bf16": Case(2, {"stage": 1}, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}, model="untied"),
    "zero2-lora-fp32": Case(3, {"stage": 2}, {"scheduler": DECAY}, lora=True),
    "zero3-lora-bf16": Case(2, {"stage": 3}, BF16, lora=True),
    "zero2-fp16": Case(3, {"stage": 2}, {**FP16, "scheduler": DECAY}),
    "zero3-fp16": Case(2, {"stage": 3}, FP16, model="untied"),
    "trainer-zero3": Case(2, {"stage": 3}, trainer="cosine"),
    "trainer-zero2-lora": Case(3, {"stage": 2}, lora=True, trainer="linear"),
}


def _save_inputs(root: Path, variant: int) -> None:
    rng = rng_for("deepspeed", variant)
    torch.manual_seed(rng.getrandbits(32))
    # Sizes that neither 2 nor 3 ranks divide, so that shards have padding.
    sizes = {"vocab_size": rng.choice((29, 31)), "hidden_size": 7, "intermediate_size": rng.choice((11, 13))}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4, "num_hidden_layers": 2}
    for name in ("untied", "tied"):
        config = LlamaConfig(**sizes, **heads, initializer_range=0.2, tie_word_embeddings=name == "tied")
        model = LlamaForCausalLM(config)
        model.save_pretrained(root / name)
    targets = ["q_proj", "v_proj", "down_proj"]
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=5, target_modules=targets))
    for name, param in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.1)
    adapted.peft_config["default"].target_modules = targets
    adapted.peft_config["default"].base_model_name_or_path = "tied"
    adapted.save_pretrained(root / "adapter", save_embedding_layers=False)
    (root / "adapter" / "README.md").unlink()
    rows = [[rng.randrange(sizes["vocab_size"]) for _ in range(9)] for _ in range(STEPS * BATCH)]
    (root / "batches.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def _rows(root: Path) -> list[list[int]]:
    return [json.loads(line)["input_ids"] for line in (root / "batches.jsonl").read_text().splitlines()]


def _load_model(root: Path, case: Case) -> torch.nn.Module:
    dtype = torch.bfloat16 if "bf16" in case.config else torch.float16 if "fp16" in case.config else torch.float32
    model = LlamaForCausalLM.from_pretrained(root / case.model, dtype=dtype, attn_implementation="eager")
    for name, param in model.named_parameters():
        param.requires_grad = not any(part in name for part in case.frozen)
    return (PeftModel.from_pretrained(model, root / "adapter", is_trainable=True) if case.lora else model).train()


def _master(param: torch.nn.Parameter) -> torch.Tensor:
    # Under `round_robin_gradients` DeepSpeed's accessor returns other parameters' values, so it is used only if needed.
    is_master = param.dtype == torch.float32 and not hasattr(param, "ds_id")
    return param if is_master else safe_get_full_fp32_param(param)


def _masters(model: torch.nn.Module) -> Tensors:
    """The fp32 weights that train, under the names that they have in the saved files."""
    trained = ((name, param) for name, param in model.named_parameters() if param.requires_grad)
    return {name.replace(".default", ""): _master(param).detach().clone() for name, param in trained}


def _train(root: Path, name: str) -> tuple[list[Json], Tensors, Tensors]:
    """Each step's numbers, and the master weights at the save and at the end."""
    case = CASES[name]
    # PyTorch computes fp16 on any CPU, but DeepSpeed asks oneDNN whether that is fast.
    get_accelerator().is_fp16_supported = lambda: True
    get_accelerator().supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    config = {
        "train_micro_batch_size_per_gpu": MICRO,
        "gradient_accumulation_steps": BATCH // MICRO // case.world,
        "gradient_clipping": 0.8,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {**case.zero, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000},
        **case.config,
    }
    # While this object is alive, from_pretrained builds a stage 3 model under zero.Init.
    keep_alive = HfDeepSpeedConfig(config)
    model = _load_model(root, case)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    apart = [name for name in trained if case.groups and "norm" in name]
    groups: list[Json] = [{"params": [param for name, param in trained.items() if name not in apart]}]
    if apart:
        own_rate = {} if case.config.get("scheduler") == DECAY else {"lr": RATE * 3}
        groups.append({"params": [trained[name] for name in apart], "weight_decay": 0.0, **own_rate})
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)

    steps: list[Json] = []
    saved: Tensors = {}
    for batch in torch.tensor(_rows(root)).view(STEPS, -1, case.world, MICRO, 9):
        step = {"lr": engine.get_lr()[0], "loss_scale": float(engine.optimizer.cur_scale) if "fp16" in config else 1.0}
        total, skipped = torch.zeros((), dtype=torch.float64), engine.skipped_steps
        for ids in batch[:, dist.get_rank()]:
            loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
            engine.backward(loss * (1e30 if "fp16" in config and len(steps) + 1 in OVERFLOWS else 1))
            engine.step()
            total += loss.item()
        dist.all_reduce(total)
        steps.append({**step, "loss": total.item() * MICRO / BATCH, "skipped": engine.skipped_steps > skipped})
        if len(steps) == SAVED_AT:
            engine.save_checkpoint(str(root / name))
            saved = _masters(model)
    del keep_alive
    return steps, saved, _masters(model)


def _train_with_trainer(root: Path, name: str) -> tuple[list[Json], Tensors, Tensors]:
    """As `_train`, with the optimizer, its groups and the scheduler that Trainer makes."""
    case = CASES[name]
    # Accelerate finds no backend for DeepSpeed without a GPU.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {**case.zero, "reduce_bucket_size": "auto", "allgather_bucket_size": 10000}
    args = TrainingArguments(
        output_dir=name,
        deepspeed={**dict.fromkeys(sizes, "auto"), "zero_optimization": zero},
        per_device_train_batch_size=MICRO,
        gradient_accumulation_steps=BATCH // MICRO // case.world,
        train_sampling_strategy="sequential",
        max_steps=STEPS,
        save_steps=SAVED_AT,
        logging_steps=1,
        optim="adamw_torch",
        learning_rate=RATE,
        adam_beta2=0.98,
        weight_decay=0.2,
        max_grad_norm=0.8,
        lr_scheduler_type=case.trainer,
        warmup_steps=0.15 if case.lora else 0,
        disable_tqdm=True,
    )
    model = _load_model(root, case)
    masters: list[Tensors] = []

    class Recorder(TrainerCallback):
        def on_save(self, *_: Any, **__: Any) -> None:
            masters.append(_masters(model))

    samples = [{"input_ids": row, "labels": row} for row in _rows(root)]
    trainer = Trainer(model, args, train_dataset=samples, callbacks=[Recorder()])
    trainer.train()
    logs = trainer.state.log_history[:STEPS]
    steps = [{"lr": log["learning_rate"], "loss_scale": 1.0, "loss": log["loss"], "skipped": False} for log in logs]
    return steps, masters[0], masters[-1]


def record(root: Path, name: str) -> None:
    case, folder = CASES[name], root / name
    shutil.rmtree(folder, ignore_errors=True)
    steps, saved, final = run_ranks(case.world, _train_with_trainer if case.trainer else _train, root, name)[0]
    shutil.rmtree(folder / f"checkpoint-{STEPS}", ignore_errors=True)
    for path in [path for pattern in UNUSED for path in folder.rglob(pattern)]:
        if path.name != "adapter_config.json":
            path.unlink()
    write_json(folder / "results.json", {"model": case.model, "saved_at": SAVED_AT, "steps": steps})
    write_tensors(folder / "saved.safetensors", saved)
    write_tensors(folder / "final.safetensors", final)


def generate(out: Path, variant: int) -> None:
    _save_inputs(out / "deepspeed", variant)
    # Checkpoints record the paths that they were made with, so those are relative.
    with chdir(out / "deepspeed"):
        for name in CASES:
            record(Path(), name)
