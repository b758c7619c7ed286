"""Runs the checks one by one on a temporary server and worker, and records their results in a file."""

import contextlib
import os
import platform
import secrets
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from sweepd import __version__
from sweepd.client import Client
from sweepd.client.results import TrialResult
from sweepd.errors import InputError, SweepdError
from sweepd.memory import MIB
from sweepd.settings import Settings
from sweepd.text import listed
from sweepd_workers.doctor import examine
from sweepd_workers.machine.devices import Gpu, read_load
from sweepd_workers.machine.health import installed_driver, installed_torch
from sweepd_workers.machine.slots import reserve
from sweepd_workers.proof.checks import CHECKS, Check, CheckContext, Failed, Skipped

POLL_SECONDS = 0.1
STOP_SECONDS = 15  # a guess
TRIALS = "sweepd_workers.proof.trials"
COMMON_KEYS: dict[str, Any] = {
    "search": "grid",
    "pruner": "none",
    "code": None,
    "data": [],
    "checkpoints": {"every": None},  # a timed checkpoint would add a host sync at random
}
LOG_CHARACTERS = 4_000
EXIT_STATUSES = {"proved": 0, "failed": 1, "unfinished": 1, "no_gpu": 3}
CheckStatus = Literal["passed", "failed", "skipped"]


class Exited(SweepdError):
    """The server or the worker is gone."""


