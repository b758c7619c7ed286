"""Runs workers as a Slurm job array: submits the array, and requeues or cancels its jobs as they end."""

import contextlib
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from sweepd.client import Client
from sweepd.connection import find_server
from sweepd.errors import InputError, SweepdError
from sweepd.lifecycle import Shutdown
from sweepd.protocol import SweepInfo
from sweepd.settings import Settings
from sweepd.spec.sections import Resources
from sweepd.text import printable
from sweepd_workers.worker import WorkerOptions, run_worker

log = logging.getLogger(__name__)

# These are guesses.
UPLOAD_SECONDS = 30  # Slurm's warning comes this much earlier than the grace period needs, for the last upload
PATIENCE_SECONDS = 300  # to wait for the server, or for a trial while other workers run the last ones
COMMAND_SECONDS = 120
CORES_PER_DEVICE = 4  # for a trial and its loader workers; Slurm's own default is one for the whole job


@dataclass(frozen=True)
class JobArray:
    workers: int
    partition: str | None
    gpus: str | None
    time: str | None
    slots: str
    grace: int
    sbatch_options: Sequence[str]


def submit(settings: Settings, sweep: str | None, array: JobArray, *, dry_run: bool) -> str:
    """Returns the job's id, or for a dry run what would have been submitted."""
    if array.gpus is not None and not re.fullmatch(r"([\w.-]+:)?\d+", array.gpus):
        raise InputError(f"--gpus takes a count, or a type and a count such as a100:2, not `{array.gpus}`.")
    url, found = _find_server_and_sweep(settings, sweep)
    sweep_id, needed = (found.id, found.spec.resources) if found else (None, Resources())
    worker = [sys.executable, "-P", "-m", "sweepd", "worker", "--slurm", "--server", url, "--home", str(settings.home)]
    worker += ["--slots", array.slots, "--grace", str(array.grace), *(["--sweep", sweep_id] if sweep_id else [])]
    # With `exec` the worker is the batch step, and so gets its signals.
    script = f"#!/bin/sh\nexec {shlex.join(worker)}\n"
    sbatch = ["sbatch", *_options(array, settings.home / "slurm", needed)]
    if dry_run:
        return f"{shlex.join(sbatch)} <<'END'\n{script}END"
    settings.make_home()
    (settings.home / "slurm").mkdir(exist_ok=True)
    # The token goes in the environment, since other users can read a job's arguments.
    job = _call(sbatch, script, {"SWEEPD_TOKEN": settings.token} if settings.token else {}).strip().partition(";")[0]
    print(printable(f"Submitted job {job}. Its workers' logs will be in {settings.home / 'slurm'}."), file=sys.stderr)
    return job


def run_job(settings: Settings, options: WorkerOptions, shutdown: Shutdown) -> None:
    """Runs a worker inside a job. Requeues the job after Slurm's warning, and cancels the pending jobs when idle."""
    # Slurm follows its warning with SIGTERM, and sends SIGKILL itself.
    shutdown.listen_for_signals([signal.SIGUSR1], second_kills=False)
    has_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "NoDevFiles") not in ("", "NoDevFiles")
    devices = replace(options, gpu="all" if has_gpus else None, cpu=not has_gpus, share=True)
    is_idle = run_worker(settings, replace(devices, exit_when_idle=True, patience=PATIENCE_SECONDS), shutdown)

    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ.get("SLURM_JOB_ID", "")
    try:
        if is_idle and array:
            _call(["scancel", "--state=PENDING", array])
        # A job that was cancelled, requeued or preempted is already COMPLETING, and Slurm handles it.
        elif shutdown.signal and _call(["squeue", "--noheader", "--format=%T", f"--jobs={job}"]).strip() == "RUNNING":
            log.info("Requeueing job %s.", job)
            _call(["scontrol", "requeue", job])
    except SweepdError as error:
        log.warning("%s", error)


def _find_server_and_sweep(settings: Settings, sweep: str | None) -> tuple[str, SweepInfo | None]:
    """Returns the server's address as the nodes will see it, and the sweep if one was named."""
    if (address := find_server(settings)) is None:
        raise InputError("No server is set or running. Start `sweepd serve --host 0.0.0.0`, or name one with --server.")
    url = address.public_url or address.url
    if urlsplit(url if "://" in url else f"//{url}").hostname in ("127.0.0.1", "localhost", "::1"):
        print(f"Warning: only this machine can reach {url}; start the server with --host 0.0.0.0.", file=sys.stderr)
    if sweep is None:
        return url, None
    with Client(settings.server, token=settings.token, home=settings.home) as client:
        found = client.sweep(sweep)
    if found._info.state != "running":
        raise InputError(f"Sweep {found.id} is {found._info.state}, so its workers would leave at once.")
    return url, found._info


