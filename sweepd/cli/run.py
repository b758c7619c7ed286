"""`sweepd run`: a server, workers and a client, all on this machine.

The server and the workers are an ordinary `sweepd serve` and `sweepd worker`. They stop when their standard input
closes, so none outlives the run, even if it is killed. Each has its own session, so Ctrl-C reaches only the run.
"""

import contextlib
import fcntl
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import psutil
from rich.console import Console, Group, RenderableType

from sweepd.cli import views
from sweepd.cli.options import require_one_kind
from sweepd.cli.progress import Progress
from sweepd.cli.resume import FileSweeps
from sweepd.client import Client, Sweep
from sweepd.errors import InputError, Refused, SweepdError, Unavailable
from sweepd.lifecycle import Shutdown, is_running
from sweepd.parts import load_part
from sweepd.protocol import Presence, SweepInfo
from sweepd.settings import Settings
from sweepd.spec.load import LoadedSweep
from sweepd.spec.sections import Resources
from sweepd.text import counted, in_words

# These are guesses, in seconds.
STOP_SECONDS = 600  # a worker gives its trial 25 seconds to save, and then uploads the checkpoint
SERVER_PATIENCE = 2  # short, because the run can see whether its own server is alive
MIN_REFRESH, MAX_REFRESH = 0.4, 3
REFRESH_BACKOFF = 30  # times as long as a refresh took, so that watching takes little CPU from the trials

Process = subprocess.Popen[str]


@dataclass(frozen=True)
class LocalWorkers:
    """The flags of `sweepd run` that choose its workers and devices."""

    count: int | None
    gpu: str | None
    cpu: bool
    slots: str = "1"
    share: bool = False

    def worker_flags(self, resources: Resources) -> list[list[str]]:
        """The flags of each worker: one for all the GPUs, or on the CPU one for each trial that runs at once."""
        require_one_kind(self.gpu, self.cpu)
        if self.count and self.slots != "1":
            raise InputError("Give either --workers, for all devices together, or --slots, for each.")
        wanted, is_on_cpu = self.gpu or "free", self.cpu or (resources.gpus == 0 and not self.gpu)
        gpus = 0 if is_on_cpu else load_part("count_gpus")(wanted, share=self.share)
        if (resources.gpus or 0) > gpus:
            needed = counted(resources.gpus or 0, "GPU")
            raise InputError(
                f"A trial needs {needed}, and this run has {gpus}; lower `resources.gpus`, or check --gpu."
            )
        if (resources.host_memory or 0) > (memory := psutil.virtual_memory().total):
            raise InputError(f"This machine has only {in_words(memory)}; lower `resources.host_memory`.")
        slots = ["--slots", self.slots]
        if not gpus:
            return [[*slots, *["--cpu"] * is_on_cpu]] * (self.count or 1)
        return [["--gpu", wanted, *["--share"] * self.share, *(["--most", str(self.count)] if self.count else slots)]]

    def as_typed(self) -> list[str]:
        values = {"--workers": self.count, "--gpu": self.gpu, "--slots": self.slots != "1" and self.slots}
        switches = ["--cpu"] * self.cpu + ["--share"] * self.share
        return [word for name, value in values.items() if value for word in (name, str(value))] + switches


