"""A small network on scikit-learn's 8x8 images of handwritten digits, which come with the package."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


def train(trial):
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    train_set, val_set = (images[:1400], labels[:1400]), (images[1400:], labels[1400:])

    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10))
    # lr, batch_size, accumulation_steps and clip_norm are filled in from the sweep.
    trial.fit(
        model,
        train_set,
        loss,
        val_data=val_set,
        metrics=accuracy,
        optimizer="sgd",
        schedule="cosine",
        epochs=18,
    )


def loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def accuracy(model, batch):
    images, labels = batch
    return {"accuracy": (model(images).argmax(dim=1) == labels).float().mean()}
