"""One job, with a fault injected at one of its file operations."""

import contextlib
import errno
import os
import select
import signal
import socket
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

KINDS = ["kill", "terminate", "stop", "suspend", "io-error", "full-disk"]
PHASES = ["load", "step", "save", "export"]
NEED_SPACE = {"write", "create", "mkdir"}
# Seconds. Without a stop or a suspension, the job's timeout is never meant to run out.
SHORT_TIMEOUT, LONG_TIMEOUT = 2, 60
# A job that has not ended this long after its start hangs.
DEADLINE = 45


class Finding(Exception):
    """The job did something that it must not."""


@dataclass
class Fault:
    kind: str
    phase: str
    # Operations of the phase to let pass first.
    countdown: int
    # The operation that it struck, once it has.
    struck: str | None = None

    def waits_for(self, phase: str, operation: str) -> bool:
        fits = self.kind != "full-disk" or operation in NEED_SPACE
        return self.struck is None and phase == self.phase and fits


@dataclass
class Job:
    """A command in a process group of its own. `folder` holds all the files that it is asked about."""

    command: list[str]
    folder: Path
    interceptor: Path
    random: Random
    fault: Fault | None
    log: str = ""
    training: bool = False
    process: subprocess.Popen[bytes] = field(init=False)

    def run(self) -> int:
        address, log = self.folder.parent / "socket", self.folder.parent / "log"
        address.unlink(missing_ok=True)
        environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(self.folder.parent / "hub")}
        environment |= {"LD_PRELOAD": str(self.interceptor), "SOAK_SOCKET": str(address)}
        environment |= {"SOAK_FOLDER": f"{self.folder}/"}
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server, log.open("wb") as output:
            server.bind(str(address))
            server.listen(64)
            # Every process inherits the pipe, so it closes when the last has gone.
            self.process = subprocess.Popen(
                self.command, env=environment, stdout=subprocess.PIPE, stderr=output, start_new_session=True
            )
            try:
                self.serve(server)
            finally:
                self.signal_all(signal.SIGKILL)
                self.process.communicate()
                self.log = log.read_text(errors="replace")
        return self.process.returncode

    def serve(self, server: socket.socket) -> None:
        assert self.process.stdout
        pipe, deadline = self.process.stdout.fileno(), time.monotonic() + DEADLINE
        while True:
            ready = select.select([server.fileno(), pipe], [], [], max(0, deadline - time.monotonic()))[0]
            if time.monotonic() > deadline:
                raise Finding(f"the job hangs: it has not ended after {DEADLINE} s")
            if pipe in ready and not os.read(pipe, 1 << 16):
                self.process.wait()
                return
            if server.fileno() in ready:
                with server.accept()[0] as caller, contextlib.suppress(ConnectionError):
                    self.answer(caller)

    def answer(self, caller: socket.socket) -> None:
        question = caller.recv(8192).decode()
        if not question:
            return
        pid, operation, path = question.split(" ", 2)
        fault, phase = self.fault, self.phase_of(operation, path)
        if fault and fault.waits_for(phase, operation):
            fault.countdown -= 1
            if fault.countdown < 0:
                fault.struck = f"{operation} {path}"
                return self.strike(fault, caller, int(pid))
        is_full = fault and fault.kind == "full-disk" and fault.struck and operation in NEED_SPACE
        caller.send(bytes([errno.ENOSPC if is_full else 0]))

    def phase_of(self, operation: str, path: str) -> str:
        if path == "out/metrics.jsonl" and operation == "write":
            self.training = True
            return "step"
        if self.command[1] == "export" or (".final" in path and operation != "stat"):
            return "export"
        if not self.training:
            return "load"
        return "save" if path.startswith("out/checkpoints") else "other"

    def strike(self, fault: Fault, caller: socket.socket, pid: int) -> None:
        if fault.kind in ["io-error", "full-disk"]:
            errors = [errno.EIO, errno.ESTALE, errno.EACCES] if fault.kind == "io-error" else [errno.ENOSPC]
            caller.send(bytes([self.random.choice(errors)]))
            return
        # A step has one file operation, at its end, so signals wait for some moment of the next.
        if fault.phase == "step":
            caller.send(b"\0")
            time.sleep(self.random.uniform(0, 0.01))
        victim = self.random.choice([pid, *self.ranks()])
        with contextlib.suppress(ProcessLookupError):
            if fault.kind == "suspend":
                self.signal_all(signal.SIGSTOP)
                time.sleep(SHORT_TIMEOUT * 1.25)
                self.signal_all(signal.SIGCONT)
            elif fault.kind == "stop" and victim == self.process.pid:
                # The launcher is no rank, and nothing watches it. The fault waits for the next operation.
                fault.struck = None
            elif fault.kind == "stop":
                os.kill(victim, signal.SIGSTOP)
            else:
                polite = self.random.choice([signal.SIGTERM, signal.SIGHUP])
                # One rank, the launcher, or all.
                target = self.random.choice([victim, victim, self.process.pid, -self.process.pid])
                os.kill(target, signal.SIGKILL if fault.kind == "kill" else polite)
        if fault.phase != "step":
            caller.send(b"\0")

    def ranks(self) -> list[int]:
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        with contextlib.suppress(OSError):
            return [int(child) for children in lists for child in children.read_text().split()]
        return []

    def signal_all(self, number: int) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)
