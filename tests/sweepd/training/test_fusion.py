"""A member of a fused group must end exactly as it would alone."""

import io
import itertools
import math
import random
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from fusing import Context, Run, examine, fused
from sweepd.protocol import Outcome
from sweepd.training.fusion import GroupFailure, sizing
from sweepd.training.fusion.tracing import CannotFuse
from training import as_on_a_gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RATES = [{"lr": 0.01, "clip_norm": 0.3}, {"lr": 0.03}, {"lr": 0.002, "clip_norm": 5.0, "schedule": "cosine"}]


@pytest.fixture(autouse=True)
def _one_thread():
    """Two processes whose threads wait for each other at every tiny operation take twenty times as long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def accuracy(model, batch):
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).double().mean()}


def mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(16, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, 3))


def cnn(dropout=0.0):
    blocks = (
        nn.Conv2d(1, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3),
        nn.MaxPool2d(2),
    )
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *blocks, nn.Flatten(), nn.Dropout(dropout), nn.Linear(4, 3))


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (4, 4)), layer, nn.Flatten(), nn.Linear(16, 3))


def training(build=mlp, dropout=0.0, data_seed=0, dtype=torch.float64, wrap=tuple, spoil=None, **options):
    torch.manual_seed(data_seed)
    x = torch.randn(130, 16, dtype=dtype)
    y = x[:, :3].argmax(1)
    if spoil:
        spoil(x, y)
    torch.manual_seed(options.get("seed", 0))
    model = build(dropout).to(dtype)
    if build is mlp:  # BatchNorm cancels this bias, and Adam would magnify the rounding that is left of its gradient
        model[0].bias = None
    data = {"data": wrap((x[:100], y[:100])), "val_data": (x[100:], y[100:]), "metrics": accuracy}
    return {"model": model, "loss": cross_entropy, "batch_size": 8, "epochs": 4, **data, **options}


def assert_alike(run, alone, tolerance=1e-9):
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, equal_nan=True)
    close(run.model.state_dict(), alone.model.state_dict())
    close(run.context.reports, alone.context.reports, check_dtype=False, rtol=max(tolerance, 1e-7))
    assert [each.update for each in run.context.layers] == [each.update for each in alone.context.layers]
    assert (run.context.notes, str(run.error)) == (alone.context.notes, str(alone.error))


def check(configurations, make=training, tolerance=1e-9, *, is_all_fused=True, **common):
    make = partial(make, **common)
    runs, loop = fused(make, configurations)
    for run, each in zip(runs, configurations, strict=True):
        assert_alike(run, Run(make(**each)), tolerance)
    assert loop.fused_steps >= 8
    assert (loop.obstacle is None) == is_all_fused, loop.obstacle
    return runs, loop


def adam(beta1, kind=torch.optim.AdamW, **options):
    return partial(kind, betas=(beta1, 1 - (1 - beta1) / 10), weight_decay=beta1 / 10, **options)


OPTIMIZERS = {
    **{
        name: [{"optimizer": name, "weight_decay": it} for it in (0, 0.1, 0.5)]
        for name in ("adamw", "adam", "sgd", "lars")
    },
    "betas": [{"optimizer": each} for each in (adam(0.9), adam(0.5, eps=1e-4), adam(0.7, torch.optim.Adam))],
    "momentum": [
        {"optimizer": partial(torch.optim.SGD, momentum=it, nesterov=it > 0.8, weight_decay=0.01)}
        for it in (0, 0.5, 0.9)
    ],
    "others": [{"optimizer": each} for each in (torch.optim.RMSprop, adam(0.9, amsgrad=True), "adamw")],
    "groups": [{"param_groups": {"1": {"lr_scale": it, "weight_decay": it}}, "freeze": "4.bias"} for it in (0.1, 1, 2)],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_in_float64_each_member_ends_as_alone_while_others_leave(name):
    members = [rates | own for rates, own in zip(RATES, OPTIMIZERS[name], strict=True)]
    members = [members[0] | {"pruned_at": 14}, *members, members[1] | {"pruned_at": 21, "warmup": 0.5}]
    runs, loop = check(members, accumulation_steps=2)

    assert [run.context.reports[-1][0] for run in runs] == [14, 28, 28, 28, 21]
    assert (loop.fused_steps, loop.fused_validations > 1) == (20, True)


@pytest.mark.parametrize("build", [cnn, transformer])
def test_convolutions_and_attention_are_fused(build):
    check(RATES, build=build, optimizer="sgd")


@pytest.mark.parametrize("build", [mlp, cnn])
def test_each_member_draws_the_dropout_masks_that_it_would_alone(build):
    members = [{"dropout": 0.3}, {"dropout": 0.3, "lr": 0.01}, {"dropout": 0.0}, {"dropout": 0.5, "seed": 7}]
    check(members, build=build, optimizer="sgd", accumulation_steps=2)


def transposed_dropout(model, batch):
    return F.cross_entropy(F.dropout(model(batch[0]).t(), 0.3, model.training).t(), batch[1])


@pytest.mark.parametrize("options", [{"loss": transposed_dropout}, {"build": transformer, "dropout": 0.2}])
def test_other_masks_are_those_of_the_trial_alone_or_are_owned_up_to(options):
    """The version of torch decides which of these `vmap` draws in another order. The pinned one does the first."""
    make = partial(training, optimizer="sgd", **options)
    runs, loop = fused(make, RATES)
    assert loop.fused_steps == 44
    for run, each in zip(runs, RATES, strict=True):
        with nullcontext() if run.member.draws_as_alone else pytest.raises(AssertionError, match="not close"):
            assert_alike(run, Run(make(**each)))


def test_other_random_numbers_need_one_seed():
    first, second = (examine(Run(training(transformer, 0.2, seed=it), is_fused=True).member) for it in (0, 1))
    assert [name for name in first if first[name] != second[name]] == ["seed or dropout rate"]


class Noisy(Dataset):
    def __init__(self, columns, noise=0.1):
        self.columns, self.noise = columns, noise

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        return self.columns[0][index] + self.noise * np.random.randn(), self.columns[1][index]


class Stream(IterableDataset):
    def __init__(self, columns):
        self.columns = columns

    def __iter__(self):
        return zip(*self.columns, strict=True)


def shuffling_loader(columns, seed):
    return DataLoader(TensorDataset(*columns), 8, shuffle=True, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "members",
    [
        [{}, {"data_seed": 1}, {"seed": 2}, {"shuffle": False}],
        [{"wrap": Noisy}, {"wrap": Noisy, "lr": 0.01}, {"wrap": partial(Noisy, noise=0.2)}],
        [{"wrap": partial(shuffling_loader, seed=it)} for it in (0, 0, 1)],
        [{"wrap": Stream}, {"wrap": Stream, "data_seed": 1}],
        [{}, {"spoil": lambda x, y: x[57].add_(1)}, {"spoil": lambda x, y: x[129].add_(1)}],
    ],
    ids=["tensors", "augmented", "loaders", "streams", "one sample"],
)
def test_each_member_trains_on_its_own_data(members):
    check(members)


def test_weighted_losses_accumulate_and_an_empty_micro_batch_counts_for_nothing():
    def loss(model, batch):
        return cross_entropy(model, batch), (batch[1] >= 0).sum()

    members = [{"spoil": lambda x, y, at=at: y[at : at + 13].fill_(-100), "lr": 0.01} for at in (0, 30, 80)]
    check(members, loss=loss, accumulation_steps=3, shuffle=False, epochs=6)


@pytest.mark.parametrize("on_nonfinite", ["skip", "stop", "zero"])
@pytest.mark.parametrize("build", [mlp, cnn])
def test_a_member_that_goes_nan_has_its_own_diagnosis_and_disturbs_no_other(on_nonfinite, build):
    members = [{"spoil": lambda x, y: x[90].fill_(math.nan)}, {}, {"spoil": lambda x, y: x[80:100].fill_(math.inf)}, {}]
    runs, _ = check(members, build=build, shuffle=False, on_nonfinite=on_nonfinite, optimizer="sgd")

    found = str(runs[0].error) if on_nonfinite == "stop" else runs[0].context.notes["skipped_updates"]
    assert "sample 90 has NaN" in found


def test_results_that_stay_on_the_device_are_read_at_the_same_steps(monkeypatch):
    as_on_a_gpu(monkeypatch)
    members = [{"spoil": lambda x, y: x[70:].fill_(math.nan)}, {}, {"lr": 0.01, "pruned_at": 30}]
    check(members, loss=lambda model, batch: (cross_entropy(model, batch), batch[1].sum()), shuffle=False)


def test_a_member_that_blows_up_is_stopped_at_the_same_step_for_the_same_reason():
    def loss(model, batch):
        return model(batch[0]).square().mean()

    def build(_):
        return nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 3))

    members = [{"lr": it, "warmup": 30} for it in (0.01, 8, 40, 0.1)]
    runs, _ = check(members, tolerance=1e-6, build=build, loss=loss, optimizer="sgd", epochs=8)

    assert [bool(run.error) for run in runs] == [False, True, True, False]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_each_members_own_loss_scale(precision):
    members = [{"lr": 0.05}, {"lr": 1e-7, "spoil": lambda x, y: x[88].mul_(100)}]
    options = {"dtype": torch.float32, "precision": precision, "optimizer": "sgd", "shuffle": False}
    make = partial(training, lambda _: nn.Linear(16, 3), **options)
    runs, loop = fused(make, members)
    alone = [Run(make(**each)) for each in members]

    assert (loop.fused_steps, loop.obstacle) == (44, None)
    torch.testing.assert_close(runs[0].model.weight, alone[0].model.weight, rtol=0, atol=0.01)
    scales = [[metrics.get("loss_scale") for _, metrics in run.context.reports] for run in (*runs, *alone)]
    assert scales[:2] == scales[2:]
    assert precision == "bf16" or scales[1][-1] < min(scales[0][-1], scales[1][7])


class Saving(Context):
    """Stops at the first chance from step 20 on, with a checkpoint; or else goes on from `saved`."""

    def __init__(self, saved=None):
        super().__init__()
        self.saved, self.wants_to = saved, saved is None

    def start(self, length, checkpointer):
        self.checkpointer = checkpointer
        if self.saved:
            checkpointer.load(torch.load(io.BytesIO(self.saved), weights_only=False), "resume")

    def should_save(self, *, at_rung):
        return self.wants_to and bool(self.reports) and self.reports[-1][0] >= 20

    def save(self, step):
        torch.save(self.checkpointer.save(), file := io.BytesIO())
        self.saved = file.getvalue()
        self.finish(Outcome(state="pruned", reason="Paused."))


@pytest.mark.parametrize("name", ["adamw", "betas", "momentum", "lars"])
def test_a_checkpoint_moves_between_fused_and_single_training(name):
    members = [rates | own | {"dropout": 0.2} for rates, own in zip(RATES, OPTIMIZERS[name], strict=True)]
    from_group = [run.context.saved for run in fused(training, [each | {"context": Saving()} for each in members])[0]]
    from_alone = [Run(training(**each, context=Saving())).context.saved for each in members]
    runs, loop = fused(training, [each | {"context": Saving(it)} for each, it in zip(members, from_alone, strict=True)])

    assert loop.fused_steps > 10
    for each, run, saved, own in zip(members, runs, from_group, from_alone, strict=True):
        expected = Run(training(**each)).model.state_dict()
        torch.testing.assert_close(run.model.state_dict(), expected, rtol=0, atol=1e-9)
        resumed = Run(training(**each, context=Saving(saved)))
        torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=1e-9)
        assert len(saved) < 1.2 * len(own)  # so it holds no other member's weights


def test_what_evaluate_changes_is_seen():
    def make(cooling=1.0, shrinks=False, **options):
        arguments, state = training(**options), SimpleNamespace(temperature=1.0, calls=0)

        def evaluate(model):
            state.temperature *= cooling if len(calls) > 1 else 0.9
            calls.append(model[4].weight.untyped_storage().nbytes())
            if shrinks:
                model[4].weight.data = model[4].weight.data * 0.9
            return {"bytes": calls[-1]}

        calls = []
        loss = lambda model, batch: F.cross_entropy(model(batch[0]) / state.temperature, batch[1])  # noqa: E731
        return arguments | {"loss": loss, "evaluate": evaluate}

    _, loop = check([{"lr": 0.01}, {"shrinks": True}], make)
    assert loop.fused_steps == 44
    _, loop = check([{"cooling": 0.5}, {"cooling": 0.8}], make, is_all_fused=False)
    assert (loop.fused_steps, loop.obstacle) == (31, "the trials' computations have come to differ")


def test_a_branch_for_the_short_last_batch_is_compared_too():
    def make(weight):
        return training(loss=lambda model, batch: cross_entropy(model, batch) * (weight if len(batch[0]) < 8 else 1))

    check([{"weight": 0.5}, {"weight": 2.0}], make, is_all_fused=False)


def test_metrics_that_read_values_are_measured_singly_and_an_error_stays_with_its_member():
    def make(divisor):
        calls = []

        def metrics(model, batch):
            calls.append(accuracy(model, batch)["accuracy"].item())
            return {"accuracy": calls[-1] / (divisor if len(calls) > 8 else 1)}

        return training(metrics=metrics)

    runs, loop = check([{"divisor": 0}, {"divisor": 1}, {"divisor": 2}], make)
    assert (type(runs[0].error), loop.fused_steps, loop.fused_validations) == (ZeroDivisionError, 44, 0)


class Encoder(nn.Module):
    def __init__(self, _dropout):
        super().__init__()
        self.embedding, self.head = nn.Embedding(3, 4, padding_idx=0), nn.Linear(4, 3)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 1)

    def forward(self, x):
        is_padding = torch.arange(16) >= 16 - 4 * (x[:, :1] > 2)  # in few batches
        tokens = (1 + (x > 0)) * ~is_padding
        return self.head(self.layers(self.embedding(tokens), src_key_padding_mask=is_padding).mean(1))


def test_padding_is_never_trained_and_a_validation_that_vmap_would_change_is_scored_singly():
    members = [{"seed": seed} for seed in range(3)]
    runs, loop = check(members, build=Encoder, optimizer="sgd", lr=0.1, spoil=lambda x, y: x[120, 0].fill_(3))

    assert not any(run.model.embedding.weight[0].any() for run in runs)
    assert (loop.fused_validations, "another `loss`" in loop.validation_obstacle) == (0, True)


def test_metrics_that_add_up_for_evaluate_are_scored_singly():
    def make(**options):
        seen = []

        def evaluate(model):
            count, seen[:] = len(seen), []
            return {"batches": count}

        return training(metrics=lambda model, batch: seen.append(1) or {}, evaluate=evaluate, **options)

    assert check(RATES, make)[1].fused_validations == 0


def test_a_value_that_evaluate_sets_for_metrics_is_each_members_own():
    def make(threshold):
        state, calls = {"threshold": 0.0}, []

        def evaluate(model):
            calls.append(1)
            state["threshold"] = threshold * (len(calls) > 1)
            return {}

        def metrics(model, batch):
            return {"above": (model(batch[0]) > state["threshold"]).double().mean()}

        return training(metrics=metrics, evaluate=evaluate, epochs=5)

    check([{"threshold": 0.1}, {"threshold": 0.4}], make)


@pytest.mark.parametrize("rows", [100, 40_000])
def test_data_that_evaluate_changes_is_not_shared(rows):
    def make(label):
        x, y = np.random.default_rng(0).normal(size=(rows, 16)), np.arange(rows) % 3
        data = torch.from_numpy(x), torch.from_numpy(y)
        options = {"shuffle": False, "max_steps": 40, "validate_every": 10, "epochs": 1}
        return training(**options, evaluate=lambda model: x[1:400].fill(label) or {}) | {"data": data}

    check([{"label": 1}, {"label": 2}], make)


def test_code_that_needs_contiguous_outputs_is_fused():
    check(RATES, loss=lambda model, batch: model(batch[0]).view(-1).square().mean())


def scaled_by_views(mean, std, model, batch):
    return F.cross_entropy((model(batch[0]) - mean.view(1, -1)) / std.view(1, -1), batch[1])


class Reversal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, _strength):
        return x.clone()

    @staticmethod
    def setup_context(context, inputs, _output):
        context.strength = inputs[1]

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


@pytest.mark.parametrize(
    "loss_with",
    [
        lambda it: lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], label_smoothing=it / 10),
        lambda it: lambda model, batch: cross_entropy(model, batch) + it * 1e-30 * model[4].weight.sum(),
        lambda it: lambda model, batch: cross_entropy(model, batch).clamp(max=it * 1e9),
        lambda it: lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], torch.tensor([1, 1, it]).double()),
        lambda it: lambda model, batch: F.cross_entropy(Reversal.apply(model(batch[0]), it), batch[1]),
        lambda it: partial(scaled_by_views, *torch.tensor([[1.0], [it]])),
        lambda it: lambda model, batch: F.cross_entropy(F.dropout(model(batch[0]), it / 10), batch[1]),
    ],
    ids=["argument", "tiny", "inactive", "tensor", "backward", "views", "functional dropout"],
)
def test_a_hyperparameter_that_reaches_the_loss_in_any_way_keeps_trials_apart(loss_with):
    first, same, other = (
        examine(Run(training(loss=loss_with(it), lr=lr), is_fused=True).member)
        for it, lr in [(1, 0.1), (1, 0.2), (2, 0.1)]
    )
    assert first == same
    assert first["computation"] != other["computation"]


def counting():
    steps = [0]

    def loss(model, batch):
        steps[0] += 1
        return cross_entropy(model, batch) * min(steps[0] / 20, 1)

    return {"loss": loss}


def holding():
    model = mlp().double()
    weights = list(model.parameters())
    return {"model": model, "loss": lambda model, batch: cross_entropy(model, batch) + weights[0].square().sum()}


def hooked():
    model = mlp().double()
    model[4].weight.register_hook(lambda gradient: 2 * gradient)
    return {"model": model}


def with_a_hook_in_training():
    def loss(model, batch):
        output = model(batch[0])
        if model.training and output.requires_grad:  # which it does not seem to under `vmap`
            output.register_hook(lambda gradient: gradient / 10)
        return F.cross_entropy(output, batch[1])

    return {"model": mlp(0.2).double(), "loss": loss}


class Drawing(Noisy):
    def __init__(self, columns):
        super().__init__(columns)
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.columns[0][index] + self.generator.normal(), self.columns[1][index]


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def scaled_by(factor):
    return {"loss": lambda model, batch: cross_entropy(model, batch) * factor(batch)}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (counting, "changes `loss: steps`"),
        (
            lambda: scaled_by(partial(lambda numbers, _: 1 + (next(numbers) > 30), itertools.count())),
            "which is Python state",
        ),
        (
            lambda: scaled_by(partial(lambda draws, _: draws.random(), np.random.default_rng(0))),
            "which is Python state",
        ),
        (lambda: scaled_by(lambda _: random.random()), "Python's or NumPy's random numbers"),
        (lambda: scaled_by(lambda batch: 2 if batch[1].sum() > 9 else 1), "reads a tensor's values"),
        (lambda: scaled_by(lambda _: 1 + (torch.rand(1).tolist()[0] < 0.01)), "reads a tensor's values"),
        (holding, r"uses a weight through `loss: weights\[\d\]`"),
        (hooked, "hooks"),
        (with_a_hook_in_training, "gives it another gradient than it has alone"),
        (lambda: {"data": Drawing(training()["data"])}, "changes `data\\[0\\].generator`"),
        (lambda: {"model": nn.Sequential(Recurrent(16, 3)).double()}, "recurrent layer"),
        (
            lambda: {"collate_fn": lambda samples: [*torch.utils.data.default_collate(samples), "text"]},
            "no plain tensor",
        ),
    ],
)
def test_what_cannot_be_fused_is_named_and_the_trial_ends_as_it_would_have(options, reason):
    run = Run(training() | options(), is_fused=True)
    with pytest.raises(CannotFuse, match=reason):
        examine(run.member)
    run.function.switch()

    assert_alike(run, Run(training() | options()), tolerance=0)


def test_state_that_begins_to_change_later_breaks_the_group_up():
    def make():
        seen = []

        def loss(model, batch):
            seen.extend([1] * (len(batch[0]) < 8 and model.training))
            return cross_entropy(model, batch)

        return training(loss=loss)

    with pytest.raises(GroupFailure, match="changes `loss: seen`"):
        fused(make, [{}, {}])


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (lambda size: 0.002 + size * 1e-4, 64),
        (lambda size: 0.002 + size**2 * 1e-5, 16),
        (lambda size: size * 1e-3, None),
    ],
)
def test_the_size_is_the_fastest_that_was_measured(seconds, expected, monkeypatch):
    member = Run(training(epochs=100), is_fused=True).member
    examine(member)
    assert 0 < sizing._step_seconds(member, 4) < math.inf
    member.step_seconds = 1e-3
    monkeypatch.setattr(sizing, "_step_seconds", lambda _, size: seconds(size))

    assert [sizing.most_that_fit(member, free, 1e8) for free in (1e8, 2.2e9)] == [1, 11]
    if expected:
        assert sizing.fastest_size(member, 64) == expected
    else:
        with pytest.raises(CannotFuse, match="1 ms alone, and 1 ms for each of 4"):
            sizing.fastest_size(member, 64)