class Service:
    """A real server and worker in a temporary home, isolated from the user's settings.

    Both stop when their standard input closes, so neither outlives this process, even if it is killed.
    """

    def __init__(self, gpu: Gpu | None, slots: int, deadline: float) -> None:
        self.slots = slots
        self._token = secrets.token_hex(16)
        with contextlib.ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="sweepd-proof-", ignore_cleanup_errors=True)
            self.folder = Path(stack.enter_context(folder))
            server = self._start(stack, "serve", "--port", "0")
            # The caller holds the card's lock, so that no other worker takes it between two services.
            device = ["--gpu", gpu.index, "--share"] if gpu else ["--cpu"]
            worker = self._start(stack, "worker", *device, "--slots", str(slots), "--grace", "0")
            self._processes = {"server": server, "worker": worker}
            assert server.stdout
            assert worker.stdin
            if not select.select([server.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise TimeoutError
            if not (announcement := server.stdout.readline().split()):
                raise self._exited("server")
            with contextlib.suppress(BrokenPipeError):  # it has failed, which `run` finds
                os.write(worker.stdin.fileno(), announcement[0] + b"\n")
            client = Client(announcement[0].decode(), token=self._token, home=self.folder / "home")
            self._client = stack.enter_context(client)
            self._resources = stack.pop_all()

    def run(self, document: Mapping[str, Any], deadline: float, seen: list[TrialResult]) -> list[TrialResult]:
        """Runs a sweep to its end and returns its trials. They are added to `seen` even if it times out."""
        sweep = self._client.submit(dict(document))
        try:
            while (info := sweep.status()).state == "running":
                for name, process in self._processes.items():
                    if process.poll() is not None:
                        raise self._exited(name)
                if time.monotonic() >= deadline:
                    raise TimeoutError
                time.sleep(POLL_SECONDS)
        finally:
            trials = sweep.trials()
            seen += trials
        if info.state != "finished":
            raise SweepdError(f"Its sweep is {info.state}. {info.reason}")
        return trials

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def close(self) -> None:
        self._resources.close()

    def _start(self, stack: contextlib.ExitStack, *arguments: str) -> "subprocess.Popen[bytes]":
        env = {name: value for name, value in os.environ.items() if not name.startswith("SWEEPD_")}
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sweepd", *arguments, "--attached"],
                env=env | {"SWEEPD_HOME": str(self.folder / "home"), "SWEEPD_TOKEN": self._token},
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        stack.callback(_stop, process)
        return process

    def _exited(self, name: str) -> Exited:
        return Exited(f"The {name} has exited. {''.join(self.log.strip().splitlines()[-1:])}")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Never waits without end, since a process that is stuck in the driver survives even SIGKILL."""
    for pipe in filter(None, [process.stdin, process.stdout]):
        pipe.close()
    for _ in range(2):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()


class CheckResult(BaseModel):
    check: str
    verdict: CheckStatus
    detail: str
    seconds: float = 0
    measurements: dict[str, Any] = {}
    logs: dict[str, str] = {}  # only if the check failed


class Proof(BaseModel):
    """The contents of the results file."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    verdict: Literal["proved", "no_gpu", "failed", "unfinished"] = "unfinished"
    started_at: datetime
    versions: dict[str, str | None]
    gpu: dict[str, Any] | None
    findings: list[dict[str, str]] = []
    checks: list[CheckResult] = []


def prove(path: Path, wanted: str | None, settings: Settings, show: Callable[[str, str, str], None]) -> Proof:
    """Runs every check. The file is written after each, so it shows how far a machine got before it froze."""
    _refuse_to_overwrite(path)
    with contextlib.closing(reserve(wanted, fix="Wait, or name another with --gpu")) as reservation:
        if len(reservation.gpus) > 1:
            raise InputError(f"--gpu {wanted} names {len(reservation.gpus)} GPUs; prove one at a time.")
        gpu = next(iter(reservation.gpus), None)
        proof = Proof(started_at=datetime.now(UTC), versions=_versions(), gpu=_describe(gpu) if gpu else None)
        _write(proof, path)
        for finding in examine(settings, reservation.gpus):
            proof.findings.append(finding._asdict())
            show(*finding)
        with contextlib.closing(Runner(gpu)) as runner:
            for result in runner.run_all(CHECKS):
                proof.checks.append(result)
                _write(proof, path)
                show(result.check, result.verdict, result.detail)
    proof.verdict = "failed" if _failures(proof) else "proved" if gpu else "no_gpu"
    _write(proof, path)
    return proof


def summary(proof: Proof, path: Path) -> str:
    skipped = [result.check for result in proof.checks if result.verdict == "skipped"]
    if failures := _failures(proof):
        verdict = f"This machine is not proved: see {listed(failures)}."
    elif proof.gpu:
        verdict = f"The {proof.gpu['name']} is proved" + (f", but for {listed(skipped)}." if skipped else ".")
    else:
        verdict = "Nothing failed on the CPU, but no GPU was proved."
    return f"{verdict} The results are in {path}."


class Runner:
    """The checks share a service for as long as none fails, since a failure may leave a trial or the worker stuck."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._service: Service | None = None
        self._has_worked = self._cannot_start = False

    def run_all(self, checks: Sequence[Check]) -> Iterator[CheckResult]:
        for check in checks:
            if self._cannot_start:
                yield CheckResult(check=check.name, verdict="skipped", detail="No trial can be started.")
            else:
                yield self.run(check)

    def run(self, check: Check) -> CheckResult:
        started, seen = time.monotonic(), list[TrialResult]()
        deadline = started + check.seconds

        def sweep(function: str, fuse: int = False, slots: int = 1, **grid: list[Any]) -> list[TrialResult]:
            if self._service and self._service.slots != slots:
                self.close()
                seen.clear()  # their logs go with that service
            self._service = self._service or Service(self._gpu, slots, deadline)
            document = {"name": check.name, "run": f"{TRIALS}:{function}", "parameters": grid, **COMMON_KEYS}
            return self._service.run(document | {"fuse": fuse}, deadline, seen)

        with tempfile.TemporaryDirectory(prefix="sweepd-proof-", ignore_cleanup_errors=True) as folder:
            context = CheckContext(self._gpu, Path(folder), sweep)
            verdict, detail = self._evaluate(check, context, seen)
            self._has_worked |= bool(seen)
            result = CheckResult(check=check.name, verdict=verdict, detail=detail, measurements=context.measurements)
            result.seconds = round(time.monotonic() - started, 1)
            if verdict == "failed":
                result.logs = self._logs(seen)
                self.close()
        return result

    def close(self) -> None:
        if self._service:
            self._service.close()
            self._service = None

    def _evaluate(self, check: Check, context: CheckContext, seen: list[TrialResult]) -> tuple[CheckStatus, str]:
        try:
            return "passed", check.run(context)
        except Skipped as why:
            return "skipped", str(why)
        except TimeoutError:
            states = listed(f"{trial.number} is {trial.state}" for trial in seen)
            progress = f"Trial {states}" if seen else "No trial began"
            return "failed", f"It did not end in {check.seconds:g} s. {progress}."
        except (Failed, SweepdError) as error:
            self._cannot_start = isinstance(error, Exited) and not (self._has_worked or seen)
            return "failed", str(error)
        except Exception as error:  # such as a metric that a trial did not report
            return "failed", f"It could not be judged ({error!r})."

    def _logs(self, trials: list[TrialResult]) -> dict[str, str]:
        logs = {"server and worker": self._service.log} if self._service else {}
        with contextlib.suppress(SweepdError):
            for trial in trials:
                logs[f"trial {trial.number}"] = trial.log()
        return {name: log[-LOG_CHARACTERS:] for name, log in logs.items() if log}


def _failures(proof: Proof) -> list[str]:
    problems = [finding["check"] for finding in proof.findings if finding["verdict"] == "problem"]
    return [*dict.fromkeys(problems), *(result.check for result in proof.checks if result.verdict == "failed")]


def _versions() -> dict[str, str | None]:
    torch, driver = installed_torch(), installed_driver()
    return {
        "sweepd": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": torch.version if torch else None,
        "torch_cuda": torch.cuda if torch else None,
        "driver": driver.version if driver else None,
        "driver_cuda": driver.cuda if driver else None,
    }


def _describe(gpu: Gpu) -> dict[str, Any]:
    size = read_load([gpu]).memory_total
    return {"name": gpu.name, "index": gpu.index, "uuid": gpu.uuid, "memory_mib": size and size // MIB}


def _refuse_to_overwrite(path: Path) -> None:
    """Only an earlier proof may be overwritten, since `--prove sweep.yaml` is an easy mistake."""
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                Proof.model_validate_json(file.read(10**7))
    except (OSError, ValueError):
        raise InputError(f"{path} is there already, and is no earlier proof; name a new file.") from None


def _write(proof: Proof, path: Path) -> None:
    try:
        path.write_text(f"{proof.model_dump_json(indent=2)}\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {path} ({error.strerror}); name another file.") from None
