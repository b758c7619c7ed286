"""Optimizers, schedules, precision, layers and wrappers."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import sweepd
from support import user_warnings
from training import (
    as_on_a_gpu,
    assert_same_weights,
    classes,
    classifier,
    cross_entropy,
    fit,
    mse,
    network,
    notes,
    plain_loop,
    samples,
    weighted,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMED = ["adamw", "adam", "sgd", "lars"]


@pytest.mark.parametrize("bad", [0, 5])
@pytest.mark.parametrize("optimizer", [*NAMED, torch.optim.RMSprop])
def test_a_skip_leaves_every_optimizer_as_it_was_even_at_its_first_step(optimizer, bad, monkeypatch):
    as_on_a_gpu(monkeypatch)
    x, y = samples(40)
    good = [row for row in range(40) if row // 4 != bad]
    ours, theirs = network(nn.LazyBatchNorm1d(dtype=torch.float64)), network(nn.LazyBatchNorm1d(dtype=torch.float64))
    options = {"batch_size": 4, "shuffle": False, "optimizer": optimizer, "clip_norm": 1}
    fit(theirs, (x[good], y[good]), mse, **options)
    x[bad * 4] = math.nan
    history = fit(ours, (x, y), mse, **options)
    assert_same_weights(ours, theirs, 0)
    assert f"sample {bad * 4} has NaN" in notes(history)["skipped_updates"].message


def test_the_history_is_the_same_however_late_it_is_read(monkeypatch):
    def history():
        return fit(network(), (*samples(300), torch.arange(300) % 2), weighted, batch_size=2, val_data=None)

    prompt = history()
    as_on_a_gpu(monkeypatch)
    late = history()
    assert late.keys() == prompt.keys()
    for name, curve in prompt.items():
        assert late[name] == [(update, pytest.approx(value)) for update, value in curve]


def test_there_is_one_step_for_each_effective_batch():
    steps = []
    with register_optimizer_step_pre_hook(lambda *_: steps.append(1)):
        fit(network(), samples(22), mse, batch_size=4, accumulation_steps=4, epochs=2)
        fit(network(), samples(3), mse, batch_size=4, accumulation_steps=4)
    assert len(steps) == 5


def test_the_epochs_loss_is_weighted_exactly():
    model, data = network(), (*samples(11), torch.tensor([0, 0, 0, 9, 1, 2, 3, 0, 0, 0, 7]))
    history = fit(model, data, weighted, lr=0, batch_size=3)
    assert history["epoch_loss"] == [(4, pytest.approx(weighted(model, data)[0].item(), abs=1e-12))]


def test_zeroing_trains_the_rest_and_is_counted():
    def loss(model, batch):
        return mse(model, batch) + (model[0].bias * 0).sqrt().sum()

    ours, theirs = network(), network()
    history = fit(ours, samples(12), loss, batch_size=4, on_nonfinite="zero", clip_norm=0.1)
    fit(theirs, samples(12), mse, batch_size=4, freeze="0.bias", clip_norm=0.1)
    assert_same_weights(ours, theirs)
    assert (history["zeroed_updates"][-1], notes(history)["zeroed_updates"].evidence) == ((3, 3), {"count": 3})


def test_lars_moves_each_weight_in_proportion_to_its_own_size():
    model, before = network(), network()
    fit(model, samples(8), mse, optimizer="lars", lr=2)
    mse(before, samples(8)).backward()
    for layer in (0, 2):
        old = before[layer].weight
        assert ((model[layer].weight - old).norm() / old.norm()).item() == pytest.approx(2e-3)
        torch.testing.assert_close(model[layer].bias, before[layer].bias - 2 * before[layer].bias.grad)


def test_a_plateau_halves_the_rate_after_three_rounds_without_a_gain():
    scores = iter([5, 4, 4, 4, 4, 3, 3, 3, 3, 3])
    history = fit(
        network(), samples(4), mse, epochs=10, lr=1e-3, schedule="plateau", evaluate=lambda _: {"loss": next(scores)}
    )
    assert [rate * 1e3 for _, rate in history["lr"]] == [1] * 5 + [0.5] * 4 + [0.25]


def test_groups_have_their_own_rate_and_decay():
    ours, theirs = network(), network()
    groups = {"*.bias": {"weight_decay": 0}, "0": {"lr_scale": 0.1}}
    fit(ours, samples(8), mse, lr=0.1, weight_decay=0.5, param_groups=groups, batch_size=4, shuffle=False)
    plain = [
        {"params": [theirs[0].bias, theirs[2].bias], "weight_decay": 0},
        {"params": [theirs[0].weight], "lr": 0.01},
        {"params": [theirs[2].weight]},
    ]
    plain_loop(theirs, samples(8), mse, torch.optim.AdamW(plain, 0.1, weight_decay=0.5), 4, 1)
    assert_same_weights(ours, theirs)


def test_frozen_layers_keep_their_weights_and_statistics_for_this_training_only():
    model = network(nn.BatchNorm1d(5))
    assert fit(model, samples(8), mse, freeze=["[01]"], weight_decay=0.1).notes == []
    assert_same_weights(model[:2], network(nn.BatchNorm1d(5))[:2], 0)
    assert not torch.equal(model[3].weight, network(nn.BatchNorm1d(5))[3].weight)
    assert (model[1].training, model[0].weight.requires_grad) == (True, True)


def test_parameters_with_no_gradient_or_no_optimizer_are_named():
    model = network()
    model.spare = nn.Parameter(torch.ones(1))
    found = notes(fit(model, samples(8), mse, optimizer=lambda _, lr: torch.optim.SGD(model[2].parameters(), lr)))
    assert found["no_gradient"].evidence == {"parameters": ["spare"]}
    assert found["not_in_optimizer"].evidence == {"parameters": ["spare", "0.weight", "0.bias"]}


def test_each_layers_gradient_norm_and_update_ratio_are_sampled():
    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 9_000), nn.Tanh(), nn.Linear(9_000, 1)).double()

    before = wide()
    mse(before, samples(8)).backward()
    [sample] = fit(wide(), samples(8), mse, optimizer="sgd", lr=1e-4, batch_size=2, accumulation_steps=4).layers
    for name in "02":
        weights, gradients = zip(*((each, each.grad) for each in before[int(name)].parameters()), strict=True)
        norm, size = (torch.cat([each.flatten() for each in part]).norm().item() for part in (gradients, weights))
        assert sample.grad_norm[name] == pytest.approx(norm)
        assert sample.update_ratio[name] == pytest.approx(1e-4 * norm / size, rel=0.1)
    assert 10 <= len(fit(network(), samples(600), mse, batch_size=1).layers) <= 30


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("auto", torch.float32)]
)
def test_precision_applies_to_training_and_validation_and_clipping_sees_the_true_norm(precision, dtype):
    model, types = classifier(), set()
    model.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    options = {"optimizer": "sgd", "lr": 1, "clip_norm": 0.01, "accumulation_steps": 2, "val_data": classes(4)}
    history = fit(model, classes(64), cross_entropy, precision=precision, **options)
    step = torch.cat(
        [(new - old).flatten() for new, old in zip(model.parameters(), classifier().parameters(), strict=True)]
    )
    exact = fit(classifier(), classes(64), cross_entropy, **options)
    assert (types, step.norm().item()) == ({dtype}, pytest.approx(0.01, rel=1e-3))
    assert history["grad_norm"][0][1] == pytest.approx(exact["grad_norm"][0][1], rel=0.05)


def test_bad_batches_do_not_wear_the_loss_scale_down():
    x, y = classes(400)
    x[::8] = math.nan
    history = fit(
        classifier(), (x, y), lambda m, b: cross_entropy(m, b) / 100, batch_size=4, precision="fp16", shuffle=False
    )
    assert (history["skipped_updates"][-1][1], history["loss_scale"][-1][1]) == (50, 2**16)


@pytest.mark.parametrize(("capability", "chosen"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_a_card_that_lacks_bf16_is_told_so(capability, chosen, monkeypatch):
    from sweepd.training import precision

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(precision, "LossScaler", lambda device: None)
    assert precision.Precision("auto", classifier(), torch.device("cuda", 0), "skip").name == chosen
    if chosen == "fp16":
        with pytest.raises(sweepd.SweepdError, match="Tesla T4 has no bf16"):
            precision.Precision("bf16", classifier(), torch.device("cuda", 0), "skip")


def test_data_parallel_is_unwrapped_with_the_reason():
    inner, given = network(), set()
    history = fit(nn.DataParallel(nn.DataParallel(inner)), samples(4), lambda m, b: given.add(m) or mse(m, b))
    assert (given, "more than once" in notes(history)["data_parallel"].message) == ({inner}, True)


def test_a_second_copy_of_the_weights_is_noticed_but_equal_layers_of_a_stack_are_not():
    def found(model):
        return "second_copy" in notes(fit(model, torch.ones(2, 512), lambda m, b: sum(p.sum() for p in m.parameters())))

    layer = nn.Linear(512, 512)
    assert not found(nn.Sequential(*(copy.deepcopy(nn.Linear(512, 512)) for _ in range(2))))
    kept = copy.deepcopy(layer.state_dict())
    assert found(layer)
    del kept
    stack = nn.Sequential(copy.deepcopy(layer), layer)
    assert not found(stack)
    assert found(nn.ModuleDict({"encoder": stack, "model": copy.deepcopy(stack)}))


def test_an_rnns_weights_are_flattened_after_the_move():
    class Recording(nn.LSTM):
        def to(self, *arguments):
            self.is_flat = False
            return self

        def flatten_parameters(self):
            self.is_flat = True

    model = Recording(3, 1)
    fit(model, torch.ones(4, 3), lambda m, b: m(b)[0].mean())
    assert model.is_flat


def test_compiling_gives_the_same_training_and_a_failure_only_costs_speed(monkeypatch):
    def backend(graph, _):
        graphs.append(graph)
        return graph.forward if works else 1 / 0

    compile_with, theirs = torch.compile, network()
    monkeypatch.setattr(torch, "compile", lambda function: compile_with(function, backend=backend))
    fit(theirs, samples(8), mse, batch_size=4)
    for works in (True, False):
        torch.compiler.reset()
        graphs, ours = [], network()
        history = fit(ours, samples(8), mse, batch_size=4, compile=True)
        assert_same_weights(ours, theirs)
        assert (len(graphs), "not_compiled" in notes(history)) == (1, not works)


def test_alone_it_shows_a_progress_bar_and_warns_from_the_callers_line(capsys):
    with warnings.catch_warnings(record=True, action="always") as caught:
        sweepd.fit(network(), samples(8), mse, max_steps=3, epochs=2, val_data=samples(2), device="cpu")
    assert [warning.filename for warning in user_warnings(caught)] == [__file__]
    printed = capsys.readouterr()
    assert (printed.out, "3/3" in printed.err, "val_loss" in printed.err) == ("", True, True)


@pytest.mark.parametrize("optimizer", NAMED)
def test_half_precision_weights_all_train(optimizer):
    model, (x, y) = nn.Linear(64, 16).bfloat16(), (torch.ones(4, width).bfloat16() for width in (64, 16))
    before = model.weight.clone()

    def loss(model, batch):  # torch 2.4 has no `mse_loss` for bf16 on the CPU
        return (model(batch[0]) - batch[1]).square().mean()

    fit(model, (x, y * 9), loss, optimizer=optimizer, lr=50 if optimizer == "lars" else 0.1)
    assert (model.weight != before).all()


def test_unusual_but_sound_arguments_are_taken():
    def own_rate(parameters, lr):
        optimizer = torch.optim.SGD(parameters)
        optimizer.param_groups[0]["lr"], optimizer.step = None, lambda: None
        return optimizer

    assert fit(network(), samples(4), mse, optimizer=own_rate, seed=np.int64(1))["lr"] == [(1, 0)]
    table = nn.Embedding(4, 2, sparse=True)
    before = table.weight.clone()
    fit(table, torch.arange(2), lambda model, batch: model(batch).sum())
    assert (table.weight != before).all(1).tolist() == [True, True, False, False]


def test_a_skip_restores_a_moving_average_of_the_models_own():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(5))

        def forward(self, x):
            self.average = (self.average + x.detach().mean(0)) / 2
            return x - self.average

    x, y = samples(40)
    x[9] = math.nan
    assert fit(network(Averaging()), (x, y), mse, batch_size=4)["skipped_updates"][-1] == (10, 1)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "lars"])
@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.1}, {"param_groups": {"0": {"weight_decay": 0.1}}}])
@pytest.mark.parametrize("can_fuse", [True, False])
def test_a_sparse_embedding_trains_as_a_dense_one_does(optimizer, decay, can_fuse):
    def trained(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 2, sparse=sparse), nn.Linear(2, 1)).double()
        model[1].to(torch.float64 if can_fuse else torch.float32)
        options = {"optimizer": optimizer, "lr": 0.1, "batch_size": 2, **decay}
        fit(model, torch.arange(4), lambda m, b: m[1](m[0](b).to(m[1].weight.dtype)).square().mean(), **options)
        return model

    assert_same_weights(trained(sparse=True), trained(sparse=False), 1e-6)


def test_overflows_of_the_loss_scale_are_counted_and_noted_when_they_are_many():
    history = fit(classifier(), classes(120), lambda m, b: cross_entropy(m, b) * 1e4, batch_size=4, precision="fp16")
    overflows = history["overflowed_updates"][-1][1]
    assert history["loss_scale"][-1][1] == 2 ** (16 - overflows)
    assert notes(history)["overflowed_updates"].evidence == {"count": overflows}
