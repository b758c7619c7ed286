"""Trainings that are saved and resumed in this process, in memory or through a worker's real context."""

import gc
import io
import shutil

import pytest
import torch

from support import assignment
from sweepd import TrainingError, Trial, TrialStopped
from sweepd.context import TrialContext
from sweepd.protocol import Checkpoint, StoredFile
from sweepd_workers.channel import FromTrial, Task
from sweepd_workers.runtime.context import WorkerConnection, WorkerContext
from training import fit


class InMemory(TrialContext):
    """Saves at the steps that `saves` picks, and never stops a training."""

    def __init__(self, saves=lambda step: False, start=None, mode="resume"):
        self.checkpoints, self._saves, self._start, self._mode = {}, saves, start, mode

    def start(self, length, checkpointer):
        self._checkpointer = checkpointer
        if self._start:
            checkpointer.load(self._start, self._mode)

    def report(self, metrics, step, position):
        pass

    def should_save(self, *, at_rung):
        return True

    def save(self, step):
        if self._saves(step):
            torch.save(self._checkpointer.save(), file := io.BytesIO())
            self.checkpoints[step] = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)


def result(arguments, context):
    """Returns all that a training gives as text, in which NaN equals NaN."""
    options = arguments()
    try:
        history = fit(**options, _context=context)
        given = *history.items(), history.notes, history.layers, history.split
    except TrainingError as error:
        given = str(error), error.diagnosis
    return [repr(each) for each in (*given, *(each.tolist() for each in options["model"].state_dict().values()))]


def assert_resumes(arguments, saves=lambda step: True):
    expected, saving = result(arguments, InMemory()), InMemory(saves)
    assert result(arguments, saving) == expected
    assert saving.checkpoints or "from the first update" in expected[0]
    for step, checkpoint in saving.checkpoints.items():
        assert result(arguments, InMemory(start=checkpoint)) == expected, step


class Attempt:
    """A trial with a worker's real context. It also stands in for the socket, and records what is sent."""

    closed = True

    def __init__(self, folder, after=None, stop_at=None, mode="resume", **fields):
        self.messages, self.stop_at, self.calls = [], stop_at, 0
        folders = {name: folder / name for name in ("working_folder", "output_folder", "final_folder", "staging")}
        for each in folders.values():
            each.mkdir(parents=True)
        if after:
            snapshot = after.sent("snapshot")[-1]
            shutil.copy(snapshot.folder / "state", folder / "staging/resumed")
            state = StoredFile(id="0" * 64, size=0)
            fields["checkpoint"] = Checkpoint(
                step=snapshot.step, serial=snapshot.serial, state=state, parent=0 if mode == "fork" else None
            )
        self.task = Task(assignment=assignment(**fields), left_out=[], **folders)
        self.worker = WorkerConnection(self)
        context = WorkerContext(self.task, self.worker)
        self.trial = Trial(self.task.assignment, context, torch.device("cpu"), folder / "output_folder")

    def send(self, message):
        self.messages.append(message)

    def send_report(self, report, can_wait):
        self.send(FromTrial(report=report))

    def receive(self):
        return None

    def tick(self):
        """Tells the trial to save and stop, at the call numbered `stop_at`."""
        self.calls += 1
        self.worker.must_suspend |= self.calls == self.stop_at

    def sent(self, what):
        return [getattr(message, what) for message in self.messages if getattr(message, what)]

    def points(self):
        return [
            (report.position, report.values) for report in self.sent("report") if "host_memory_mib" not in report.values
        ]

    def notes(self):
        return {note.kind: note.message for findings in self.sent("findings") for note in findings.notes}


def in_attempts(folder, train, stops):
    """Interrupts `train` at each of `stops`. Returns what it gave at last, and the points of all attempts."""
    attempt, points = None, []
    for number, stop_at in enumerate(stops):
        attempt = Attempt(folder / str(number), attempt, stop_at)
        with pytest.raises(TrialStopped):
            train(attempt)
        gc.freeze()
        points += attempt.points()
    attempt = Attempt(folder / "last", attempt)
    return train(attempt), points + attempt.points()
