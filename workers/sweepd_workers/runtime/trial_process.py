"""The life of a trial's own process: it sets up as a plain script would, runs the trial, and sends the outcome."""

import _io
import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import threadpoolctl

from sweepd import current
from sweepd.errors import NoValue, TrialStopped
from sweepd.memory import MemoryLog
from sweepd.protocol import Outcome, Report
from sweepd_workers.channel import CUT_OFF_STATUS, STACK_SIGNAL, FromTrial, Job, LineSocket, Task
from sweepd_workers.outcomes import LOST_PEER, outcome_of_error, outcome_of_return
from sweepd_workers.runtime import user_code
from sweepd_workers.runtime.context import WorkerConnection, WorkerContext
from sweepd_workers.script.arguments import command_line
from sweepd_workers.script.runner import Script, signal_descendants


def start(job_file: int, channel: int, log: int) -> NoReturn:
    """Runs in a fresh fork, and waits there for its job."""
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    _warm_up()
    if not os.read(channel, 1):
        os._exit(0)
    job = _read_job(job_file)
    os.environ.update(job.env)
    tempfile.tempdir = None  # these two read TMPDIR and TZ before the fork
    time.tzset()
    if job.spawn:
        for descriptor in (job_file, channel):
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(job_file), str(channel)])
    _run(job, job_file, channel)


def _warm_up() -> None:
    """Touches what a trial will use while no one is waiting, since a fork copies each page at its first use."""
    if "torch" in sys.modules:
        user_code.seed_generators(0)
    FromTrial.model_validate_json(FromTrial(report=Report(values={"loss": (0, 0)}, position=0)).model_dump_json())
    MemoryLog().metrics()


