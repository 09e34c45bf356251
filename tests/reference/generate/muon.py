"""muon/: the weights that optimizers which need whole matrices reach, from gradients that are given."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

from .common import Json, Tensors, rng_for, write_json, write_tensors

STEPS = 5


def _train(optimizers: Sequence[torch.optim.Optimizer], weights: Tensors, gradients: list[Tensors]) -> Tensors:
    for step in gradients:
        for name, weight in weights.items():
            weight.grad = step[name].clone()
        for optimizer in optimizers:
            optimizer.step()
    return weights


def _torch(initial: Tensors, gradients: list[Tensors], params: Json) -> Tensors:
    weights = {name: value.clone().requires_grad_() for name, value in initial.items() if value.ndim <= 2}
    hidden = [weight for name, weight in weights.items() if name.startswith("hidden")]
    rest = [weight for name, weight in weights.items() if not name.startswith("hidden")]
    decay = params["weight_decay"]
    muon = torch.optim.Muon(hidden, lr=params["muon_lr"], momentum=params["momentum"], weight_decay=decay)
    adam = torch.optim.AdamW(rest, lr=params["lr"], betas=params["betas"], eps=params["eps"], weight_decay=decay)
    return _train([muon, adam], weights, gradients)


def _filters_as_rows(tensors: Tensors) -> Tensors:
    """DeepSpeed flattens a convolution so itself, but 0.19.8 then fails to give the update its shape back."""
    return {name: value.flatten(1) if value.ndim == 4 else value for name, value in tensors.items()}


def _deepspeed(initial: Tensors, gradients: list[Tensors], params: Json) -> Tensors:
    """The split, the groups and the optimizer that an engine makes."""
    model = torch.nn.ParameterDict({name: value.clone() for name, value in _filters_as_rows(initial).items()})
    deepspeed.set_optimizer_flags(SimpleNamespace(optimizer_name="muon", optimizer_params=params), model)
    groups = DeepSpeedEngine._muon_param_groups(list(model.parameters()), params)
    final = _train([MuonWithAuxAdam(groups)], dict(model.named_parameters()), list(map(_filters_as_rows, gradients)))
    return {name: weight.view_as(initial[name]) for name, weight in final.items()}


def _lamb(initial: Tensors, gradients: list[Tensors], params: Json) -> Tensors:
    """Algorithm 2 of You et al., "Large Batch Optimization for Deep Learning", with a largest trust ratio."""
    final = {}
    for name, value in initial.items():
        weight = value.double()
        mean, variance = torch.zeros_like(weight), torch.zeros_like(weight)
        for count, step in enumerate(gradients, 1):
            mean, variance = mean.lerp(step[name].double(), 0.1), variance.lerp(step[name].double() ** 2, 0.001)
            direction = mean / (1 - 0.9**count) / ((variance / (1 - 0.999**count)).sqrt() + 1e-6)
            direction += params["weight_decay"] * weight
            trust = (weight.norm() / direction.norm()).clamp(max=params["max_coeff"])
            weight = weight - params["lr"] * trust * direction
        final[name] = weight.float()
    return final


def generate(out: Path, variant: int) -> None:
    rng = rng_for("muon", variant)
    torch.manual_seed(rng.randrange(1 << 32))
    small, large = rng.randrange(9, 14), rng.randrange(19, 30)
    shapes = {
        "hidden_wide": (small, large),
        "hidden_tall": (large, small),
        "hidden_square": (small, small),
        "hidden_stack": (2, 7, 4),
        "hidden_filters": (5, 3, 2, 2),
        "Embed_tokens": (5, 6),
        "lm_head": (5, 6),
        "bias": (small,),
    }
    initial = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    gradients = [{name: 0.01 * torch.randn(shape) for name, shape in shapes.items()} for _ in range(STEPS)]
    adam = {"lr": rng.randrange(2, 9) / 1e3, "betas": [0.8, 0.99], "eps": 1e-4, "weight_decay": 0.2}
    runs = {
        "torch": (_torch, "Muon", {**adam, "muon_lr": rng.randrange(1, 5) / 100, "momentum": 0.9}),
        "deepspeed": (_deepspeed, "Muon", {}),
        "lamb": (_lamb, "Lamb", {"lr": 0.05, "weight_decay": 0.1, "max_coeff": 0.2}),
    }
    sets = {"initial": initial, **{f"gradient-{step}": each for step, each in enumerate(gradients)}}
    sets |= {run: train(initial, gradients, params) for run, (train, _, params) in runs.items()}
    tensors = {f"{prefix}/{name}": value for prefix, each in sets.items() for name, value in each.items()}
    write_tensors(out / "muon" / "tensors.safetensors", tensors)
    blocks = {run: {"type": kind, "params": params} for run, (_, kind, params) in runs.items()}
    write_json(out / "muon" / "runs.json", {"steps": STEPS, **blocks})
