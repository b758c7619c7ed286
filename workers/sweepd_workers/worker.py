"""The pull loop: claim a trial, run it, deliver its result."""

import contextlib
import itertools
import logging
import math
import os
import random
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sweepd.connection import Connection, find_server
from sweepd.errors import InputError, SweepdError, Unavailable
from sweepd.protocol import Assignment, Claim, ClaimRequest, Outcome, Page, SweepInfo
from sweepd.settings import Settings
from sweepd.shutdown import Shutdown, when_parent_leaves
from sweepd.text import counted, printable
from sweepd_workers.cores import CoreShare
from sweepd_workers.devices import find_gpu
from sweepd_workers.folders import Folders
from sweepd_workers.launcher import Launcher, chosen_threads
from sweepd_workers.relay import Relay
from sweepd_workers.uplink import Uplink, pause_before_retry

log = logging.getLogger(__name__)

FIRST_CONTACT_SECONDS = 20  # a server that was started at the same moment needs a few
HAND_BACK_SECONDS = 5
IDLE_SECONDS = 1

Result = TypeVar("Result")


@dataclass(frozen=True)
class Orders:
    gpu: str | None
    cpu: bool
    sweep: str | None
    exit_when_idle: bool
    attached: bool


class _Stopping(Exception):
    """The worker was told to stop while it waited for the server."""


def run_worker(settings: Settings, orders: Orders) -> None:
    logging.basicConfig(format="%(message)s" if orders.attached else "%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger(__package__).setLevel(logging.WARNING if orders.attached else logging.INFO)
    shutdown = Shutdown()
    shutdown.listen_for_signals()
    if orders.attached:
        when_parent_leaves(shutdown.request)
    gpu = None if orders.cpu else find_gpu(orders.gpu)
    settings.make_home()

    with contextlib.ExitStack() as stack, contextlib.suppress(_Stopping):
        cores = stack.enter_context(contextlib.closing(CoreShare(settings.home)))
        launcher = stack.enter_context(contextlib.closing(Launcher(gpu)))
        connection = _persist(lambda: _connect(settings), shutdown, FIRST_CONTACT_SECONDS)
        launcher.wait_until_ready()
        try:
            if gpu:
                launcher.prove_gpu()
        except InputError as error:
            if orders.gpu:
                raise
            log.warning("%s", error)
            launcher.close()
            launcher = stack.enter_context(contextlib.closing(Launcher(None)))
        device = launcher.gpu or f"the CPU, with {counted(chosen_threads({}) or cores.threads(), 'thread')}"
        why = "" if launcher.gpu or orders.cpu else " (no usable GPU was found)"
        log.warning("Training on %s%s.", device, why)
        log.info("Pulling trials from %s.", connection.url)
        Worker(settings, connection, launcher, cores, shutdown).serve(orders)


class Worker:
    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        launcher: Launcher,
        cores: CoreShare,
        shutdown: Shutdown,
    ) -> None:
        self._connection = connection
        self._launcher = launcher
        self._cores = cores
        self._shutdown = shutdown
        self._folders = Folders(settings, self._download)
        self._name = f"{socket.gethostname()}:{os.getpid()} ({f'GPU {launcher.gpu.index}' if launcher.gpu else 'CPU'})"

    def serve(self, orders: Orders) -> None:
        while not self._shutdown.requested:
            claim = self._claim(orders.sweep)
            if claim.assignment:
                self._attempt(claim.assignment)
            elif claim.idle and orders.exit_when_idle:
                log.info("No work is left.")
                return
            else:
                self._shutdown.wait(IDLE_SECONDS * random.uniform(0.5, 1))

    def _claim(self, sweep: str | None) -> Claim:
        request = ClaimRequest(id=secrets.token_hex(16), worker=self._name, sweep=sweep)
        return _persist(lambda: self._connection.post(Claim, "/worker/claim", request), self._shutdown)

    def _download(self, code_id: str) -> bytes:
        return _persist(lambda: self._connection.request("GET", f"/code/{code_id}"), self._shutdown)

    def _attempt(self, assignment: Assignment) -> None:
        label = f"Trial {assignment.number} of sweep {assignment.sweep}"
        log.info("%s has started.", label)
        uplink = Uplink(self._connection, assignment)
        outcome = None
        try:
            outcome = self._run(assignment, uplink)
        except InputError as error:
            outcome = Outcome(state="failed", reason=str(error))
        except OSError as error:  # this machine's fault, so the trial is handed back for another
            raise SweepdError(
                f"The worker cannot run trials: {error}. Check its disk, TMPDIR and SWEEPD_HOME."
            ) from error
        finally:
            uplink.finish(outcome)
            while not (uplink.wait(0.1) or outcome is None or self._shutdown.requested):
                pass
            uplink.wait(HAND_BACK_SECONDS)
        if uplink.refusal or outcome is None:
            log.info("%s was %s", label, f"dropped. {uplink.refusal}" if uplink.refusal else "handed back.")
        else:
            log.info(
                "%s %s",
                label,
                printable(f"ended as {outcome.state}: {outcome.reason}") if outcome.reason else "ran to its end.",
            )

    def _run(self, assignment: Assignment, uplink: Uplink) -> Outcome | None:
        with (
            self._folders.for_trial(assignment) as task,
            self._launcher.launch(task, self._cores.threads()) as process,
        ):
            return Relay(process, uplink, self._shutdown, assignment.rules.metric.name).follow()


def _connect(settings: Settings) -> Connection:
    url = find_server(settings)
    if url is None:
        raise Unavailable("No server is set or running here. Start `sweepd serve`, or name one with --server.")
    connection = Connection.to(url, settings.find_token())
    connection.get(Page[SweepInfo], "/sweeps", limit=1)  # a wrong token is told before torch has loaded
    return connection


def _persist(request: Callable[[], Result], shutdown: Shutdown, seconds: float = math.inf) -> Result:
    """Repeat `request` while the server is away."""
    deadline = time.monotonic() + seconds
    for failures in itertools.count():
        try:
            return request()
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise
            if not failures:
                log.warning("%s Trying again.", error)
        if shutdown.wait(pause_before_retry(failures)):
            break
    raise _Stopping
