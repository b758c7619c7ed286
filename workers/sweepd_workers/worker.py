"""The worker: a loop that claims a trial whenever a slot is free, and a thread for each attempt at a trial."""

import contextlib
import logging
import math
import os
import random
import select
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Literal

from sweepd import lifecycle
from sweepd.errors import InputError, SweepdError, Unavailable
from sweepd.lifecycle import Shutdown, when_parent_leaves
from sweepd.protocol import Assignment, Finish, Outcome
from sweepd.protocol.workers import Joining
from sweepd.settings import Settings
from sweepd.text import counted, listed, printable, shortened
from sweepd_workers.channel import NOT_FUSED, Requeue, Task
from sweepd_workers.client.api import ApiClient
from sweepd_workers.client.files import FileTransfer
from sweepd_workers.client.reports import ReportSender
from sweepd_workers.machine.devices import DeviceMonitor, explain_nvml, nvml_error, suggests_hidden_gpu
from sweepd_workers.machine.folders import Folders
from sweepd_workers.machine.health import MachineHealth, explain_unusable
from sweepd_workers.machine.slots import FREE, CoreShare, Reservation, Slot, SlotTable, reserve
from sweepd_workers.monitor.group import Experiences, Group, Member, plan_group
from sweepd_workers.monitor.launcher import ForkServer, Launcher, PreloadCache, RunningTrial, chosen_threads
from sweepd_workers.monitor.trial import TrialMonitor

log = logging.getLogger(__name__)

# These are guesses.
IDLE_SECONDS = 1  # between claims when there is no work
RECHECK_SECONDS = 3  # between health checks when the machine is faulty or full
DELIVERY_SECONDS = 5  # for the last message to reach the server, once the worker is stopping
EXIT_SECONDS = 30  # for a trial's processes to exit


@dataclass(frozen=True)
class WorkerOptions:
    gpu: str | None
    cpu: bool
    share: bool
    slots: int | Literal["auto"]
    most: int | None  # trials at once, over all devices
    sweep: str | None
    exit_when_idle: bool
    grace: float
    attached: bool
    patience: float | None = None  # seconds to wait for the server at the start, and for a trial when idle


