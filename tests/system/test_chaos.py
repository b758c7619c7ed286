"""A seeded run of faults across real processes, after which the results must be those of an undisturbed sweep."""

import contextlib
import functools
import random
import signal
import struct
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from flaky_network import FAULTS, FlakyNetwork
from restoring import dump
from support import ROOT, eventually, free_ports, is_alive, send_all, write_sweep
from sweepd import Client
from sweepd.errors import Unavailable
from sweepd.protocol import END_STATES

pytestmark = pytest.mark.slow

CODE = """
    import ctypes, os, subprocess, time
    from pathlib import Path

    import torch
    from torch import nn

    SCRATCH = Path(os.environ["SCRATCH"])

    def loss(model, batch):
        if (SCRATCH / "chaos").exists():  # so that the faults find trials under way
            time.sleep(0.05)
        return (model(batch[0]) - batch[1]).square().mean()

    def train(trial):
        daemon = subprocess.Popen(["sleep", "900"], start_new_session=True)
        with (SCRATCH / "pids").open("a") as file:
            print(os.getpid(), daemon.pid, file=file)
        x, rate, kind = torch.randn(64, 4), trial.params["rate"], trial.params["kind"]
        data = x, x.sum(1, keepdim=True)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
        if rate == 0:
            kept = b"x" * 900_000_000 if kind == "fit" else None
            while True:
                ctypes.PyDLL(None).pause()
        if kind == "fit":
            trial.fit(model, data, loss, val_data=data, lr=rate, batch_size=16, epochs=8, schedule="cosine")
            return
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for step in trial.steps(80, keep=[model, optimizer]):
            value = loss(model, data)
            value.backward(), optimizer.step(), optimizer.zero_grad()
            with (trial.dir / "steps.txt").open("a") as file:
                print(step, file=file)
            trial.report(loss=value, val_loss=value)
"""
LEASE = 4