class LocalRun:
    """A server and workers, in processes of their own, for one sweep. What they print goes to `console`."""

    def __init__(self, settings: Settings, worker_flags: list[list[str]], console: Console, port: int = 0) -> None:
        self._console = console
        token = settings.find_or_make_token()
        self._env = {name: value for name, value in os.environ.items() if name != "SWEEPD_SERVER"}
        self._env |= {"SWEEPD_HOME": str(settings.home), "SWEEPD_DB": settings.database, "SWEEPD_TOKEN": token}
        self._workers: list[Process] = []
        self._forwarders: list[threading.Thread] = []
        self._server = self._spawn(["serve", "--port", str(port)], subprocess.PIPE)
        try:
            self._url, self._sign_in_code = self._start(worker_flags)
        except BaseException:
            _stop([*self._workers, self._server])
            raise
        self.client = Client(self._url, token=token, home=settings.home)
        self.client._connection.patience = SERVER_PATIENCE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        _stop([*self._workers, self._server])
        for forwarder in self._forwarders:
            forwarder.join(1)

    def link_to(self, sweep: Sweep) -> str:
        return f"{self._url}/?code={self._sign_in_code}&sweep={sweep.id}"

    def work_on(self, sweep: Sweep, refresh: Callable[[], SweepInfo], wait: Callable[[float], bool | None]) -> None:
        """Run the sweep to its end, or else leave it paused. `wait` sleeps, and returns true to ask for a stop."""
        try:
            for worker in self._workers:
                assert worker.stdin
                self._forward_output(worker)
                with contextlib.suppress(BrokenPipeError):  # the worker has failed, and has said why
                    os.write(worker.stdin.fileno(), f"{self._url} {sweep.id}\n".encode())
            while (began := time.monotonic()) and self._should_continue(refresh):
                if wait(min(max(MIN_REFRESH, REFRESH_BACKOFF * (time.monotonic() - began)), MAX_REFRESH)):
                    self._console.print("Saving the running trials; press Ctrl-C again to leave at once.", style="dim")
                    break
        finally:
            with contextlib.suppress(Refused, Unavailable):  # the sweep has ended, or the server has
                sweep.pause()
            _stop(self._workers)

    def _should_continue(self, refresh: Callable[[], SweepInfo]) -> bool:
        has_workers = any(worker.poll() is None for worker in self._workers)
        try:
            info = refresh()
            lets_trials_finish = info.search_error and info.counts.get("running")
            if info.state != "running" and not lets_trials_finish:
                return False
        except Unavailable:
            if self._server.poll() is not None:
                raise SweepdError("The server has died. Nothing is lost: run again with --resume.") from None
        if not has_workers:
            self._console.print("Every worker has exited, so the sweep is paused.", style="red")
        return has_workers

    def _start(self, worker_flags: list[list[str]]) -> list[str]:
        """Return the server's address and a code that signs a browser in. The workers import torch meanwhile."""
        server = self._server
        assert server.stdin
        assert server.stdout
        for flags in worker_flags:
            # Each worker also holds the server's input open, so that the server stays until the trial is requeued.
            self._workers.append(self._spawn(["worker", *flags], subprocess.DEVNULL, [server.stdin.fileno()]))
        announcement = server.stdout.readline().split()
        if len(announcement) != 2:
            _stop(self._workers)
            message = server.communicate()[1].strip()
            raise (InputError if server.returncode == 2 else SweepdError)(message or "The server did not start.")
        self._forward_output(server)
        return announcement

    def _spawn(self, arguments: list[str], stdout: int, pass_fds: Sequence[int] = ()) -> Process:
        return subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "sweepd",
                *arguments,
                "--attached",
            ],  # -P: import nothing from the current folder
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=subprocess.PIPE,
            pass_fds=pass_fds,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def _forward_output(self, process: Process) -> None:
        def forward() -> None:
            for text in process.stderr or ():
                self._console.print(views.line(text.rstrip()))

        self._forwarders.append(threading.Thread(target=forward, daemon=True))
        self._forwarders[-1].start()


def _stop(processes: Sequence[Process]) -> None:
    for process in processes:
        if process.stdin:
            process.stdin.close()
    for process in processes:
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def run_sweep(
    file: Path,
    loaded: LoadedSweep,
    settings: Settings,
    options: LocalWorkers,
    *,
    port: int,
    resume: bool,
    as_json: bool,
) -> int:
    """Start or resume the file's sweep, run it, print its summary, and return the exit status."""
    console = views.console(stderr=True)
    shutdown = Shutdown()
    shutdown.listen_for_signals()
    with LocalRun(settings, options.worker_flags(loaded.spec.resources), console, port) as local:
        if shutdown.signal:
            return 128 + shutdown.signal
        runs = FileSweeps(file, loaded, local.client, settings.home)
        latest = runs.latest() if resume else None
        is_resumed = latest is not None and latest._info.state not in ("cancelled", "failed")
        sweep = latest if latest and is_resumed else runs.submit()
        with _run_lock(sweep, settings):
            introduction = _resume(sweep, runs, file, loaded) if is_resumed else [views.reading(loaded)]
            if resume and not is_resumed:
                why = f"Sweep {latest.id} ended as `{latest._info.state}`" if latest else "This file has no sweep yet"
                introduction.insert(0, views.line(f"{why}, so this starts a new one.", "yellow"))
            console.print(views.line(f"Page: {local.link_to(sweep)}"), soft_wrap=True)
            console.print(Group(*introduction))
            if sweep._info.ended_at is None:
                with Progress(sweep, console) as progress:
                    local.work_on(sweep, progress.refresh, shutdown.wait)
        info, trials = sweep.status(), sweep.trials()

    if as_json:
        print(json.dumps({**views.plain(info), "trials": [views.plain(trial) for trial in trials]}, indent=2))
    else:
        views.console().print("", views.summary(info, trials, settings))
    _suggest_commands(console, info, settings, ["run", str(file), "--resume", *options.as_typed()])
    if info.state == "paused":
        return 128 + shutdown.signal if shutdown.signal else 1
    return 0 if info.best else 1


