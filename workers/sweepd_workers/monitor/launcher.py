"""Starts a trial's process from a fork server: the worker's own, or one that has loaded a sweep's `preload`."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

from sweepd.errors import SweepdError
from sweepd.protocol import Assignment
from sweepd_workers.channel import FromTrial, Job, LineSocket, Task
from sweepd_workers.machine.devices import Gpu
from sweepd_workers.machine.folders import Folders
from sweepd_workers.outcomes import outcome_of_exit

# These three limits are guesses.
PROBE_SECONDS = 120
PRELOAD_SECONDS = 30 * 60  # or the sweep's `stall_timeout`, if that is longer
MAX_PRELOADS = 2  # each holds its sweep's data in memory
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# With SLURM_NTASKS, Lightning would take the trial for a task of `srun`, and requeue the worker's job.
_WITHHELD_VARIABLES = ("SWEEPD_TOKEN", "SWEEPD_DB", "SLURM_NTASKS", "RANK", "LOCAL_RANK", "WORLD_SIZE")
# These variables are read as Python or torch loads, which in a fork has already happened.
_START_UP_VARIABLE = re.compile(r"PYTHON|TORCH|(LD|MALLOC|OMP|MKL|KMP|OPENBLAS|NPY|PYTORCH|ATEN)_")


class RunningTrial:
    """The worker's connections to a trial: its messages, its output, and a lifeline to its supervisor.

    The supervisor sends the trial's process id and then its exit code, and kills it when the lifeline is closed.
    """

    trials, is_eldest = 1, True  # as for a member of a fused group

    def __init__(self, lifeline: socket.socket, channel: LineSocket, log: int, job_file: IO[bytes]) -> None:
        self.lifeline = lifeline
        self.channel = channel
        self.log = log
        self.on_ending: Callable[[], None] = lambda: None
        os.set_blocking(log, False)
        self._job_file = job_file
        self._has_ended = False
        self._received = b""
        self._supervisor: int | None = None
        self._reading = threading.Lock()  # each member of a fused group has a thread

    def begin(self, job: Job) -> None:
        """The process waits for an empty line, and then reads its job."""
        self.job = job
        self._job_file.write(job.model_dump_json().encode())
        self._job_file.flush()
        self.channel.send_line(b"")

    def has_ended(self, timeout: float = 0) -> bool:
        while not self._has_ended and select.select([self.lifeline], [], [], timeout)[0]:
            with self._reading:
                if not self._has_ended and select.select([self.lifeline], [], [], 0)[0]:
                    self.read_supervisor()
        return self._has_ended

    def read_supervisor(self) -> bool:
        """Call when `lifeline` is readable. Returns False once the trial's whole process tree has ended."""
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self.lifeline.recv(64)
        self._received += data
        numbers = self._received.split()
        if not data and len(numbers) == 1:  # the supervisor was itself killed
            with contextlib.suppress(OSError):
                os.killpg(int(numbers[0]), signal.SIGKILL)
        self._has_ended = not data or self._received.count(b"\n") >= 2
        return not self._has_ended

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal, and None if the supervisor died before it could send the code."""
        numbers = self._received.split()
        return int(numbers[1]) if len(numbers) > 1 else None

    @property
    def supervisor(self) -> int | None:
        """The supervisor's process id, once the trial has started. The supervisor leads the trial's session."""
        with contextlib.suppress(IndexError, OSError):
            self._supervisor = self._supervisor or os.getsid(int(self._received.split()[0]))
        return self._supervisor

    def signal(self, number: int) -> None:
        with contextlib.suppress(IndexError, OSError):
            os.kill(int(self._received.split()[0]), number)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def release(self) -> None:
        """Its trial needs the process no more."""
        self.kill()

    def close(self) -> None:
        self.lifeline.close()
        self.channel.close()
        os.close(self.log)
        with contextlib.suppress(OSError):  # a full disk, for which `begin` has already raised
            self._job_file.close()


def needs_fresh_start(env: Iterable[str]) -> bool:
    return any(map(_START_UP_VARIABLE.match, env))


def chosen_threads(env: dict[str, str]) -> int:
    """Returns OMP_NUM_THREADS as the sweep sets it, or else the worker; 0 if neither does."""
    chosen = env.get("OMP_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdecimal() else 0


class ForkServer:
    """The worker's handle on a fork server, which imports torch while the worker does other things."""

    def __init__(self, env: Mapping[str, str], *arguments: str, cwd: Path | None = None) -> None:
        self._is_ready = False
        self._spare: RunningTrial | None = None
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sweepd_workers.runtime.fork_server", str(theirs.fileno()), *arguments],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self, is_wanted: Callable[[], bool] = lambda: True) -> bool:
        while not self._is_ready and is_wanted():
            if select.select([self._control], [], [], 0.1)[0]:
                self._is_ready = bool(self._control.recv(1))
                break
        return self._is_ready

    @contextlib.contextmanager
    def fork(self, job: Job) -> Iterator[RunningTrial]:
        """Runs a job in a new process. To save time, that process is forked while the previous trial is ending."""
        with self._lock:
            spare, self._spare = self._spare, None
        if spare and spare.has_ended():
            spare.close()
            spare = None
        with contextlib.closing(spare or self._fork()) as process:
            process.begin(job)
            process.on_ending = self._fork_spare
            yield process
        self._fork_spare()

    def _fork_spare(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # then the next trial tries for itself
            self._spare = self._spare or self._fork()

    def _fork(self) -> RunningTrial:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            job_file = ours.enter_context(tempfile.TemporaryFile())
            lifeline, their_lifeline = socket.socketpair()
            channel, their_channel = socket.socketpair()
            log, their_log = os.pipe()
            theirs.callback(os.close, their_log)
            process = ours.enter_context(contextlib.closing(RunningTrial(lifeline, LineSocket(channel), log, job_file)))
            sockets = [theirs.enter_context(each).fileno() for each in (their_lifeline, their_channel)]
            socket.send_fds(self._control, [b"!"], [*sockets, job_file.fileno(), their_log])
            ours.pop_all()
        return process

    def close(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None
        self._control.close()
        self._process.kill()
        self._process.wait()


class Launcher:
    def __init__(self, gpus: Sequence[Gpu], token: str | None = None) -> None:
        self.gpus = gpus
        self._token = token
        self._spawns = sys.platform != "linux"  # forking after torch has loaded is safe only there
        self._server = self._start_server()
        self._restarting = threading.Lock()

    def wait_until_ready(self) -> ForkServer:
        with self._restarting:
            if not self._server.is_alive:  # killed, perhaps for memory
                self._server.close()
                self._server = self._start_server()
            if not self._server.wait_until_ready():
                raise SweepdError("The worker cannot load torch (see the error above); repair this Python environment.")
            return self._server

    def probe_gpus(self) -> dict[Gpu, str]:
        """Returns the GPUs that fail a probe. Switches from forking to spawning if only spawning works."""

        def faults() -> dict[Gpu, str]:
            with ThreadPoolExecutor() as threads:
                return {gpu: it for gpu, it in zip(self.gpus, threads.map(self.probe, self.gpus), strict=True) if it}

        found = faults()
        if len(found) == len(self.gpus) > 0 and not self._spawns:
            self._spawns = True
            found = faults()
            self._spawns = len(found) < len(self.gpus)
        return found

    def launch(
        self, task: Task, gpus: Sequence[Gpu], threads: int, server: ForkServer | None = None
    ) -> contextlib.AbstractContextManager[RunningTrial]:
        """Starts the trial's process. A preloaded `server` must have been started with the sweep's `env`."""
        env = task.assignment.env
        spawn = (self._spawns or needs_fresh_start(env)) and not (server or task.assignment.command)
        threads = chosen_threads(env) or max(threads // task.assignment.processes, 1)
        return (server or self.wait_until_ready()).fork(_job(task, gpus, threads, env, spawn=spawn))

    def probe(self, gpu: Gpu, server: ForkServer | None = None) -> str | None:
        """Uses the GPU once in a new process, and returns what went wrong, if anything."""
        with (server or self.wait_until_ready()).fork(_job(None, [gpu], 1, {}, spawn=self._spawns)) as process:
            deadline = time.monotonic() + PROBE_SECONDS
            while select.select([process.lifeline], [], [], max(deadline - time.monotonic(), 0))[0]:
                if not process.read_supervisor():
                    break
            else:
                return f"it did not answer in {PROBE_SECONDS} s"
            lines = process.channel.receive()
        outcome = FromTrial.model_validate_json(lines[0]).outcome if lines else outcome_of_exit(process.exit_code)
        return outcome.reason if outcome else None

    @property
    def forks(self) -> bool:
        return not self._spawns

    def environment(self) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not self._is_withheld(name, value)}
        return env | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in self.gpus), "PYTHONUNBUFFERED": "1"}

    def close(self) -> None:
        self._server.close()

    def _start_server(self) -> ForkServer:
        return ForkServer(self.environment(), "bare" if self._spawns else "torch")

    def _is_withheld(self, name: str, value: str) -> bool:
        """The token is withheld under any name, provided that it is too long to be in a value by chance."""
        return name in _WITHHELD_VARIABLES or bool(self._token and len(self._token) >= 12 and self._token in value)


