"""Small models, data and plain loops, for the tests of the training core."""

import gc
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import sweepd

torch.set_num_threads(1)  # the tests already run side by side


@pytest.fixture(scope="module")
def small_heap():
    """Each out-of-memory error collects the garbage, which is slow with all of torch and pytest to look through."""
    torch.optim.SGD(network().parameters())  # its imports are most of the heap
    gc.freeze()
    yield
    gc.unfreeze()


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 1)).double()


def samples(count):
    generator = torch.Generator().manual_seed(1)
    return tuple(torch.randn(count, width, dtype=torch.float64, generator=generator) for width in (3, 1))


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def weighted(model, batch):
    x, y, weights = batch
    return ((model(x) - y).square().squeeze(1) * weights).sum() / weights.sum(), weights.sum()


def fit(*arguments, **options):
    return sweepd.fit(*arguments, **{"device": "cpu", "progress": False, **options})


def plain_loop(model, data, loss, optimizer, size, epochs, clip_norm=None):
    for _ in range(epochs):
        for batch in zip(*(column.split(size) for column in data), strict=True):
            value = loss(model, batch)
            value = value[0] if isinstance(value, tuple) else value
            if value.isfinite():
                optimizer.zero_grad()
                value.backward()
                if clip_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
                optimizer.step()


def assert_same_weights(first, second, tolerance=1e-10):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def death(*arguments, **options):
    with pytest.raises(sweepd.TrainingError) as caught:
        fit(*arguments, **options)
    return caught.value


def notes(history):
    return {note.kind: note for note in history.notes}


def cuda_out_of_memory(ours="78.00 GiB"):
    return torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.00 GiB of which 1.00 GiB is "
        f"free. Including non-PyTorch memory, this process has {ours} memory in use."
    )


def limited(loss, most, *, in_backward=False):
    """`loss` on a card that holds `most` samples. In backward, it fails with some gradients already written."""

    def fail(_=None):
        raise cuda_out_of_memory()

    def on_small_card(model, batch):
        too_many = len(batch[0]) > most
        if too_many and in_backward and torch.is_grad_enabled():
            with next(model.children()).register_forward_hook(
                lambda _, __, output: output.register_hook(fail) and None
            ):
                return loss(model, batch)
        result = loss(model, batch)
        return fail() if too_many else result

    return on_small_card


def as_on_a_gpu(patch):
    """Takes the paths that keep values on the device."""
    for module in ("losses", "metrics", "validation", "fusion.stack"):
        patch.setattr(f"sweepd.training.{module}.reading_waits", lambda device: True)


def classes(count, seed=0, noise=0.0, width=8):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, width, generator=generator)
    y = x[:, :3].argmax(1)
    flipped = torch.rand(count, generator=generator) < noise
    return x, torch.where(flipped, torch.randint(3, (count,), generator=generator), y)


def classifier(*middle, seed=0, width=16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, width), *middle, nn.ReLU(), nn.Linear(width, 3))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@dataclass(frozen=True)
class Example:
    x: torch.Tensor
    y: torch.Tensor
    name: str = "text"
    extra: None = None


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[index] for index in range(len(self.items)))


class OwnLoader(DataLoader):
    pass


class Augmented(Dataset):
    def __init__(self, in_worker=lambda index: None):
        self.in_worker = in_worker
        self.x, self.y = samples(22)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if get_worker_info():
            self.in_worker(index)
        return self.x[index] + random.random() + np.random.rand() + torch.rand(()), self.y[index]
