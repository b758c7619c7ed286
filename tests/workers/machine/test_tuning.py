"""`--slots auto`, on simulated devices whose throughput is known, and on a real worker."""

import random

import pytest

from support import assignment, notes_of, write_sweep
from sweepd import Client
from sweepd_workers.machine import slots
from sweepd_workers.machine.slots import SlotTable
from sweepd_workers.machine.tuning import Progress, SlotTuner

TICK = 0.25


def simulate(throughput, trial_seconds, fits=99, seconds=1_200):
    """Returns the number of slots at each tick. Trials differ in speed by up to a factor of two."""
    tuner, generator = SlotTuner(8, lambda _: tuner.slots < fits), random.Random(0)
    running, counts = {}, []
    for tick in range(int(seconds / TICK)):
        now = tick * TICK
        while len(running) < tuner.slots:
            running[Progress()] = [0.0, generator.uniform(0.7, 1.4)]
        tuner.update([*running], now)
        speed = throughput(len(running)) / len(running)
        for progress, state in [*running.items()]:
            state[0] += TICK * speed * state[1] / trial_seconds
            progress.marks.append((now, state[0]))
            if state[0] >= 1:
                del running[progress]
        counts.append(tuner.slots)
    return counts


def usual(counts):
    return sorted(counts[len(counts) // 2 :])[len(counts) // 4]


@pytest.mark.parametrize("trial_seconds", [20, 600])
@pytest.mark.parametrize(
    ("throughput", "best"),
    [(lambda n: 1, 1), (lambda n: min(n, 3), 3), (lambda n: n, 8), (lambda n: n if n <= 2 else 0.5, 2)],
    ids=["saturated", "room for three", "idle", "thrashing"],
)
def test_it_adds_slots_while_throughput_rises_and_then_backs_off(throughput, best, trial_seconds):
    counts = simulate(throughput, trial_seconds)
    assert (usual(counts), max(counts) <= best + 1) == (best, True)


def test_trials_that_are_too_short_to_time_are_counted():
    assert usual(simulate(lambda n: min(n, 3), trial_seconds=0.5, seconds=300)) in (3, 4)


def test_it_adds_no_slot_that_memory_would_not_allow():
    assert max(simulate(lambda n: n, 60, fits=3)) == 3


def test_a_trial_that_runs_out_of_memory_beside_others_takes_a_slot_away(monkeypatch):
    monkeypatch.setattr(slots, "usable_cores", lambda: 8)
    table = SlotTable([], "auto")
    table._tuners[None].slots = 3
    taken = [table.take(assignment()) for _ in range(3)]
    taken[0].ran_out_of_memory = True

    assert table.free(taken[0]) == "The CPU now takes 2 trials at once: a trial ran out of memory."
    assert (table.has_room(), table.free(taken[1]), table.has_room()) == (False, None, True)


WAITING = """
    import os, time
    from pathlib import Path
    import torch

    def train(trial):
        folder = Path(os.environ["MEETING"])
        (folder / str(trial.number)).touch()
        for step in range(10**9):  # it takes no CPU, so a second one would double the throughput
            time.sleep(0.05)
            trial.report(val_loss=1.0)
            if len(list(folder.iterdir())) >= 2:
                break

        def loss(model, batch):
            if len(batch[0]) > 4 and trial.number == 1 and not (folder / "failed").exists():
                (folder / "failed").touch()
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return model(batch[0]).square().mean()

        trial.fit(torch.nn.Linear(2, 1), (torch.ones(8, 2),), loss, val_data=(torch.ones(2, 2),))
"""


@pytest.mark.slow
def test_a_worker_adds_a_slot_and_runs_a_trial_alone_before_it_would_split_a_batch(machine, tmp_path):
    (tmp_path / "meeting").mkdir()
    machine.serve()
    worker = machine.start("worker", "--slots", "auto")
    keys = {"parameters": {"x": [1, 2]}, "pruner": "none", "env": {"MEETING": str(tmp_path / "meeting")}}
    with Client(home=machine.home) as client:
        trials = client.submit(write_sweep(tmp_path / "code", WAITING, **keys)).wait(100).trials()

    assert [(trial.state, trial.attempts, trial.split) for trial in trials] == [
        ("completed", 1, None),
        ("completed", 2, None),
    ]
    assert "split" not in notes_of(trials[1])
    worker.expect("The CPU now takes 2 trials at once")