def _job(task: Task | None, gpus: Sequence[Gpu], threads: int, env: dict[str, str], *, spawn: bool) -> Job:
    limits = {name: os.environ.get(name, str(threads)) for name in THREAD_VARIABLES}
    env = {**limits, **env, "CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in gpus)}
    return Job(task=task, gpu_uuids=[gpu.uuid for gpu in gpus], threads=threads, env=env, spawn=spawn)


class Preloaded(NamedTuple):
    server: ForkServer | None  # None if preloading failed, so that each trial loads for itself
    folder: Path
    resources: contextlib.ExitStack


class PreloadCache:
    """Keeps fork servers that have loaded a sweep's `preload`. The least recently used idle one is evicted."""

    def __init__(self, launcher: Launcher, folders: Folders) -> None:
        self._launcher, self._folders = launcher, folders
        self._kept: dict[str, Preloaded] = {}  # the most recently used comes last
        self._borrowed: list[Preloaded] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, assignment: Assignment, is_wanted: Callable[[], bool]) -> Iterator[Preloaded]:
        key = assignment.model_dump_json(include={"code", "data", "env", "preload"})
        with self._lock:
            known = self._kept.pop(key, None)
            if known and known.server and not known.server.is_alive:
                self._kept[f"{key} {known.folder}"], known = known, None  # a trial may still be using its folder
            entry = self._kept[key] = known or self._start(assignment, is_wanted)
            self._borrowed.append(entry)
            for old in list(self._kept)[:-MAX_PRELOADS]:
                if self._kept[old] not in self._borrowed:
                    self._kept.pop(old).resources.close()
        try:
            yield entry
        finally:
            self._borrowed.remove(entry)

    def close(self) -> None:
        for each in self._kept.values():
            each.resources.close()

    def _start(self, assignment: Assignment, is_wanted: Callable[[], bool]) -> Preloaded:
        limit = assignment.stall_timeout if isinstance(assignment.stall_timeout, float) else 0
        deadline, launcher = time.monotonic() + max(limit, PRELOAD_SECONDS), self._launcher
        if not launcher.forks:
            return Preloaded(None, Path(), contextlib.ExitStack())
        # Neither a thread pool nor an initialized CUDA driver would survive the fork.
        safe = {**dict.fromkeys(THREAD_VARIABLES, "1"), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        env = {**launcher.environment(), **assignment.env, **safe}
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(self._folders.working_folder(assignment))
            root = str(folder if assignment.code else Path.cwd())
            server = ForkServer(env, "torch", root, *assignment.preload, cwd=folder)
            stack.callback(server.close)
            is_ready = server.wait_until_ready(lambda: is_wanted() and time.monotonic() < deadline)
            if is_ready and not any(launcher.probe(gpu, server) for gpu in launcher.gpus[:1]):
                return Preloaded(server, folder, stack.pop_all())
        return Preloaded(None, folder, contextlib.ExitStack())
