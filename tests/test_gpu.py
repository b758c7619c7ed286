"""What only a real card can show."""

import os

import pytest
import torch

import sweepd
from support import write_sweep
from test_fit import assert_same_weights, fit, mse, network, samples

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

CODE = """
    import torch

    def train(trial):
        assert (trial.device.type, torch.cuda.device_count()) == ("cuda", 1)
        if trial.params["fate"] == "oom":
            torch.empty(2**40, device=trial.device)
        if trial.params["fate"] == "crashed":
            torch.ones(2, device=trial.device)[torch.tensor([9], device=trial.device)].sum().item()
        data = torch.randn(64, 2), torch.randn(64, 1)
        trial.fit(torch.nn.Linear(2, 1), data, lambda m, b: (m(b[0]) - b[1]).square().mean(), val_data=data)
"""


def test_cuda_failures_are_named_and_leave_the_card_usable(machine, tmp_path):
    fates = ["oom", "crashed", "completed"]
    machine.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    result = machine.json("run", write_sweep(tmp_path, CODE, parameters={"fate": fates}), "--gpu", "0")
    assert [trial["state"] for trial in result["trials"]] == fates


def test_fit_takes_the_gpu_and_trains_as_on_the_cpu():
    on_gpu, on_cpu = network(), network()
    options = {"batch_size": 4, "accumulation_steps": 4, "epochs": 2, "clip_norm": 0.1, "val_data": samples(5)}
    sweepd.fit(on_gpu, samples(22), mse, **options)
    fit(on_cpu, samples(22), mse, **options)
    assert next(on_gpu.parameters()).is_cuda
    assert_same_weights(on_gpu.cpu(), on_cpu)