class Chaos:
    """A server, workers behind a flaky network, and a method for each fault that can be injected into them."""

    def __init__(self, machine, database, postgres, seed):
        self.machine, self.database, self.postgres = machine, database, postgres
        self.random = random.Random(seed)
        self.lead, self.clock_file = 0, machine.home.with_name("clock")
        self.clock_file.write_bytes(bytes(8))
        (self.port,) = free_ports(1)
        self.start_server()
        self.network = FlakyNetwork(self.port)
        self.client = Client(f"http://127.0.0.1:{self.port}", token=machine.token)
        self.client._connection.patience = 120
        self.workers, self.pids, self.sweep = [], set(), None
        self.forgotten = set()  # the attempts whose acknowledged reports a restore may have taken

    def start_server(self):
        program = [sys.executable, ROOT / "tests/helpers/unsteady_server.py", self.clock_file]
        options = ["--db", self.database, "--lease", LEASE, "--port", self.port]
        self.server = self.machine.start("serve", *options, program=program)
        self.server.expect("Server:")

    def start_worker(self):
        home = self.machine.home.with_name(f"worker-{self.random.random()}")
        env = {"SWEEPD_HOME": str(home), "SWEEPD_TOKEN": self.machine.token, "OMP_NUM_THREADS": "1"}
        self.workers.append(self.machine.start("worker", "--server", self.network.url, env=env))

    def held_by(self, worker):
        return [trial for trial in self.sweep.trials("running") if f":{worker.pid} " in trial.worker]

    def add_work(self):
        self.sweep.retry(self.random.choice(self.sweep.trials("pruned")).number)

    def victim(self):
        """Picks a worker whose trial has made progress, since one that is always hit at one step is rightly lost."""

        def has_progressed(trial):
            *earlier, last = (attempt.resumed_from for attempt in trial.attempt_history())
            return (trial.progress or 0) > 0.1 and last not in earlier

        def busy():
            if self.sweep.status().state == "finished":  # faults remain, and they need a running trial
                self.add_work()
            return [each for each in self.workers if any(map(has_progressed, self.held_by(each)))]

        worker = self.random.choice(eventually(busy, 200))
        self.pids.update(worker.family())
        return worker

    def end_worker(self, number, status, worker=None):
        worker = worker or self.victim()
        worker.send_signal(number)
        assert worker.wait(90) == status, worker.output
        self.workers.remove(worker)
        self.start_worker()

    def kill_worker(self):
        self.end_worker(signal.SIGKILL, -signal.SIGKILL)

    def stop_worker(self):
        self.end_worker(signal.SIGTERM, 0)

    def freeze_worker(self):
        worker = self.victim()
        worker.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: not self.held_by(worker))
        finally:
            worker.send_signal(signal.SIGCONT)

    def kill_server(self):
        self.victim()
        self.server.kill()
        self.server.wait()
        self.start_server()

    def move_clock(self, hours):
        self.lead += hours * 3_600
        with self.clock_file.open("r+b") as file:
            file.write(struct.pack("d", self.lead))

    def jump_forward(self):
        self.victim()
        self.move_clock(9)

    def jump_back(self):
        """Also kills a worker, whose trial must not wait for the clock to catch up."""
        worker = self.victim()
        self.end_worker(signal.SIGKILL, -signal.SIGKILL, worker)
        self.move_clock(-5)
        eventually(lambda: not self.held_by(worker))

    def sleep(self):
        """Suspends every process for longer than a lease, as a laptop's sleep does."""
        self.victim()
        pids = [pid for process in (self.server, *self.workers) for pid in process.family()]
        try:
            send_all(pids, signal.SIGSTOP)
            time.sleep(LEASE + 1)
            self.move_clock(8)
        finally:
            send_all(pids, signal.SIGCONT)

    def take_database_back(self):
        """Restores a dump from before the end of at least one attempt."""
        self.victim()
        settled = set(self.network.finished)
        restore = dump(self.database)
        count = len(self.network.finished)
        eventually(lambda: self.victim() and len(self.network.finished) > count)
        restore()
        self.forgotten |= self.network.attempts.keys() - settled

    def spoil_request(self, how):
        self.network.release_delayed()
        self.network.faults.put(how)
        eventually(self.network.faults.empty)

    def inject_faults(self):
        """Injects every kind of fault, in a seeded order, and returns how many there were."""
        faults = [self.kill_worker, self.stop_worker, self.freeze_worker, self.kill_server] * 2
        faults += [self.postgres.restart] * 2 if self.postgres else []
        faults += [self.jump_forward, self.jump_back, self.sleep, self.take_database_back]
        faults += [functools.partial(self.spoil_request, how) for how in FAULTS] * 10
        self.random.shuffle(faults)
        for fault in faults:
            with contextlib.suppress(Unavailable):
                fault()
        self.network.release_delayed()
        return len(faults)


@pytest.mark.timeout(900)
def test_after_fifty_faults_the_results_are_those_of_an_undisturbed_sweep(machine, database, request, tmp_path):
    postgres = request.getfixturevalue("new_postgres_database") if database.startswith("postgres") else None
    chaos = Chaos(machine, database, postgres, seed=2 if postgres else 1)
    rates = [0.01, 0, *(0.02 + number / 1_000 for number in range(14))]  # at 0, a trial hangs or runs out of memory
    for _ in range(2):
        chaos.start_worker()
    parameters = {"rate": {"values": rates}, "kind": ["fit", "steps"]}
    keys = {"search": "grid", "env": {"SCRATCH": str(tmp_path)}, "checkpoints": {"keep": 999}}
    limits = {"stall_timeout": "12s", "resources": {"host_memory": "800MB"}}
    file = write_sweep(tmp_path / "code", CODE, parameters=parameters, budget={"time": "1h"}, **keys, **limits)
    calm_file = write_sweep(tmp_path / "calm", CODE, parameters=parameters, pruner="none", **keys, **limits)
    (tmp_path / "chaos").touch()
    for fault in ("repeat", "cut", "cut"):
        chaos.network.faults.put(fault)
    chaos.sweep = chaos.client.sweep(Client(chaos.network.url, token=machine.token).submit(file).id)

    assert chaos.inject_faults() >= 50
    while not any("resumes from step" in event.message for event in chaos.sweep.events()):
        chaos.stop_worker()  # by chance, each fault may have come before a checkpoint or at a trial's very end
    (tmp_path / "chaos").unlink()
    sweep = chaos.sweep.wait(300)
    calm = chaos.client.submit(calm_file).wait(300)
    assert len(chaos.client.sweeps()) == 2

    trials = sweep.trials()
    states = Counter(trial.state for trial in trials)
    assert (states["hung"], states["oom"]) == (1, 1), states
    references = {str(trial.params): trial for trial in calm.trials()}
    assert [str(trial.params) for trial in trials if trial.retry_of is None] == [*references]
    results = Counter(event.trial for event in sweep.events() if event.kind in END_STATES)
    assert results == dict.fromkeys(range(len(trials)), 1)
    endings = [[attempt.ending for attempt in trial.attempt_history()] for trial in trials]
    assert any("paused" in each[:-1] for each, trial in zip(endings, trials, strict=True) if trial.state == "completed")
    for trial in trials:
        reference = references[str(trial.params)]
        if trial.state == "pruned":
            assert "budget.time" not in trial.reason
            assert trial.curve("loss") == reference.curve("loss")[: len(trial.curve("loss"))] != []
        else:
            assert_alike(trial, reference, tmp_path / str(trial.number))
    assert_acknowledged_reports_are_stored(chaos.network, sweep.id, trials, chaos.forgotten)

    for worker in chaos.workers:
        chaos.pids.update(worker.family())
        worker.stop()
    pids = chaos.pids | set(map(int, (tmp_path / "pids").read_text().split()))
    eventually(lambda: not any(map(is_alive, pids)))
    chaos.network.shutdown()


