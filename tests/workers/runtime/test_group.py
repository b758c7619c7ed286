"""Fused groups on a real worker. A fixed `fuse` keeps the machine's speed out of them."""

import re

import pytest
import torch

from support import notes_of, write, write_sweep

pytestmark = pytest.mark.slow

CODE = """
    import atexit, logging, os, threading
    import torch
    import torch.nn.functional as F
    from torch import nn
    import settings

    def loss(model, batch):
        output = model(batch[0])
        if settings.FAULT == "oom" and torch._C._functorch.is_batchedtensor(output):
            if len(torch._C._functorch.get_unwrapped(model[0].weight)) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        value = F.cross_entropy(output, batch[1], label_smoothing=settings.SMOOTHING)
        return value * (value.item() < 1e9) if settings.FAULT == "item" else value

    def train(trial):
        global HISTORY
        settings.SMOOTHING, settings.FAULT = trial.params.get("smoothing", 0.0), trial.params.get("fault")
        lr = trial.params["lr"]
        os.environ["OWN_RATE"] = str(lr)
        logging.basicConfig(filename=trial.dir / "run.log", format="%(message)s", force=True)
        logging.getLogger(__name__).addHandler(logging.FileHandler("named.log"))
        HISTORY = open(trial.dir / "never-closed.txt", "w")
        atexit.register(lambda: open(trial.dir / "at-exit.txt", "w").write(str(lr)))
        open("relative.txt", "w").write(str(lr))
        torch.set_default_dtype(torch.float64)
        x = torch.randn(120, 6)
        y = x[:, :3].argmax(1)
        if lr == 0.04 and settings.FAULT == "nan":
            x[70] = torch.nan
        calls = []

        def evaluate(model):
            calls.append(1)
            print("own rate", os.environ["OWN_RATE"], open("relative.txt").read())
            logging.getLogger(__name__).warning(lr), HISTORY.write(f"{lr} ")
            if lr == 0.04 and len(calls) == 2:
                faults = {"crash": os.abort, "raise": lambda: 1 / 0, "exit": lambda: os._exit(0)}
                (faults | {"hang": threading.Event().wait}).get(settings.FAULT, int)()
            return {}

        model = nn.Sequential(nn.Linear(6, trial.params.get("width", 8)), nn.Dropout(0.1), nn.LazyLinear(3))
        options = {"batch_size": 4, "epochs": 4, "evaluate": evaluate, "shuffle": False, "on_nonfinite": "stop"}
        trial.fit(model, (x[:100], y[:100]), loss, val_data=(x[100:], y[100:]), **options)
        trial.report(after=lr + torch.rand(()))
"""
RATES = [0.01, 0.02, 0.03, 0.04]


def run(service, folder, fuse, parameters=None, **keys):
    write(folder, {"settings.py": "SMOOTHING = FAULT = None"})
    keys = {"search": "grid", "pruner": "none", "checkpoints": {"keep": 99}, **keys}
    file = write_sweep(folder, CODE, fuse=fuse, parameters={"lr": RATES, **(parameters or {})}, **keys)
    return service.client.submit(file).wait(200)


def groups_of(sweep):
    """The size of the last group that each trial trained in."""
    return [
        int(["1", *re.findall(r"fused group of (\d+), with", trial.log().rpartition("starts again")[2])][-1])
        for trial in sweep.trials()
    ]


def assert_same_results(sweep, alone):
    expected = {str(trial.params): trial for trial in alone.trials()}
    assert len(sweep.trials()) == len(expected)
    for trial in sweep.trials():
        other = expected[str(trial.params)]
        assert (trial.state, trial.reason, notes_of(trial)) == (other.state, other.reason, notes_of(other))
        for name in ("loss", "val_loss", "after"):
            torch.testing.assert_close(trial.curve(name), other.curve(name), rtol=1e-9, atol=0)


