"""Four trainings for the benchmark of `fuse`, written as a user would. `MODEL` in the environment picks one."""

import os

import torch
import torch.nn.functional as F
from torch import nn

EPOCHS = {"mlp": 100, "cnn": 25, "transformer": 15, "wide": 6}
BATCH_SIZE, TRAINING_SAMPLES, VALIDATION_SAMPLES = 32, 2_048, 256


def mlp(width=32):
    model = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    return model, *clusters(32)


def wide():
    return mlp(1_024)


def cnn():
    blocks = [(nn.Conv2d(size, 8, 3, stride, 1), nn.BatchNorm2d(8), nn.ReLU()) for size, stride in [(1, 1), (8, 2)]]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(128, 10)), *clusters(1, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    x = torch.randint(10, (TRAINING_SAMPLES + VALIDATION_SAMPLES, 8))
    return nn.Sequential(nn.Embedding(10, 16), layer, nn.Flatten(), nn.Linear(128, 10)), x, x.median(dim=1).values


def clusters(*shape):
    y = torch.randint(10, (TRAINING_SAMPLES + VALIDATION_SAMPLES,))
    return 0.4 * torch.randn(10, *shape)[y] + torch.randn(len(y), *shape), y


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def arguments(name):
    torch.manual_seed(0)
    model, x, y = globals()[name]()
    data, val_data = zip(*(each.split([TRAINING_SAMPLES, VALIDATION_SAMPLES]) for each in (x, y)), strict=True)
    options = {"epochs": int(os.environ.get("EPOCHS", EPOCHS[name])), "batch_size": BATCH_SIZE, "clip_norm": 1.0}
    return {"model": model, "data": data, "loss": loss, "val_data": val_data, "schedule": "cosine", **options}


def train(trial):
    trial.fit(**arguments(os.environ["MODEL"]))