STAGED = """
    import os, time
    import torch

    def step(model, optimizer):
        optimizer.zero_grad()
        (loss := (model(torch.randn(8, 4)) - 1).square().mean()).backward()
        optimizer.step()
        return loss.item()

    def train(trial):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"])
        for _ in trial.steps(trial.params["steps"], keep=[model, optimizer]):
            time.sleep(0.05 * os.path.exists(os.environ["CHAOS"]))
            trial.report(val_loss=step(model, optimizer))
"""


@pytest.mark.timeout(600)
def test_forks_populations_and_repeats_come_through_faults_as_if_trained_in_one_go(machine, tmp_path):
    chaos, flag = Chaos(machine, str(tmp_path / "sweeps.db"), None, seed=3), tmp_path / "chaos"
    chaos.start_worker(), chaos.start_worker()
    parameters = {"lr": {"min": 0.01, "max": 0.05}, "steps": 60}
    kinds = {"population": {"population": {"size": 3, "rounds": 3}}, "repeat": {"repeat": 2, "budget": 2}}
    for name, keys in kinds.items():
        flag.touch()
        file = write_sweep(tmp_path / name, STAGED, parameters=parameters, env={"CHAOS": str(flag)}, **keys)
        sweep = chaos.sweep = chaos.client.submit(file)
        chaos.add_work = lambda sweep=sweep: sweep.fork(best := sweep.best(), steps=best.params["steps"] + 60)
        for how in FAULTS:
            chaos.network.faults.put(how)
        chaos.kill_worker(), chaos.kill_server()
        sweep.wait(300)
        chaos.add_work(), chaos.stop_worker()
        chaos.network.release_delayed()
        flag.unlink()

        trials = sweep.wait(300).trials()
        assert {trial.state for trial in trials} <= {"completed", "pruned"}, [trial.reason for trial in trials]
        assert (name == "repeat") == bool(sweep.best().repeats and sweep.best().repeats.can_win)
        for trial in sweep.trials("completed"):
            assert trial.curve() == in_one_go(trial)[trial.parent_step or 0 :]
    chaos.network.shutdown()


FUSED = """
    import os, time
    import torch
    from torch import nn

    def loss(model, batch):
        time.sleep(0.04 * os.path.exists(os.environ["CHAOS"]))
        return (model(batch[0]) - batch[1]).square().mean()

    def train(trial):
        x = torch.randn(64, 4).double()
        data = x, x.sum(1, keepdim=True)
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
        trial.fit(model.double(), data, loss, val_data=data, batch_size=16, epochs=30, schedule="cosine")
"""


