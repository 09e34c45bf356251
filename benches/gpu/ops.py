"""The steps that run single ops: against PyTorch in fp64, under compute-sanitizer, and against the clock."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cases
import torch
from cases import Case, formula
from common import DEVICE, PROBE, SCRATCH, SMALL, Tensors, execute, load, synchronize, within

# Of an error, over the largest true value. Two roundings in half precision; in fp32, sums of thousands of terms.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-4}
REPEATS = 1 if SMALL else 20


def run_ours(name: str, chosen: Iterable[Case], repeats: int) -> Iterator[tuple[Case, torch.Tensor, Tensors | None]]:
    """Each case, its `dy`, and its outputs if it ran."""
    torch.manual_seed(0)
    entries = [(case, SCRATCH / name / f"{index}-{case.op}") for index, case in enumerate(chosen)]
    gradients = [case.write(folder, repeats) for case, folder in entries]
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
    # A fault on the GPU spoils its process, so a new one takes the cases after it.
    pending = [folder for _, folder in entries]
    while pending and not execute(PROBE, "ops", *pending):
        pending = [folder for folder in pending if not (folder / "outputs.safetensors").exists()][1:]
    for (case, folder), dy in zip(entries, gradients, strict=True):
        outputs = folder / "outputs.safetensors"
        if not outputs.exists():
            print(f"FAILED {case.name} did not run")
        yield case, dy, load(outputs) if outputs.exists() else None
    shutil.rmtree(SCRATCH / name)


def compare(case: Case, dy: torch.Tensor, ours: Tensors) -> bool:
    inputs, kept, x = case.variables(torch.float64), ours["kept"] != 0, case.inputs["x"]
    y = formula(case, inputs, kept)
    gradients = torch.autograd.grad(y, [inputs[name] for name in case.wanted], dy.double())
    wanted = {"y": y.detach()} | dict(zip(case.wanted, gradients, strict=True))
    errors = {name: (ours[name].double() - want).abs().max() / want.abs().max() for name, want in wanted.items()}
    worst = max(errors, key=lambda name: errors[name].nan_to_num(torch.inf).item())
    title = f"{case.name}, {x.dtype} {list(x.shape)}"
    passed = within(f"{title}, worst in {worst}", errors[worst].item(), TOLERANCES[x.dtype])
    if share := case.options.get("dropout"):
        deviation = (share * (1 - share) / kept.numel()) ** 0.5
        passed &= within(f"{title}, share dropped", abs(1 - kept.double().mean().item() - share), 5 * deviation)
    return passed


def accuracy() -> bool:
    chosen = (case for dtype in TOLERANCES for case in cases.checked(dtype, SMALL))
    return all([ours is not None and compare(case, dy, ours) for case, dy, ours in run_ours("accuracy", chosen, 0)])


def sanitizer() -> bool | None:
    homes = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    path = os.pathsep.join([os.environ.get("PATH", ""), *(str(Path(home, "bin")) for home in homes if home)])
    program = shutil.which("compute-sanitizer", path=path)
    if program is None:
        print("compute-sanitizer is not in PATH or CUDA_HOME")
        return None
    folders: list[Path] = []
    for case in (case for dtype in [torch.bfloat16, torch.float32] for case in cases.checked(dtype, small=True)):
        folders.append(SCRATCH / "sanitizer" / f"{len(folders)}-{case.op}")
        case.write(folders[-1], 0)
    flags = ["--error-exitcode", "1", "--print-limit", "10", "--report-api-errors", "no"]
    tools = ["memcheck", "synccheck", "initcheck", "racecheck"]
    return all([execute(program, "--tool", tool, *flags, PROBE, "ops", *folders) for tool in tools])


def seconds(work: Callable[[], object]) -> float:
    """Timed as the probe does: launches back to back, after one to warm up."""
    work()
    synchronize()
    start = time.perf_counter()
    for _ in range(REPEATS):
        work()
    synchronize()
    return (time.perf_counter() - start) / REPEATS


def report_rate(case: Case, dy: torch.Tensor, ours: Tensors, copy_rate: float) -> None:
    inputs = case.variables()
    leaves = [inputs[name] for name in case.wanted]
    theirs = [
        seconds(lambda: formula(case, inputs)),
        seconds(lambda: torch.autograd.grad(formula(case, inputs), leaves, dy)),
    ]
    forward, both = ours["forward"].item(), ours["both"].item()
    if case.flops:
        rate = f"{case.flops[1] / both / 1e12:.4g} TFLOP/s in both"
    else:
        read = dy.nbytes if case.op == "embedding" else sum(tensor.nbytes for tensor in inputs.values())
        speed = (read + dy.nbytes) / forward
        rate = f"{speed / 1e9:.4g} GB/s forward, {speed / copy_rate:.0%} of a copy"
    times = "".join(f"{1e3 * time:10.3f}" for time in [forward, theirs[0], both, theirs[1]])
    print(f"{case.name:28}{times}{theirs[1] / both:8.2f}x  {rate}", flush=True)


def rates() -> bool:
    source = torch.zeros(2**20 if SMALL else 2**29, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    passed = True
    for index, (case, dy, ours) in enumerate(run_ours("rates", cases.timed(), REPEATS)):
        if index == 0:
            print(f"A copy reads and writes {copy_rate / 1e9:.4g} GB/s. Times are in ms.")
            print(f"{'':28}{'forward':>10}{'PyTorch':>10}{'both':>10}{'PyTorch':>10}{'speed-up':>9}")
        if ours is None:
            passed = False
        else:
            report_rate(case, dy, ours, copy_rate)
    return passed
