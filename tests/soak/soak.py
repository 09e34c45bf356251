#!/usr/bin/env python3
"""Injects faults into `zero train` and `zero export`, resumes on other layouts, and compares the result's bits.

    tests/soak/soak.py target/debug/zero --faults 1000

Each seed is one training run that meets a dozen faults, one in each job, until a last job finishes it. The seed fixes
the model, the layouts and the faults, though not the interleaving of the ranks. It needs Linux and a C compiler.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from threading import Lock

from faults import KINDS, LONG_TIMEOUT, PHASES, SHORT_TIMEOUT, Fault, Finding, Job
from inputs import Layout, Recipe, write_data, write_model

# Of each run. Those at the export come last, since the steps are then over.
FAULTS = ["load"] * 3 + ["step"] * 3 + ["save"] * 4
EXPORT_FAULTS = 3
# About how many operations of each phase a fault may let pass.
OPERATIONS = {"load": 90, "step": 2, "save": 45, "export": 20}
STOPPED_AND_SAVED = 75


def contents(folder: Path) -> dict[str, bytes]:
    """A result's files, but for the bytes of those that record the layout."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return {name: b"" if name == "training_settings.json" else data for name, data in files.items()}


def metrics(out: Path) -> list[dict[str, object]]:
    return [json.loads(line) | {"seconds": 0} for line in (out / "metrics.jsonl").read_text().splitlines()]


def expect(condition: object, finding: str) -> None:
    if not condition:
        raise Finding(finding)