def run_worker(settings: Settings, options: WorkerOptions, shutdown: Shutdown) -> bool:
    """Runs trials until the worker is stopped or idle. Returns whether it ended because no work was left."""
    logging.basicConfig(format="%(message)s" if options.attached else "%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("sweepd_workers").setLevel(logging.WARNING if options.attached else logging.INFO)

    with contextlib.ExitStack() as stack:
        reservation = Reservation() if options.cpu else reserve(options.gpu, share=options.share)
        stack.callback(reservation.close)
        for skipped in reservation.skipped:
            log.warning("%s, so it is skipped.", skipped)
        settings.make_home()
        cores = stack.enter_context(contextlib.closing(CoreShare(settings.home)))
        launcher = stack.enter_context(contextlib.closing(Launcher(reservation.gpus, settings.find_token())))
        devices = stack.enter_context(contextlib.closing(DeviceMonitor(reservation.gpus)))
        sweep = options.sweep
        if options.attached:
            if not (words := _read_parent(shutdown)):
                return False
            settings, sweep = replace(settings, server=words[0]), words[1] if words[1:] else None
        try:
            capacity = SlotTable(reservation.gpus, 1).capacity()
            api = ApiClient(settings, devices, sweep, capacity, shutdown, options.patience)
            stack.callback(api.leave)
            faults = _probe_gpus(launcher, options)
            if reservation.gpus and not launcher.gpus:
                reservation.close()
                api.give_up_gpus()
            slots = SlotTable(launcher.gpus, options.slots, options.most)
            _log_devices(launcher, options, chosen_threads({}) or max(cores.threads() // slots.most, 1))
            if faults and not launcher.gpus:  # repeated at exit, since people read the end of a log
                stack.callback(log.warning, "This worker trained on the CPU, not on a GPU. %s", faults[0])
            log.info("Pulling trials from %s.", api.connection.url)

            folders = Folders(settings, api.download_code)
            health = MachineHealth(settings.home, launcher.gpus, launcher.probe)
            preloader = stack.enter_context(contextlib.closing(PreloadCache(launcher, folders)))
            attempts = AttemptRunner(
                api, slots, devices, launcher, preloader, folders, cores, health, shutdown, options.grace
            )
            lifecycle.end()
            return _PullLoop(api, attempts, slots, options).run()
        except Unavailable:
            if not shutdown.requested:
                raise
    return False


class _PullLoop:
    def __init__(self, api: ApiClient, attempts: "AttemptRunner", slots: SlotTable, options: WorkerOptions) -> None:
        self._api, self._attempts, self._slots, self._options = api, attempts, slots, options
        self._shutdown, self._health = attempts.shutdown, attempts.health
        self._threads = ThreadPoolExecutor(slots.most, "attempt")
        self._running: dict[Future[None], Slot] = {}
        self._wake_reader, self._wake_writer = os.pipe()
        self._last_work = time.monotonic()
        self._last_warning: str | None = None
        self._is_work_left = True

    def run(self) -> bool:
        with self._threads:
            try:
                while not self._shutdown.requested and (pause := self._poll()) is not None:
                    readable = select.select([self._shutdown.fileno(), self._wake_reader], [], [], pause)[0]
                    if self._wake_reader in readable:
                        os.read(self._wake_reader, 1024)
                    self._free_slots()
            finally:
                if self._running:
                    self._shutdown.request()
        return not self._is_work_left

    def _poll(self) -> float | None:
        """Claims and starts a trial if it can. Returns the seconds to wait before the next poll, or None to exit."""
        problem, faulty, may_end = self._health.problem(), self._health.faulty, not self._running
        if problem:
            if may_end and (self._options.attached or self._options.exit_when_idle):  # someone is waiting for it to end
                raise SweepdError(problem)
            self._api.report_problem(problem, self._slots.capacity())
            self._warn_once(f"Taking no trials: {problem}")
            return RECHECK_SECONDS * random.uniform(0.5, 1)
        for change in self._slots.tune():
            log.info("%s", change)
        if not self._slots.has_room(faulty):
            return IDLE_SECONDS if self._slots.is_auto else RECHECK_SECONDS

        claim = self._api.claim(self._slots.capacity(faulty))
        if claim.idle and claim.set_aside and self._options.attached:  # no other worker will come
            raise SweepdError(claim.set_aside)
        self._warn_once(claim.set_aside)
        if claim.assignment:
            self._start(claim.assignment, self._slots.take(claim.assignment, faulty))
            return 0
        has_waited = time.monotonic() - self._last_work > (self._options.patience or math.inf)
        if may_end and self._options.exit_when_idle and (claim.idle or has_waited):
            self._is_work_left = not claim.idle or bool(claim.set_aside)
            log.info("No work is left%s.", " that this worker can take" if self._is_work_left else "")
            return None
        return max(IDLE_SECONDS * random.uniform(0.5, 1), claim.pace)

    def _start(self, assignment: Assignment, slot: Slot) -> None:
        attempt = self._threads.submit(self._attempts.run, assignment, slot)
        self._running[attempt] = slot
        attempt.add_done_callback(lambda _: os.write(self._wake_writer, b"!"))

    def _free_slots(self) -> None:
        for attempt in [each for each in self._running if each.done()]:
            if change := self._slots.free(self._running.pop(attempt)):
                log.info("%s", change)
            self._last_work = time.monotonic()
            attempt.result()

    def _warn_once(self, warning: str | None) -> None:
        if warning and warning != self._last_warning:
            log.warning("%s", printable(warning))
        self._last_warning = warning


def _read_parent(shutdown: Shutdown) -> list[str]:
    """Reads the server's address and the sweep, which `sweepd run` sends once it has them.

    If the line names no sweep, the worker serves them all.
    """
    line = os.read(0, 4096) if 0 in select.select([0, shutdown.fileno()], [], [])[0] else b""
    when_parent_leaves(shutdown.request)
    return line.decode().split()


def _probe_gpus(launcher: Launcher, options: WorkerOptions) -> list[str]:
    """Drops the GPUs that do not work, and returns why. It is an error if the user named one of them."""
    launcher.wait_until_ready()
    unusable = launcher.probe_gpus()
    faults = [explain_unusable(gpu, fault) for gpu, fault in unusable.items()]
    if faults and options.gpu not in (None, FREE):
        raise InputError(faults[0])
    if not (launcher.gpus or options.cpu) and (error := nvml_error()) and suggests_hidden_gpu(error):
        faults.append(f"No GPU can be seen. {explain_nvml(error)}")
    for fault in faults:
        log.warning("%s", fault)
    launcher.gpus = [gpu for gpu in launcher.gpus if gpu not in unusable]
    return faults


def _log_devices(launcher: Launcher, options: WorkerOptions, threads: int) -> None:
    names = listed(map(str, launcher.gpus)) if launcher.gpus else f"the CPU, with {counted(threads, 'thread')}"
    log.warning("Training on %s%s.", names, "" if launcher.gpus or options.cpu else " (no usable GPU was found)")


@dataclass(frozen=True)
class AttemptRunner:
    """Runs one attempt at a trial: downloads what it needs, monitors its process, and uploads what it made."""

    api: ApiClient
    slots: SlotTable
    devices: DeviceMonitor
    launcher: Launcher
    preloader: PreloadCache
    folders: Folders
    cores: CoreShare
    health: MachineHealth
    shutdown: Shutdown
    grace: float
    experiences: Experiences = field(default_factory=Experiences)

    def run(self, assignment: Assignment, slot: Slot, group: Group | None = None) -> None:
        """With a `group`, the trial runs in that group's process and slot."""
        with contextlib.ExitStack() as cleanup:
            self._attempt(assignment, slot, group, cleanup)

    def _attempt(self, assignment: Assignment, slot: Slot, group: Group | None, cleanup: contextlib.ExitStack) -> None:
        label = f"Trial {assignment.number} of sweep {assignment.sweep}"
        origin = f" from step {assignment.checkpoint.step:,}" if assignment.checkpoint else ""
        log.info("%s has started%s.", label, origin)
        sender = ReportSender(self.api.connection, assignment, self.devices)
        finish = _finish(assignment, Requeue())
        try:
            with self.folders.for_trial(assignment) as task:
                finish = self._run(task, slot, group, sender, cleanup)
            if finish.outcome and self.health.check_after(finish.outcome, slot.gpus):
                self.folders.clean_up(assignment, discards=True)  # in case it was the trial that filled the disk
                if problem := self.health.problem() or next(filter(None, map(self.health.faulty.get, slot.gpus)), None):
                    finish = _finish(assignment, Requeue(why=problem))
        except InputError as error:
            finish = _finish(assignment, Outcome(state="failed", reason=shortened(str(error), 2_000), at_setup=True))
        except Unavailable:  # the worker is stopping, and the server cannot be reached
            pass
        except OSError as error:  # this machine's fault, so another worker gets the trial
            finish = _finish(assignment, Requeue(why=self.health.record_error(error)))
        finally:
            sender.finish(finish)
            while not (sender.wait(0.1) or self.shutdown.requested):
                pass
            is_delivered = sender.wait(DELIVERY_SECONDS)
        refusal = sender.refusal if is_delivered else "The server did not answer, so it will be run again."
        if refusal:
            self.folders.clean_up(assignment)
        else:
            self.folders.clean_up(assignment, has_result=finish.outcome is not None, discards=finish.outcome is None)
            self.folders.store_once(assignment, {} if sender.were_files_refused else finish.files or {})
        log.info("%s %s", label, printable(_summary(finish, refusal)))

    def _run(
        self, task: Task, slot: Slot, group: Group | None, sender: ReportSender, cleanup: contextlib.ExitStack
    ) -> Finish:
        files = FileTransfer(self.api.connection, task, sender, self.shutdown)
        ending: Outcome | Requeue | None = None
        try:
            if not (ending := files.fetch_checkpoint()):
                process = (
                    cleanup.enter_context(group.admit(task)) if group else self._launch(task, slot, sender, cleanup)
                )
                monitor = TrialMonitor(process, task, sender, files, self.shutdown, self.grace)
                if group is None:
                    monitor.on_report = slot.progress.record
                if isinstance(process, Member):
                    sender.share_time(process.group.own_seconds)
                try:
                    ending = monitor.run()
                finally:
                    if ending is None:
                        process.kill()
                    process.release()
                if isinstance(process, Member):
                    ending = process.group.excuse(ending, is_own=monitor.has_own_ending)
                if slot.gpus and isinstance(ending, Outcome) and ending.state in ("failed", "crashed", "hung"):
                    process.has_ended(EXIT_SECONDS)  # the GPU is probed next, and must not look full or taken
                if isinstance(ending, Outcome) and ending.state == "oom":
                    slot.ran_out_of_memory = True
                    alone = _retry_alone(ending, task.assignment, slot)
                    ending = alone or _retry_split(ending, task.assignment, monitor.split_obstacle, sender) or ending
        finally:
            files.close(flush=not isinstance(ending, Outcome))
        finish = _finish(task.assignment, ending)
        return files.upload_outputs(finish) if finish.outcome and not sender.refusal else finish

    def _launch(
        self, task: Task, slot: Slot, sender: ReportSender, cleanup: contextlib.ExitStack
    ) -> RunningTrial | Member:
        assignment, experience = task.assignment, self.experiences.of(task.assignment.sweep)
        server = self._preload(task, sender, cleanup) if assignment.preload else None
        plan = plan_group(assignment, experience, self.slots.most) if assignment.fusion else None
        if isinstance(plan, str):
            sender.add_note(NOT_FUSED, f"It trains singly, since {plan}.")
        task.group_plan, task.has_neighbours = None if isinstance(plan, str) else plan, slot.retries_alone
        threads = int(self.cores.threads() * slot.core_share)
        process = cleanup.enter_context(self.launcher.launch(task, slot.gpus, threads, server))
        cleanup.callback(process.has_ended, EXIT_SECONDS)  # the next trial needs its memory
        if not task.group_plan:
            return process

        def claim(joining: Joining) -> Assignment | None:
            return None if self.shutdown.requested else self.api.claim(slot.capacity, joining).assignment

        group = Group(process, task, experience, claim, lambda member, group: self.run(member, slot, group))
        cleanup.callback(process.kill)
        cleanup.callback(group.close)
        return group.first

    def _preload(self, task: Task, sender: ReportSender, cleanup: contextlib.ExitStack) -> ForkServer | None:
        loan = self.preloader.borrow(task.assignment, lambda: not (self.shutdown.requested or sender.refusal))
        server, folder, _ = cleanup.enter_context(loan)
        if server:
            task.preloaded_from, sender.began = folder, time.monotonic()
        else:
            why = "it failed, or started CUDA, or this worker cannot fork"
            sender.add_note("not_preloaded", f"`preload` is done anew for each trial, since {why}.")
        return server


def _retry_alone(ending: Outcome, assignment: Assignment, slot: Slot) -> Requeue | None:
    """Requeues a trial, once, if it ran out of memory on a device that others were using."""
    is_crowded = slot.has_shared or (ending.diagnosis or {}).get("cause") == "other_process"
    if assignment.runs_alone or not (is_crowded or slot.retries_alone):
        return None
    if not is_crowded:
        return Requeue(why="It ran out of memory, and will have its device to itself", needs_room=True)
    neighbour = "another trial" if slot.has_shared else "another process"
    return Requeue(why=f"It ran out of memory beside {neighbour}, and will have its device to itself", needs_room=True)


def _retry_split(ending: Outcome, assignment: Assignment, obstacle: str | None, sender: ReportSender) -> Requeue | None:
    """Requeues a trial that ran out of memory, with half the batch size and twice the accumulation."""
    split, is_too_big = assignment.split, (ending.diagnosis or {}).get("cause") in ("too_big", "long_batch")
    if split is None or obstacle is None or split.batch_size == 1 or not is_too_big:
        return None
    if why := obstacle or assignment.split_obstacle:
        finding = f"It was not run again with a smaller `{split.names[0]}` and more accumulation"
        sender.add_note("not_split", f"{finding}, which would change its result: {why}.")
        return None
    smaller = split.halved()
    values = listed(f"`{name}` {value}" for name, value in smaller.as_params().items())
    return Requeue(why=f"It ran out of memory, and will run with {values}", batch_size=smaller.batch_size)


def _finish(assignment: Assignment, ending: Outcome | Requeue) -> Finish:
    fields = {"outcome": ending} if isinstance(ending, Outcome) else {"outcome": None, **ending.model_dump()}
    return Finish.model_validate({"token": assignment.token, "sequence": 0, **fields})


def _summary(finish: Finish, refusal: str | None) -> str:
    if refusal:
        return f"was dropped. {refusal}"
    if finish.pauses:
        return "is paused."
    if finish.outcome is None:
        return f"was requeued{f': {finish.why}' if finish.why else '.'}"
    return f"ended as {finish.outcome.state}: {finish.outcome.reason}" if finish.outcome.reason else "ran to its end."
