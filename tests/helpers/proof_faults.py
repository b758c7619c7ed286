"""The proof's training functions, each run after the function here that the trial's parameter `fault` names."""

import contextlib
import itertools
import os
import resource
import runpy
import signal
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from support import ROOT
from sweepd import Trial
from sweepd.training.fusion.updates import RowUpdate
from sweepd_workers.machine import devices
from sweepd_workers.proof import trials
from training import as_on_a_gpu

patch = pytest.MonkeyPatch()  # never undone, since each trial has a process of its own


def __getattr__(name):
    function = getattr(trials, name)

    def train(trial):
        globals()[trial.params["fault"]](trial)
        return function(trial)

    return train


def change_fit(change=lambda loss: loss, **overrides):
    fit = Trial.fit
    Trial.fit = lambda trial, model, data, loss, **options: fit(trial, model, data, change(loss), **options | overrides)


def nothing(trial):
    pass


def hang(trial):
    threading.Event().wait()


def no_clipping(trial):
    change_fit(clip_norm=None)


def unweighted_micro_batches(trial):
    change_fit(lambda loss: lambda model, batch: loss(model, batch)[0])


def no_splitting(trial):
    change_fit(split_on_oom=False)


def no_memory_limit(trial):
    if trial.params["case"] == "split":
        resource.setrlimit = lambda *_: None


def no_autocast(trial):
    change_fit(precision="fp32")


def no_learning(trial):
    change_fit(lr=0)


def generators_not_restored(trial):
    torch.set_rng_state = lambda state: None


def never_suspended(trial):
    signal.raise_signal = lambda number: None


def fused_steps_are_lost(trial):
    RowUpdate.step_unless = lambda *_: None


def neighbours_differ(trial):
    torch.manual_seed(trial.number)


def nvml_lists_the_trial(trial):
    fake = SimpleNamespace(**runpy.run_path(str(ROOT / "tests/helpers/fake_nvml/pynvml.py")))
    trials.pynvml = devices.pynvml = fake
    fake.PROCESSES.update({os.getpid(): 400 * 2**20, 1: 2**30})


def cuda_started_early(trial):
    torch.cuda.is_initialized = itertools.chain([True], itertools.repeat(False)).__next__


def asserts_as_cuda_does(trial):
    embed = F.embedding

    def embedding(*arguments):
        with contextlib.suppress(IndexError):
            return embed(*arguments)
        raise RuntimeError("CUDA error: device-side assert triggered")

    F.embedding = embedding


def broken_after_an_assert(trial):
    asserts_as_cuda_does(trial)
    if trial.number == 2:
        raise RuntimeError("CUDA error: unspecified launch failure")


def warns_as_cuda_does(trial):
    def warning_first(read):
        return lambda tensor: warnings.warn(trials.WAITING, stacklevel=2) or read(tensor)

    as_on_a_gpu(patch)
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        setattr(torch.Tensor, name, warning_first(getattr(torch.Tensor, name)))


def reads_now_and_then(trial):
    calls = itertools.count()
    warns_as_cuda_does(trial)
    change_fit(lambda loss: lambda model, batch: (next(calls) % 50 or batch[0].sum().item(), loss(model, batch))[1])