def _suggest_commands(console: Console, info: SweepInfo, settings: Settings, resume: list[str]) -> None:
    commands = {}
    if info.state == "paused":
        when = ", once the code is corrected" if info.paused_itself and not info.search_error else ""
        commands[f"carry on{when}"] = [*resume, *["--real-wandb"] * (info.spec.wandb == "real")]
    if info.front:
        commands["fetch one of them"] = ["download", info.id, str(info.front[0])]
    elif info.best:
        commands["fetch the winner"] = ["best", info.id, "--download"]
        commands["see what mattered"] = ["report", info.id]
    commands["read why trials ended"] = ["trials", info.id]
    commands["open the page again"] = ["serve"]
    console.print("")
    for purpose, arguments in commands.items():
        label = f"To {purpose}:".ljust(max(map(len, commands)) + len("To :"))
        console.print(views.line(f"{label} {_command(settings, *arguments)}"), soft_wrap=True)


def _resume(sweep: Sweep, runs: FileSweeps, file: Path, loaded: LoadedSweep) -> list[RenderableType]:
    """Apply the file's changes to its sweep and continue it. Return the lines to print."""
    takes_new_code = bool(sweep._info.paused_itself and not sweep._info.search_error and loaded.shipment)
    notices, warnings = runs.apply_changes(sweep)
    if not takes_new_code:
        warnings += runs.code_warnings(sweep)
    _release_dead_workers(sweep)
    if sweep.status().ended_at:
        why = sweep._info.reason or "To go on, raise `budget` in the file."
        headline = f"Sweep {sweep.id} has finished, so no trial is run. {why} Without --resume, a new sweep starts."
    else:
        sweep.resume(code=file if takes_new_code else None)
        code = "today's code" if takes_new_code else "its stored code"
        headline = f"Resuming {sweep.id} after {views.progress(sweep._info)}, with {code}."
    return [*map(views.line, [*notices, headline]), *views.warnings(warnings)]


def _release_dead_workers(sweep: Sweep) -> None:
    """Sign off the workers of a run that was killed, so that their trials need not wait for their leases to expire."""
    for worker in {trial.worker or "" for trial in sweep.trials("running")}:
        own = re.match(rf"{re.escape(socket.gethostname())}:(\d+) ", worker)
        if own and not is_running(int(own[1])):
            sweep._connection.request("POST", "/worker/presence", Presence(worker=worker, leaving=True))


@contextlib.contextmanager
def _run_lock(sweep: Sweep, settings: Settings) -> Iterator[None]:
    """Refuse a second run of the same sweep, because whichever ended first would pause the sweep under the other."""
    path = settings.home / f"run-{sweep.id}.lock"
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another `sweepd run` is working on sweep {sweep.id}; stop that one first.") from None
        except OSError:
            pass  # a file system without locks
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _command(settings: Settings, *arguments: str) -> str:
    """A command to paste, which repeats the flags that say where the results are."""
    program = Path(sys.argv[0])
    on_path = shutil.which("sweepd")
    words = ["sweepd" if on_path and Path(on_path).parent == program.absolute().parent else _short(program)]
    if program.name == "__main__.py":
        words = [sys.executable, "-m", "sweepd"]
    defaults = Settings.load()
    if settings.home != defaults.home:
        arguments += ("--home", str(settings.home))
    if settings.db and settings.db != defaults.db:
        password = urlsplit(settings.db).password
        arguments += ("--db", settings.db.replace(f":{password}@", ":PASSWORD@") if password else settings.db)
    return shlex.join([*words, *arguments])


def _short(path: Path) -> str:
    inside = path.is_absolute() and path.parent != Path.cwd() and path.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd()) if inside else path)