@pytest.mark.timeout(600)
def test_fused_groups_come_through_faults_as_if_each_member_had_trained_alone(machine, tmp_path):
    chaos, flag = Chaos(machine, str(tmp_path / "sweeps.db"), None, seed=4), tmp_path / "chaos"
    chaos.start_worker(), chaos.start_worker()
    keys = {"parameters": {"lr": [number / 1_000 for number in range(1, 25)]}, "search": "grid"}
    keys |= {"env": {"CHAOS": str(flag)}, "checkpoints": {"every": "1s"}}
    flag.touch()
    sweep = chaos.sweep = chaos.client.submit(write_sweep(tmp_path / "fused", FUSED, fuse=4, budget="1h", **keys))

    def kill_group():
        send_all(eventually(lambda: [*filter(is_training, chaos.victim().family())]), signal.SIGKILL)

    for fault in (chaos.stop_worker, kill_group, chaos.kill_worker, chaos.freeze_worker, chaos.kill_server):
        for how in FAULTS:
            chaos.network.faults.put(how)
        fault()
        chaos.network.release_delayed()
    flag.unlink()
    trials = sweep.wait(300).trials()
    calm = chaos.client.submit(write_sweep(tmp_path / "calm", FUSED, pruner="none", **keys)).wait(300)

    references = {trial.params["lr"]: trial for trial in calm.trials()}
    assert {trial.state for trial in trials} == {"completed", "pruned"}, [trial.reason for trial in trials]
    assert sorted(trial.params["lr"] for trial in trials if trial.retry_of is None) == [*references]
    assert any("from step" in event.message and "fused with" in event.message for event in sweep.events())
    for trial in trials:
        curve, expected = trial.curve("loss"), references[trial.params["lr"]].curve("loss")
        torch.testing.assert_close(
            curve, expected[: len(curve) if trial.state == "pruned" else None], rtol=1e-9, atol=0
        )
    chaos.network.shutdown()


def is_training(pid):
    """A trial's own process asks to be the first that the kernel kills for memory."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/oom_score_adj").read_text().strip() == "1000"


def in_one_go(trial):
    """The curve of the trial's schedule, trained in this process."""
    exec(textwrap.dedent(STAGED), code := {})
    torch.manual_seed(trial.seed)
    model, rates = torch.nn.Linear(4, 1), {stage.from_step: stage.params["lr"] for stage in trial.schedule()}
    optimizer, curve = torch.optim.Adam(model.parameters()), []
    for step in range(trial.params["steps"]):
        optimizer.param_groups[0]["lr"] = rates.get(step, optimizer.param_groups[0]["lr"])
        curve.append((step, code["step"](model, optimizer)))
    return curve


def assert_alike(trial, reference, folder):
    assert (trial.state, trial.value) == (reference.state, reference.value), (trial.reason, trial.log())
    assert trial.curve("loss") == reference.curve("loss")
    assert set(trial.curve("val_loss")) >= set(reference.curve("val_loss"))  # `fit` also validates at rungs
    for name in ("val_loss", "host_memory_mib"):
        steps = [step for step, _ in trial.curve(name)]
        assert steps == sorted(set(steps))
    ours, theirs = (
        each.download(folder / f"{side}{each.number}") for side, each in zip("ab", (trial, reference), strict=True)
    )
    assert ("weights.pt" in [path.name for path in ours]) == (trial.state == "completed")
    for our, their in zip(ours, theirs, strict=True):
        if our.suffix == ".pt":
            torch.testing.assert_close(torch.load(our), torch.load(their), rtol=0, atol=0)
        else:
            assert our.read_text() == their.read_text()


def assert_acknowledged_reports_are_stored(network, sweep_id, trials, forgotten):
    checked = 0
    for token, batches in list(network.acknowledged.items()):
        sweep, number, attempt = network.attempts[token]
        if sweep == sweep_id and token not in forgotten:
            reports = [report for sequence in sorted(batches) for report in batches[sequence]]
            acknowledged = [tuple(report["values"]["loss"]) for report in reports if "loss" in report["values"]]
            stored = trials[number].curve("loss", attempt=attempt)
            # A server that was killed may have stored a last batch that it never acknowledged.
            assert (stored[: len(acknowledged)], len(stored)) == (acknowledged, len(set(stored)))
            checked += len(acknowledged)
    assert checked > 50