def test_each_member_is_a_whole_trial_with_its_own_log_files_and_weights(service, tmp_path):
    sweep, alone = (run(service, tmp_path / str(fuse), fuse, {"fault": "nan"}) for fuse in (4, False))

    assert (groups_of(sweep), groups_of(alone)) == ([4] * 4, [1] * 4)
    assert "sample 70 has NaN" in sweep.trial(3).reason
    assert_same_results(sweep, alone)
    for trial, other in zip(sweep.trials("completed"), alone.trials(), strict=False):
        assert re.findall("own rate (.*)", trial.log()) == ["{lr} {lr}".format(**trial.params)] * 4
        assert "after 92 steps and 3 validations" in trial.log()
        ours, theirs = (
            {it.name: it for it in each.download(tmp_path / f"{at}{each.number}")}
            for at, each in enumerate([trial, other])
        )
        assert (
            {*ours}
            == {*theirs}
            >= {"run.log", "named.log", "never-closed.txt", "at-exit.txt", "relative.txt", "weights.pt"}
        )
        torch.testing.assert_close(
            torch.load(ours.pop("weights.pt")), torch.load(theirs["weights.pt"]), rtol=0, atol=1e-9
        )
        assert all(path.read_text() == theirs[name].read_text() != "" for name, path in ours.items())
    forks = [each.fork(each.trial(0), lr=0.005, epochs=6).number for each in (sweep, alone)]
    ours, theirs = (each.wait(100).trial(number) for each, number in zip((sweep, alone), forks, strict=True))
    assert (ours.state, ours.value) == ("completed", pytest.approx(theirs.value, rel=1e-9))


def test_trials_that_differ_in_their_model_or_their_loss_go_in_other_groups(service, tmp_path):
    parameters = {"lr": RATES[:3], "width": [4, 8], "smoothing": [0.0, 0.2]}
    sweep, alone = (run(service, tmp_path / str(fuse), fuse, parameters) for fuse in (8, False))

    assert groups_of(sweep) == [3] * 12
    assert_same_results(sweep, alone)
    requeues = [each.message for each in sweep.events() if each.kind == "handed_back"]
    assert len(requeues) == 3  # only the first group had to find that out
    assert "its computation is not that of trial 0" in requeues[0]


@pytest.mark.parametrize(
    ("fault", "state"), [("crash", "crashed"), ("raise", "failed"), ("exit", "failed"), ("hang", "hung")]
)
@pytest.mark.filterwarnings("ignore:.*has not reported")
def test_only_the_guilty_member_is_blamed(service, tmp_path, fault, state):
    sweep = run(service, tmp_path, 4, {"fault": fault}, stall_timeout="4s" if fault == "hang" else "auto")

    assert [trial.state for trial in sweep.trials()] == ["completed"] * 3 + [state]
    assert [trial.attempts for trial in sweep.trials()] == ([1, 1, 1, 2] if fault == "raise" else [2] * 4)


def test_a_group_that_runs_out_of_memory_is_halved_and_no_batch_is_split(service, tmp_path):
    sweep = run(service, tmp_path, 4, {"fault": "oom", "lr": [*RATES, 0.05, 0.06]})

    assert groups_of(sweep) == [2] * 6
    assert [(trial.state, trial.split, trial.attempts) for trial in sweep.trials()] == [
        ("completed", None, attempts) for attempts in (2, 2, 2, 2, 1, 1)
    ]


@pytest.mark.parametrize(
    ("parameters", "keys", "why"),
    [
        ({"fault": "item"}, {}, "its loss reads a tensor's values"),
        ({}, {"preload": "settings"}, "it changes `settings.SMOOTHING`, which is preloaded"),
    ],
)
def test_what_cannot_be_fused_trains_singly_with_one_note(service, tmp_path, parameters, keys, why):
    sweep = run(service, tmp_path, "auto", parameters, **keys)

    assert [(trial.state, trial.attempts) for trial in sweep.trials()] == [("completed", 1)] * 4
    assert all(f"It trains singly, since {why}" in notes_of(trial)["not_fused"] for trial in sweep.trials()[:3])


def test_a_loop_of_ones_own_is_told_that_it_was_not_fused(service, tmp_path):
    file = write_sweep(tmp_path, "def train(trial):\n    return 1.0", fuse="auto", parameters={"x": [0.1, 0.2]})
    assert "does not call `trial.fit`" in notes_of(service.client.submit(file).wait(100).trial(0))["not_fused"]