@dataclass(frozen=True)
class _Node:
    cores: int
    gpus: int


def _options(array: JobArray, logs: Path, needed: Resources) -> list[str]:
    """Returns sbatch's options. The user's come last, so that they override ours."""
    nodes = _nodes(array.partition)
    user_asks = _has_option(array, r"--gres(?!-)|--gpus|-G")
    usual = 0 if user_asks else int(any(node.gpus for node in nodes)) if needed.gpus is None else needed.gpus
    gpus = array.gpus or str(usual)
    return [
        "--parsable",
        "--job-name=sweepd",
        f"--array=0-{array.workers - 1}",
        "--nodes=1",  # or `--gpus` may be spread over several, and the worker runs on the first
        "--requeue",
        f"--signal=B:USR1@{array.grace + UPLOAD_SECONDS}",
        f"--output={str(logs).replace('%', '%%')}/%A_%a.log",
        "--open-mode=append",
        *([f"--partition={array.partition}"] if array.partition else []),
        *([f"--time={array.time}"] if array.time else []),
        *([f"--gres=gpu:{gpus}"] if gpus != "0" else []),
        *_core_options(array, nodes, needed, None if user_asks else int(gpus.rpartition(":")[2])),
        *array.sbatch_options,
    ]


def _core_options(array: JobArray, nodes: Sequence[_Node], needed: Resources, gpus: int | None) -> list[str]:
    """Asks for cores, but no more than a node has. `gpus` is None if the user's own options ask for the GPUs."""
    # sbatch refuses `--cpus-per-gpu` beside `--cpus-per-task`, so the user's option cannot just override ours.
    if _has_option(array, r"-c|--cpus-per|--mincpus") or "SBATCH_CPUS_PER_GPU" in os.environ:
        return []
    slots = 1 if array.slots == "auto" else int(array.slots)  # `auto` makes do with the cores that it gets
    if gpus == 0:
        wanted = max(CORES_PER_DEVICE, slots * (needed.processes or 1))
        return [f"--cpus-per-task={min(wanted, max((node.cores for node in nodes), default=wanted))}"]
    if _has_default_cores(array.partition):
        return []
    share = min([max(CORES_PER_DEVICE, slots), *(max(node.cores // node.gpus, 1) for node in nodes if node.gpus)])
    # Only some of Slurm's schedulers know `--cpus-per-gpu`.
    return [f"--cpus-per-task={share * gpus}" if gpus else f"--cpus-per-gpu={share}"]


def _has_default_cores(partition: str | None) -> bool:
    """Returns whether the cluster assigns cores to each GPU by default."""
    markers = {f"PartitionName={name}" for name in partition.split(",")} if partition else {"Default=YES"}
    lines = [
        line for line in _query("scontrol", "--oneliner", "show", "partition").splitlines() if markers & {*line.split()}
    ]
    return any("DefCpuPerGPU" in text for text in (*lines, _query("scontrol", "show", "config")))


def _has_option(array: JobArray, pattern: str) -> bool:
    return any(re.match(pattern, option) for option in array.sbatch_options)


def _nodes(partition: str | None) -> list[_Node]:
    """Returns each kind of node in the partition."""
    nodes = []
    for name, cores, resources in re.findall(
        r"^(\S+) (\d+) (.*)", _query("sinfo", "--noheader", "--exact", "--format=%P %c %G"), re.MULTILINE
    ):
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            counts = re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)", resources)  # of `gpu:a100:4(S:0-1),gpu:v100:2`
            nodes.append(_Node(int(cores), sum(map(int, counts))))
    return nodes


def _query(*command: str) -> str:
    """Returns the command's output, or nothing if Slurm cannot answer, so that a dry run needs no cluster."""
    with contextlib.suppress(SweepdError):
        return _call(command)
    return ""


def _call(command: Sequence[str], script: str = "", env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            input=script,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=COMMAND_SECONDS,
            check=False,
        )
    except OSError as error:
        raise InputError(f"Cannot run `{command[0]}` ({error.strerror}); run this on a Slurm login node.") from None
    except subprocess.TimeoutExpired:
        raise SweepdError(f"`{command[0]}` did not answer; check `squeue --me` before you try again.") from None
    if done.returncode:
        raise InputError(f"Slurm refused: {done.stderr.strip()}")
    return done.stdout
