"""Helpers that drive sweepd as its users do, through processes."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
import warnings
import weakref
from pathlib import Path

import psutil
import pytest

from sweepd.protocol import Assignment
from warm_start import SWEEPD, Popen

ROOT = Path(__file__).parents[2]
PAUSING_SERVER = [sys.executable, str(Path(__file__).with_name("pausing_server.py"))]


def missing(tool):
    if os.environ.get("SWEEPD_TESTS_REQUIRE_TOOLS"):
        pytest.fail(f"{tool} is not installed, and this run allows no skipping.")
    pytest.skip(f"{tool} is not installed")


def find_tool(*names):
    return next(filter(None, map(shutil.which, names)), None) or missing(names[0])


def eventually(condition, seconds=90):
    """Polls `condition` and returns its first true result, for events that another process cannot announce."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.02 + waited / 20, 0.2))  # a poll is often a request, which takes CPU from what is awaited
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
    return folder


def write_sweep(folder, code, **keys):
    """Writes `train.py` and a sweep file into `folder`, and returns the sweep file's path."""
    sweep = {"run": "train.py:train", "parameters": {"x": [1]}, **keys}
    return write(folder, {"train.py": code, "sweep.yaml": json.dumps(sweep)}) / "sweep.yaml"


def sweep_of(site, folder, script, command="python train.py {args}", files=None, **keys):
    """Submits a sweep of `script` to `site`, and returns it once it has ended."""
    document = json.dumps({"command": command, "parameters": {"x": 1}, **keys})
    write(folder, {"train.py": script, "sweep.yaml": document, **(files or {})})
    with warnings.catch_warnings(action="ignore"):
        return site.client.submit(folder / "sweep.yaml").wait(200)


def user_warnings(caught):
    """Leaves out the ResourceWarnings for earlier tests' objects, which the garbage collector may raise at any time."""
    return [warning for warning in caught if issubclass(warning.category, UserWarning)]


def notes_of(trial):
    return {note.kind: note.message for note in trial.notes}


def assignment(*, metric="val_loss", rungs=(), length=None, stops_divergence=True, **fields):
    rules = {"metric": metric, "rungs": rungs, "length": length, "stops_divergence": stops_divergence}
    defaults = {"token": "t", "lease_seconds": 60, "sweep": "s", "number": 0, "params": {}, "seed": 0, "run": "m:f"}
    return Assignment(**{**defaults, "code": None, "data": {}, "env": {}, "rules": rules, **fields})


def wheel_of(project, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=project, check=True)
    return next(folder.glob("*.whl"))


def installed_in(venv, source):
    """Installs `source` in a new environment, which borrows this one's libraries but not its editable sweepd."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    next(venv.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([venv / "bin/python", "-m", "pip", "install", *offline, source], check=True)
    return venv


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def send_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Process(Popen):
    """A process whose output can be read while it runs."""

    def __init__(self, command, **options):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        weakref.finalize(self, self._log.close)  # and not in `stop`, since the output is read after that
        super().__init__(command, **{"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log, **options})

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def expect(self, pattern):
        def seen():
            ended = self.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"it exited with {self.returncode} before {pattern!r}:\n{self.output}"
            return match

        return eventually(seen)

    def family(self):
        return [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]

    def stop(self):
        self.terminate()
        try:
            self.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()
            self.wait()


class Machine:
    """A home folder, and the sweepd commands that are run with it."""

    def __init__(self, folder, program=SWEEPD):
        self.home = folder / "home"
        self.env = {**os.environ, "SWEEPD_HOME": str(self.home), "CUDA_VISIBLE_DEVICES": ""}
        self._folder = folder
        self._program = program
        self._started = []

    @property
    def token(self):
        return (self.home / "token").read_text().strip()

    def run(self, *arguments, status=0, env=None, cwd=None, timeout=200, tracebacks=False):
        command, pipes = [self._program, *map(str, arguments)], dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        with Popen(command, env=self.env | (env or {}), cwd=cwd or self._folder, text=True, **pipes) as process:
            try:
                printed = process.communicate(timeout=timeout)
            finally:
                process.kill()
        done = subprocess.CompletedProcess(command, process.returncode, *printed)
        assert done.returncode == status, done.stdout + done.stderr
        assert tracebacks or "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def start(self, *arguments, env=None, program=(), **options):
        command = [*(program or [self._program]), *map(str, arguments)]
        self._started.append(Process(command, env=self.env | (env or {}), **{"cwd": self._folder, **options}))
        return self._started[-1]

    def serve(self, *arguments, port=0, **options):
        server = self.start("serve", "--port", port, *arguments, **options)
        server.url = server.expect(r"Server: +(\S+)\n")[1]
        server.link = server.expect(r"Page: +(\S+) ")[1]
        return server

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._started):
            process.stop()