class Run:
    """One training run, from its first job to its last."""

    def __init__(self, zero: Path, interceptor: Path, scratch: Path, seed: int) -> None:
        self.zero, self.interceptor, self.scratch, self.random = zero, interceptor, scratch, Random(seed)
        self.folder = scratch / "files"
        self.out, self.exported = self.folder / "out", self.folder / "exported"
        self.history: list[Job] = []
        self.folder.mkdir(parents=True)
        write_model(self.folder / "model", self.random)
        write_data(self.folder / "data.jsonl", self.random)
        self.recipe = Recipe.draw(self.random)

    def soak(self) -> None:
        self.launch(self.train(Layout(1, [], {"stage": 3}), None), None)
        self.launch(self.export(), None)
        result, export, lines = contents(self.out / "final"), contents(self.exported), metrics(self.out)
        self.out.rename(self.scratch / "unbroken")
        self.exported.rename(self.scratch / "unbroken-export")

        for phase in [*self.random.sample(FAULTS, len(FAULTS)), *["export"] * (EXPORT_FAULTS - 1), None]:
            fault = self.draw(phase, KINDS) if phase else None
            newest, leftovers = self.newest(), self.leftovers()
            fewest = 2 if fault and fault.kind in ["stop", "suspend"] else 1
            layout = Layout.draw(self.random, newest > 0, fewest, self.scratch)
            status = self.launch(self.train(layout, fault), fault)
            expect(self.newest() >= newest, f"the checkpoint of step {newest} is lost")
            expect(not list(self.out.glob("checkpoints/*.damaged*")), "a good checkpoint was called damaged")
            if fault and fault.kind == "full-disk":
                expect(self.leftovers() <= leftovers, f"a failed job left {self.leftovers()}")
            if status == 0 or (self.out / "final").exists():
                expect((self.out / "final").exists(), "the job succeeded, but left no final/")
                expect(contents(self.out / "final") == result, "final/ differs from the unbroken run's")
                expect(metrics(self.out) == lines, "metrics.jsonl differs from the unbroken run's")

        # One process has no rank to stop, and no signal to handle.
        for fault in [self.draw("export", ["kill", "io-error", "full-disk"]), None]:
            shutil.rmtree(self.exported, ignore_errors=True)
            before = set(self.folder.iterdir())
            status = self.launch(self.export(), fault)
            if status == 0 or list(self.exported.glob("[!.]*")):
                expect(contents(self.exported) == export, "the export differs from the unbroken run's")
            elif status > 0:
                expect(set(self.folder.iterdir()) <= before, "a failed export left a folder")

    def draw(self, phase: str, kinds: list[str]) -> Fault:
        kind = self.random.choice(kinds)
        # Few operations need space.
        operations = OPERATIONS[phase] // (1 if kind != "full-disk" else 30 if phase == "load" else 2)
        return Fault(kind, phase, self.random.randrange(operations))

    def train(self, layout: Layout, fault: Fault | None) -> list[str]:
        config = self.folder / "config.json"
        config.write_text(json.dumps(self.recipe.config | {"zero_optimization": layout.zero}))
        timeout = SHORT_TIMEOUT if fault and fault.kind in ["stop", "suspend"] else LONG_TIMEOUT
        files = {"--model": "model", "--data": "data.jsonl", "--config": "config.json", "--out": "out"}
        flags = [word for flag, name in files.items() for word in [flag, str(self.folder / name)]]
        flags += f"--resume --threads 1 --ranks {layout.ranks} --timeout {timeout}".split()
        # A fault that the job survives must not let it use up the steps.
        if fault and fault.phase != "export" and fault.kind == "suspend":
            flags += ["--max-time", str(SHORT_TIMEOUT)]
        return [str(self.zero), "train", *flags, *self.recipe.flags, *layout.flags]

    def export(self) -> list[str]:
        checkpoint = self.out / f"checkpoints/step-{self.newest()}"
        return [str(self.zero), "export", str(checkpoint), "--out", str(self.exported)]

    def launch(self, command: list[str], fault: Fault | None) -> int:
        job = Job(command, self.folder, self.interceptor, Random(self.random.random()), fault)
        self.history.append(job)
        status = job.run()
        kind = fault.kind if fault and fault.struck else None
        allowed = {
            None: [0, STOPPED_AND_SAVED] if "--max-time" in command else [0],
            "suspend": [0, STOPPED_AND_SAVED],
            "terminate": [0, STOPPED_AND_SAVED],
            "kill": [0, 1, -9],
            "stop": [0, 1],
            "io-error": [0, 1, 2],
            "full-disk": [0, 1, 2],
        }
        expect(status in allowed[kind] and "panicked" not in job.log, f"the job ended with status {status}")
        expect(status not in [1, 2] or "error" in job.log, "the job failed with no message")
        if status in [1, 2] and kind in ["io-error", "full-disk"]:
            expect("os error" in job.log and "damaged" not in job.log, "the I/O error is not reported as itself")
        if status == 1 and kind == "stop":
            expect("rank" in job.log.partition("error")[2], "the stopped rank is not named")
        return status

    def newest(self) -> int:
        names = [path.name.removeprefix("step-") for path in self.out.glob("checkpoints/step-*")]
        steps = [name.removesuffix(".replaced") for name in names]
        return max((int(step) for step in steps if step.isdigit()), default=0)

    def leftovers(self) -> set[Path]:
        return set(self.out.rglob("*.partial"))

    def struck(self) -> list[Fault]:
        return [job.fault for job in self.history if job.fault and job.fault.struck]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zero", type=Path, help="the binary")
    parser.add_argument("--faults", type=int, default=1000, help="start runs until this many faults have struck")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the others count up from it")
    parser.add_argument("--jobs", type=int, default=3, help="runs at a time")
    arguments = parser.parse_args()

    scratch = Path(tempfile.mkdtemp(prefix="zero-soak-")).resolve()
    interceptor = scratch / "intercept.so"
    source = Path(__file__).with_name("intercept.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", interceptor, source, "-ldl"], check=True)
    seeds, lock = itertools.count(arguments.seed), Lock()
    struck: Counter[tuple[str, str]] = Counter()
    outcomes: list[bool] = []

    def work(_: int) -> None:
        while struck.total() < arguments.faults and outcomes.count(False) < 10:
            seed = next(seeds)
            run = Run(arguments.zero.resolve(), interceptor, scratch / str(seed), seed)
            try:
                run.soak()
                shutil.rmtree(run.scratch)
                report = ""
            except Finding as finding:
                last = run.history[-1]
                report = f"seed {seed}: {finding}\n  {last.fault}\n  {' '.join(last.command)}\n{last.log}"
            with lock:
                struck.update((fault.kind, fault.phase) for fault in run.struck())
                outcomes.append(not report)
                print(report or f"seed {seed}: the same bits; {struck.total()} faults so far", flush=True)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(work, range(arguments.jobs)))
    print(f"\n{'':10}" + "".join(f"{phase:>8}" for phase in PHASES))
    for kind in KINDS:
        print(f"{kind:10}" + "".join(f"{struck[kind, phase]:8}" for phase in PHASES))
    print(f"{struck.total()} faults in {len(outcomes)} runs, of which {outcomes.count(False)} went wrong")
    if not all(outcomes):
        print(f"their files are in {scratch}")
        return 1
    shutil.rmtree(scratch)
    return 0


if __name__ == "__main__":
    sys.exit(main())