@functools.cache
def blas_pools() -> list[Any]:
    """Finds the BLAS thread pools. The fork server does this once, for all of its children."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _read_job(job_file: int) -> Job:
    return Job.model_validate_json(os.pread(job_file, os.fstat(job_file).st_size, 0))


def _run(job: Job, job_file: int, channel: int) -> NoReturn:
    os.close(job_file)
    os.set_inheritable(channel, False)
    with contextlib.suppress(OSError):  # if the kernel must kill for memory, it takes a trial and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    lines = LineSocket(socket.socket(fileno=channel))
    if job.task and job.task.assignment.run and job.task.assignment.processes > 1:
        from sweepd_workers.runtime.ranks import TorchrunAgent

        TorchrunAgent(job, lines).run(_run_rank, job.task.assignment.processes)
        os._exit(0)
    connections = _work(job, WorkerConnection(lines))
    if _is_last_of_its_tree():  # then its result need not wait while its memory and its CUDA context are freed
        for each in connections:
            each.lines.send(FromTrial(is_leaving=True))
    _exit(lines)


def _run_rank(job: Job, sockets: list[socket.socket]) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    lines = LineSocket(sockets[int(os.environ["RANK"])])
    lines.send(FromTrial(pid=os.getpid()))
    _work(job, WorkerConnection(lines))
    _exit(lines)


def _exit(lines: LineSocket) -> NoReturn:
    os._exit(0 if lines.is_intact else CUT_OFF_STATUS)


def _work(job: Job, worker: WorkerConnection) -> list[WorkerConnection]:
    """Returns the connections of the trials that end with the process."""
    sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
    faulthandler.enable()  # so that a segfault leaves its Python stack in the log
    log = os.dup(2)  # the user's code may close the original
    faulthandler.register(STACK_SIGNAL, log)
    if job.task and job.task.group_plan:
        from sweepd_workers.runtime.group import FusedGroup

        _set_threads(job)
        connections = FusedGroup(job, worker, functools.partial(_attempt, log=2), _flush_files).run()
    else:
        connections = [worker]
        _attempt(job, worker, lambda _: None, log)
    _clean_up()
    return connections


def _attempt(job: Job, worker: WorkerConnection, attach: Callable[[WorkerContext], None], log: int) -> None:
    memory, started = MemoryLog(), threading.Event()
    try:
        if job.task is None:
            worker.finish(_prove_device(job.device))
        elif job.task.assignment.command:
            worker.finish(_run_script(job, job.task, worker))
        else:
            worker.finish(_train(job, job.task, worker, memory, started, attach))
    except BaseException as error:
        outcome = outcome_of_error(error, job.task, memory)
        outcome.at_setup = not started.is_set() or isinstance(error, ImportError | FileNotFoundError | PermissionError)
        if outcome.state == "failed" and (catch := getattr(current.trial, "_catch", None)) is not None:
            outcome.is_caught = isinstance(error, (*catch, NoValue))
        is_explained = outcome.state == "nan" or (outcome.diagnosis or {}).get("cause") == LOST_PEER
        was_stopped = isinstance(error, SystemExit) or (isinstance(error, TrialStopped) and worker.stopped())
        if not (is_explained or was_stopped or (job.task and job.task.assignment.command)):
            with contextlib.suppress(OSError):  # the outcome matters more
                _unbuffered(log).write(user_code.traceback_of(error, job.task))
        worker.finish(outcome)


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    """Opens a new text stream, since the inherited ones still buffer as they did before the log replaced them."""
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def _prove_device(device: str) -> Outcome:
    import torch

    return Outcome(state="completed", value=torch.ones(2, device=device).sum().item())


def _run_script(job: Job, task: Task, worker: WorkerConnection) -> Outcome:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.unregister(STACK_SIGNAL)
    signal.signal(STACK_SIGNAL, lambda *_: signal_descendants(signal.SIGABRT))  # on which Python prints its stacks
    worker.stops_on_time = False
    script = Script(task, WorkerContext(task, worker), next(iter(job.gpu_uuids), None), lambda: worker.is_out_of_time)
    outcome = script.run(command_line(task))
    if script.status in (-signal.SIGKILL, -signal.SIGTERM) and not worker.stopped():
        os.kill(os.getpid(), -script.status)  # the worker can tell whether that was the kernel or a scheduler
    return outcome


def _set_threads(job: Job) -> None:
    """The libraries read OMP_NUM_THREADS when they were imported, before the fork."""
    import torch

    torch.set_num_threads(job.threads)
    for pool in () if job.spawn else blas_pools():
        if pool.num_threads != job.threads:  # setting it starts the threads, which spin for a while
            pool.set_num_threads(job.threads)


def _train(
    job: Job,
    task: Task,
    worker: WorkerConnection,
    memory: MemoryLog,
    started: threading.Event,
    attach: Callable[[WorkerContext], None],
) -> Outcome:
    _set_threads(job)
    if task.assignment.processes == 1:
        context, device, rank, size = WorkerContext(task, worker), job.device, 0, 1
        attach(context)
    else:
        from sweepd_workers.runtime.ranks import RankContext, join_group

        device = join_group(len(job.gpu_uuids))
        context = RankContext(task, worker)
        rank, size = context.ranks.rank, context.ranks.size
    context.memory = memory
    function, trial = user_code.prepare(task, device, context, rank, size)
    started.set()
    try:
        outcome = outcome_of_return(user_code.call(function, trial), trial._params.unread)
    except TrialStopped:
        if (stopped := worker.stopped()) is None or stopped.state != "completed":
            raise
        outcome = stopped
    if task.assignment.checkpoint and not context.has_started:
        context.reject_checkpoint("the code no longer reaches its `steps` or `fit`")
    if (worker.stopped() or outcome).state == "completed":
        trial._finish(outcome.value)
    if outcome.value is None:
        outcome = outcome.model_copy(update={"value": context.value_without_baseline})
    return outcome


def _clean_up() -> None:
    """Runs exit handlers and closes files, as a script's end would, without the half second of tearing torch down."""
    for shut_down_pool in reversed(getattr(threading, "_threading_atexits", [])):
        shut_down_pool()  # or the exit handler of `multiprocessing` would wait for their idle workers
    atexit._run_exitfuncs()
    _flush_files(closes=True)


def _flush_files(*, closes: bool = False) -> None:
    files = [item for item in gc.get_objects() if issubclass(type(item), _io._IOBase)]  # the ABC is slow to ask
    # Wrappers first: text, then the likes of gzip, then the files beneath them.
    for file in sorted(files, key=lambda file: (not isinstance(file, io.TextIOBase), type(file).__module__ == "_io")):
        with contextlib.suppress(Exception):
            if file.writable() and not isinstance(file, io.RawIOBase):
                file.close() if closes else file.flush()


def _is_last_of_its_tree() -> bool:
    with contextlib.suppress(OSError):  # not every kernel has these files
        lists = [
            *Path("/proc/self/task").glob("*/children"),
            Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children"),
        ]
        return [int(pid) for path in lists for pid in path.read_text().split()] == [os.getpid()]
    return False


if __name__ == "__main__":
    _job_file, _channel = map(int, sys.argv[1:])
    _run(_read_job(_job_file), _job_file, _channel)
